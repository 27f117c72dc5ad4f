"""The thresholds that `predict --conf metrics.json` reads persist across evaluations of the same weights."""

import json
import shutil
from dataclasses import replace

import pytest

from tests.harness import read_json, yolobatch
from yolobatch.evaluation.stored_thresholds import read_previous_thresholds
from yolobatch.models.weights.files import parse_weights
from yolobatch.storage import Location


def run_evaluate(out, name, *options):
    text = yolobatch("evaluate", "--out", out, "--name", name, *options).assert_succeeded()
    return read_json(out / f"runs/{name}/metrics.json"), text


@pytest.mark.slow
def test_later_evaluations_keep_the_thresholds(finished, tmp_path):
    source, out = finished
    selected, _ = run_evaluate(out, "exp", "--min-recall", 0.9)
    assert selected["thresholds_origin"].items() >= {"split": "val", "min_recall": 0.9}.items()
    predict = ["predict", "--out", out, "--source", source / "JPEGImages", "--conf", out / "runs/exp/metrics.json"]
    yolobatch(*predict).assert_succeeded()
    holdout = shutil.copytree(source, tmp_path / "holdout")
    for options in (["--split", "train"], ["--data", holdout], ["--single-cls", "--max-det", 5]):
        metrics, _ = run_evaluate(out, "exp", *options)
        assert all(metrics[key] == selected[key] for key in ("thresholds", "thresholds_origin"))
        assert "at_thresholds" not in metrics
    assert "Up to date" in yolobatch(*predict).assert_succeeded()
    assert run_evaluate(out, "exp", "--min-precision", 0.5)[0]["thresholds_origin"]["min_precision"] == 0.5


@pytest.mark.slow
def test_other_weights_do_not_inherit_the_thresholds(finished, tmp_path):
    out, best = finished[1], finished[1] / "runs/exp/weights/best.safetensors"
    (tmp_path / "other").write_bytes(replace(parse_weights(best.read_bytes(), ""), max_det=7).to_bytes())
    run_evaluate(out, "file", "--weights", best, "--min-recall", 0.9)
    metrics, text = run_evaluate(out, "file", "--weights", tmp_path / "other")
    assert "thresholds" not in metrics and "selected for other weights" in text


def test_thresholds_that_were_stored_without_an_origin_are_kept(tmp_path):
    stored = {"split": "val", "thresholds": {"cat": 0.3}, "at_thresholds": {"min_recall": 0.9, "recall": 0.92}}
    (file := tmp_path / "metrics.json").write_text(json.dumps(stored))
    origin = {"model": "abc", "split": "val", "source": None, "dataset": None, "min_recall": 0.9}
    assert read_previous_thresholds(Location.from_url(file), "abc") == {
        "thresholds": {"cat": 0.3},
        "thresholds_origin": origin,
    }
