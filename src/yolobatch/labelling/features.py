"""Features that compare labels with detections, vectorized over many images."""

from typing import NamedTuple

import numpy as np

from yolobatch.evaluation.matching import MIN_IOU, iterate_range_pairs
from yolobatch.structures.geometry import compute_iou_and_ioa
from yolobatch.structures.tables import BoxTable, DetectionTable, GroundTruthTable

MIN_REVIEW_SCORE = 0.01  # detections with lower scores are ignored
NO_INDEX = -1  # sentinel for a missing row index

_MIN_MISSING_SCORE = 0.05
_NEAR_IOU, _TIGHT_IOU = 0.1, 0.7
_SAME_OBJECT_IOU = 0.3  # below this, a detection is more often a neighbour than the object itself
_BORDER_FRACTION = 0.01


class Overlaps(NamedTuple):
    first: np.ndarray  # row indices
    second: np.ndarray
    iou: np.ndarray
    containment: np.ndarray  # the fraction of the second box's area that lies within the first

    def take(self, indices: np.ndarray) -> "Overlaps":
        return Overlaps(*(column[indices] for column in self))


class LabelFeatureSet(NamedTuple):
    features: np.ndarray
    same_class_index: np.ndarray  # index of the most likely corresponding detection of the same class, or NO_INDEX
    other_class_index: np.ndarray  # index of the best overlapping detection of another class, or NO_INDEX


