"""Box sizes binned into weighted points, so that the cost of fitting is independent of the box count."""

import numpy as np

_MAX_BINS = 1024  # per axis, for the weighted medians


class WeightedPoints:
    """Points (2, count) in a 2D space of log sizes, with weights that sum to 1."""

    def __init__(self, points: np.ndarray, weights: np.ndarray, grid_size: int = _MAX_BINS) -> None:
        self.points = np.ascontiguousarray(points, np.float32)
        self.weights = (weights / weights.sum()).astype(np.float32)
        # Each axis is quantized into bins, so that a weighted median can be computed from a histogram.
        self._axes = []
        for values, bin_indices in zip(points, _quantize_points(points, grid_size), strict=True):
            bin_weights = np.bincount(bin_indices, weights)
            is_occupied = bin_weights > 0
            centres = np.bincount(bin_indices, weights * values)[is_occupied] / bin_weights[is_occupied]
            self._axes.append(((np.cumsum(is_occupied) - 1)[bin_indices], centres.astype(np.float32)))

    @classmethod
    def from_points(cls, points: np.ndarray, grid_size: int, weights: np.ndarray | None = None) -> "WeightedPoints":
        """Merge the points in each cell of a `grid_size` x `grid_size` grid into one point at their weighted mean."""
        if points.shape[1] <= grid_size * grid_size // 8:
            return cls(points, np.ones(points.shape[1]) if weights is None else weights, 4 * grid_size)
        column, row = _quantize_points(points, grid_size)
        cell = column * grid_size + row
        cell_weights = np.bincount(cell, weights)
        is_occupied = cell_weights > 0
        sums = [np.bincount(cell, axis if weights is None else axis * weights)[is_occupied] for axis in points]
        return cls(
            np.stack(sums) / cell_weights[is_occupied], cell_weights[is_occupied].astype(np.float64), 3 * grid_size
        )

    def coarsen_grid(self, grid_size: int) -> "WeightedPoints":
        return WeightedPoints.from_points(self.points, grid_size, self.weights.astype(np.float64))

    def compute_medians(self, assignments: np.ndarray, weights: np.ndarray, centres: np.ndarray) -> np.ndarray:
        """Return `centres` (2, n, trials), moved to the weighted medians of their assigned points.

        `assignments` (trials, count) holds each point's centre index. A centre with zero total weight is unchanged.
        """
        _, count, trials = centres.shape
        cluster = assignments * trials + np.arange(trials)[:, None]
        medians = centres.copy()
        for axis, (bin_indices, values) in enumerate(self._axes):
            bin_count = count * trials * len(values)
            cumulative_weights = np.bincount(
                (cluster * len(values) + bin_indices).ravel(), weights.ravel(), bin_count
            ).cumsum()
            ends = cumulative_weights[len(values) - 1 :: len(values)]
            starts = np.concatenate([[0], ends[:-1]])
            median_bins = np.searchsorted(cumulative_weights, (starts + ends) / 2) % len(values)
            medians[axis] = np.where(ends - starts > 1e-12, values[median_bins], centres[axis].ravel()).reshape(
                count, trials
            )
        return medians

    def sample_points(self, probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Sample points (2, trials), one per row of `probabilities` (trials, count) multiplied by the point weights."""
        cdf = ((probabilities + 1e-9) * self.weights).cumsum(1)
        return self.points[:, (cdf < rng.random((len(cdf), 1)) * cdf[:, -1:]).sum(1).clip(max=cdf.shape[1] - 1)]

    def initialize_centres(self, count: int, trials: int, rng: np.random.Generator) -> np.ndarray:
        """Return initial centres (2, count, trials), sampled as in k-means++."""
        centres = np.empty((2, count, trials), np.float32)
        min_distances = np.full((trials, len(self.weights)), 1e3, np.float32)
        for index in range(count):
            centres[:, index] = self.sample_points(min_distances, rng)
            min_distances = np.minimum(min_distances, np.abs(self.points[:, None] - centres[:, index, :, None]).sum(0))
        return centres


def compute_min_and_argmin(costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and argmin of non-negative float32 `costs` (n, ...) along axis 0. Overwrites `costs`.

    The index is packed into the low bits of each cost, because NumPy's argmin along that axis is ten times slower.
    """
    bits = costs.view(np.int32)
    mask = (1 << (len(costs) - 1).bit_length()) - 1
    bits &= ~mask
    bits |= np.arange(len(costs), dtype=np.int32).reshape(-1, *[1] * (costs.ndim - 1))
    best = bits.min(0)
    return (best & ~mask).view(np.float32), best & mask


def _quantize_points(points: np.ndarray, grid_size: int) -> np.ndarray:
    minimum = points.min(1, keepdims=True)
    span = np.maximum(points.max(1, keepdims=True) - minimum, 1e-6)
    return ((points - minimum) * ((grid_size - 0.01) / span)).astype(np.intp)
