"""What the choice of anchors does for mAP50-95, over three seeds, and one seed of the classic recipe.

It takes about a quarter of an hour on two cores.

python -m tests.benchmarks.anchors_map [FOLDER]     Finished runs in FOLDER are not repeated.
"""

import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.benchmarks.generated import write_thin_objects
from tests.harness import COMMAND, get_shared_path, read_json
from yolobatch.runtime.resource_limits import count_usable_cores

CHOICES, SEEDS = ("default", "fitted", "auto"), range(3)


def run_command(name, *arguments):
    subprocess.run([*COMMAND, name, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def main():
    folder = Path(sys.argv[1] if sys.argv[1:] else "out/anchors-map")
    # The source, the share for validation if it has no split, the image size and the epochs.
    sets = {
        "BCCD": (get_shared_path("data/bccd"), 0.1, 320, 10),
        "radar": (get_shared_path("data/radar"), 0.3, 320, 50),
        "thin": (
            folder / "source" if (folder / "source").exists() else write_thin_objects(folder / "source"),
            0.25,
            256,
            15,
        ),
    }

    def options(name, choice, seed):
        _, _, img_size, epochs = sets[name]
        place = [
            "--out",
            folder / name,
            "--name",
            f"{choice}-{seed}",
            "--weights",
            get_shared_path("weights/yolov5n.pt"),
        ]
        how = ["--recipe", choice] if choice == "classic" else ["--anchors", choice]
        return [*place, "--img-size", img_size, *how, "--epochs", epochs, "--seed", seed]

    def score(run):
        run_command("train", *options(*run), "--notest", "--device", "cpu", "--cores", 1)
        name, choice, seed = run
        return float((folder / name / f"runs/{choice}-{seed}/results.csv").read_text().rsplit(",", 2)[1])

    # Training is exact on a CPU, so choices that give one model.yaml share their runs.
    same_as = {}
    for name, (source, val_fraction, img_size, _) in sets.items():
        run_command("prepare", "--data", source, "--out", folder / name, "--val-fraction", val_fraction)
        subprocess.run(
            [sys.executable, "-m", "yolobatch.jobs.pack", f"--out={folder / name}", f"--img-size={img_size}"],
            check=True,
        )
        models = {}
        for choice in CHOICES:
            run_command("anchors", *options(name, choice, 0)[: -6 if choice == "classic" else -4])
            same_as[name, choice] = models.setdefault(
                (folder / name / f"runs/{choice}-0/model.yaml").read_text(), choice
            )
    runs = [(name, choice, seed) for seed in SEEDS for (name, choice), same in same_as.items() if same == choice]
    runs += [(name, "classic", 0) for name in sets]
    with ThreadPoolExecutor(count_usable_cores(None)) as pool:
        scores = dict(zip(runs, pool.map(score, runs), strict=True))

    print(f"| Set | Own anchors: fitness, recall | {' | '.join(CHOICES)} | auto, classic recipe |")
    for name in sets:
        own, cells = read_json(folder / name / "runs/auto-0/anchors.json")["default"], []
        for choice in CHOICES:
            found = [scores[name, same_as[name, choice], seed] for seed in SEEDS]
            cells.append(f"{statistics.mean(found):.3f} ({min(found):.3f}-{max(found):.3f})")
        cells.append(f"{scores[name, 'classic', 0]:.3f}")
        print(f"| {name} | {own['fitness']:.2f}, {own['best_possible_recall']:.2f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
