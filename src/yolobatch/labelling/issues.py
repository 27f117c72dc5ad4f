"""Ranking of the likely errors in a dataset's labels."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from yolobatch.data.store.manifest import ImageRecord
from yolobatch.evaluation.matching import build_ground_truth
from yolobatch.labelling.calibration import LABEL_KINDS, PRIOR, LogisticModel, fit_issue_models
from yolobatch.labelling.features import MIN_REVIEW_SCORE, NO_INDEX, LabelFeatures
from yolobatch.structures.tables import DetectionTable, GroundTruthTable

MAX_LABEL_ISSUES = 100_000
LIKELY_THRESHOLD = 0.5
_REMOVAL_THRESHOLD = 0.9

_CALIBRATION_BOXES = 20_000
_CHUNK_ROWS = 100_000


class Suggestion(NamedTuple):
    """The detection that is proposed as a correction."""

    class_id: int
    box: tuple[float, ...]  # x0, y0, x1, y1
    confidence: float


class LabelIssue(NamedTuple):
    score: float  # approximate probability of a label error
    kind: str
    image_index: int  # index into the image records
    label_index: int | None  # index into the image's instances; None for a missing box
    suggestion: Suggestion | None  # None for a spurious box

    @property
    def should_apply(self) -> bool:
        """Whether to apply the correction. Removal has a higher threshold: a labelling tool cannot show a wrong one."""
        return self.score >= (LIKELY_THRESHOLD if self.suggestion else _REMOVAL_THRESHOLD)


def find_label_issues(records: list[ImageRecord], chunks: Iterable[DetectionTable]) -> list[LabelIssue]:
    """Return the label issues by descending score. `chunks` hold the detections on `records`."""
    detections = DetectionTable.concatenate(chunk[chunk.score >= MIN_REVIEW_SCORE] for chunk in chunks)
    detections = detections[np.argsort(detections.image_id, kind="stable")]
    boxes, sizes = (
        build_ground_truth(records),
        np.array([(1, 1), *((record.width, record.height) for record in records)], float),
    )
    box_starts, detection_starts = (
        rows.image_id.searchsorted(np.arange(1, len(records) + 2)) for rows in (boxes, detections)
    )

    def build_features(boxes: GroundTruthTable, detections: DetectionTable) -> LabelFeatures:
        return LabelFeatures(boxes[~boxes.is_crowd], detections, boxes[boxes.is_crowd], sizes)

    shuffled = np.random.default_rng(0).permutation(len(records))
    sample = shuffled[: np.diff(box_starts)[shuffled].cumsum().searchsorted(_CALIBRATION_BOXES) + 1] + 1
    models = fit_issue_models(build_features(boxes.select_images(sample), detections.select_images(sample)), sizes)

    issues: list[LabelIssue] = []
    row_offsets = box_starts + detection_starts
    boundaries = row_offsets.searchsorted(np.arange(0, row_offsets[-1], _CHUNK_ROWS)).tolist()
    for start, end in itertools.pairwise(sorted({*boundaries, len(records)})):
        chunk_boxes = boxes[box_starts[start] : box_starts[end]]
        rows = np.flatnonzero(~chunk_boxes.is_crowd)
        rows += box_starts[start] - box_starts[chunk_boxes.image_id[rows] - 1]
        features = build_features(chunk_boxes, detections[detection_starts[start] : detection_starts[end]])
        issues += _score_label_issues(features, models, rows)
    return sorted(issues, key=lambda issue: -issue.score)[:MAX_LABEL_ISSUES]


def _score_label_issues(
    features: LabelFeatures, models: dict[str, LogisticModel], indices_in_image: np.ndarray
) -> Iterator[LabelIssue]:
    """Yield the issues whose odds exceed PRIOR. Each label and each detection occurs in at most one issue."""
    labels, detections = features.labels, features.detections
    label_image_ids = labels.image_id
    detection_image_ids = detections.image_id
    class_ids = detections.class_id
    xyxy = detections.xyxy.round(3)

    def build_suggestion(index: int) -> Suggestion:
        return Suggestion(int(class_ids[index]), tuple(xyxy[index].tolist()), float(detections.score[index]))

    feature_set, missing_odds = (
        features.compute_label_features(labels, np.arange(len(labels))),
        np.zeros(len(detections)),
    )
    if "missing" in models:
        indices = features.partition_detections()[0]
        missing_odds[indices] = models["missing"](features.compute_detection_features(indices), class_ids[indices])
    suggested = np.column_stack(
        [feature_set.other_class_index, feature_set.same_class_index, np.full(len(labels), NO_INDEX)]
    )
    odds_by_kind = np.zeros(suggested.shape)
    for kind_index, kind in enumerate(LABEL_KINDS):
        if kind in models:
            odds_by_kind[:, kind_index] = models[kind](feature_set.features, labels.class_id)
    odds_by_kind[:, :2] *= suggested[:, :2] != NO_INDEX  # these kinds require a suggested detection
    total_odds, used_detections = odds_by_kind.sum(1), set()
    for row in sorted(np.flatnonzero(total_odds > PRIOR).tolist(), key=lambda row: -total_odds[row]):
        kind_index = int(odds_by_kind[row].argmax())
        detection_index, total = int(suggested[row, kind_index]), total_odds[row]
        if detection_index != NO_INDEX:
            if detection_index in used_detections:
                continue
            used_detections.add(detection_index)
            # A misplaced box also makes its object appear unlabelled.
            total, missing_odds[detection_index] = max(total, missing_odds[detection_index]), 0
        suggestion = None if detection_index == NO_INDEX else build_suggestion(detection_index)
        image_index = int(label_image_ids[row]) - 1
        yield LabelIssue(
            float(total / (1 + total)), LABEL_KINDS[kind_index], image_index, int(indices_in_image[row]), suggestion
        )
    indices = np.flatnonzero(missing_odds > PRIOR)
    for row, issue_odds in zip(indices.tolist(), missing_odds[indices].tolist(), strict=True):
        yield LabelIssue(
            issue_odds / (1 + issue_odds), "missing", int(detection_image_ids[row]) - 1, None, build_suggestion(row)
        )
