"""A run that starts from a previous run's weights inherits their image size and tiling."""

import subprocess
import sys
from dataclasses import replace

import pytest

from tests.harness import get_shared_path, hash_files, read_json, yolobatch
from yolobatch.cli import inherit
from yolobatch.data.store.tiling import Tiling
from yolobatch.models.weights.files import parse_weights
from yolobatch.models.weights.inputs import InputStager
from yolobatch.workspace.layout import Workspace

pytestmark = pytest.mark.slow


def resolve_scale(output_directory, target="train", **options):
    options = {"out": str(output_directory), "name": "b"} | options
    config = inherit.resolve_training_config(
        target, options, False, InputStager(Workspace(options["out"], options["name"]))
    )
    return config.img_size, config.tile_scale, config.tile_size


def test_options_default_to_those_of_the_weights(finished, tmp_path):
    out, tiled = finished[1], tmp_path / "tiled.safetensors"
    weights = parse_weights((out / "runs/exp/weights/best.safetensors").read_bytes(), "")
    tiled.write_bytes(replace(weights, img_size=320, tiling=Tiling(0.5, 2, 128)).to_bytes())
    for target in ("anchors", "train", "report", "evolve", "crossval"):
        assert resolve_scale(out, target, weights=str(out / "runs/exp")) == (64, None, None)
    for options, expected in [
        ({}, (320, 0.5, 128)),
        ({"tile": "on", "tile_scale": 1}, (320, 1, 128)),
        ({"tile": "off"}, (320, None, None)),
        ({"tile": "auto"}, (320, None, None)),
        ({"img_size": 640}, (640, None, None)),
        ({"weights": "yolov5n.pt"}, (640, None, None)),
        ({"weights": str(get_shared_path("weights/yolov5n.pt"))}, (640, None, None)),
    ]:
        assert resolve_scale(out, **{"weights": str(tiled)} | options) == expected


def test_a_new_run_inherits_the_image_size_and_a_started_run_keeps_its_stored_size(finished):
    out = finished[1]
    options = ["--out", out, "--name", "b", "--weights", out / "runs/exp", "--epochs", 1]
    subprocess.run([sys.executable, "-m", "yolobatch.jobs.pack", *map(str, options)], check=True)
    assert [path.name for path in (out / ".yolobatch/pack").iterdir()] == ["64"]
    assert "Using --img-size 64, as" in yolobatch("train", *options).assert_succeeded()
    assert parse_weights((out / "runs/b/weights/best.safetensors").read_bytes(), "").img_size == 64
    before = hash_files(out)
    assert "nothing to do" in yolobatch("train", *options).assert_succeeded() and hash_files(out) == before

    # Simulate the metadata that a previous release stored for the same command.
    record = out / "runs/b/.yolobatch/record.json"
    record.write_text(record.read_text().replace('"img_size": 64', '"img_size": 640'))
    assert read_json(record)["settings"]["img_size"] == 640
    assert resolve_scale(out, weights=str(out / "runs/exp")) == (640, None, None)
    assert resolve_scale(out, weights=str(out / "runs/b"), overwrite=True) == (64, None, None)
