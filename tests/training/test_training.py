import csv
import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import pytest
import torch
import yaml
from PIL import Image

from tests.harness import COMMAND, TINY, hash_files, read_json, yolobatch
from yolobatch.models.weights.files import parse_weights
from yolobatch.training.trainer import Trainer

pytestmark = pytest.mark.slow


def read_weights(out, name="exp", weights_name="last"):
    return parse_weights((out / f"runs/{name}/weights/{weights_name}.safetensors").read_bytes(), "")


def read_results(out, name="exp"):
    return list(csv.DictReader((out / f"runs/{name}/results.csv").read_text().splitlines()))


def stop_at_step(monkeypatch, step):
    original_step = Trainer.optimizer_step

    def step_and_signal(self, current_step):
        original_step(self, current_step)
        if current_step == step:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Trainer, "optimizer_step", step_and_signal)


@pytest.mark.parametrize(
    ("step", "options"),
    [(3, ["--batch-size", 16]), (2, ["--adam", "--batch-size", 12, "--multi-scale"]), (2, ["--batch-size", 16])],
)
def test_a_stopped_run_resumes_bit_identically(shapes, tmp_path, monkeypatch, step, options):
    train = ["train", "--data", shapes, "--out", tmp_path, *TINY, "--epochs", 3, *options]
    yolobatch(*train, "--name", "straight").assert_succeeded()
    stop_at_step(monkeypatch, step)
    stopped = yolobatch(*train)
    assert stopped.status == 75 and f"at step {step + 1}" in stopped.text
    assert f"resuming at step {step + 1}" in yolobatch("train", "--resume", tmp_path / "runs/exp").assert_succeeded()
    assert hash_files(tmp_path / "runs/exp/weights") == hash_files(tmp_path / "runs/straight/weights")
    for resumed_row, uninterrupted_row in zip(read_results(tmp_path), read_results(tmp_path, "straight"), strict=True):
        assert float(resumed_row["box_loss"]) == pytest.approx(float(uninterrupted_row["box_loss"]), abs=2e-6)


