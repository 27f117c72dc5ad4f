"""Anchor fitting beside YOLOv5's `kmean_anchors`, and beside a per-box loop like the tutorials'.

python -m tests.benchmarks.anchors_speed
"""

import statistics
import tempfile
import time
from types import SimpleNamespace

import numpy as np

from tests.benchmarks.generated import generate_box_sizes
from tests.classic import call_with_upstream
from tests.harness import get_shared_path, yolobatch
from yolobatch.data.store.manifest import read_manifest
from yolobatch.models.anchors.iou import fit_anchors_by_iou
from yolobatch.models.anchors.ratio import fit_anchors
from yolobatch.workspace.layout import Workspace


def load_real_box_sizes():
    sets = {}
    for name in ("nuts", "raccoon", "chess", "radar", "fire-8", "bccd"):
        with tempfile.TemporaryDirectory() as out:
            yolobatch("prepare", "--data", get_shared_path(f"data/{name}"), "--out", out).assert_succeeded()
            manifest = read_manifest(Workspace(out, "exp").manifest)
        sets[name] = np.concatenate([manifest.compute_box_sizes(split, 640) for split in ("train", "val", "test")])
    people = np.load(get_shared_path("data/boxes/coco_person.npz"))["wh"].astype(float)
    people = people[(people > 0).all(1)]
    return sets | {
        "COCO people, a sample": np.random.default_rng(0).permutation(people)[:40_000],
        "COCO people": people,
    }


def compute_anchor_fitness(wh, anchors):
    ratio = wh[:, None] / anchors[None]
    best = np.minimum(ratio, 1 / ratio).min(2).max(1)
    return (best * (best > 0.25)).mean()


def compute_ious(wh, anchors):
    common = np.minimum(wh[..., None, :], anchors).prod(-1)
    return common / (wh.prod(-1)[..., None] + anchors.prod(-1) - common)


def time_three_runs(fit):
    """The median seconds, and each run's anchors."""
    seconds, found = [], []
    for seed in range(3):
        started = time.perf_counter()
        found.append(fit(seed))
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds), found


def time_upstream_runs(wh):
    import random

    from yolov5.utils.autoanchor import kmean_anchors

    # Ten boxes to a 640-pixel square image, as its dataset class would hold them.
    rows = np.column_stack([np.zeros((len(wh), 3)), wh / 640])
    labels = np.array_split(rows, max(1, len(rows) // 10))
    dataset = SimpleNamespace(labels=labels, shapes=np.full((len(labels), 2), 640.0))

    def fit(seed):
        random.seed(seed)
        np.random.seed(seed)
        return kmean_anchors(dataset, n=9, img_size=640, thr=4.0, gen=1000, verbose=False)

    return time_three_runs(fit)


def fit_with_python_loop(wh, restarts=10, limit=300):
    rng, found = np.random.default_rng(0), []
    for _ in range(restarts):
        centres, owners = wh[rng.choice(len(wh), 9, replace=False)], None
        for _ in range(limit):
            nearest = np.array([compute_ious(box, centres).argmax() for box in wh])
            if np.array_equal(nearest, owners):
                break
            owners = nearest
            for index in np.unique(owners):
                centres[index] = np.median(wh[owners == index], axis=0)
        found.append(centres)
    return max(found, key=lambda centres: compute_ious(wh, centres).max(1).mean())


def main():
    generated = [
        ("log-normal", 5000),
        ("text lines", 5000),
        ("20 clusters", 5000),
        ("tiny, whole pixels", 40_000),
        ("uniform", 40_000),
    ]
    sets = load_real_box_sizes() | {kind: generate_box_sizes(kind, count) for kind, count in generated}
    print("| Sizes | Boxes | Classic, s | Ours, ms | Ratio | Classic, best fitness of 3 | Ours, worst of 3 |")
    for name, wh in sets.items():
        their_seconds, theirs = call_with_upstream(time_upstream_runs, wh)
        seconds, ours = time_three_runs(lambda seed, wh=wh: fit_anchors(wh, seed=seed))
        best, worst = (
            max(compute_anchor_fitness(wh, found) for found in theirs),
            min(compute_anchor_fitness(wh, found) for found in ours),
        )
        times = f"{their_seconds:.2f} | {seconds * 1000:.0f} | {their_seconds / seconds:.0f}x"
        print(f"| {name} | {len(wh):,} | {times} | {best:.4f} | {worst:.4f} |", flush=True)

    many = generate_box_sizes("log-normal", 10_000_000)
    print(f"\n10 million boxes: {time_three_runs(lambda seed: fit_anchors(many, seed=seed))[0]:.2f} s\n")

    print("| Sizes | Boxes | Loop, s | Ours, ms | Ratio | Loop, mean IoU | Ours, worst of 3 |")
    for name in ("radar", "fire-8", "bccd", "log-normal", "20 clusters"):
        wh, started = sets[name], time.perf_counter()
        theirs = fit_with_python_loop(wh)
        their_seconds = time.perf_counter() - started
        seconds, ours = time_three_runs(lambda seed, wh=wh: fit_anchors_by_iou(wh, seed=seed))
        their_iou, *our_ious = (compute_ious(wh, found).max(1).mean() for found in (theirs, *ours))
        times = f"{their_seconds:.1f} | {seconds * 1000:.0f} | {their_seconds / seconds:.0f}x"
        print(f"| {name} | {len(wh):,} | {times} | {their_iou:.4f} | {min(our_ious):.4f} |", flush=True)


if __name__ == "__main__":
    main()
