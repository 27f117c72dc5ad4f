"""Checks of the CUDA path, then its speed beside its peers. It needs no network, and ends within `--seconds`.

Every part runs in a process of its own and prints its result at once, so a call that is cut short keeps the others.
The parts of `--runs` need `--data` and `--weights`. `--device cpu --images 32 --img-size 64 --steps` tries the script.
"""

import argparse
import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from tests.benchmarks.generated import write_photo_dataset
from tests.benchmarks.gpu_checks import CHECKS, run_command
from tests.benchmarks.gpu_runs import RealRuns
from tests.benchmarks.gpu_step import VARIANTS
from tests.benchmarks.peers import train_ultralytics
from tests.classic import call_in_subprocess

CORES = len(os.sched_getaffinity(0))
YOLOBATCH_VARIANTS = {"ours": [], "ours-compiled": ["--compile"]} | {
    f"ours-{kind}": ["--precision", kind] for kind in ("fp16", "bf16")
}
TUNED = {"cache": "ram", "workers": CORES, "deterministic": False}
PEERS = {"peer-defaults": {}, "peer-tuned": TUNED, "peer-compiled": TUNED | {"compile": True}}  # it has no anchor head
TIMINGS = [
    *("yolov5s:ours", "yolov5su:ours", "yolov5su:peer-tuned", "yolov5su:peer-compiled"),
]
RUNS = ["ours", "predict", "upstream"]


def run_and_report(name, part, deadline):
    """Returns whether it passed. One that is out of time has measured nothing, and says so."""
    try:
        if time.monotonic() > deadline:
            raise subprocess.TimeoutExpired(name, 0)
        print(f"ok      {name}: {part()}", flush=True)
    except subprocess.TimeoutExpired:
        print(f"FAILED  {name}: out of time", flush=True)
    except Exception as error:
        print(f"FAILED  {name}: {str(error)[-2000:]}", flush=True)
    else:
        return True
    return False


def call_by_reference(function, *arguments):
    """`apart` copies the function that it is given, which fails for one that names torch's backends."""
    return function(*arguments)


def time_yolobatch(given, out, source, model, trainer):
    options = ["--data", source, "--out", out, "--name", f"{model}-{trainer}", "--cfg", model, "--weights", ""]
    options += ["--img-size", given.img_size, "--batch-size", given.batch_size, "--epochs", given.epochs]
    run_command("train", *options, "--recipe", "classic", "--device", given.device, *YOLOBATCH_VARIANTS[trainer])
    rows = list(csv.DictReader((out / f"runs/{model}-{trainer}/results.csv").read_text().splitlines()))
    seconds, waits, rates = (
        [float(row[key]) for row in rows] for key in ("seconds", "data_wait_seconds", "images_per_second")
    )
    return seconds, f", data wait {sum(waits[1:]) / sum(seconds[1:]):.1%}, {rates[-1]:.0f} images/s in training"


def time_peer(given, out, source, model, trainer, seconds_left):
    run_command("prepare", "--data", source, "--out", out / "peer")
    options = {"imgsz": given.img_size, "batch": given.batch_size, "epochs": given.epochs, "optimizer": "SGD"}
    options |= PEERS[trainer] | {"device": 0 if given.device == "cuda" else "cpu"}
    arguments = f"{model.removesuffix('u')}.yaml", out / "peer/dataset/data.yaml", out / "peer/runs", options
    return call_in_subprocess(train_ultralytics, *arguments, timeout=seconds_left), ""


def run_steps(options):
    sizes = ["--batch-size", str(options.batch_size), "--img-size", str(options.img_size)]
    subprocess.run([sys.executable, "-m", "tests.benchmarks.gpu_step", *options.steps, *sizes], check=True)
    return f"{len(options.steps)} variants"


def list_runs(options, runs):
    parts = {f"ours, seed {seed}": partial(runs.train_ours, seed) for seed in range(options.seeds)}
    parts |= {"predict": runs.predict, "upstream": runs.train_upstream}
    return {name: part for name, part in parts.items() if name.partition(",")[0] in options.runs}


def main():
    checks = {check.__name__: check for check in CHECKS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--checks", nargs="*", choices=checks, default=list(checks))
    parser.add_argument(
        "--timings", nargs="*", default=TIMINGS, help=f"MODEL:TRAINER, of {', '.join(YOLOBATCH_VARIANTS | PEERS)}"
    )
    parser.add_argument("--steps", nargs="*", default=VARIANTS, help="MODEL:DESIGN+DESIGN..., as in gpu_step.py")
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=RUNS)
    parser.add_argument("--data", action="append", help="a real dataset; may be repeated")
    parser.add_argument("--weights", type=lambda path: Path(path).resolve(), help="a checkpoint of upstream YOLOv5")
    sizes = {"images": 4096, "img-size": 640, "batch-size": 32, "epochs": 4, "run-epochs": 100, "seeds": 1}
    for name, default in (sizes | {"seconds": 570}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    device, deadline = (
        torch.device(given.device, 0 if given.device == "cuda" else None),
        time.monotonic() + given.seconds,
    )
    print(f"{torch.cuda.get_device_name() if device.index == 0 else 'CPU'}, {CORES} cores, torch {torch.__version__}")
    if device.type != "cuda":
        print("Without a GPU this only tries the script: nothing is recorded, and gloo stands in for NCCL.")
    took = {}

    def check(name):
        (folder := Path(scratch, name)).mkdir()
        return run_and_report(
            name,
            lambda: call_in_subprocess(
                call_by_reference, checks[name], device, folder, timeout=deadline - time.monotonic()
            ),
            deadline,
        )

    def timing(model, trainer):
        place = given, Path(scratch, "out"), source, model, trainer
        seconds, more = (
            time_yolobatch(*place) if trainer in YOLOBATCH_VARIANTS else time_peer(*place, deadline - time.monotonic())
        )
        took[model, trainer] = later = statistics.median(seconds[1:])
        if trainer in PEERS and (model, "ours") in took:
            more = f", {later / took[model, 'ours']:.2f}x ours"
        return f"{later:.2f} s an epoch with validation (all: {' '.join(f'{each:.2f}' for each in seconds)}){more}"

    with tempfile.TemporaryDirectory() as scratch:
        source = write_photo_dataset(Path(scratch, "source"), given.images, grain=4.5)["voc"] if given.timings else None
        with ThreadPoolExecutor(max(1, CORES // 2)) as side_by_side:
            passed = list(side_by_side.map(check, given.checks))
        parts = {"steps": partial(run_steps, given)} if given.steps else {}
        parts |= {name: partial(timing, *name.split(":")) for name in given.timings}
        if given.data and given.weights:
            parts |= list_runs(given, RealRuns(given, Path(scratch)))
        passed += [run_and_report(name, part, deadline) for name, part in parts.items()]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