def start_command(*arguments):
    return subprocess.Popen(
        [*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def wait_for_epoch(process):
    assert any(line.startswith("Epoch") for line in process.stdout)


def test_three_ranks_resume_bit_identically_after_kills_and_a_dead_and_a_hung_rank(shapes, tmp_path):
    train = ["train", "--data", shapes, "--out", tmp_path, *TINY, "--epochs", 14, "--device", "cpu", "--gpus", 3]
    assert "ranks: 3 x CPU" in yolobatch(*train, "--name", "straight").assert_succeeded()
    for delay_ms in random.Random(0).sample(range(500), 2):
        with start_command(*train) as killed:
            wait_for_epoch(killed)
            yolobatch(*train).assert_refused("in progress", killed.pid)
            time.sleep(delay_ms / 1000)
            killed.kill()
    for inject_failure, expected_message in {
        psutil.Process.kill: "killed by SIGKILL",
        psutil.Process.suspend: "was silent",
    }.items():
        with start_command(*train, "--rank-timeout", 15) as failing:
            wait_for_epoch(failing)
            inject_failure(
                next(rank for rank in psutil.Process(failing.pid).children() if "spawn_main" in str(rank.cmdline()))
            )
            output, _ = failing.communicate(timeout=60)
            assert failing.returncode != 0 and expected_message in output and "Traceback" not in output
    yolobatch(*train).assert_succeeded()
    assert hash_files(tmp_path / "runs/exp/weights") == hash_files(tmp_path / "runs/straight/weights")
    assert [row["epoch"] for row in read_results(tmp_path)] == [str(epoch) for epoch in range(1, 15)]


def test_in_a_sif_a_crash_in_the_first_validation_loses_no_step(shapes, tmp_path, monkeypatch):
    train = ["train", "--data", shapes, "--out", tmp_path, *TINY]
    yolobatch(*train, "--name", "straight").assert_succeeded()
    with monkeypatch.context() as unmounted:
        unmounted.setenv("APPTAINER_CONTAINER", "/images/yolobatch.sif")
        unmounted.setattr(Trainer, "_validate_model", lambda *_: Path("/gone/with/the/sif").read_bytes())
        yolobatch(*train).assert_refused("/gone")
    assert "resuming at step 3" in yolobatch(*train).assert_succeeded()
    assert hash_files(tmp_path / "runs/exp/weights") == hash_files(tmp_path / "runs/straight/weights")


def test_a_run_resumes_on_another_number_of_ranks(shapes, tmp_path, monkeypatch):
    train = ["train", "--data", shapes, "--out", tmp_path, *TINY, "--device", "cpu"]
    stop_at_step(monkeypatch, 1)
    assert yolobatch(*train).status == 75
    monkeypatch.undo()
    assert "2 x CPU" in (output := yolobatch(*train, "--gpus", 2).assert_succeeded()) and "resuming at step 2" in output
    assert [row["epoch"] for row in read_results(tmp_path)] == ["1", "2"]


def test_tensorboard_reads_every_epoch_and_the_first_batch_is_rendered(finished):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    _, out = finished
    events = EventAccumulator(str(out / "runs/exp/tensorboard")).Reload()
    for column in ("box_loss", "map50", "images_per_second"):
        expected = [(int(row["epoch"]), pytest.approx(float(row[column]))) for row in read_results(out)]
        assert [(event.step, event.value) for event in events.Scalars(column)] == expected
    assert Image.open(out / "runs/exp/train_batch.jpg").size == (3 * 68, 3 * 68)


def test_selected_anchors_persist_through_loading_resuming_saving_and_export(finished, tmp_path, monkeypatch):
    source, out = finished
    anchors = np.arange(5, 23).reshape(9, 2) * 1.5
    (tmp_path / "mine.txt").write_text(str(anchors.tolist()))
    shutil.copy(out / "runs/exp/weights/best.safetensors", tmp_path / "start.safetensors")
    assert read_weights(out).spec.anchors_px.reshape(9, 2).tolist() != anchors.tolist()
    options = ["--data", source, "--out", out, *TINY, "--name", "b", "--weights", tmp_path / "start.safetensors"]
    stop_at_step(monkeypatch, 2)
    assert yolobatch("run", *options, "--anchors", tmp_path / "mine.txt").status == 75
    (tmp_path / "start.safetensors").unlink()
    yolobatch("run", "--out", out, "--name", "b", "--resume").assert_succeeded()

    assert read_json(out / "runs/b/anchors.json")["anchors"] == anchors.tolist()
    assert yaml.safe_load((out / "runs/b/model.yaml").read_text())["anchors"] == anchors.reshape(3, 6).tolist()
    for weights_name in ("best", "last"):
        np.testing.assert_array_equal(read_weights(out, "b", weights_name).spec.anchors_px.reshape(9, 2), anchors)
    # A box's size is (2 sigmoid(logit))^2 times its anchor, so the anchors can be recovered from the exported output.
    from yolobatch.models.detector import Detector

    image = torch.rand(1, 3, 64, 64)
    (exported,) = onnxruntime.InferenceSession(out / "runs/b/export/model.onnx").run(None, {"images": image.numpy()})
    logits = Detector.from_weights(read_weights(out, "b", "best")).eval().requires_grad_(False)(image)
    factors = torch.cat(
        [(2 * level.view(3, 8, -1)[:, 2:4].sigmoid()).square().transpose(1, 2).flatten(0, 1) for level in logits]
    )
    np.testing.assert_allclose(
        exported[0, :, 2:4] / factors.numpy(), anchors.repeat(np.repeat([64, 16, 4], 3), 0), rtol=1e-3
    )


@pytest.mark.parametrize(
    "options", ["--seed 1", "--recipe classic", "--optimizer AdamW", "--multi-scale", "--rect", "--batch-size 4"]
)
def test_an_option_changes_the_model(finished, options):
    source, out = finished
    yolobatch("train", "--data", source, "--out", out, *TINY, "--name", "b", *options.split()).assert_succeeded()
    assert not np.array_equal(
        read_weights(out).tensors["model.1.conv.weight"], read_weights(out, "b").tensors["model.1.conv.weight"]
    )


@pytest.mark.parametrize("options", ["--cache none --workers 3", "--cache disk", "--memory-mb 1", "--nosave --notest"])
def test_an_option_does_not_change_the_model(finished, options):
    source, out = finished
    yolobatch("train", "--data", source, "--out", out, *TINY, "--name", "b", *options.split()).assert_succeeded()
    assert (
        hash_files(out / "runs/b/weights")["last.safetensors"]
        == hash_files(out / "runs/exp/weights")["last.safetensors"]
    )
    assert [bool(row["map50"]) for row in read_results(out, "b")] == ["--notest" not in options, True]


def test_freezing_and_one_class(finished):
    source, out = finished
    weights_options = ["--weights", out / "runs/exp/weights/last.safetensors"]
    yolobatch(
        "run", "--data", source, "--out", out, *TINY, *weights_options, "--name", "b", "--freeze", 10, "--single-cls"
    ).assert_succeeded()
    before, after = read_weights(out), read_weights(out, "b")
    is_unchanged = [
        np.array_equal(before.tensors[name], after.tensors[name])
        for name in ("model.9.cv1.conv.weight", "model.10.conv.weight")
    ]
    assert is_unchanged == [True, False] and after.classes == ["item"]
    assert list(read_json(out / "runs/b/metrics.json")["per_class"]) == ["item"]


def test_early_stopping_keeps_the_best_epoch(shapes, tmp_path, monkeypatch):
    scores, weights_by_epoch = iter([0.1, 0.5, 0.4, 0.3, 0.9]), []

    end_epoch = Trainer._end_epoch

    def record_and_end(self, epoch, metrics, writer):
        weights_by_epoch.append(writer.build_weights(self.ema.model).to_bytes())
        end_epoch(self, epoch, metrics, writer)

    monkeypatch.setattr(Trainer, "_end_epoch", record_and_end)
    monkeypatch.setattr(Trainer, "_validate_model", lambda *_: dict.fromkeys(["map50", "map50_95"], next(scores)))
    yolobatch("train", "--data", shapes, "--out", tmp_path, *TINY, "--epochs", 9, "--patience", 2).assert_succeeded()
    assert len(read_results(tmp_path)) == 4
    assert (tmp_path / "runs/exp/weights/best.safetensors").read_bytes() == weights_by_epoch[1]
    assert [row["is_best"] for row in read_results(tmp_path)] == ["0", "1", "0", "0"]

    (tmp_path / "runs/exp/weights/best.safetensors").unlink()
    output = yolobatch(
        "train", "--data", shapes, "--out", tmp_path, *TINY, "--epochs", 9, "--patience", 2
    ).assert_succeeded()
    assert "best.safetensors is missing. It now holds the weights of epoch 4" in output
    assert (tmp_path / "runs/exp/weights/best.safetensors").read_bytes() == weights_by_epoch[3]
    assert [row["is_best"] for row in read_results(tmp_path)] == ["0", "0", "0", "1"]
    assert json.loads(yolobatch("runs", "--out", tmp_path, "--json").assert_succeeded())[0]["map50"] == 0.3


def test_a_deleted_best_file_is_replaced_by_the_best_remaining_epoch(shapes, tmp_path, monkeypatch):
    train, scores = ["train", "--data", shapes, "--out", tmp_path, *TINY, "--epochs", 3], iter([0.9, 0.5, 0.3])
    monkeypatch.setattr(Trainer, "_validate_model", lambda *_: dict.fromkeys(["map50", "map50_95"], next(scores)))
    with monkeypatch.context() as first_run_patch:
        stop_at_step(first_run_patch, 3)
        assert yolobatch(*train).status == 75
    (tmp_path / "runs/exp/weights/best.safetensors").unlink()
    yolobatch(*train).assert_succeeded()
    assert [row["is_best"] for row in read_results(tmp_path)] == ["0", "1", "0"]
    assert len(set(hash_files(tmp_path / "runs/exp/weights").values())) == 2


def test_best_fitness_from_another_scoring_version_is_recomputed(shapes, tmp_path, monkeypatch):
    train, scores = ["train", "--data", shapes, "--out", tmp_path, *TINY], iter([0.9, 0.2, 0.3])
    monkeypatch.setattr(Trainer, "_validate_model", lambda *_: dict.fromkeys(["map50", "map50_95"], next(scores)))
    with monkeypatch.context() as previous_release_patch:
        previous_release_patch.setattr("yolobatch.training.trainer.SCORING_VERSION", 1)
        stop_at_step(previous_release_patch, 3)
        assert yolobatch(*train).status == 75
    yolobatch(*train).assert_succeeded()
    assert [row["map50"] for row in read_results(tmp_path)] == ["0.9", "0.3"]
    assert len(set(hash_files(tmp_path / "runs/exp/weights").values())) == 1  # the last epoch is the best


def test_a_diverging_run_stops_with_a_hint_and_finite_weights(shapes, tmp_path, monkeypatch):
    original_step = Trainer.forward_backward_step
    monkeypatch.setattr(
        Trainer,
        "forward_backward_step",
        lambda self, x, y: original_step(self, x * (np.nan if self.optimizer_step_count > 2 else 1), y),
    )
    yolobatch("train", "--data", shapes, "--out", tmp_path, *TINY).assert_refused("finite", "lr0")
    assert all(np.isfinite(tensor).all() for tensor in read_weights(tmp_path).tensors.values())
    monkeypatch.undo()
    assert "resuming at step 3" in yolobatch("train", "--data", shapes, "--out", tmp_path, *TINY).assert_succeeded()


def test_a_hyperparameter_file_is_compared_by_its_contents(shapes, tmp_path):
    train = ["train", "--data", shapes, "--out", tmp_path, *TINY, "--hyp", tmp_path / "hyp.yaml"]
    (tmp_path / "hyp.yaml").write_text("lr0: 2e-3  # as typed\nwarmup_epochs: 0\ngiou: 0\n")
    yolobatch(*train).assert_succeeded()
    first = read_results(tmp_path)[0]
    assert 0.001 < float(first["learning_rate"]) <= 0.002 and float(first["box_loss"]) == 0
    (tmp_path / "hyp.yaml").write_text("lr0: 3e-3")
    yolobatch(*train).assert_refused("hyp.yaml has changed")
    (tmp_path / "hyp.yaml").write_text("mosiac: 1")
    yolobatch(*train).assert_refused("Did you mean mosaic?")


def test_gpus_without_cuda_is_rejected_and_does_not_block_a_later_run(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    train = ["train", "--data", shapes, "--out", tmp_path, *TINY]
    yolobatch(*train, "--gpus", 2).assert_refused("no CUDA", "--device cpu")
    yolobatch(*train, "--epochs", 1).assert_succeeded()
