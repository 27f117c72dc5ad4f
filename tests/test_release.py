"""What earlier releases stored, and the commands of their manuals, under today's code."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

import yolobatch as api
from tests.harness import hash_files, read_json, yolobatch
from tests.release import LAST_RELEASE, RELEASE, check_out
from yolobatch.cli import _parse_arguments
from yolobatch.config.options import LEGACY_DEFAULTS, get_option_default
from yolobatch.data.store.tiling import Tiling
from yolobatch.models.weights.files import parse_weights
from yolobatch.pipeline.graph import list_fingerprint_options

OPTIONS = ["--weights", "", "--cfg", "yolov5n", "--img-size", "64", "--epochs", "2", "--shards", "2"]
SEARCH = [*OPTIONS, "--name", "search", "--population", "2", "--epochs", "1"]

# One process, because each would import torch.
RELEASE_RUN_SCRIPT = """
import contextlib, json, os, signal, sys
from yolobatch.cli import main
from yolobatch.config.options import public_options
from yolobatch.training.learner import Learner

*finished_commands, interrupted_command = json.loads(sys.argv[1])
for command in finished_commands:
    main(command)
update = Learner.update
Learner.update = lambda self, step: (update(self, step), step == 2 and os.kill(os.getpid(), signal.SIGTERM))
with contextlib.suppress(SystemExit):
    main(interrupted_command)
