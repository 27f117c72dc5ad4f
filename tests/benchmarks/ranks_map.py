"""Do four ranks at the default batch size score as one does? python -m tests.benchmarks.ranks_map"""

import argparse
import csv
import statistics
import subprocess
import tempfile
from pathlib import Path

from tests.harness import COMMAND, ROOT


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared")
    parser.add_argument("--sets", nargs="+", default=["bccd", "aquarium"])
    for name, default in {"--device": "cpu", "--img-size": "320", "--epochs": "15"}.items():
        parser.add_argument(name, default=default)
    given = parser.parse_args()
    print("| Set | Ranks | The last epoch's mAP50-95: mean, and each seed's |")
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.sets:
            options = ["--data", given.shared / "data" / name, "--out", Path(scratch, name), "--notest", "--nosave"]
            options += ["--weights", given.shared / "weights/yolov5n.pt", "--val-fraction", "0.25"]
            options += ["--device", given.device, "--img-size", given.img_size, "--epochs", given.epochs]
            for ranks in "14":
                scores = []
                for seed in "012":
                    subprocess.check_output(
                        [*COMMAND, "train", *options, "--gpus", ranks, "--seed", seed, "--name", ranks + seed]
                    )
                    results = Path(scratch, name, f"runs/{ranks}{seed}/results.csv").read_text().splitlines()
                    scores.append(float(list(csv.DictReader(results))[-1]["map50_95"]))
                each = ", ".join(f"{score:.3f}" for score in scores)
                print(f"| {name} | {ranks} | {statistics.mean(scores):.3f} ({each}) |", flush=True)


if __name__ == "__main__":
    main()
