"""Error analysis at an IoU of 0.5 and at the confidence threshold that maximizes F1."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from yolobatch.data.store.manifest import ImageRecord
from yolobatch.evaluation.matching import UNMATCHED, build_ground_truth, match_detections
from yolobatch.evaluation.thresholds import CONFIDENCE_LEVELS, PrecisionRecall, find_best_f1_level
from yolobatch.structures.tables import DetectionTable, GroundTruthTable

BACKGROUND = -1
_CURVE_POINTS, _MAX_WORST_IMAGES = 50, 6
_PLOTTED_LEVELS = np.r_[0:9, 9 : len(CONFIDENCE_LEVELS) : 10, -1]


class MatchResult(NamedTuple):
    """The result of matching the detections of a set of images at fixed confidence thresholds."""

    true_positives: DetectionTable
    false_negatives: GroundTruthTable
    false_positives: DetectionTable


def analyze_errors(
    records: list[ImageRecord], chunks: Iterable[DetectionTable], precision_recall: PrecisionRecall
) -> dict[str, Any]:
    """Return metrics, curves, confusion matrix counts and worst images at the threshold that maximizes F1.

    No image may span two `chunks`. Precision and recall are means over the classes that have ground truth.
    """
    levels = np.full(len(precision_recall.f1), find_best_f1_level(precision_recall))
    confusion: Counter[tuple[int, int]] = Counter()
    false_negative_counts, false_positive_scores = np.zeros((2, len(records) + 1))  # by image id
    for true_positives, false_negatives, false_positives in iterate_match_results(
        records, chunks, CONFIDENCE_LEVELS[levels]
    ):
        confusion.update((class_id, class_id) for class_id in true_positives.class_id.tolist())
        confusion.update(_list_confusion_pairs(false_negatives, false_positives))
        np.add.at(false_negative_counts, false_negatives.image_id, 1)
        np.add.at(false_positive_scores, false_positives.image_id, false_positives.score)
    means, per_class = summarize_pr_at_levels(precision_recall, levels)
    plotted = {
        name: np.nanmean(values[:, _PLOTTED_LEVELS], axis=0) for name, values in precision_recall._asdict().items()
    }
    return {
        "confidence": float(CONFIDENCE_LEVELS[levels[0]]),
        **means,
        "per_class": per_class,
        "curves": compute_pr_curves(precision_recall),
        "by_confidence": {
            name: np.column_stack([CONFIDENCE_LEVELS[_PLOTTED_LEVELS], values]).round(3).tolist()
            for name, values in plotted.items()
        },
        "confusion": [
            [true_class, predicted_class, count] for (true_class, predicted_class), count in sorted(confusion.items())
        ],
        "most_missed": describe_images(
            records, chunks, CONFIDENCE_LEVELS[levels], select_worst_images(false_negative_counts)
        ),
        "most_false": describe_images(
            records, chunks, CONFIDENCE_LEVELS[levels], select_worst_images(false_positive_scores)
        ),
    }


def summarize_pr_at_levels(
    precision_recall: PrecisionRecall, levels: np.ndarray
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the mean and per-class precision, recall and F1, at each class's confidence level index in `levels`."""
    selected = {name: values[np.arange(len(levels)), levels] for name, values in precision_recall._asdict().items()}
    rows = [
        {name: None if np.isnan(values[class_id]) else float(values[class_id]) for name, values in selected.items()}
        for class_id in range(len(levels))
    ]
    return {name: float(np.nanmean(values)) for name, values in selected.items()}, rows


def compute_pr_curves(precision_recall: PrecisionRecall) -> list[list[tuple[float, float]]]:
    """Return each class's curve as (recall, interpolated precision) points."""

    def compute_curve(precision: np.ndarray, recall: np.ndarray) -> list[tuple[float, float]]:
        recall_points = np.linspace(0, recall.max(), _CURVE_POINTS).tolist()
        return [
            (round(min_recall, 3), round(float(precision[recall >= min_recall].max()), 3))
            for min_recall in recall_points
        ]

    return list(map(compute_curve, np.nan_to_num(precision_recall.precision), np.nan_to_num(precision_recall.recall)))


