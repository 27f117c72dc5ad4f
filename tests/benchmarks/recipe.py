"""The default recipe beside that of release 0.1, on sets that it was tuned on and on others.

python -m tests.benchmarks.recipe [--folder F] [--sets ...] [--epochs 15 60] [--recipes ...] [--jobs N]

Runs that the folder holds are not repeated. A score is that of the last epoch's weights. Nothing is timed, so `--jobs`
runs share the machine, each on one core. A recipe is `default`, `release`, or changes to the default such as
`cls=0.5,mosaic=1` or `--cfg=yolov5nu`.
"""

import argparse
import contextlib
import csv
import io
import itertools
import json
import multiprocessing
import shutil
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import yaml

from tests.benchmarks.glyphs import write_glyph_dataset
from tests.harness import get_shared_path
from yolobatch.cli import main as yolobatch

# fire-8 is frames of videos, and most videos are in it under two names. These four are not, so they are held out.
VIDEO_SPLIT_OPTIONS = ["--resplit", "--val-fraction", 0.21, "--group-by", r"^(?:img_[67](?=\d\d\D)|pexels[^_]*)?"]
THIRD_SPLIT_OPTIONS = ["--val-fraction", 0.35]
# With image sizes that let all runs end within an hour on two cores.
REAL = {
    "aquarium": (THIRD_SPLIT_OPTIONS, 256),
    "raccoon": (THIRD_SPLIT_OPTIONS, 160),
    "bccd": ([], 192),
    "fire-8": (VIDEO_SPLIT_OPTIONS, 128),
}
GENERATED = {"mirrored": 12, "tail": 24}  # classes
TUNED_ON = ("aquarium", "raccoon", "mirrored")  # and bccd, for long runs only
# A run of release 0.1 resumes under this option, with the recipe that it began with.
RECIPES = {"default": "", "release": "--optimizer=sgd"}


def build_data_options(name, folder):
    """With the image size."""
    if name in GENERATED:
        return [
            "--data",
            write_glyph_dataset(folder / f"sources/{name}", name, GENERATED[name], train=240, side=160),
        ], 160
    return ["--data", get_shared_path(f"data/{name}"), *REAL[name][0]], REAL[name][1]


def run_command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        yolobatch([str(argument) for argument in arguments])


def get_result_path(folder, run):
    return folder / f"scores/{' '.join(map(str, run))}.json"


def run_training_task(task):
    """In this process, which goes on to other runs: starting one takes longer than a short run on a GPU."""
    folder, (name, epochs, recipe, seed) = task
    (data, img_size), out = (
        build_data_options(name, folder),
        folder / f"{multiprocessing.current_process().name}/{name}",
    )
    shutil.rmtree(out / "runs", ignore_errors=True)
    changes = [change.split("=") for change in RECIPES.get(recipe, recipe).split(",") if change]
    options = [word for change in changes if change[0].startswith("--") for word in change]
    if hyp := {change[0]: float(change[1]) for change in changes if not change[0].startswith("--")}:
        out.mkdir(parents=True, exist_ok=True)
        (out / "hyp.yaml").write_text(yaml.safe_dump(hyp))
        options += ["--hyp", out / "hyp.yaml"]
    run = [
        "--weights",
        get_shared_path("weights/yolov5n.pt"),
        "--img-size",
        img_size,
        "--epochs",
        epochs,
        "--seed",
        seed,
    ]
    try:
        run_command("train", *data, "--out", out, *run, "--cores", 1, "--notest", "--nosave", *options)
    except SystemExit as stop:
        print(f"{task[1]} failed: {stop}", flush=True)
        return
    *_, last = csv.DictReader((out / "runs/exp/results.csv").read_text().splitlines())
    get_result_path(*task).write_text(last["map50_95"])


def print_table(folder, given):
    print(f"| Set | Epochs | {' | '.join(given.recipes)} |")
    for name, epochs in itertools.product(given.sets, given.epochs):
        cells = []
        for recipe in given.recipes:
            files = (get_result_path(folder, (name, epochs, recipe, seed)) for seed in range(given.seeds))
            scores = [json.loads(file.read_text()) for file in files if file.exists()]
            spread = f" ({min(scores):.3f}-{max(scores):.3f})" if len(scores) > 1 else ""
            cells.append(f"{statistics.mean(scores):.3f}{spread}" if scores else "")
        print(f"| {name}{', tuned on' if name in TUNED_ON else ''} | {epochs} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("out/recipe"))
    parser.add_argument("--sets", nargs="+", choices=REAL | GENERATED, default=list(REAL | GENERATED))
    parser.add_argument("--epochs", nargs="+", type=int, default=[15, 60])
    parser.add_argument("--recipes", nargs="+", default=list(RECIPES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1)
    given = parser.parse_args()
    (folder := given.folder.resolve()).joinpath("scores").mkdir(parents=True, exist_ok=True)
    for name in given.sets:
        build_data_options(name, folder)
    runs = itertools.product(range(given.seeds), given.sets, given.epochs, given.recipes)
    tasks = [(folder, (*run, seed)) for seed, *run in runs if not get_result_path(folder, (*run, seed)).exists()]
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(run_training_task, tasks))
    print_table(folder, given)


if __name__ == "__main__":
    main()
