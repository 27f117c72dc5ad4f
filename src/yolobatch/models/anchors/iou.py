"""The tutorials' anchor method: k-means with distance 1 - IoU, medians as centres and the best of several restarts."""

import numpy as np
from numpy.typing import ArrayLike

from yolobatch.models.anchors.cells import compute_min_and_argmin
from yolobatch.models.anchors.metrics import compute_wh_iou, sort_by_area, validate_box_sizes
from yolobatch.models.anchors.search import search_centres


def fit_anchors_by_iou(wh: ArrayLike, n: int = 9, seed: int = 0, generations: int = 10) -> np.ndarray:
    """Return `n` anchors (n, 2) in the units of `wh`, sorted by ascending area."""
    return sort_by_area(
        np.exp(search_centres(np.log(validate_box_sizes(wh).T, order="C"), _assign_by_iou, n, generations, seed).T)
    )


def _assign_by_iou(points: np.ndarray, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    distance, assignments = compute_min_and_argmin(
        np.abs(1 - compute_wh_iou(*np.exp(points), *np.exp(centres)[..., None]))
    )
    return 1 - distance, 1 - distance, assignments
