"""A model trained on 14-bit images, beside one trained on the same scenes in 8 bits.

python -m tests.benchmarks.depth_map [--epochs 12] [--seeds 1] [--folder KEPT_BETWEEN_RUNS]
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw

from tests.formats import format_voc_xml, write_files
from tests.harness import compute_pycocotools_map, get_shared_path, read_json, yolobatch

IMAGE_SIZE, TRAIN, VAL = 128, 240, 120


def generate_scene(rng):
    """Warm discs and bars on uneven ground, as values from 0 to 255, and their boxes."""
    mask, boxes = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE)), []
    for cell in rng.choice(4, rng.integers(1, 4), replace=False):
        name, (width, height) = rng.choice(["disc", "bar"]), rng.integers(16, 48, 2)
        x, y = 64 * (cell % 2) + rng.integers(64 - width), 64 * (cell // 2) + rng.integers(64 - height)
        draw = ImageDraw.Draw(mask).ellipse if name == "disc" else ImageDraw.Draw(mask).rectangle
        draw((x, y, x + width - 1, y + height - 1), int(rng.integers(30, 110)))
        boxes.append((str(name), x, y, x + width, y + height))
    ground = cv2.resize(rng.uniform(10, 130, (5, 5)), (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_CUBIC)
    return (ground + np.asarray(mask) + rng.normal(0, 4, ground.shape)).clip(0, 255), boxes


def write_sources(folder):
    """As a thermal camera would, the 14-bit scenes span a few hundred counts: one or two of the top 8 bits' levels."""
    rng = np.random.default_rng(0)
    for number in range(TRAIN + VAL):
        (values, boxes), stem = generate_scene(rng), f"{'train' if number < TRAIN else 'val'}/{number:03d}"
        for bits, pixels in ((8, values.astype(np.uint8)), (14, (7430 + 1.7 * values).astype(np.uint16))):
            image = cv2.imencode(".png", pixels)[1].tobytes()
            write_files(
                folder / f"{bits}",
                {f"{stem}.png": image, f"{stem}.xml": format_voc_xml(boxes, (IMAGE_SIZE, IMAGE_SIZE))},
            )


def evaluate_predictions(source, out, name):
    """mAP50-95 by pycocotools, of what `predict` finds in the source's own files."""
    run = out / "runs" / name
    place = ["--out", out, "--name", name, "--source", source / "val"]
    yolobatch("predict", *place, "--conf", 0.001, "--no-pictures", "--cores", 1).assert_succeeded()
    (folder,) = run.glob("predictions/*")
    ids = {Path(image["file_name"]).name: image["id"] for image in read_json(run / "ground_truth.json")["images"]}
    names = {image["id"]: image["file_name"] for image in read_json(folder / "images.json")["images"]}
    found = [row | {"image_id": ids[names[row["image_id"]]]} for row in read_json(folder / "detections.json")]
    with contextlib.redirect_stdout(io.StringIO()):
        return compute_pycocotools_map(run, found)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not ((folder := options.folder or Path(scratch)) / "14").exists():
            write_sources(folder)
        for seed in range(options.seeds):
            for bits in (8, 14):
                source, out, name = folder / f"{bits}", folder / f"out{bits}", f"seed{seed}"
                place = ["--out", out, "--name", name, "--cores", 1]
                training = [
                    "--weights",
                    get_shared_path("weights/yolov5n.pt"),
                    "--img-size",
                    IMAGE_SIZE,
                    "--epochs",
                    options.epochs,
                ]
                yolobatch("train", "--data", source, *place, *training, "--seed", seed).assert_succeeded()
                yolobatch("evaluate", *place).assert_succeeded()
                score = read_json(out / f"runs/{name}/metrics.json")["map50_95"]
                print(f"{bits:>2} bits, seed {seed}: mAP50-95 {score:.3f} by evaluate,", end=" ")
                print(f"{evaluate_predictions(source, out, name):.3f} through predict", flush=True)


if __name__ == "__main__":
    main()
