"""python -m tests.benchmarks.picking FOLDER [CASE ...]: training after `predict --pick`, against picking at random.

A first model is trained on a few images of look-alike classes, of which the last is thirty times rarer than the first.
More are taken from a pool of 600, half of which are near copies of 30 scenes, and given their true labels. Each model
is scored after its last epoch, on 150 images that hold all classes equally. Each case runs with three seeds. FOLDER
keeps the trainings, so the same command continues.
"""

import csv
import random
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageChops, ImageEnhance

from tests.benchmarks.glyphs import write_glyph_dataset
from tests.formats import format_voc_xml
from tests.harness import COMMAND, get_shared_path
from tests.labelling.mistakes import read_voc_boxes


class Case(NamedTuple):
    classes: int
    first: int  # images
    picked: int


CASES = {"easy": Case(8, 80, 60), "hard": Case(16, 50, 30)}
DISTINCT, COPIED, COPIES = 300, 30, 10
TRAINING = ["--img-size", 160, "--epochs", 30, "--notest", "--cores", 1]


def yolobatch(*arguments):
    subprocess.run([*COMMAND, *map(str, arguments)], check=True, stdout=sys.stderr)


def write_sources(folder, case, seed):
    """`first` is labelled, and the pool's true labels lie in `truth`."""
    drawn, rng = (
        write_glyph_dataset(folder / "drawn", "tail", case.classes, case.first + DISTINCT, seed=seed),
        random.Random(seed),
    )
    shutil.copytree(drawn / "val", folder / "first/val", dirs_exist_ok=True)
    for place in ("first/train", "truth"):
        (folder / place).mkdir(exist_ok=True)
    for number, file in enumerate(sorted(drawn.glob("train/*.jpg"))):
        for own in (file, file.with_suffix(".xml")):
            shutil.copy(own, folder / ("first/train" if number < case.first else "truth"))
        for copy in range(COPIES if 0 <= number - case.first < COPIED else 0):
            across, down, image = rng.randint(-3, 3), rng.randint(-3, 3), Image.open(file)
            image = ImageEnhance.Brightness(ImageChops.offset(image, across, down)).enhance(rng.uniform(0.9, 1.1))
            image.save(folder / f"truth/{file.stem}-{copy}.jpg", quality=85)
            boxes = read_voc_boxes(file.with_suffix(".xml"))
            moved = [(name, x0 + across, y0 + down, x1 + across, y1 + down) for name, x0, y0, x1, y1 in boxes]
            (folder / f"truth/{file.stem}-{copy}.xml").write_text(format_voc_xml(moved, image.size))
    shutil.copytree(folder / "truth", folder / "pool", ignore=shutil.ignore_patterns("*.xml"))


def train_and_evaluate(folder, case, name, stems=()):
    """The mAP50-95 after training on the first images and these of the pool."""
    source = folder / name
    if not source.exists():
        partial = shutil.copytree(folder / "first", folder / f"{name}.partial", dirs_exist_ok=True)
        for file in (folder / f"truth/{stem}.{suffix}" for stem in stems for suffix in ("jpg", "xml")):
            shutil.copy(file, partial / "train")
        partial.rename(source)
    classes = ",".join(f"glyph{number:02d}" for number in range(case.classes))
    place = ["--data", source, "--classes", classes, "--out", folder / "out", "--name", name]
    if not (folder / f"out/runs/{name}/.yolobatch/train/0-of-1.done.json").exists():
        yolobatch("train", *place, "--weights", get_shared_path("weights/yolov5n.pt"), *TRAINING)
    return float([*csv.DictReader((folder / f"out/runs/{name}/results.csv").read_text().splitlines())][-1]["map50_95"])


def measure_case(folder, case, seed):
    if not (folder / "pool").exists():
        write_sources(folder, case, seed)
    scores = {"first": train_and_evaluate(folder, case, "first")}
    predict = ["--source", folder / "pool", "--pick", case.picked, "--no-pictures", "--cores", 1]
    yolobatch("predict", "--out", folder / "out", "--name", "first", *predict)
    pool = sorted(file.stem for file in folder.glob("pool/*"))
    choices = {
        "picked": [file.stem for file in folder.glob("out/runs/first/predictions/*/picked/*.jpg")],
        "random": random.Random(seed).sample(pool, case.picked),
    }
    for name, stems in choices.items():
        scores[name] = train_and_evaluate(folder, case, name, stems)
        rare = sum(
            int(box[0][-2:]) >= case.classes * 5 // 8
            for stem in stems
            for box in read_voc_boxes(folder / f"truth/{stem}.xml")
        )
        scenes = len({stem.partition("-")[0] for stem in stems})
        print(f"seed {seed}, {name}: {scores[name]:.3f}, from {scenes} scenes with {rare} rare boxes")
    return scores


if __name__ == "__main__":
    for chosen in sys.argv[2:] or CASES:
        results = [
            measure_case(Path(sys.argv[1]).resolve() / f"{chosen}/{seed}", CASES[chosen], seed) for seed in range(3)
        ]
        for arm in results[0]:
            print(f"{chosen}, {arm}: mean mAP50-95 {statistics.mean(scores[arm] for scores in results):.3f}")
