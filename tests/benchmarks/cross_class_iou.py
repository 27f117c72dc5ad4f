"""What the cross-class IoU threshold removes: `python -m tests.benchmarks.cross_class_iou OUT [OUT ...]`.

Each OUT holds a trained run `exp`. Prints the ground-truth boxes that overlap one of another class by more than each
threshold, and the true and false positives that `predict` gives on the val split.
"""

import sys

import numpy as np

import yolobatch
from yolobatch.data.store.catalog import find_latest_dataset
from yolobatch.evaluation.matching import UNMATCHED, build_ground_truth, match_detections
from yolobatch.inference import nms
from yolobatch.labelling.features import find_overlaps
from yolobatch.structures.tables import DetectionTable
from yolobatch.workspace.layout import Workspace

THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9, 1)


def print_counts(out):
    dataset, model = find_latest_dataset(Workspace(out, "exp")), yolobatch.load(f"{out}/runs/exp", precision="fp32")
    manifest = dataset.load_manifest()
    pairs = find_overlaps(boxes := build_ground_truth(manifest.image_records), boxes)
    pairs = pairs.take((pairs.first < pairs.second) & (boxes.class_id[pairs.first] != boxes.class_id[pairs.second]))
    images, ground_truth = (
        list(map(dataset.try_read_image, manifest.select_split("val"))),
        build_ground_truth(manifest.select_split("val")),
    )

    def count_positives(multi_label):
        by_image = enumerate(model(images, multi_label=multi_label), 1)
        table = DetectionTable.concatenate(detections.to_table(image_id) for image_id, detections in by_image)
        matches = match_detections(table, ground_truth, len(manifest.classes))
        return f"{np.sum(matches >= 0)} true and {np.sum(matches == UNMATCHED)} false positives"

    print(f"{out}: {len(boxes)} boxes\n  multi-label: {count_positives(True)}")
    for threshold in THRESHOLDS:
        nms.CROSS_CLASS_IOU = threshold
        overlap_count = len(np.unique(pairs.second[pairs.iou > threshold]))
        print(f"  IoU {threshold}: {overlap_count} boxes overlap; {count_positives(False)}")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print_counts(argument)
