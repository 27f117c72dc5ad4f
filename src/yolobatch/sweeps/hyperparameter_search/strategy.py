"""Sampling and pruning of trials. Both depend only on the seed and on the previous generations."""

import statistics
from typing import Literal

import numpy as np
from msgspec import Struct

_INITIAL_SIGMA = 0.35


class TrialResult(Struct):
    state: Literal["finished", "stopped", "failed"]
    fitness: float = 0.0  # of the best epoch
    early_fitness: float = 0.0  # of the best epoch in the first third of training
    epochs: int = 0
    map50: float = 0.0
    map50_95: float = 0.0
    cause: str = ""

    @property
    def sort_key(self) -> tuple[int, float]:
        """The ranking key: state, then fitness. Larger is better."""
        return ("failed", "stopped", "finished").index(self.state), self.fitness


Generation = list[tuple[list[float], TrialResult]]


def propose_points(past_generations: list[Generation], dimensions: int, population: int, seed: int) -> np.ndarray:
    """Return the next generation's points from CMA-ES, one per row. The first point of a search is the origin.

    The shape is (population, max(2, dimensions)).
    """
    from cmaes import SepCMA

    optimizer = SepCMA(np.zeros(max(2, dimensions)), _INITIAL_SIGMA, seed=seed % 2**32, population_size=population)
    for generation in past_generations:
        for _ in generation:  # advances the optimizer's random number generator
            optimizer.ask()
        ranked = sorted(generation, key=lambda trial: trial[1].sort_key, reverse=True)
        optimizer.tell([(np.array(point), float(rank)) for rank, (point, _) in enumerate(ranked)])
    points = np.array([optimizer.ask() for _ in range(population)])
    if not past_generations:
        points[0] = 0
    return points


def compute_pruning_threshold(past_generations: list[Generation]) -> float:
    """Return the fitness that a trial needs after a third of its epochs: the previous generation's median."""
    early_fitnesses = [
        result.early_fitness
        for _, result in (past_generations[-1] if past_generations else [])
        if result.state != "failed"
    ]
    return statistics.median(early_fitnesses) if early_fitnesses else 0.0
