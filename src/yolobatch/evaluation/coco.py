"""COCO metrics. An image id is the image's index in the split plus 1; a category id is the class id."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from yolobatch.data.store.manifest import ImageRecord
from yolobatch.evaluation.matching import (
    SCORE_SCALE,
    argsort_detections,
    build_ground_truth,
    compute_group_ids,
    find_overlapping_pairs,
    match_greedily,
    quantize_scores,
)
from yolobatch.evaluation.parts import split_into_chunks
from yolobatch.structures.tables import BoxTable, DetectionTable

SIZE_NAMES = ("small", "medium", "large")
COCO_MAX_DET = 100

_AREA_RANGES = np.array([(0, 1e10), (0, 32**2), (32**2, 96**2), (96**2, 1e10)])  # all sizes, then SIZE_NAMES
_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_MAX_RANK_BINS = 64
_RECALL_POINTS = np.linspace(0, 1, 101)
# Detections are matched once for each area range and IoU threshold. Each such matching is one bit of an integer.
_BITS = 1 << np.arange(len(_AREA_RANGES) * len(_IOU_THRESHOLDS)).reshape(len(_AREA_RANGES), -1)


class Matches(NamedTuple):
    """The detections that matched a ground-truth box, sorted by class and then by descending score.

    All other detections are false positives, which are only counted.
    """

    keys: np.ndarray  # sort keys that define this order
    class_ids: np.ndarray
    quantized_scores: np.ndarray
    true_positive_bits: np.ndarray  # the _BITS in which the detection matched a non-ignored box
    matched_bits: np.ndarray  # true_positive_bits, plus matches with a crowd or a box outside the area range
    in_range: np.ndarray  # (area ranges, n): whether the detection's area is in the range
    rank: np.ndarray  # (area ranges, n): 1-based rank among the detections of its class in the area range


class BlockCounts(NamedTuple):
    """Counts for one class and area range, per block of images and per bin of the score ranking."""

    area: int
    class_id: int
    box_counts: np.ndarray  # (blocks,)
    true_positives: np.ndarray  # (rank bins, IoU thresholds, blocks)
    false_positives: np.ndarray


class CocoEvaluator:
    """Computes pycocotools' average precision, in memory proportional to ground-truth boxes, not to detections."""

    def __init__(self, records: list[ImageRecord], classes: list[str], max_det: int | None = None) -> None:
        """Index the ground truth of `records`.

        `max_det` is COCO's maxDets, per image and class. It defaults to twice the largest box count of any image and
        class, rounded up to a multiple of COCO_MAX_DET.
        """
        self._classes = classes
        boxes = build_ground_truth(records)
        self._ground_truth = boxes = boxes[np.argsort(compute_group_ids(boxes, len(classes)), kind="stable")]
        self._box_groups = compute_group_ids(boxes, len(classes))
        max_box_count = int(np.unique(self._box_groups, return_counts=True)[1].max(initial=1))
        self.max_det = max_det or math.ceil(2 * max_box_count / COCO_MAX_DET) * COCO_MAX_DET
        self._keys_per_step = (len(records) + 1) * self.max_det
        self._keys_per_class = (SCORE_SCALE + 1) * self._keys_per_step
        is_counted = _compute_area_masks(boxes) & ~boxes.is_crowd
        self._counted_bits = _BITS.sum(1) @ is_counted
        self._box_counts = np.array([np.bincount(boxes.class_id[mask], minlength=len(classes)) for mask in is_counted])

    def __call__(self, detections: DetectionTable) -> dict[str, Any]:
        """Return COCO's metrics. Those of a class or a size without ground truth are None."""
        return self.summarize_ap(self.compute_ap(self.match_chunks(split_into_chunks(detections))))

    def match_chunks(self, chunks: Iterable[DetectionTable]) -> Matches:
        """Match the detections in `chunks` to the ground truth.

        No image may span two chunks. If there are several chunks, they are iterated twice, to count false positives.
        """
        chunk_matches = []
        for chunk in chunks:
            detections, keys = self._rank_detections(chunk)
            indices, true_positive_bits, matched_bits = self._match_chunk(detections)
            chunk_matches.append(
                (keys[indices], true_positive_bits, matched_bits, _compute_area_masks(detections[indices]))
            )
        ranked = [(detections, keys)] if len(chunk_matches) == 1 else map(self._rank_detections, chunks)
        keys, true_positive_bits, matched_bits, in_range = (
            np.concatenate(column, axis=-1) for column in zip(*chunk_matches, strict=True)
        )
        order = np.argsort(keys)
        keys, true_positive_bits, matched_bits, in_range = (
            keys[order],
            true_positive_bits[order],
            matched_bits[order],
            in_range[:, order],
        )

        class_ids, within_class = np.divmod(keys, self._keys_per_class)
        class_starts = np.arange(len(self._classes)) * self._keys_per_class
        rank = np.zeros(in_range.shape, np.int64)
        for detections, all_keys in ranked:
            for area, area_mask in enumerate(_compute_area_masks(detections)):
                sorted_keys = np.sort(all_keys[area_mask])
                rank[area] += (
                    sorted_keys.searchsorted(keys, side="right") - sorted_keys.searchsorted(class_starts)[class_ids]
                )
        quantized_scores = SCORE_SCALE - within_class // self._keys_per_step
        return Matches(keys, class_ids, quantized_scores, true_positive_bits, matched_bits, in_range, rank)

    def count_by_block(
        self, matches: Matches, chunks: Iterable[DetectionTable], block_ids: np.ndarray, area_count: int
    ) -> Iterator[BlockCounts]:
        """Yield the counts for each of the first `area_count` area ranges and each class with ground truth in it.

        `block_ids` is indexed by image id. A rank bin ends at a match, and a class with at most _MAX_RANK_BINS matches
        has one bin per match. Weighted sums of the counts give the precision-recall curve of any bootstrap resample.
        """
        block_count = block_ids.max() + 1
        by_class = np.split(np.arange(len(matches.keys)), matches.class_ids.searchsorted(range(1, len(self._classes))))
        bin_ends = [
            matches.keys[indices[np.linspace(len(indices) - 1, 0, min(len(indices), _MAX_RANK_BINS)).astype(int)[::-1]]]
            for indices in by_class
        ]
        # Each class gets one extra bin for the detections that rank below its last match.
        bin_ends = [
            np.append(keys, (class_id + 1) * self._keys_per_class - 1) for class_id, keys in enumerate(bin_ends)
        ]
        starts, all_bin_ends = np.cumsum([0, *map(len, bin_ends)]), np.concatenate(bin_ends)

        def compute_cell_indices(keys: np.ndarray) -> np.ndarray:
            return all_bin_ends.searchsorted(keys) * block_count + block_ids[keys % self._keys_per_step // self.max_det]

        detection_counts = np.zeros((area_count, len(all_bin_ends) * block_count), np.float32)
        for detections, keys in map(self._rank_detections, chunks):
            cell_indices = compute_cell_indices(keys)
            for counts, area_mask in zip(detection_counts, _compute_area_masks(detections), strict=False):
                np.add.at(counts, cell_indices[area_mask], np.float32(1))

        box_class_ids = self._ground_truth.class_id
        for class_id, indices in enumerate(by_class):
            shape, offset = (len(bin_ends[class_id]), block_count), starts[class_id] * block_count
            cell_indices, is_in_class = compute_cell_indices(matches.keys[indices]) - offset, box_class_ids == class_id
            for area in np.flatnonzero(self._box_counts[:area_count, class_id]).tolist():
                image_ids = self._ground_truth[is_in_class & (self._counted_bits & _BITS[area, 0] > 0)].image_id
                true_positives = _count_bits(matches.true_positive_bits[indices], _BITS[area], cell_indices, shape)
                matched_counts = _count_bits(
                    matches.matched_bits[indices] * matches.in_range[area, indices], _BITS[area], cell_indices, shape
                )
                false_positives = (
                    detection_counts[area, offset : offset + math.prod(shape)].reshape(-1, 1, block_count)
                    - matched_counts
                )
                yield BlockCounts(
                    area,
                    class_id,
                    np.bincount(block_ids[image_ids], minlength=block_count).astype("f4"),
                    true_positives,
                    false_positives,
                )

    def compute_ap(self, matches: Matches, min_score_steps: int = 0) -> np.ndarray:
        """Return AP with shape (area ranges, IoU thresholds, classes); NaN where there is no ground truth.

        Only detections whose quantized score is at least `min_score_steps` are included.
        """
        class_ids, class_count = matches.class_ids, len(self._classes)
        class_starts = np.searchsorted(class_ids, np.arange(class_count))

        def count_within_class(flags: np.ndarray, indices: np.ndarray) -> np.ndarray:
            totals = np.concatenate([[0], flags.cumsum()])
            return totals[indices + 1] - totals[class_starts[class_ids[indices]]]

        result = np.zeros((*_BITS.shape, class_count))
        kept_bits = matches.true_positive_bits * (matches.quantized_scores >= min_score_steps)
        for (area, threshold), bit in np.ndenumerate(_BITS):
            is_true_positive = kept_bits & bit > 0
            indices = np.flatnonzero(is_true_positive)
            if not len(indices):
                continue
            true_positives = count_within_class(is_true_positive, indices)
            matched_counts = count_within_class((matches.matched_bits & bit > 0) & matches.in_range[area], indices)
            precision = true_positives / (true_positives + matches.rank[area, indices] - matched_counts)
            recall = true_positives / self._box_counts[area, class_ids[indices]]
            max_precision = np.zeros((len(_RECALL_POINTS), class_count))
            np.maximum.at(
                max_precision, (_RECALL_POINTS.searchsorted(recall, side="right") - 1, class_ids[indices]), precision
            )
            result[area, threshold] = np.maximum.accumulate(max_precision[::-1]).mean(0)  # interpolated precision
        return np.where(self._box_counts[:, None] > 0, result, np.nan)

    def summarize_ap(self, average_precision: np.ndarray) -> dict[str, Any]:
        any_size, *by_size = average_precision
        columns = self._box_counts[0].tolist(), any_size[0].tolist(), any_size.mean(0).tolist()
        per_class = {
            name: {"boxes": boxes, "map50": map50 if boxes else None, "map50_95": map50_95 if boxes else None}
            for name, boxes, map50, map50_95 in zip(self._classes, *columns, strict=True)
        }
        per_size = {name: _compute_mean_ap(scores) for name, scores in zip(SIZE_NAMES, by_size, strict=True)}
        return {**_compute_mean_ap(any_size), "per_class": per_class, "per_size": per_size, "max_det": self.max_det}

    def limit_detections(self, detections: DetectionTable) -> DetectionTable:
        """Return the detections that COCO evaluates: the `max_det` highest-scoring ones per image and class."""
        return self._rank_detections(detections)[0]

    def find_truncated_images(self, detections: DetectionTable) -> np.ndarray:
        """Return the ids of the images that have more than `max_det` detections of one class."""
        groups, counts = np.unique(compute_group_ids(detections, len(self._classes)), return_counts=True)
        return groups[counts > self.max_det] // len(self._classes)

    def _rank_detections(self, detections: DetectionTable) -> tuple[DetectionTable, np.ndarray]:
        """Return the top `max_det` detections per image and class, and their sort keys.

        The keys reproduce pycocotools' order: by class, descending score, image id and rank within the image.
        """
        groups = compute_group_ids(detections, len(self._classes))
        order = argsort_detections(detections, groups)
        starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
        rank = np.arange(len(order)) - starts.repeat(np.diff(starts, append=len(order)))
        is_counted = rank < self.max_det
        detections = detections[order[is_counted]]
        keys = detections.class_id * self._keys_per_class
        keys += (SCORE_SCALE - quantize_scores(detections)) * self._keys_per_step
        return detections, keys + detections.image_id * self.max_det + rank[is_counted]

    def _match_chunk(self, detections: DetectionTable) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the indices of the ranked `detections` that match a box, their true-positive bits and matched bits."""
        pairs = find_overlapping_pairs(
            detections, compute_group_ids(detections, len(self._classes)), self._ground_truth, self._box_groups
        )
        iou_bits = _BITS.sum(0).cumsum()[_IOU_THRESHOLDS.searchsorted(pairs.iou, side="right") - 1]
        counted_bits, is_crowd = self._counted_bits[pairs.box], self._ground_truth.is_crowd[pairs.box]
        # Non-ignored boxes are matched first. Only the bits still unmatched can then match an ignored box.
        true_positive_bits, matched_bits = np.zeros((2, len(detections)), np.int64)
        np.bitwise_or.at(
            true_positive_bits,
            pairs.detection,
            match_greedily(pairs.detection, pairs.box, iou_bits & counted_bits, is_crowd),
        )
        remaining_bits = iou_bits & ~counted_bits & ~true_positive_bits[pairs.detection]
        np.bitwise_or.at(
            matched_bits, pairs.detection, match_greedily(pairs.detection, pairs.box, remaining_bits, is_crowd)
        )
        matched_bits |= true_positive_bits
        indices = np.flatnonzero(matched_bits)
        return indices, true_positive_bits[indices], matched_bits[indices]


def _count_bits(flags: np.ndarray, bits: np.ndarray, cell_indices: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Count the `flags` that have each of `bits` set, as an array of shape (rank bins, bits, blocks).

    `cell_indices` are flat indices into an array of `shape`, which is (rank bins, blocks).
    """
    counts = [np.bincount(cell_indices[flags & bit > 0], minlength=math.prod(shape)).reshape(shape) for bit in bits]
    return np.stack(counts, axis=1, dtype=np.float32)


def _compute_area_masks(table: BoxTable) -> np.ndarray:
    area = table.area
    return (area >= _AREA_RANGES[:, :1]) & (area <= _AREA_RANGES[:, 1:])


def _compute_mean_ap(average_precision: np.ndarray) -> dict[str, float | None]:
    """Return mAP50 and mAP50-95, averaged over the classes that have ground truth."""
    present = average_precision[:, ~np.isnan(average_precision[0])]
    ap_by_metric = {"map50": present[0], "map50_95": present}
    return {name: float(values.mean()) if values.size else None for name, values in ap_by_metric.items()}