class LabelFeatures:
    """Computes features for a set of images. `sizes` holds each image's (width, height), indexed by image id."""

    def __init__(
        self, labels: GroundTruthTable, detections: DetectionTable, ignored: GroundTruthTable, sizes: np.ndarray
    ) -> None:
        self.labels, self.detections, self._ignored, self._sizes = labels, detections, ignored, sizes
        self._pairs = pairs = find_overlaps(labels, detections)
        self._nearest_label = _take_or_default(
            pairs.first, _compute_group_argmax(pairs.second, pairs.iou, len(detections)), NO_INDEX
        )
        others = pairs.take(pairs.first != self._nearest_label[pairs.second])
        # Each detection's maximum IoU with any label, and with any label except its nearest.
        self._iou, self._other_iou = (
            _compute_group_max(overlaps.second, overlaps.iou, len(detections)) for overlaps in (pairs, others)
        )
        self._containment, self._other_containment = (
            _compute_group_max(overlaps.second, overlaps.containment, len(detections)) for overlaps in (pairs, others)
        )

    def compute_label_features(self, boxes: GroundTruthTable, replaced_indices: np.ndarray) -> LabelFeatureSet:
        """Return the features of `boxes`, each of which replaces the label at `replaced_indices` (or NO_INDEX)."""
        pairs, count = self._pairs if boxes is self.labels else find_overlaps(boxes, self.detections), len(boxes)
        scores = self.detections.score[pairs.second]
        is_nearest = self._nearest_label[pairs.second] == replaced_indices[pairs.first]
        competing_iou = np.where(is_nearest, self._other_iou[pairs.second], self._iou[pairs.second])
        competing_containment = np.where(
            is_nearest, self._other_containment[pairs.second], self._containment[pairs.second]
        )
        is_available = (competing_iou < MIN_IOU) | (
            pairs.iou >= competing_iou
        )  # no other label matches the detection better
        same_class = boxes.class_id[pairs.first] == self.detections.class_id[pairs.second]

        def compute_max_score(mask: np.ndarray) -> np.ndarray:
            return _compute_group_max(pairs.first, scores * mask, count)

        same_class_pair = _compute_group_argmax(
            pairs.first, scores * pairs.iou * (is_available & same_class & (pairs.iou >= _NEAR_IOU)), count
        )
        other_class_pair = _compute_group_argmax(
            pairs.first, scores * (is_available & ~same_class & (pairs.iou >= MIN_IOU)), count
        )
        same_class_score, same_class_iou, other_class_score = (
            _take_or_default(scores, same_class_pair, 0),
            _take_or_default(pairs.iou, same_class_pair, 0),
            _take_or_default(scores, other_class_pair, 0),
        )
        match_score, tight_match_score = (
            compute_max_score(is_available & same_class & (pairs.iou >= min_iou)) for min_iou in (MIN_IOU, _TIGHT_IOU)
        )
        any_class_score = compute_max_score(is_available & (pairs.iou >= _NEAR_IOU))
        features = [
            *(
                _compute_log_scores(score)
                for score in (same_class_score, match_score, tight_match_score, other_class_score, any_class_score)
            ),
            same_class_score * same_class_iou,
            same_class_score * (1 - same_class_iou),
            same_class_score * np.maximum(_SAME_OBJECT_IOU - same_class_iou, 0),
            same_class_score * _take_or_default(competing_iou, same_class_pair, 0),
            same_class_score * _take_or_default(competing_containment, same_class_pair, 0),
            # NMS merges overlapping objects into one detection.
            _compute_group_max(pairs.first, scores * pairs.iou * same_class, count),
            other_class_score,
            other_class_score * _take_or_default(pairs.iou, other_class_pair, 0),
            *self._compute_geometry_features(boxes),
        ]
        return LabelFeatureSet(
            np.column_stack(features),
            _take_or_default(pairs.second, same_class_pair, NO_INDEX),
            _take_or_default(pairs.second, other_class_pair, NO_INDEX),
        )

    def partition_detections(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the detections without a label and of those with one, at most one per object."""
        indices = np.flatnonzero(self.detections.score >= _MIN_MISSING_SCORE)
        candidates = self.detections[indices]
        pairs, ignored = find_overlaps(candidates, candidates), find_overlaps(self._ignored, candidates)
        rank = np.argsort(np.argsort(-candidates.score, kind="stable"))
        duplicates = pairs.second[(pairs.iou >= MIN_IOU) & (rank[pairs.first] < rank[pairs.second])]
        indices = np.delete(indices, np.concatenate([duplicates, ignored.second[ignored.containment >= MIN_IOU]]))
        indices = indices[self._other_iou[indices] < MIN_IOU]
        return indices[self._iou[indices] < MIN_IOU], indices[self._iou[indices] >= MIN_IOU]

    def compute_detection_features(self, indices: np.ndarray, without_label: bool = False) -> np.ndarray:
        """Return the features of the detections at `indices`; with `without_label`, as if their labels were missing."""
        iou, containment = (
            (self._other_iou, self._other_containment) if without_label else (self._iou, self._containment)
        )
        scores = self.detections.score[indices]
        return np.column_stack(
            [
                scores,
                _compute_log_scores(scores),
                iou[indices],
                containment[indices],
                *self._compute_geometry_features(self.detections[indices]),
            ]
        )

    def _compute_geometry_features(self, boxes: BoxTable) -> list[np.ndarray]:
        """Return log relative area and a border flag: models and annotators often miss small or truncated objects."""
        sizes = self._sizes[boxes.image_id]
        origins, box_sizes = np.hsplit(boxes.xywh, 2)
        margins = np.minimum(origins, sizes - origins - box_sizes) / sizes
        return [np.log(boxes.area / sizes.prod(1) + 1e-9), margins.min(1) < _BORDER_FRACTION]


def find_overlaps(first: BoxTable, second: BoxTable) -> Overlaps:
    """Return the intersecting pairs of boxes within each image, by a sweep along x with a per-image offset."""
    max_extent = max((table.left + table.width).max(initial=0) for table in (first, second)) + 1
    lefts = [table.image_id * max_extent + table.left for table in (first, second)]
    chunks = []
    # Of two intersecting boxes, one starts within the other. Pairs with equal left edges belong to the first sweep.
    for outer, inner, table in ((0, 1, first), (1, 0, second)):
        order, starts = np.argsort(lefts[inner]), np.nextafter(lefts[outer], np.inf) if outer else lefts[outer]
        ends = np.maximum(starts, lefts[outer] + table.width)
        for pair in iterate_range_pairs(order, lefts[inner][order], starts, ends):
            iou, ioa = compute_iou_and_ioa(second[pair[inner]].xywh, first[pair[outer]].xywh)
            intersecting = np.flatnonzero(iou > 0)
            chunks.append((pair[outer][intersecting], pair[inner][intersecting], iou[intersecting], ioa[intersecting]))
    return Overlaps(*map(np.concatenate, zip(*chunks, strict=True)))


def _compute_group_max(group_ids: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Return the maximum of `values` in each of `count` groups, or 0 for an empty group."""
    np.maximum.at(maxima := np.zeros(count), group_ids, values)
    return maxima


def _compute_group_argmax(group_ids: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Return the index of each group's largest positive value, or NO_INDEX if it has none."""
    indices = np.flatnonzero((values > 0) & (values == _compute_group_max(group_ids, values, count)[group_ids]))
    best = np.full(count, NO_INDEX)
    best[group_ids[indices]] = indices
    return best


def _take_or_default(values: np.ndarray, indices: np.ndarray, default: int) -> np.ndarray:
    return np.append(values, default)[indices]


def _compute_log_scores(scores: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(scores, MIN_REVIEW_SCORE))
