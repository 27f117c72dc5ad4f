"""Vectorized matching of detections to ground truth by COCO's rules, over many images at once.

A group is a set of boxes that may match each other: usually those of one image and class.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from yolobatch.data.store.manifest import ImageRecord, decode_instances
from yolobatch.structures.geometry import compute_iou_and_ioa, convert_xyxy_to_xywh
from yolobatch.structures.instances import IgnoreFlag
from yolobatch.structures.tables import BoxTable, DetectionTable, GroundTruthTable

UNMATCHED, IGNORED = -1, -2  # match results that are not a ground-truth index
MIN_IOU = 0.5
SCORE_SCALE = 10**6  # scores are quantized to the six decimals that are written to files
_TOLERANCE_PX = 0.1  # absorbs rounding errors
_CHUNK_PAIRS = 1 << 15  # few enough to stay in the CPU's cache


class OverlapPairs(NamedTuple):
    detection: np.ndarray  # row indices
    box: np.ndarray
    iou: np.ndarray


def build_ground_truth(records: list[ImageRecord]) -> GroundTruthTable:
    """Return the boxes in the order of `records`. Every box with an ignore flag becomes a crowd."""
    instances = decode_instances(b"".join(record.packed_boxes for record in records))
    image_id = np.arange(1, len(records) + 1).repeat([record.instance_count for record in records])
    is_crowd = instances.ignore_flag != IgnoreFlag.NONE
    return GroundTruthTable.from_fields(image_id, convert_xyxy_to_xywh(instances.xyxy), is_crowd, instances.class_id)


def compute_group_ids(table: BoxTable, class_count: int) -> np.ndarray:
    return table.image_id * class_count + table.class_id


def quantize_scores(detections: DetectionTable) -> np.ndarray:
    return np.rint(detections.score * SCORE_SCALE).astype(np.int64)


def argsort_detections(detections: DetectionTable, groups: np.ndarray) -> np.ndarray:
    """Return the indices that sort `detections` by group, then by descending score. The sort is stable."""
    return np.argsort(groups * (SCORE_SCALE + 1) - quantize_scores(detections), kind="stable")


def find_overlapping_pairs(
    detections: DetectionTable, groups: np.ndarray, boxes: GroundTruthTable, box_groups: np.ndarray
) -> OverlapPairs:
    """Return the pairs within a group whose IoU is at least MIN_IOU, sorted by detection and descending IoU.

    The inputs must be sorted by group.
    """
    chunks = []
    for detection, box in _find_candidate_pairs(detections, groups, boxes, box_groups):
        ground_truth = boxes[box]
        iou, ioa = compute_iou_and_ioa(detections[detection].xywh, ground_truth.xywh)
        iou = np.where(ground_truth.is_crowd, ioa, iou)
        indices = np.flatnonzero(iou >= MIN_IOU)
        chunks.append((detection[indices], box[indices], iou[indices]))
    detection, box, iou = map(np.concatenate, zip(*chunks, strict=True))
    order = np.lexsort((-box, -iou, detection))  # pycocotools breaks IoU ties by taking the last box
    return OverlapPairs(detection[order], box[order], iou[order])


def _find_candidate_pairs(
    detections: DetectionTable, groups: np.ndarray, boxes: GroundTruthTable, box_groups: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (detection indices, box indices) that may reach MIN_IOU. Testing all pairs is slow on dense images."""
    is_crowd = boxes.is_crowd
    if len(crowds := np.flatnonzero(is_crowd)):
        yield from iterate_range_pairs(crowds, box_groups[crowds], groups, groups)
    # At IoU >= 0.5, a box's centre lies within the detection. Groups are offset along x so that they are disjoint.
    non_crowds = np.flatnonzero(~is_crowd)
    centres = boxes.left[non_crowds] + boxes.width[non_crowds] / 2
    max_extent = np.abs(centres).max(initial=0) + 1
    keys = box_groups[non_crowds] * 4 * max_extent + centres
    order = np.argsort(keys)
    edges = detections.left - _TOLERANCE_PX, detections.left + detections.width + _TOLERANCE_PX
    left, right = (groups * 4 * max_extent + edge.clip(-max_extent, max_extent) for edge in edges)
    yield from iterate_range_pairs(non_crowds[order], keys[order], left, right)


def iterate_range_pairs(
    indices: np.ndarray, keys: np.ndarray, low: np.ndarray, high: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield chunks of (range index, element of `indices`) for each key in a range [`low`, `high`].

    `keys` must be sorted, and has one key per element of `indices`.
    """
    first = np.searchsorted(keys, low)
    counts = np.searchsorted(keys, high, side="right") - first
    boundaries = np.searchsorted(counts.cumsum(), np.arange(_CHUNK_PAIRS, counts.sum(), _CHUNK_PAIRS))
    for start, end in itertools.pairwise([0, *boundaries.tolist(), len(low)]):
        count = counts[start:end]
        range_indices = np.arange(start, end).repeat(count)
        yield (
            range_indices,
            indices[np.arange(len(range_indices)) + (first[start:end] - count.cumsum() + count).repeat(count)],
        )


def match_greedily(detection: np.ndarray, box: np.ndarray, eligible: np.ndarray, is_crowd: np.ndarray) -> np.ndarray:
    """Match each pair, in order, whose detection and box are both unmatched. A crowd can match repeatedly.

    Each bit of `eligible` is an independent matching, such as one IoU threshold. Returns, for each pair, the bits in
    which it was matched.
    """
    box_bits: dict[int, int] = {}
    pair_bits, current_detection, detection_bits = [], -1, 0
    for detection_index, box_index, bits, crowd in zip(
        *(array.tolist() for array in (detection, box, eligible, is_crowd)), strict=True
    ):
        if detection_index != current_detection:
            current_detection, detection_bits = detection_index, 0
        used_bits = box_bits.get(box_index, 0)
        bits &= ~(detection_bits | used_bits)
        detection_bits |= bits
        if not crowd:
            box_bits[box_index] = used_bits | bits
        pair_bits.append(bits)
    return np.array(pair_bits, np.int64)


def match_detections(detections: DetectionTable, boxes: GroundTruthTable, class_count: int | None) -> np.ndarray:
    """Return the index of the matched box, UNMATCHED or IGNORED for each detection.

    If `class_count` is None, matching is class-agnostic.
    """
    groups, box_groups = (
        compute_group_ids(table, class_count) if class_count else table.image_id for table in (detections, boxes)
    )
    order, box_order = argsort_detections(detections, groups), np.argsort(box_groups, kind="stable")
    pairs = find_overlapping_pairs(detections[order], groups[order], boxes[box_order], box_groups[box_order])
    detection, box = order[pairs.detection], box_order[pairs.box]
    is_crowd = boxes.is_crowd[box]
    is_matched = match_greedily(detection, box, (~is_crowd).astype(int), is_crowd) > 0
    matches = np.full(len(detections), UNMATCHED)
    matches[detection[is_crowd]] = IGNORED
    matches[detection[is_matched]] = box[is_matched]
    return matches
