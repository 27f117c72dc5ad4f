"""95% confidence intervals from a bootstrap over groups of images."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from yolobatch.data.store.manifest import ImageRecord
from yolobatch.evaluation.coco import SIZE_NAMES, BlockCounts, CocoEvaluator, Matches
from yolobatch.evaluation.error_analysis import iterate_match_results
from yolobatch.evaluation.matching import build_ground_truth
from yolobatch.evaluation.thresholds import compute_precision_recall
from yolobatch.structures.tables import BoxTable, DetectionTable

RESAMPLES = 500
MAX_BLOCKS = 128  # more groups are pooled at random, which preserves the variance and bounds the cost
MIN_GROUPS, MAX_INTERVAL_WIDTH = 30, 0.06  # for a split to distinguish models; the width is that of mAP50-95's interval
# Interpolated precision is biased upward on small samples. In simulations, resampling adds about half that bias again.
_AP_BIAS_PER_GAIN = 2
_MIN_BLOCKS = 3  # with fewer blocks, an interval spans the metric's full range
_MAP_METRICS = ("map50", "map50_95")
_SIZE_RANGES = ((0, 32**2), (32**2, 96**2), (96**2, np.inf))  # COCO's, for SIZE_NAMES; bounds are inclusive
_UNOBSERVED_GAP = 0.5  # the AP by which either of two models may lead on image types absent from the sample


class _Support(NamedTuple):
    """The independent sample size behind a metric, per class. The last element is for all classes together."""

    block_counts: np.ndarray
    effective_group_counts: np.ndarray  # Kish's effective sample size: near 1 if one group has most of the boxes

    def get_unobserved_fractions(self) -> np.ndarray:
        """Return the rule-of-three bound: an image type of this frequency is absent from 5% of such samples."""
        return 3 / np.maximum(self.effective_group_counts, 3)


class Bootstrap:
    """A deterministic bootstrap: the same images get the same resamples, so two models' replicates are paired."""

    def __init__(self, records: list[ImageRecord], class_count: int, groups: dict[str, int]) -> None:
        group_indices: dict[int | str, int] = {}
        image_groups = [
            group_indices.setdefault(groups.get(record.name, record.name), len(group_indices)) for record in records
        ]
        self.group_count, rng = len(group_indices), np.random.default_rng(0)
        block_count = min(self.group_count, MAX_BLOCKS)
        self._block_ids = np.append(0, rng.permutation(self.group_count)[image_groups] % block_count)  # by image id
        self._group_ids = np.append(0, image_groups)
        self._resample_weights = rng.multinomial(block_count, np.full(block_count, 1 / block_count), RESAMPLES).astype(
            np.float32
        )
        self._resample_weights[0] = 1  # the original sample, against which the resamples estimate the bias
        self._image_records, self._class_count = records, class_count
        boxes = build_ground_truth(records)
        boxes = boxes[~boxes.is_crowd]
        self._box_counts, self._support = self._count_by_block_and_class(boxes), self._measure_support(boxes)
        by_size = (boxes[(boxes.area >= low) & (boxes.area <= high)] for low, high in _SIZE_RANGES)
        self._support_by_size = list(map(self._measure_support, by_size))

    def compute_ap_replicates(
        self, evaluator: CocoEvaluator, matches: Matches, chunks: Iterable[DetectionTable], by_size: bool = True
    ) -> np.ndarray:
        """Return AP replicates with shape (area ranges, 2, classes, RESAMPLES); NaN where there is no ground truth.

        Axis 1 holds mAP50 and mAP50-95.
        """
        area_count = 1 + len(SIZE_NAMES) if by_size else 1
        result = np.full((area_count, len(_MAP_METRICS), self._class_count, RESAMPLES), np.nan)
        for block_counts in evaluator.count_by_block(matches, chunks, self._block_ids, area_count):
            by_iou = self._compute_resampled_ap(block_counts)
            result[block_counts.area, :, block_counts.class_id] = by_iou[0], by_iou.mean(0)
        return result

    def _compute_resampled_ap(self, block_counts: BlockCounts) -> np.ndarray:
        """Return COCO's 101-point interpolated AP with shape (IoU thresholds, RESAMPLES)."""
        box_counts = self._resample_weights @ block_counts.box_counts
        has_true_positives = block_counts.true_positives.any((1, 2))  # only these rank bins add to the area
        counts = np.stack(
            [block_counts.true_positives, block_counts.true_positives + block_counts.false_positives]
        ).cumsum(1)[:, has_true_positives]
        true_positives, detection_counts = (
            counts.reshape(-1, len(block_counts.box_counts)) @ self._resample_weights.T
        ).reshape(*counts.shape[:3], RESAMPLES)
        precision = true_positives / np.maximum(detection_counts, 1)
        for bin_index in range(len(precision) - 2, -1, -1):  # interpolate the precision
            np.maximum(precision[bin_index], precision[bin_index + 1], out=precision[bin_index])
        recall_points = np.floor(true_positives * (100 / np.maximum(box_counts, 1)) + 1e-4) + 1
        area = (precision * np.diff(recall_points, axis=0, prepend=np.float32(0))).sum(0) / 101
        return np.where(box_counts > 0, area, np.nan)

    def add_map_intervals(self, scores: dict[str, Any], replicates: np.ndarray) -> None:
        """Add a confidence interval to each mAP in `scores`, the result of `CocoEvaluator.summarize_ap`."""
        for name, values in zip(_MAP_METRICS, replicates[0], strict=True):
            _add_intervals(name, scores, list(scores["per_class"].values()), values, self._support)
        by_size = zip(scores["per_size"].values(), replicates[1:], self._support_by_size, strict=False)
        for row, size_replicates, support in by_size:
            for name, values in zip(_MAP_METRICS, size_replicates, strict=True):
                _add_intervals(name, row, [], values, support)

    def add_pr_intervals(
        self,
        means: dict[str, Any],
        rows: list[dict[str, Any]],
        chunks: Iterable[DetectionTable],
        thresholds: np.ndarray,
    ) -> None:
        """Add confidence intervals for precision, recall and F1 at `thresholds` to `means` and the per-class `rows`."""
        true_positives, false_positives = np.zeros((2, *self._box_counts.shape))
        detections = list[DetectionTable]()
        for match_result in iterate_match_results(self._image_records, chunks, thresholds):
            true_positives += self._count_by_block_and_class(match_result.true_positives)
            false_positives += self._count_by_block_and_class(match_result.false_positives)
            detections += match_result.true_positives, match_result.false_positives
        precision_recall = compute_precision_recall(
            *((self._resample_weights @ counts).T for counts in (true_positives, false_positives, self._box_counts))
        )
        for name, values in precision_recall._asdict().items():  # precision's denominator is the detection count
            support = (
                self._measure_support(DetectionTable.concatenate(detections)) if name == "precision" else self._support
            )
            _add_intervals(name, means, rows, values, support)

    def compute_paired_interval(
        self, estimate: float, replicates: np.ndarray, class_id: int | None = None
    ) -> list[float]:
        """Return the confidence interval of a difference between two models.

        `replicates` holds the paired differences, with shape (classes, RESAMPLES).
        """
        low, high = _compute_deviations(replicates, class_id, self._support, _AP_BIAS_PER_GAIN)
        margin = _compute_min_margin(np.abs(replicates[:, 0]) + _UNOBSERVED_GAP, class_id, self._support)
        return [max(-1.0, estimate + min(low, -margin)), min(1.0, estimate + max(high, margin))]

    def is_too_small(self, map50_95_interval: list[float]) -> bool:
        return self.group_count < MIN_GROUPS or map50_95_interval[1] - map50_95_interval[0] > MAX_INTERVAL_WIDTH

    def _measure_support(self, table: BoxTable) -> _Support:
        """Return the sample sizes for a metric that is computed from the boxes or detections in `table`."""
        columns = self._class_count + 1
        group_ids = np.tile(self._group_ids[table.image_id], 2)
        class_ids = np.append(table.class_id, np.full(len(table), self._class_count))
        cells, counts = np.unique(group_ids * columns + class_ids, return_counts=True)
        totals, squares = (np.bincount(cells % columns, counts**power, columns) for power in (1, 2))
        by_block = self._count_by_block_and_class(table)
        block_counts = np.count_nonzero(np.column_stack([by_block, by_block.sum(1)]), axis=0)
        return _Support(block_counts, totals**2 / squares.clip(1))

    def _count_by_block_and_class(self, table: BoxTable) -> np.ndarray:
        counts = np.zeros((self._resample_weights.shape[1], self._class_count))
        np.add.at(counts, (self._block_ids[table.image_id], table.class_id), 1)
        return counts


