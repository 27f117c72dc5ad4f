"""Peak resident memory where the input is large and the job's need is not. About 5 minutes on two cores.

python -m tests.benchmarks.memory [scoring] [predict] [classes]

Each case is a whole command on the CPU. The peak is that of its largest process. Fails if one takes 2 GB, or if
training with 1,000 classes is under a third as fast as with 10.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import simplejpeg

from tests.harness import COMMAND, get_shared_path
from yolobatch.models.weights.files import parse_weights

LIMIT_MB, MIN_SPEED_RATIO = 2000, 1 / 3


def measure_command(*arguments):
    """The command's seconds and peak megabytes."""
    started = time.perf_counter()
    process = subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - started, usage.ru_maxrss >> 10


def write_noise_dataset(folder, images, boxes, classes, seed=0):
    """A YOLO dataset of 64 px images with random boxes."""
    rng = np.random.default_rng(seed)
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True)
    (folder / "classes.txt").write_text("".join(f"c{class_id}\n" for class_id in range(classes)))
    for number in range(images):
        pixels = rng.integers(0, 255, (64, 64, 3), np.uint8)
        (folder / f"images/{number:06d}.jpg").write_bytes(simplejpeg.encode_jpeg(pixels, 70))
        centres, sizes = rng.uniform(0.15, 0.85, (boxes, 2)), rng.uniform(0.08, 0.28, (boxes, 2))
        rows = np.column_stack([rng.integers(0, classes, boxes), centres, sizes])
        (folder / f"labels/{number:06d}.txt").write_text("%d %.4f %.4f %.4f %.4f\n" * boxes % tuple(rows.ravel()))
    return folder


def measure_training(source, out, epochs):
    options = [
        "--weights",
        get_shared_path("weights/yolov5n.pt"),
        "--img-size",
        64,
        "--epochs",
        epochs,
        "--device",
        "cpu",
    ]
    return measure_command("train", "--data", source, "--out", out, *options, "--memory-mb", LIMIT_MB)


def scoring(folder):
    """With its objectness raised, the model gives every image the full 300 detections: 9 million in all."""
    source, out = write_noise_dataset(folder / "source", 32, 5, 5), folder / "out"
    measure_training(source, folder / "model", 1)
    write_noise_dataset(folder / "large/val", 30_000, 5, 5, seed=1)
    source.rename(folder / "large/train")
    measure_command("prepare", "--data", folder / "large", "--out", out)
    trained = parse_weights((folder / "model/runs/exp/weights/best.safetensors").read_bytes(), "best.safetensors")
    for level in range(3):
        trained.tensors[f"model.24.m.{level}.bias"].reshape(3, -1)[:, 4] += 6
    (weights := folder / "eager.safetensors").write_bytes(trained.to_bytes())
    seconds, peak = measure_command("evaluate", "--out", out, "--weights", weights, "--device", "cpu")
    assert json.loads((out / "runs/exp/metrics.json").read_bytes())["images"] == 30_000
    written = (out / "runs/exp/detections.json").stat().st_size >> 20
    return report_case("evaluate, 30,000 images", seconds, peak, f"detections.json has {written} MB")


def predict(folder):
    (source := folder / "source").mkdir()
    (source / "0.jpg").write_bytes(simplejpeg.encode_jpeg(np.full((6000, 6000, 3), 90, np.uint8), 60))
    for number in range(1, 25):
        (source / f"{number}.jpg").hardlink_to(source / "0.jpg")
    options = [
        "--weights",
        get_shared_path("weights/yolov5n.pt"),
        "--img-size",
        128,
        "--device",
        "cpu",
        "--memory-mb",
        1500,
    ]
    return report_case(
        "predict, 25 images of 36 megapixels",
        *measure_command("predict", "--source", source, "--out", folder / "out", *options),
    )


def classes(folder):
    speeds, within = {}, True
    for count in (10, 1000):
        seconds, peak = measure_training(
            write_noise_dataset(folder / f"source{count}", 72, 100, count), folder / f"out{count}", 3
        )
        rows = csv.DictReader((folder / f"out{count}/runs/exp/results.csv").read_text().splitlines())
        speeds[count] = max(float(row["images_per_second"]) for row in rows)
        within &= report_case(
            f"train, 100 boxes an image, {count:,} classes", seconds, peak, f"{speeds[count]:.0f} images/s"
        )
    return within and speeds[1000] >= MIN_SPEED_RATIO * speeds[10]


def report_case(case, seconds, peak_mb, note=""):
    print(f"| {case} | {peak_mb:,} MB | {seconds:.0f} s | {note} |", flush=True)
    return peak_mb < LIMIT_MB


def main():
    cases, missed = {case.__name__: case for case in (scoring, predict, classes)}, []
    print("| Case | Peak | Time | |\n|---|---|---|---|")
    for name in sys.argv[1:] or cases:
        with tempfile.TemporaryDirectory() as scratch:
            if not cases[name](Path(scratch)):
                missed.append(name)
    sys.exit(f"Over the limit: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
