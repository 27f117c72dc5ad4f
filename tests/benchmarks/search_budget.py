"""The search beside YOLOv5's mutation rule, on cheap, noisy stand-ins for training. Under a minute.

python -m tests.benchmarks.search_budget

A stand-in maps hyperparameters to a true fitness, which a trial sees with noise, and after a third of its epochs with
more. A search is judged by the true fitness of the trial that it reports as best. The budget counts whole trainings.
"""

import numpy as np

from yolobatch.config.hyperparameters import Hyperparameters
from yolobatch.config.options import Config
from yolobatch.sweeps.hyperparameter_search.space import build_search_space, decode_point
from yolobatch.sweeps.hyperparameter_search.strategy import TrialResult, compute_pruning_threshold, propose_points

SEARCH_PARAMETERS = build_search_space(Hyperparameters(), Config(out="-"), has_anchors=True)
START, LOW, HIGH = (np.array([getattr(gene, part) for gene in SEARCH_PARAMETERS]) for part in ("start", "low", "high"))
SEEDS, NOISE, EARLY_NOISE = range(20), 0.005, 0.01


def build_synthetic_fitness(kind, rng):
    """Fitness falls from 0.6 with the distance, in log space, from a best point within the bounds."""
    spread = 0.3 if kind == "near the start" else 0.8
    best = np.log((START * np.exp(rng.normal(0, spread, len(START)))).clip(LOW + 1e-5, HIGH))
    weights = rng.permutation(0.6 ** np.arange(len(START))) if kind != "all matter" else np.full(len(START), 0.12)
    turn = np.linalg.qr(rng.normal(size=(len(START),) * 2))[0] if kind == "coupled" else np.eye(len(START))

    def fitness(values):
        offset = turn @ (np.log(values + 1e-6) - best)
        cliff = kind == "with a cliff" and values[0] / (1 - values[2]) > 0.35  # the rate, times what momentum adds
        return 0.0 if cliff else 0.6 * np.exp(-0.15 * weights @ offset**2)

    return fitness


def simulate_upstream_search(fitness, budget, rng):
    """One trial at a time, mutated from one of the best five."""
    gains, tried = np.array([0.3 if gene.name == "momentum" else 1 for gene in SEARCH_PARAMETERS]), []
    for _ in range(budget):
        values, top = START, sorted(tried, key=lambda trial: -trial[0])[:5]
        if top:
            weights = np.array([score for score, _ in top]) - top[-1][0] + 1e-6
            factors = 1 + gains * (rng.random(len(START)) < 0.8) * rng.normal(size=len(START)) * rng.random() * 0.2
            values = (top[rng.choice(len(top), p=weights / weights.sum())][1] * factors.clip(0.3, 3)).clip(LOW, HIGH)
        tried.append((fitness(values) + rng.normal(0, NOISE), values))
    return fitness(max(tried, key=lambda trial: trial[0])[1])


def simulate_yolobatch_search(fitness, budget, rng, seed, population=8):
    """Whole generations, while one more fits into the budget whatever is stopped."""
    past, spent, tried = [], 0, []
    while spent + population <= budget:
        generation, bar = [], compute_pruning_threshold(past)
        for point in propose_points(past, len(SEARCH_PARAMETERS), population, seed).tolist():
            true = fitness(np.array(list(decode_point(SEARCH_PARAMETERS, point).values())))
            early = 0.7 * true + rng.normal(0, EARLY_NOISE)
            stopped = bool(past) and early < bar
            outcome = (
                TrialResult("stopped", early, early)
                if stopped
                else TrialResult("finished", true + rng.normal(0, NOISE), early)
            )
            spent += 1 / 3 if stopped else 1
            generation.append((point, outcome))
            tried.append((outcome.sort_key, true))
        past.append(generation)
    return max(tried)[1]


def main():
    print("| Stand-in | Start | Classic, 100 | Ours, 50 | Classic, 300 | Ours, 150 |")
    for kind in ("a few matter", "all matter", "coupled", "with a cliff", "near the start"):
        rows = []
        for seed in SEEDS:
            rng = np.random.default_rng(seed)
            fitness = build_synthetic_fitness(kind, rng)
            pairs = (
                (
                    simulate_upstream_search(fitness, budget, rng),
                    simulate_yolobatch_search(fitness, budget // 2, rng, seed),
                )
                for budget in (100, 300)
            )
            rows.append([fitness(START), *(score for pair in pairs for score in pair)])
        print(f"| {kind} | {' | '.join(f'{mean:.3f}' for mean in np.mean(rows, 0))} |", flush=True)


if __name__ == "__main__":
    main()
