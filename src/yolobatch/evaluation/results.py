"""The results.csv reader, and the pruning rule for hyperparameter search trials. Does not import torch."""

import csv
from collections.abc import Mapping, Sequence
from typing import Any

from yolobatch.storage import Location


def read_results(file: Location) -> list[dict[str, str]]:
    """Return the rows of `file`, or an empty list if it does not exist yet."""
    return list(csv.DictReader(file.read().decode().splitlines())) if file.exists() else []


def compute_fitness(scores: Mapping[str, Any]) -> float:
    """Return the fitness by which YOLOv5 ranks epochs and trials."""
    return 0.1 * float(scores["map50"]) + 0.9 * float(scores["map50_95"])


def find_best_row(rows: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """Return the row of the epoch in best.safetensors or, if none is marked, the last with the highest fitness."""
    evaluated_rows = [row for row in reversed(rows) if row["map50"]]
    return max(evaluated_rows, key=lambda row: (row.get("is_best") == "1", compute_fitness(row)), default={})


def is_below_cutoff(rows: Sequence[Mapping[str, Any]], cutoff: tuple[int, float] | None) -> bool:
    """Return whether `rows` end at the epoch of `cutoff` (epoch, fitness) without having reached its fitness."""
    return cutoff is not None and len(rows) == cutoff[0] and max(map(compute_fitness, rows)) < cutoff[1]
