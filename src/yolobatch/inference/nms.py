"""Non-maximum suppression, on the host."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from yolobatch.inference.thresholds import Thresholds
from yolobatch.structures.geometry import convert_xyxy_to_xywh

# Above this IoU, boxes of different classes are one object. docs/prediction.md has the measurements behind the value.
CROSS_CLASS_IOU = 0.7
_MAX_OPENCV_BOXES = 6000  # OpenCV compares each box with every kept one, so the sweep is faster for more

ImageSize = tuple[float, float]  # width and height


class Candidates(NamedTuple):
    """One image's boxes, sorted by descending score."""

    boxes: np.ndarray  # (n, 4): x0, y0, x1, y1 in the pixels of the network's input
    scores: np.ndarray
    class_ids: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Candidates":
        return Candidates(self.boxes[rows], self.scores[rows], self.class_ids[rows])


def apply_nms(
    candidates: Candidates, thresholds: Thresholds, image_size: ImageSize | None = None
) -> tuple[Candidates, bool]:
    """Return the detections among one image's `candidates`, and whether a detection or candidate limit excluded any."""

    def remove_duplicates(top_candidates: Candidates) -> Candidates:
        return apply_cross_class_nms(apply_class_nms(top_candidates, thresholds), thresholds, image_size)

    detections, is_truncated = select_detections(candidates, thresholds, remove_duplicates)
    return detections, is_truncated or thresholds.may_truncate(len(candidates.scores))


def select_detections(
    candidates: Candidates, thresholds: Thresholds, remove_duplicates: Callable[[Candidates], Candidates]
) -> tuple[Candidates, bool]:
    """Apply `remove_duplicates`, then the confidence thresholds and the detection limit.

    Returns the detections, and whether the limit was exceeded.
    In this order, one class's threshold never changes another class's detections, as `evaluate` assumes.
    """
    # Only higher-scoring boxes suppress a box, so the top candidates give the same result once the limit is exceeded.
    total, max_count = len(candidates.scores), thresholds.get_max_detections(candidates.scores)
    for count in (4 * max_count, 16 * max_count, total):
        kept = remove_duplicates(candidates.take(slice(count)))
        kept = kept.take(thresholds.compute_keep_mask(kept.scores, kept.class_ids))
        max_detections = thresholds.get_max_detections(kept.scores)
        if len(kept.scores) > max_detections or count >= total:
            break
    return kept.take(slice(max_detections)), len(kept.scores) > max_detections


def apply_class_nms(candidates: Candidates, thresholds: Thresholds) -> Candidates:
    """Run NMS within each class. Unless `thresholds.multi_label`, a box takes part only under its best class."""
    # yolo26 predicts distances that can be negative, which gives a box a negative width or height.
    candidates = candidates.take((candidates.boxes[:, 2:] >= candidates.boxes[:, :2]).all(1))
    if not thresholds.multi_label:
        box_bytes = np.ascontiguousarray(candidates.boxes).view(f"V{4 * candidates.boxes.itemsize}")
        candidates = candidates.take(np.sort(np.unique(box_bytes, return_index=True)[1]))
    is_kept = np.zeros(len(candidates.scores), bool)
    for class_id in np.unique(candidates.class_ids):
        (indices,) = np.nonzero(candidates.class_ids == class_id)
        is_kept[indices[_run_nms(candidates.boxes[indices], thresholds.iou)]] = True
    return candidates.take(is_kept)


def apply_cross_class_nms(candidates: Candidates, thresholds: Thresholds, image_size: ImageSize | None) -> Candidates:
    """Unless `thresholds.multi_label`, keep the highest-scoring of near-identical boxes, regardless of class.

    Boxes are compared as they are reported, clipped to `image_size`. A box with zero area after clipping is dropped.
    """
    if thresholds.multi_label:
        return candidates
    boxes = candidates.boxes.clip(0, image_size * 2) if image_size else candidates.boxes
    indices = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1))
    return candidates.take(indices[_run_nms(boxes[indices], max(thresholds.iou, CROSS_CLASS_IOU))])


def _run_nms(boxes: np.ndarray, iou: float) -> np.ndarray:
    """Return the indices that greedy NMS keeps of xyxy `boxes`, which are sorted by descending score."""
    if len(boxes) > _MAX_OPENCV_BOXES:
        return _run_sweep_nms(boxes, iou)
    return np.array(cv2.dnn.NMSBoxes(convert_xyxy_to_xywh(boxes).tolist(), range(len(boxes), 0, -1), 0, iou), int)


def _run_sweep_nms(boxes: np.ndarray, iou: float) -> np.ndarray:
    """As `_run_nms`, but compare a kept box only with those whose x0 is near enough to exceed `iou`."""
    order = np.argsort(boxes[:, 0])
    x0, y0, x1, y1 = np.ascontiguousarray(boxes[order].T)
    areas, x_ranks = (x1 - x0) * (y1 - y0), np.argsort(order)
    # A box that starts d to the left of one of width w has an IoU of at most w / (w + d) with it.
    starts, ends = x0.searchsorted(x1 - (x1 - x0) / max(iou, 1e-9)), x0.searchsorted(x1)
    is_suppressed, keep_indices = np.zeros(len(boxes), bool), []
    for index, x_rank in enumerate(x_ranks.tolist()):
        if not is_suppressed[x_rank]:
            keep_indices.append(index)
            strip = slice(starts[x_rank], ends[x_rank])
            widths = np.minimum(x1[strip], x1[x_rank]) - np.maximum(x0[strip], x0[x_rank])
            heights = np.minimum(y1[strip], y1[x_rank]) - np.maximum(y0[strip], y0[x_rank])
            intersections = np.maximum(widths, 0) * heights
            is_suppressed[strip] |= intersections > iou * (areas[strip] + areas[x_rank] - intersections)
    return np.array(keep_indices, int)
