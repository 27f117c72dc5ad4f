"""Comparison of several models on the same images, with paired confidence intervals."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from yolobatch.data.store.manifest import ImageRecord
from yolobatch.evaluation.coco import CocoEvaluator
from yolobatch.evaluation.error_analysis import (
    compute_mean_pr_curve,
    compute_pr_curves,
    describe_images,
    iterate_match_results,
    select_worst_images,
    summarize_pr_at_levels,
)
from yolobatch.evaluation.intervals import Bootstrap
from yolobatch.evaluation.thresholds import CONFIDENCE_LEVELS, compute_pr_by_level, find_best_f1_level
from yolobatch.structures.tables import DetectionTable


class _ModelResult(NamedTuple):
    row: dict[str, Any]  # of compare.json
    replicates: np.ndarray  # of mAP50-95: (classes, resamples)
    predictions: Iterable[DetectionTable]
    thresholds: np.ndarray
    error_counts: np.ndarray  # (2, image ids): false negatives and false positives
    curves: dict[str | None, list[tuple[float, float]]]  # by class name; the key None is the mean over classes


class ModelComparison:
    def __init__(self, records: list[ImageRecord], classes: list[str], groups: dict[str, int]) -> None:
        self.evaluator, self._image_records, self._classes = CocoEvaluator(records, classes), records, classes
        self._bootstrap = Bootstrap(records, len(classes), groups)
        self._results: list[_ModelResult] = []  # sorted by descending mAP50-95

    def add_model(
        self, name: str, chunks: Iterable[DetectionTable], predictions: Iterable[DetectionTable] | None = None
    ) -> dict[str, Any]:
        """Evaluate one model's detections, which must remain iterable, and return its row of compare.json.

        mAP is computed from `chunks`. All other metrics are computed from `predictions`, which default to `chunks`.
        """
        predictions = chunks if predictions is None else predictions
        evaluator, bootstrap = self.evaluator, self._bootstrap
        matches, precision_recall = (
            evaluator.match_chunks(chunks),
            compute_pr_by_level(self._image_records, predictions, len(self._classes)),
        )
        metrics = evaluator.summarize_ap(evaluator.compute_ap(matches))
        replicates = bootstrap.compute_ap_replicates(evaluator, matches, chunks, by_size=False)
        bootstrap.add_map_intervals(metrics, replicates)
        levels = np.full(len(self._classes), find_best_f1_level(precision_recall))
        row = {"name": name, "map50_95": metrics["map50_95"], "interval": metrics.pop("map50_95_interval"), **metrics}
        row |= {
            "confidence": float(CONFIDENCE_LEVELS[levels[0]]),
            **summarize_pr_at_levels(precision_recall, levels)[0],
        }
        error_counts = np.zeros((2, len(self._image_records) + 1))
        for match_result in iterate_match_results(self._image_records, predictions, CONFIDENCE_LEVELS[levels]):
            for counts, errors in zip(
                error_counts, (match_result.false_negatives, match_result.false_positives), strict=True
            ):
                np.add.at(counts, errors.image_id, 1)
        by_class = dict(
            zip(
                [None, *self._classes],
                [compute_mean_pr_curve(precision_recall), *compute_pr_curves(precision_recall)],
                strict=True,
            )
        )
        self._results.append(
            _ModelResult(row, replicates[0, 1], predictions, CONFIDENCE_LEVELS[levels], error_counts, by_class)
        )
        self._results.sort(key=lambda result: -result.row["map50_95"])
        return row

    def build_summary(self) -> dict[str, Any]:
        """Return the summary for compare.json.

        `behind_best` is the confidence interval of the best model's mAP50-95 minus this model's. The reference for
        per-class values is also the best model overall.
        """
        best, compute_interval = self._results[0], self._bootstrap.compute_paired_interval
        for result in self._results:
            differences = best.replicates - result.replicates
            pairs: list[tuple[int | None, Any, Any]] = [(None, best.row, result.row)]
            pairs += [
                (index, best.row["per_class"][class_name], result.row["per_class"][class_name])
                for index, class_name in enumerate(self._classes)
            ]
            for class_id, best_row, row in pairs:
                if row["map50_95"] is None:
                    row["behind_best"] = None
                elif result is best:
                    row["behind_best"] = [0.0, 0.0]
                else:
                    row["behind_best"] = compute_interval(best_row["map50_95"] - row["map50_95"], differences, class_id)
            result.row["worse_than_best"] = result.row["behind_best"][0] > 0
        runs = [result.row for result in self._results]
        return {"images": len(self._image_records), "groups": self._bootstrap.group_count, "runs": runs}

    def get_pr_curves(self) -> dict[str, dict[str | None, list[tuple[float, float]]]]:
        """Return precision-recall curves by model name and class name. The key None is the mean over classes."""
        return {result.row["name"]: result.curves for result in self._results}

    def find_disagreements(self) -> dict[str, list[dict[str, Any]]]:
        """Return each model's boxes on the images where false negative and false positive counts differ most."""
        image_ids = select_worst_images(np.ptp([result.error_counts for result in self._results], axis=0).sum(0))
        return {
            result.row["name"]: describe_images(self._image_records, result.predictions, result.thresholds, image_ids)
            for result in self._results
        }