def _add_intervals(
    name: str, means: dict[str, Any], rows: list[dict[str, Any]], replicates: np.ndarray, support: _Support
) -> None:
    """Set NAME_interval in `means` and in the row of each class, from `replicates` (classes, RESAMPLES)."""
    class_scores = replicates[:, 0]
    for class_id, row in [(None, means), *enumerate(rows)]:
        row[f"{name}_interval"] = None
        if (score := row[name]) is not None:
            low, high = _compute_deviations(
                replicates, class_id, support, _AP_BIAS_PER_GAIN if name in _MAP_METRICS else 0
            )
            low = min(low, -_compute_min_margin(class_scores, class_id, support))
            high = max(high, _compute_min_margin(1 - class_scores, class_id, support))
            row[f"{name}_interval"] = [max(0.0, score + low), min(1.0, score + high)]


def _compute_deviations(
    replicates: np.ndarray, class_id: int | None, support: _Support, bias_per_gain: float
) -> tuple[float, float]:
    """Return how far the bootstrap's interval extends below and above the estimate."""
    values = replicates if class_id is None else replicates[class_id : class_id + 1]
    class_counts = np.count_nonzero(~np.isnan(values), axis=0)
    degrees_of_freedom = int(support.block_counts[-1 if class_id is None else class_id]) - 1
    if degrees_of_freedom < _MIN_BLOCKS - 1 or not class_counts[0]:
        return -2.0, 2.0
    means = np.nansum(values, axis=0)[class_counts > 0] / class_counts[class_counts > 0]
    # Bootstrap intervals from few groups are too narrow. This series approximates the t quantile over the normal one.
    t_correction = (1 + 1 / degrees_of_freedom) ** 0.5 * (
        1 + 1.21 / degrees_of_freedom + 1.44 / degrees_of_freedom**2 + 1.3 / degrees_of_freedom**3
    )
    low, high = np.quantile(means - means.mean(), [0.025, 0.975]) * t_correction
    bias = bias_per_gain * (means.mean() - means[0])
    return float(low - bias), float(high - bias)


def _compute_min_margin(max_changes: np.ndarray, class_id: int | None, support: _Support) -> float:
    """Return how far image types absent from the sample could shift a metric, which resampling cannot estimate.

    `max_changes` holds the per-class shift if all images were of such a type; NaN for a class without ground truth.
    """
    fractions = support.get_unobserved_fractions()
    margins = max_changes * fractions[:-1]
    if class_id is not None:
        return float(margins[class_id])
    # Per-class errors are independent, unless all classes come from the same few images.
    independent = np.sqrt(np.nansum(margins**2)) / np.count_nonzero(~np.isnan(margins))
    return float(max(independent, np.nanmean(max_changes) * fractions[-1]))
