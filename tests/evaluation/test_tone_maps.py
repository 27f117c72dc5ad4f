"""Evaluation uses the tone map that the weights were trained with."""

import pytest

from tests.checkpoints import ANCHOR_BASED, build_small_weights
from tests.dataset.test_tone_mapping import make_thermal_source
from tests.formats import write_files
from tests.harness import read_json, yolobatch
from yolobatch.imaging.tone_mapping import ToneMap


@pytest.mark.slow
def test_weights_are_evaluated_only_with_their_training_tone_map(tmp_path):
    weights, directory, out = (
        build_small_weights(ANCHOR_BASED),
        write_files(tmp_path / "source", make_thermal_source(range(8))),
        tmp_path / "out",
    )
    weights.tone_map = ToneMap(7000, 8000)
    (file := tmp_path / "model.safetensors").write_bytes(weights.to_bytes())
    yolobatch("prepare", "--data", directory, "--out", out).assert_succeeded()
    evaluate = ["evaluate", "--weights", file, "--out", out, "--single-cls", "--img-size", 64, "--shards", 1]
    yolobatch(*evaluate).assert_refused("7000 to 8000", "--data SOURCE")
    yolobatch(*evaluate, "--data", directory, "--name", "again").assert_succeeded()
    holdout = out / ".yolobatch/versions" / read_json(out / "runs/again/metrics.json")["dataset"]
    assert read_json(holdout / "audit.json")["tone_map"] == {"low": 7000, "high": 8000}