print(json.dumps({name: field.default for name, field in public_options().items() if name != "out"}))
"""


def run_release_commands(commit, source, out, *commands):
    """Run `commands` with the code of `commit`, then interrupt the run `stopped` after its third step."""
    commands = [*commands, ["train", *OPTIONS, "--name", "stopped"]]
    arguments = json.dumps([[*command, "--data", str(source), "--out", str(out)] for command in commands])
    environment = os.environ | {"PYTHONPATH": str(check_out(commit, out.with_name("release")) / "src")}
    printed = subprocess.check_output(
        [sys.executable, "-c", RELEASE_RUN_SCRIPT, arguments], env=environment, text=True, cwd=out.parent
    )
    defaults = json.loads(printed.splitlines()[-1])
    for name in (set(list_fingerprint_options("train") + list_fingerprint_options("evolve")) & defaults.keys()) - {
        "data"
    }:
        assert defaults[name] in (get_option_default(name), *LEGACY_DEFAULTS.get(name, ())), f"{name} has a new default"


def get_run_states(out):
    return {
        row["name"]: row["state"] for row in json.loads(yolobatch("runs", "--out", out, "--json").assert_succeeded())
    }


def replace_dataset_and_delete_source(source, out):
    for file in sorted(source.glob("*/000[0-5].*")):
        file.unlink()
    yolobatch("prepare", "--data", source, "--out", out).assert_succeeded()
    shutil.rmtree(source)
    yolobatch("clean", "--out", out).assert_succeeded()


@pytest.mark.slow
def test_an_out_of_the_first_release_opens_resumes_and_is_not_retrained(shapes, tmp_path):
    source, out = shutil.copytree(shapes, tmp_path / "source"), tmp_path / "out"
    (source / "notes.csv").write_text("day,weather\n")  # a kind of file that the release did not list
    run_release_commands(RELEASE, source, out, ["run", *OPTIONS], ["evolve", *SEARCH, "--generations", "1"])
    assert not (out / ".yolobatch/versions").exists()

    trained, trial = hash_files(out / "runs/exp/weights"), hash_files(out / "runs/search/trials")
    place = ["--data", source, "--out", out]
    before = hash_files(out)
    assert "nothing to do" in yolobatch("train", *place, *OPTIONS, "--dry-run").assert_succeeded()
    for command in (["run", *place, *OPTIONS, "--name", "new"], ["train", "--resume", out / "runs/stopped"]):
        for where in ([], ["--cluster", "default"]):
            assert "would first be kept" in yolobatch(*command, *where, "--dry-run").assert_succeeded()
    assert hash_files(out) == before
    assert get_run_states(out) == {"exp": "finished", "search": "searched", "stopped": "stopped"}
    assert "train     done" in yolobatch("status", "--out", out).assert_succeeded()
    assert "nothing to do" in yolobatch("train", *place, *OPTIONS).assert_succeeded()
    assert "Epoch" not in yolobatch("run", *place, *OPTIONS).assert_succeeded()

    replace_dataset_and_delete_source(source, out)
    printed = yolobatch("train", "--resume", out / "runs/stopped").assert_succeeded()
    assert "batches of 16, " in printed
    assert "resuming at step 3" in printed and "Epoch 1/2" not in printed
    printed = yolobatch("evolve", "--out", out, *SEARCH, "--generations", 2).assert_succeeded()
    assert "Trial 2," in printed and "Trial 1, of" not in printed
    assert trial.items() <= hash_files(out / "runs/search/trials").items()
    for command in (["evaluate", "--split", "train"], ["export", "--formats", "torchscript"]):
        assert "Epoch" not in yolobatch(*command, "--out", out).assert_succeeded()
    assert hash_files(out / "runs/exp/weights") == trained


@pytest.mark.slow
def test_an_out_of_the_last_release_opens_resumes_and_is_not_retrained(shapes, tmp_path):
    source, out = shutil.copytree(shapes, tmp_path / "source"), tmp_path / "out"
    commands = [
        ["run", *OPTIONS, "--int8"],
        ["crossval", *OPTIONS, "--name", "folds", "--epochs", "1", "--folds", "2"],
        ["train", *OPTIONS, "--name", "tiled", "--epochs", "1", "--tile", "on", "--tile-scale", "0.5"],
    ]
    run_release_commands(LAST_RELEASE, source, out, *commands)

    def hash_models():
        files = hash_files(out / "runs").items()
        return {path: digest for path, digest in files if path.endswith(".safetensors") and "stopped/" not in path}

    models, before = hash_models(), hash_files(out)
    states = {"exp": "finished", "folds": "cross-validated", "tiled": "finished", "stopped": "stopped"}
    assert get_run_states(out) == states and len(models) >= 6
    assert "train     done" in yolobatch("status", "--out", out).assert_succeeded()
    assert hash_files(out) == before
    int8_model = shutil.copy(out / "runs/exp/export/model.int8.onnx", tmp_path)
    float_model = shutil.copy(out / "runs/exp/export/model.onnx", tmp_path)
    stated = read_json(out / "runs/exp/metrics.json")
    for command in commands:
        assert "Epoch" not in yolobatch(*command, "--data", source, "--out", out).assert_succeeded()
    assert "model.int8.onnx" in (out / "runs/exp/report.html").read_text()

    photos = shutil.copytree(source / "JPEGImages", tmp_path / "photos")
    replace_dataset_and_delete_source(source, out)
    printed = yolobatch("train", "--resume", out / "runs/stopped").assert_succeeded()
    assert "resuming at step 3" in printed and "Epoch 1/2" not in printed
    assert "biased" not in yolobatch("review", "--out", out, "--name", "folds").assert_succeeded()
    for name in ("exp", "tiled", "stopped"):  # each on all the images of its own dataset version
        yolobatch("evaluate", "--out", out, "--name", name, "--split", "train").assert_succeeded()
        assert read_json(out / f"runs/{name}/metrics.json")["images"] == 24 - stated["images"]
    yolobatch("export", "--out", out, "--name", "tiled").assert_succeeded()
    for path in ("weights/best.safetensors", "export/model.onnx"):
        assert parse_weights((out / "runs/tiled" / path).read_bytes(), path).tiling == Tiling(0.5, 2, 64)
    for model in (api.load(int8_model), api.load(float_model)):
        assert (model.classes, model.img_size) == (list(stated["per_class"]), 64)
        assert len(model(photos / "0000.jpg", conf=1e-6, max_det=1)) == 1
    assert hash_models() == models and get_run_states(out) == states | {"stopped": "finished"}


@pytest.mark.parametrize("commit", [RELEASE, LAST_RELEASE])
def test_the_commands_of_its_manual_are_still_accepted(commit, tmp_path):
    release = check_out(commit, tmp_path)
    text = "\n".join(file.read_text() for file in [release / "README.md", *release.glob("docs/*.md")]).replace(
        "\\\n", ""
    )
    lines = re.findall(r"(?:^|`)yolobatch ([a-z]+ --[^`#\n]*)", text, re.MULTILINE)
    assert len(lines) > 15
    for line in lines:
        command, *arguments = shlex.split(re.sub(r"[\[\]]", "", line))
        assert _parse_arguments(command, arguments)
