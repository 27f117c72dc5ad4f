"""`evaluate` and `predict` over 1,000 images beside the classic val.py and detect.py. About 6 minutes on two cores.

python -m tests.benchmarks.inference_speed [FOLDER]

The model is trained here on BCCD, by the classic code so that both can load it; ultralytics refuses such weights.
The images are BCCD's, mirrored and stretched. Times are of whole commands, and one evaluator scores both sides.
"""

import shutil
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tests.benchmarks.peers import detect_upstream, validate_upstream
from tests.benchmarks.training_speed import TrainingRuns, run_command
from tests.classic import call_with_upstream
from yolobatch.data.store.catalog import Dataset
from yolobatch.evaluation.coco import CocoEvaluator
from yolobatch.structures.tables import DetectionTable
from yolobatch.workspace.layout import Workspace, read_json

COUNT, SIZE = 1000, 320


def write_images(dataset, folder):
    originals = sorted(dataset.glob("images/*/*"))
    for number in range(COUNT + 1):
        original, (variant, _) = originals[number % len(originals)], divmod(number, len(originals))
        image = Image.open(original).resize((640, 480 + 16 * variant))
        rows = np.loadtxt(dataset / f"labels/{original.parent.name}/{original.stem}.txt", ndmin=2)
        if variant:
            image = (ImageOps.mirror, ImageOps.flip)[variant - 1](image)
            rows[:, variant] = 1 - rows[:, variant]
        split = "val" if number < COUNT else "train"
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True, exist_ok=True)
        image.save(folder / f"images/{split}/{number:04d}.jpg", quality=90)
        np.savetxt(folder / f"labels/{split}/{number:04d}.txt", rows, "%d %.6f %.6f %.6f %.6f")
    shutil.copy(dataset / "data.yaml", folder)


def measure_seconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def evaluate_label_files(labels, out):
    run, rows = Workspace(str(out), "exp"), []
    manifest = Dataset(run, read_json(run.run / "metrics.json")["dataset"]).load_manifest()
    for image_id, entry in enumerate(manifest.select_split("val"), 1):
        file = labels / f"{Path(entry.name).stem}.txt"
        for line in file.read_text().splitlines() if file.exists() else []:
            class_id, x, y, width, height, score = map(float, line.split())
            box = np.array([x - width / 2, y - height / 2, width, height]) * ((entry.width, entry.height) * 2)
            rows.append([image_id, *box, score, class_id])
    return CocoEvaluator(manifest.select_split("val"), manifest.classes)(DetectionTable(np.array(rows)))["map50_95"]


def main():
    folder = Path(sys.argv[1] if sys.argv[1:] else "out/training-speed").resolve()
    runs = TrainingRuns(folder, "bccd")
    runs.classic(15)
    weights, here = runs.folder / "classic-15/exp/weights/best.pt", folder / "inference"
    shutil.rmtree(here, ignore_errors=True)
    write_images(runs.folder / "prepared/dataset", here / "source")
    images, out = here / "source/images/val", here / "out"
    ours = ["--out", out, "--weights", weights, "--img-size", SIZE, "--device", "cpu"]

    def row(label, theirs, their_map, seconds, our_map):
        print(
            f"| {label} | {theirs:.1f} s, {their_map:.3f} | {seconds:.1f} s, {our_map:.3f} | {theirs / seconds:.1f}x |"
        )

    print("| Command | Classic: time, mAP50-95 | Ours | Ratio |")
    seconds = measure_seconds(
        run_command, "evaluate", "--data", here / "source", "--split", "val", *ours
    )  # it prepares the dataset too
    theirs = measure_seconds(
        call_with_upstream, validate_upstream, here / "source/data.yaml", weights, here / "val", SIZE
    )
    our_map = read_json(Workspace(str(out), "exp").run / "metrics.json")["map50_95"]
    row("evaluate", theirs, evaluate_label_files(here / "val/exp/labels", out), seconds, our_map)
    for pictures in (True, False):
        name = "pictures" if pictures else "no-pictures"
        seconds = measure_seconds(
            run_command, "predict", "--source", images, *ours, "--name", name, "--save-conf", f"--{name}"
        )
        theirs = measure_seconds(call_with_upstream, detect_upstream, images, weights, here / name, SIZE, pictures)
        (labels,) = out.glob(f"runs/{name}/predictions/*/labels")
        row(
            f"predict --{name}",
            theirs,
            evaluate_label_files(here / name / "exp/labels", out),
            seconds,
            evaluate_label_files(labels, out),
        )


if __name__ == "__main__":
    main()
