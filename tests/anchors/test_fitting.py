import subprocess
import sys

import numpy as np
import pytest

import yolobatch
from tests.benchmarks.anchors_speed import compute_anchor_fitness, compute_ious, fit_with_python_loop
from tests.benchmarks.generated import generate_box_sizes
from yolobatch.models.anchors.iou import fit_anchors_by_iou
from yolobatch.models.anchors.metrics import compute_anchor_metrics

METHODS = [yolobatch.fit_anchors, fit_anchors_by_iou]
EDGE_CASES = {
    "one box": [[3, 4]],
    "identical": [[10, 20]] * 5000,
    "fewer than n": [[10, 20], [300, 5], [7, 7]],
    "slivers": [[1e-6, 600], [600, 1e-6], [1e-3, 1e-3]] * 20,
    "some without area": [[0, 5], [5, 0], [8, 9]],
    "fractions": generate_box_sizes("uniform", 300) / 640,
    "many": generate_box_sizes("text lines", 30_000).astype(np.float32),
}


@pytest.mark.parametrize("fit", METHODS)
@pytest.mark.parametrize("name", EDGE_CASES)
@pytest.mark.parametrize("count", [1, 9, 12])
def test_fit_returns_n_finite_anchors_sorted_by_area_deterministically(fit, name, count):
    anchors = fit(EDGE_CASES[name], n=count, seed=3)
    assert anchors.shape == (count, 2) and np.isfinite(anchors).all() and (anchors > 0).all()
    assert (np.diff(anchors.prod(1)) >= 0).all()
    np.testing.assert_array_equal(fit(EDGE_CASES[name], n=count, seed=3), anchors)


@pytest.mark.parametrize("fit", METHODS)
@pytest.mark.parametrize("seed", range(5))
def test_cluster_centres_are_recovered_in_input_units(fit, seed):
    rng = np.random.default_rng(seed)
    centres = np.exp(rng.permutation([(x, y) for x in range(4) for y in range(4)])[:9] * 1.1) * 10.0 ** (seed - 2)
    wh = centres.repeat(rng.integers(50, 400, 9), axis=0)
    anchors = fit(wh * np.exp(rng.normal(0, 0.03, wh.shape)))
    assert compute_ious(centres, anchors).max(1).min() > 0.96


@pytest.mark.parametrize("fit", METHODS)
@pytest.mark.parametrize(
    ("wh", "message"),
    [
        ([], "no boxes"),
        ([[0, 0]], "no boxes"),
        ([[1, 2], [np.nan, 2]], "NaN.*row 1"),
        ([[np.inf, 2]], "finite"),
        ([[-1, 2]], "negative"),
        ([1, 2], "shape"),
    ],
)
def test_invalid_sizes_raise_value_error(fit, wh, message):
    with pytest.raises(ValueError, match=message):
        fit(wh)


def test_each_method_is_best_on_its_own_objective():
    wh = generate_box_sizes("log-normal", 400)
    by_ratio, by_iou, by_loop = yolobatch.fit_anchors(wh), fit_anchors_by_iou(wh), fit_with_python_loop(wh, restarts=3)
    assert compute_anchor_fitness(wh, by_ratio) > compute_anchor_fitness(wh, by_iou)
    assert compute_anchor_fitness(wh, by_ratio) > compute_anchor_fitness(wh, yolobatch.fit_anchors(wh, generations=0))
    assert compute_ious(wh, by_iou).max(1).mean() >= compute_ious(wh, by_loop).max(1).mean()


def test_anchor_metrics_match_known_values():
    wh, anchors = np.array([[10, 10], [20, 5], [100, 10.0]]), np.array([[10, 10], [20, 20.0]])
    expected = {
        "fitness": 1.5 / 3,
        "best_possible_recall": 2 / 3,
        "anchors_per_box": 1,
        "mean_iou": (1 + 1 / 3 + 1 / 6) / 3,
    }
    assert compute_anchor_metrics(wh, anchors, 4) == pytest.approx(expected)


def test_fit_anchors_does_not_import_torch():
    code = "import sys, yolobatch; yolobatch.fit_anchors([[1, 2]]); assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
