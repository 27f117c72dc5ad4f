"""Precision and recall at an IoU of 0.5 by confidence. As in `predict`, a score must exceed the threshold."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from yolobatch.data.store.manifest import ImageRecord
from yolobatch.evaluation.matching import UNMATCHED, build_ground_truth, match_detections
from yolobatch.structures.tables import DetectionTable

CONFIDENCE_LEVELS = np.arange(1, 1000) / 1000


class PrecisionRecall(NamedTuple):
    """Arrays of the same shape, with NaN for a class that has no ground truth."""

    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray


def compute_precision_recall(
    true_positives: np.ndarray, false_positives: np.ndarray, box_counts: np.ndarray
) -> PrecisionRecall:
    precision, recall = true_positives / (true_positives + false_positives).clip(1), true_positives / box_counts.clip(1)
    f1 = 2 * precision * recall / (precision + recall).clip(1e-9)
    return PrecisionRecall(*(np.where(box_counts > 0, values, np.nan) for values in (precision, recall, f1)))


def compute_pr_by_level(
    records: list[ImageRecord], chunks: Iterable[DetectionTable], class_count: int
) -> PrecisionRecall:
    """Return arrays of shape (classes, confidence levels). No image may span two `chunks`."""
    boxes = build_ground_truth(records)
    box_counts = np.bincount(boxes.class_id[~boxes.is_crowd], minlength=class_count)
    true_positives, false_positives = np.zeros((2, class_count, len(CONFIDENCE_LEVELS) + 1))
    for chunk in chunks:
        matches = match_detections(chunk, boxes.select_images(chunk.image_id), class_count)
        for counts, detections in (
            (true_positives, chunk[matches >= 0]),
            (false_positives, chunk[matches == UNMATCHED]),
        ):
            np.add.at(counts, (detections.class_id, CONFIDENCE_LEVELS.searchsorted(detections.score)), 1)
    true_positives, false_positives = (
        counts[:, ::-1].cumsum(1)[:, ::-1][:, 1:] for counts in (true_positives, false_positives)
    )  # above each level
    return compute_precision_recall(true_positives, false_positives, box_counts[:, None])


def find_best_f1_level(precision_recall: PrecisionRecall) -> int:
    """Return the index of the confidence level with the highest mean F1; the middle one in a tie."""
    f1 = np.nanmean(precision_recall.f1, axis=0)
    tied = np.flatnonzero(f1 == f1.max())
    return int(tied[len(tied) // 2])


def select_class_levels(
    precision_recall: PrecisionRecall, min_recall: float | None, min_precision: float | None
) -> np.ndarray:
    """Return, per class, the index of the level that meets the target and maximizes the other metric.

    If no level meets the target, the closest is selected. A class without ground truth gets the best-F1 level.
    """
    target_metric, other_metric = (
        (precision_recall.recall, precision_recall.precision)
        if min_recall
        else (precision_recall.precision, precision_recall.recall)
    )
    levels = np.full(len(target_metric), find_best_f1_level(precision_recall))
    for class_id in np.flatnonzero(target_metric[:, 0] >= 0):
        clipped_metric = target_metric[class_id].clip(max=min_recall or min_precision)
        order = np.lexsort((target_metric[class_id], other_metric[class_id], clipped_metric))
        keys = np.stack([target_metric[class_id], other_metric[class_id]])
        tied = np.flatnonzero((keys == keys[:, order[-1:]]).all(0))
        levels[class_id] = tied[len(tied) // 2]
    return levels
