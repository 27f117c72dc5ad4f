"""The search shared by both anchor methods: batched multi-start k-means, then a coarse-to-fine evolutionary search.

Each step moves a centre to the median of its boxes, weighted by their current fit. For a fit of the form exp(-|du| -
|dv|), this step increases the mean fit directly, so a few steps replace thousands of random mutations.
"""

from collections.abc import Callable

import numpy as np

from yolobatch.models.anchors.cells import WeightedPoints

# Maps points (2, cells) and centres (2, n, trials) to each cell's fit to its nearest centre, the rate at which that fit
# decreases with distance, and the index of that centre.
AssignmentFunction = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]

_POPULATION_SIZE = 12


def search_centres(points: np.ndarray, assign: AssignmentFunction, n: int, generations: int, seed: int) -> np.ndarray:
    """Return the `n` centres (2, n) with the best mean fit to `points` (2, boxes)."""
    fine = WeightedPoints.from_points(points, 256)
    medium = fine.coarsen_grid(64)
    coarse = medium.coarsen_grid(28 if points.shape[1] < 20_000 else 44)  # a finer grid for large datasets
    rng = np.random.default_rng(seed)

    def relocate_anchor(parents: np.ndarray, fit: np.ndarray) -> np.ndarray:
        """Relocate one anchor to a region of poorly fitted boxes, which local steps cannot reach."""
        children = parents.copy()
        children[:, rng.integers(n, size=len(fit)), np.arange(len(fit))] = coarse.sample_points(1 - fit, rng)
        return children

    def perturb_anchors(parents: np.ndarray, fit: np.ndarray) -> np.ndarray:
        """Add Gaussian noise to all anchors, scaled to a fraction of the mean box-to-anchor distance."""
        return parents + np.float32(0.25 * (1 - fit.mean())) * rng.standard_normal(parents.shape, np.float32)

    population = coarse.initialize_centres(n, _POPULATION_SIZE, rng)
    for cells, mutate, keep_count in ((coarse, relocate_anchor, 5), (medium, perturb_anchors, 3)):
        population, fitness, fit = _refine_centres(cells, population, assign, 5)
        for _ in range(generations if mutate is relocate_anchor else generations // 2):
            children, child_fitness, child_fit = _refine_centres(cells, mutate(population, fit), assign, 4)
            is_improved = child_fitness > fitness
            population[:, :, is_improved] = children[:, :, is_improved]
            fitness[is_improved], fit[is_improved] = child_fitness[is_improved], child_fit[is_improved]
        population = population[:, :, np.argsort(-fitness)[:keep_count]]
    population, fitness, _ = _refine_centres(fine, population, assign, 8)
    return population[:, :, fitness.argmax()].astype(np.float64)


def _refine_centres(
    cells: WeightedPoints, centres: np.ndarray, assign: AssignmentFunction, steps: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Refine `centres` (2, n, trials). Return them, their mean fit, and each cell's fit (trials, cells)."""
    fit, slope, assignments = assign(cells.points, centres)
    for _ in range(steps):
        centres = cells.compute_medians(assignments, slope * cells.weights, centres)
        fit, slope, assignments = assign(cells.points, centres)
    return centres, (fit * cells.weights).sum(1), fit
