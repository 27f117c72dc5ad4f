"""Anchors that maximise YOLOv5's ratio fitness."""

import math

import numpy as np
from numpy.typing import ArrayLike

from yolobatch.errors import UserError
from yolobatch.models.anchors.cells import compute_min_and_argmin
from yolobatch.models.anchors.metrics import sort_by_area, validate_box_sizes
from yolobatch.models.anchors.search import search_centres

_THRESHOLD_MARGIN = 0.15  # in log size


def fit_anchors(wh: ArrayLike, n: int = 9, threshold: float = 4.0, seed: int = 0, generations: int = 10) -> np.ndarray:
    """Return `n` anchors (n, 2) for the box sizes `wh` (boxes, 2), in the same units, sorted by ascending area.

    A box is matched when its width and height are both within a factor of `threshold` of an anchor's.
    """
    if n < 1 or not threshold > 1:
        raise UserError(f"Anchors need n of 1 or more and a threshold above 1, not {n} and {threshold}.")

    def assign_by_ratio(points: np.ndarray, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        distances = np.abs(points[0] - centres[0, :, :, None])
        distances += np.abs(points[1] - centres[1, :, :, None])
        distance, assignments = compute_min_and_argmin(distances)
        excess = distance - math.log(threshold)
        fit = np.exp(-distance) * (excess < 0)
        # At the threshold the fit drops to 0, so boxes close to it get a much higher weight.
        return (
            fit,
            fit + (np.abs(excess) < _THRESHOLD_MARGIN) * np.float32(1 / threshold / (2 * _THRESHOLD_MARGIN)),
            assignments,
        )

    # In log sizes, the fit is exp(-max(|dx|, |dy|)). Rotated by 45 degrees, that distance is |du| + |dv|.
    x, y = np.log(validate_box_sizes(wh).T, order="C").astype(np.float32, copy=False)
    u, v = search_centres(np.stack([x + y, x - y]) / 2, assign_by_ratio, n, generations, seed)
    return sort_by_area(np.exp(np.stack([u + v, u - v], axis=1)))
