"""Metrics of the fit between anchors and boxes. Sizes are arrays (n, 2) of width and height."""

import numpy as np
from numpy.typing import ArrayLike

from yolobatch.errors import UserError

_CHUNK_SIZE = 1 << 16  # boxes per chunk, sized to fit in the CPU cache


def validate_box_sizes(wh: ArrayLike) -> np.ndarray:
    """Return `wh` as floats, without zero-area boxes. Raise UserError if it is empty or invalid."""
    sizes = np.asarray(wh)
    sizes = sizes if sizes.dtype.kind == "f" else sizes.astype(np.float64)
    if sizes.size == 0:
        raise UserError("There are no boxes to fit anchors to.")
    if sizes.ndim != 2 or sizes.shape[1] != 2:
        raise UserError(f"Box sizes must have the shape (boxes, 2), for width and height, not {sizes.shape}.")
    min_size = sizes.min()
    if not (min_size >= 0 and np.isfinite(sizes.max())):
        row_index = int(np.flatnonzero(~(np.isfinite(sizes) & (sizes >= 0)).all(1))[0])
        raise UserError(
            f"Box sizes must be finite and not negative, with no NaN, but row {row_index} is {sizes[row_index]}."
        )
    return sizes if min_size > 0 else validate_box_sizes(sizes[(sizes > 0).all(1)])


def sort_by_area(anchors: np.ndarray) -> np.ndarray:
    return anchors[np.lexsort((anchors[:, 0], anchors.prod(1)))]


def compute_wh_iou(
    width: np.ndarray, height: np.ndarray, other_width: np.ndarray, other_height: np.ndarray
) -> np.ndarray:
    """Return the IoU of boxes that share a centre."""
    intersection = np.minimum(width, other_width) * np.minimum(height, other_height)
    return intersection / (width * height + other_width * other_height - intersection)


def compute_anchor_metrics(wh: np.ndarray, anchors: np.ndarray, threshold: float) -> dict[str, float]:
    """Return YOLOv5's anchor metrics and the mean best IoU.

    The fit of a box to an anchor is the lower of their width and height ratios, each taken as smaller over larger. They
    match if the fit exceeds 1 / `threshold`.
    """
    totals = np.zeros(4)
    anchor_width, anchor_height = anchors.T[:, :, None].astype(np.float32)
    for start in range(0, len(wh), _CHUNK_SIZE):
        width, height = np.ascontiguousarray(wh[start : start + _CHUNK_SIZE].T, np.float32)
        width_ratio, height_ratio = width / anchor_width, height / anchor_height
        fit = np.minimum(np.minimum(width_ratio, height_ratio), 1 / np.maximum(width_ratio, height_ratio))
        matched, best_fit = fit > 1 / threshold, fit.max(0)
        best_iou = compute_wh_iou(width, height, anchor_width, anchor_height).max(0)
        totals += best_fit[best_fit > 1 / threshold].sum(), matched.any(0).sum(), best_iou.sum(), matched.sum()
    names = "fitness", "best_possible_recall", "mean_iou", "anchors_per_box"
    return dict(zip(names, (totals / len(wh)).tolist(), strict=True))
