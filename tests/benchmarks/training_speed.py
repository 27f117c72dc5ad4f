"""Time to a good model, beside the classic trainer and ultralytics. About 35 minutes on two cores.

python -m tests.benchmarks.training_speed [FOLDER] [PART...]     Runs that FOLDER holds are not repeated.

The parts are `free`, `epoch` and the names of sets. Every time is that of a whole command, and ours includes
preparing the dataset. Every score is that of `yolobatch evaluate` on the trainer's best weights.
"""

import csv
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tests.benchmarks.peers import train_ultralytics, train_upstream_yolov5
from tests.benchmarks.recipe import build_data_options
from tests.classic import call_in_subprocess, call_with_upstream
from tests.harness import COMMAND, get_shared_path, read_json
from yolobatch.runtime.resource_limits import count_usable_cores

SETS, BATCH = ("bccd", "aquarium", "tail"), 16
UPSTREAM_EPOCHS, EPOCH_BUDGETS = 100, (4, 6, 9, 13, 20, 30)
ULTRALYTICS_EPOCHS = 10


def run_command(*arguments):
    subprocess.run([*COMMAND, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


class TrainingRuns:
    def __init__(self, folder, name, size=None):
        self.folder, self.weights = folder / (f"{name}-{size}" if size else name), get_shared_path("weights/yolov5n.pt")
        self.data, usual_size = build_data_options(name, folder)
        self.size = size or usual_size
        self.prepared = self.folder / "prepared"
        run_command("prepare", *self.data, "--out", self.prepared)

    def classic(self, epochs):
        def train(out):
            arguments = self.prepared / "dataset/data.yaml", self.weights, out, self.size, BATCH, epochs
            return call_with_upstream(train_upstream_yolov5, *arguments), out / "exp/weights/best.pt"

        return self._once(f"classic-{epochs}", train)

    def ultralytics(self, epochs):
        """yolov5nu, from the body of the classic weights."""

        def train(out):
            options = {"imgsz": self.size, "batch": BATCH, "epochs": epochs, "device": "cpu", "cache": "ram"}
            arguments = start, self.prepared / "dataset/data.yaml", out, options, count_usable_cores(None)
            return call_in_subprocess(train_ultralytics, *arguments), out / "train/weights/best.pt"

        start = call_in_subprocess(_save_with_upstream_backbone, self.weights, self.folder / "yolov5nu.pt")
        return self._once(f"ultralytics-{epochs}", train)

    def ours(self, epochs, *extra):
        def train(out):
            options = ["--weights", self.weights, "--img-size", self.size, "--batch-size", BATCH, "--device", "cpu"]
            run_command("train", *self.data, "--out", out, *options, "--epochs", epochs, *extra)
            rows = csv.DictReader((out / "runs/exp/results.csv").read_text().splitlines())
            return [float(row["seconds"]) for row in rows], out / "runs/exp/weights/best.safetensors"

        return self._once("-".join(map(str, ["ours", epochs, *extra])), train)

    def _once(self, name, train):
        out, kept = self.folder / name, self.folder / f"{name}.json"
        if not kept.exists():
            shutil.rmtree(out, ignore_errors=True)
            started = time.perf_counter()
            epoch_seconds, weights = train(out)
            found = {"seconds": time.perf_counter() - started, "epoch": statistics.mean(epoch_seconds[1:])}
            run_command(
                "evaluate", "--out", self.prepared, "--name", name, "--weights", weights, "--img-size", self.size
            )
            found["map"] = read_json(self.prepared / f"runs/{name}/metrics.json")["map50_95"]
            kept.write_text(json.dumps(found))
        return read_json(kept)


def _save_with_upstream_backbone(classic, file):
    import torch
    from ultralytics import YOLO

    from yolobatch.models.weights.files import parse_weights

    model, tensors = YOLO("yolov5n.yaml"), parse_weights(classic.read_bytes(), "").tensors
    body = {name: torch.from_numpy(array) for name, array in tensors.items() if not name.startswith("model.24.")}
    assert not model.model.load_state_dict(body, strict=False).unexpected_keys
    torch.save({"model": model.model, "train_args": {}}, file)
    return str(file)


def print_row(label, run, peer):
    times = f"{run['seconds']:.0f} s | {peer['seconds'] / run['seconds']:.1f}x | {run['epoch']:.2f} s"
    print(f"| {label} | {times} | {run['map']:.3f} |", flush=True)


def measure_time_to_map(runs, name):
    """The fewest epochs of the ladder that reach the classic trainer's score."""
    peer = runs.classic(UPSTREAM_EPOCHS)
    print_row(f"{name} | classic | {UPSTREAM_EPOCHS}", peer, peer)
    for epochs in EPOCH_BUDGETS:
        print_row(f"{name} | ours | {epochs}", ours := runs.ours(epochs), peer)
        if ours["map"] >= peer["map"]:
            break


def compare_anchor_free(runs):
    """We take as many epochs as fit into the time of ultralytics, going by a short run."""
    peer, short = runs.ultralytics(ULTRALYTICS_EPOCHS), runs.ours(2, "--cfg", "yolov5nu")
    epochs = 2 + int(0.9 * (peer["seconds"] - short["seconds"]) / short["epoch"])
    print_row(f"aquarium | ultralytics | {ULTRALYTICS_EPOCHS}", peer, peer)
    print_row(f"aquarium | ours | {epochs}", runs.ours(epochs, "--cfg", "yolov5nu"), peer)


def epoch(folder):
    """At the sizes that users train at, where the network's share of a step is larger than in the ladder."""
    for size in (320, 640):
        runs = TrainingRuns(folder, "bccd", size)
        peer, ours = runs.classic(3)["epoch"], runs.ours(3)["epoch"]
        print(f"| bccd at {size} px, an epoch | {peer:.1f} s | {ours:.1f} s | {peer / ours:.1f}x |", flush=True)


def main():
    folder = Path(sys.argv[1] if sys.argv[1:] else "out/training-speed").resolve()
    for part in sys.argv[2:] or [*SETS, "free", "epoch"]:
        if part == "epoch":
            epoch(folder)
        elif part == "free":
            compare_anchor_free(TrainingRuns(folder, "aquarium"))
        else:
            measure_time_to_map(TrainingRuns(folder, part), part)


if __name__ == "__main__":
    main()