def compute_mean_pr_curve(precision_recall: PrecisionRecall) -> list[tuple[float, float]]:
    """Return (recall, interpolated precision) points, averaged over the classes that have ground truth."""

    def compute_point(min_recall: float) -> tuple[float, float]:
        max_precision = np.where(precision_recall.recall >= min_recall, precision_recall.precision, 0).max(1)
        return round(min_recall, 3), round(float(max_precision[precision_recall.recall[:, 0] >= 0].mean()), 3)

    return [
        compute_point(min_recall)
        for min_recall in np.linspace(0, np.nanmax(precision_recall.recall), _CURVE_POINTS).tolist()
    ]


def iterate_match_results(
    records: list[ImageRecord], chunks: Iterable[DetectionTable], thresholds: np.ndarray
) -> Iterator[MatchResult]:
    """Yield the result for each chunk, then one for the images without detections. `thresholds` is per class."""
    boxes, has_detections = build_ground_truth(records), np.zeros(len(records) + 1, bool)
    for chunk in chunks:
        has_detections[chunk.image_id] = True
        yield _classify_detections(chunk, boxes.select_images(chunk.image_id), thresholds)
    yield _classify_detections(
        DetectionTable.concatenate([]), boxes.select_images(np.flatnonzero(~has_detections)), thresholds
    )


def select_worst_images(error_scores: np.ndarray) -> np.ndarray:
    """Return the ids of the images with the highest non-zero `error_scores`, which is indexed by image id."""
    return np.argsort(-error_scores, kind="stable")[: min(_MAX_WORST_IMAGES, np.count_nonzero(error_scores))]


def describe_images(
    records: list[ImageRecord], chunks: Iterable[DetectionTable], thresholds: np.ndarray, image_ids: np.ndarray
) -> list[dict[str, Any]]:
    detections = DetectionTable.concatenate(chunk.select_images(image_ids) for chunk in chunks)
    match_result = _classify_detections(detections, build_ground_truth(records).select_images(image_ids), thresholds)
    return [
        {"name": records[image_id - 1].name, **_serialize_match_result(image_id, match_result)}
        for image_id in image_ids.tolist()
    ]


def _classify_detections(detections: DetectionTable, boxes: GroundTruthTable, thresholds: np.ndarray) -> MatchResult:
    detections = detections[detections.score > thresholds[detections.class_id]]
    matches, unmatched = match_detections(detections, boxes, len(thresholds)), ~boxes.is_crowd
    unmatched[matches[matches >= 0]] = False
    return MatchResult(detections[matches >= 0], boxes[unmatched], detections[matches == UNMATCHED])


def _list_confusion_pairs(
    false_negatives: GroundTruthTable, false_positives: DetectionTable
) -> Iterable[tuple[int, int]]:
    """Yield the (true, predicted) class ids of each error. A false positive on a false negative is one error."""
    matches = match_detections(false_positives, false_negatives, None)
    true_classes = np.append(false_negatives.class_id, BACKGROUND)  # UNMATCHED (-1) indexes the last element
    undetected_classes = np.delete(true_classes[:-1], matches[matches >= 0])
    yield from zip(true_classes[matches].tolist(), false_positives.class_id.tolist(), strict=True)
    yield from ((class_id, BACKGROUND) for class_id in undetected_classes.tolist())


def _serialize_match_result(image_id: int, match_result: MatchResult) -> dict[str, Any]:
    """Return one image's boxes as lists of class id, xyxy and, for a detection, the score."""

    def list_detections(detections: DetectionTable) -> list[list[float]]:
        detections = detections[detections.image_id == image_id]
        detections = detections[np.argsort(-detections.score, kind="stable")]
        return np.column_stack([detections.class_id, detections.xyxy, detections.score]).tolist()

    false_negatives = match_result.false_negatives[match_result.false_negatives.image_id == image_id]
    return {
        "found": list_detections(match_result.true_positives),
        "missed": np.column_stack([false_negatives.class_id, false_negatives.xyxy]).tolist(),
        "false": list_detections(match_result.false_positives),
    }
