"""python -m tests.benchmarks.label_mistakes FOLDER [SET ...]: how well `review` and cleanlab find planted mistakes.

One box is changed in 8% of the images, by each of the four kinds in turn, before three folds are trained. Both tools
rank the images from the same held-out predictions. cleanlab is also given the thresholds that suit it best on each
set, chosen with the answers in hand. FOLDER keeps the trainings, so the same command continues. It needs cleanlab.
"""

import itertools
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
from cleanlab.object_detection import rank
from sklearn.metrics import average_precision_score

from tests.benchmarks.glyphs import write_glyph_dataset
from tests.formats import format_voc_xml
from tests.harness import COMMAND, get_shared_path, read_json
from tests.labelling.mistakes import KINDS, inject_label_errors
from yolobatch.data.store.catalog import find_latest_dataset
from yolobatch.workspace.layout import Workspace

ERROR_FRACTION = 0.08
SETS = {  # the source, the image size and the epochs
    "bccd": (lambda _: get_shared_path("data/bccd/BCCD"), 224, 12),
    "aquarium": (lambda _: get_shared_path("data/aquarium"), 224, 30),
    "glyphs": (lambda folder: write_glyph_dataset(folder / "drawn", classes=8, train=500, val=0), 160, 16),
}


def yolobatch(*arguments):
    subprocess.run([*COMMAND, *map(str, arguments)], check=True, stdout=sys.stderr)


def write_corrupted_copy(source, folder, share):
    """Writes the images with mistaken labels and without a split. Returns the kind of mistake by image."""
    yolobatch("prepare", "--data", source, "--out", folder / "original")
    dataset = find_latest_dataset(Workspace(str(folder / "original"), "exp"))
    manifest = dataset.load_manifest()
    labels = {
        record.name: [
            (manifest.classes[instance.class_id], *instance.xyxy) for instance in record.instances.drop_ignored()
        ]
        for record in manifest.image_records
    }
    sizes = {entry.name: (entry.width, entry.height) for entry in manifest.image_records}
    planted = inject_label_errors(labels, sizes, manifest.classes, share, random.Random(0))
    if not (copy := folder / "source").exists():
        (partial := folder / "partial").mkdir(exist_ok=True)
        for entry in manifest.image_records:
            (partial / entry.name).write_bytes(dataset.try_read_image(entry))
            (partial / entry.name).with_suffix(".xml").write_text(format_voc_xml(labels[entry.name], sizes[entry.name]))
        partial.rename(copy)
    return {name: kind for name, (kind, _) in planted.items()}


def compute_cleanlab_scores(folds):
    """The images' names; their label quality by default; and that for each pair of thresholds."""
    truth = read_json(folds / "ground_truth.json")
    rows = {image["id"]: ([], [[] for _ in truth["categories"]]) for image in truth["images"]}
    for box in truth["annotations"]:
        x, y, width, height = box["bbox"]
        rows[box["image_id"]][0].append((x, y, x + width, y + height, box["category_id"]))
    for box in read_json(folds / "detections.json"):
        x, y, width, height = box["bbox"]
        if box["score"] > 0.05:  # under every threshold that is tried
            rows[box["image_id"]][1][box["category_id"]].append((x, y, x + width, y + height, box["score"]))
    labels, predictions = [], []
    for true, found in rows.values():
        true = np.array(true, np.float32).reshape(-1, 5)
        labels.append({"bboxes": true[:, :4], "labels": true[:, 4].astype(int)})
        predictions.append(by_class := np.empty(len(found), object))
        for class_id, boxes in enumerate(found):
            by_class[class_id] = np.array(boxes, np.float32).reshape(-1, 5)

    given, pooled = {"auxiliary_inputs": rank._get_valid_inputs_for_compute_scores(0.9, labels, predictions)}, {}
    for least in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95):
        overlooked = rank.compute_overlooked_box_scores(high_probability_threshold=least, **given)
        swapped = rank.compute_swap_box_scores(high_probability_threshold=least, **given)
        located = rank.compute_badloc_box_scores(low_probability_threshold=least, **given)
        pooled[least] = [rank.pool_box_scores_per_image(scores) for scores in (overlooked, swapped, located)]
    # It ranks by the geometric mean of the three.
    tuned = [pooled[high][0] * pooled[high][1] * pooled[low][2] for high, low in itertools.product(pooled, repeat=2)]
    default = rank.get_label_quality_scores(labels, predictions, verbose=False)
    return [image["file_name"] for image in truth["images"]], default, tuned


def measure_dataset(name, folder):
    """`bccd-unchanged` plants nothing; its review.html is for looking at."""
    source, img_size, epochs = SETS[name.removesuffix("-unchanged")]
    folder.mkdir(parents=True, exist_ok=True)
    planted, run = (
        write_corrupted_copy(source(folder), folder, ERROR_FRACTION * (name in SETS)),
        folder / "out/runs/exp",
    )
    training = [
        "--weights",
        get_shared_path("weights/yolov5n.pt"),
        "--img-size",
        img_size,
        "--epochs",
        epochs,
        "--notest",
    ]
    yolobatch("crossval", "--data", folder / "source", "--out", folder / "out", *training, "--folds", 3, "--cores", 1)
    yolobatch("review", "--out", folder / "out")
    if not planted:
        return f"{name}: see {run / 'review.html'}"
    names, default, tuned = compute_cleanlab_scores(run / "folds")
    worst = {suspect["image"]: suspect for suspect in reversed(read_json(run / "review.json")["suspects"])}
    ours = np.array([worst[image]["score"] if image in worst else 0 for image in names])
    kinds = np.array([planted.get(image, "") for image in names])
    map50 = read_json(run / "crossval.json")["map50"]
    by_kind = ((kind, np.isin(kinds, (kind, ""))) for kind in KINDS)
    return (
        f"{name}: {len(planted)} mistakes in {len(names)} images, mAP50 {map50:.2f}. "
        f"Average precision {average_precision_score(kinds != '', ours):.2f}; "
        f"cleanlab {average_precision_score(kinds != '', -default):.2f}, "
        f"tuned {max(average_precision_score(kinds != '', -scores) for scores in tuned):.2f}. Ours by kind: "
        + ", ".join(f"{kind} {average_precision_score(kinds[rows] != '', ours[rows]):.2f}" for kind, rows in by_kind)
    )


if __name__ == "__main__":
    for chosen in sys.argv[2:] or [*SETS, "bccd-unchanged"]:
        print(measure_dataset(chosen, Path(sys.argv[1]).resolve() / chosen), flush=True)
