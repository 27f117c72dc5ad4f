"""Greedy class-wise NMS, with one program for each image. The reference is `inference.nms`."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _load_box(row, mask):
    centre_x, centre_y = tl.load(row, mask, 0.0), tl.load(row + 1, mask, 0.0)
    width, height = tl.load(row + 2, mask, 0.0), tl.load(row + 3, mask, 0.0)
    return centre_x, centre_y, width, height, tl.load(row + 4, mask, 0.0), tl.load(row + 5, mask, 0.0)


@triton.jit
def _intersect_intervals(offset, length, other_length):
    return tl.maximum(tl.minimum((length + other_length) / 2 - tl.abs(offset), tl.minimum(length, other_length)), 0.0)


@triton.jit(do_not_specialize=["row_count", "max_detections"])
def select_boxes(table, is_kept, row_count, confidence, iou, max_detections, uncapped_above, ROWS: tl.constexpr):
    table += tl.program_id(0) * row_count * 6
    is_kept += tl.program_id(0) * row_count
    rows = tl.arange(0, ROWS)
    x, y, width, height, score, class_id = _load_box(table + rows * 6, rows < row_count)
    pending = tl.where((rows < row_count) & (score > confidence) & (width >= 0) & (height >= 0), rows, ROWS)
    best = tl.min(pending, 0)
    kept_count = 0
    while best < ROWS:
        tl.store(is_kept + best, 1.0)
        kept_count += 1
        best_x, best_y, best_width, best_height, best_score, best_class_id = _load_box(table + best * 6, best < ROWS)
        intersection = _intersect_intervals(x - best_x, width, best_width)
        intersection *= _intersect_intervals(y - best_y, height, best_height)
        union = width * height + best_width * best_height - intersection
        is_full = (kept_count > max_detections) & (best_score <= uncapped_above)
        pending = tl.where(
            ((class_id == best_class_id) & (intersection > iou * union)) | (rows == best) | is_full, ROWS, pending
        )
        best = tl.min(pending, 0)


def mark_kept_boxes(table: Tensor, confidence: float, iou: float, max_detections: int, uncapped_above: float) -> Tensor:
    """Return (batch, rows): 1 for the boxes that NMS keeps, else 0.

    `table` is contiguous float32 (batch, rows, 6): cxcywh, score and class id, by descending score. An image is full,
    and NMS stops, at the first kept box past `max_detections` whose score does not exceed `uncapped_above`.
    """
    batch_size, row_count, _ = table.shape
    is_kept = table.new_zeros((batch_size, row_count))
    select_boxes[(batch_size,)](
        *(table, is_kept, row_count, confidence, iou, max_detections, uncapped_above),
        ROWS=triton.next_power_of_2(row_count),
        num_warps=16,
    )
    return is_kept
