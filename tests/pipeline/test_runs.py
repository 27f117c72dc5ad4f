"""Several runs and dataset versions in one OUT: what they inherit, `runs`, `status` and `clean`."""

import json
import shutil

import pytest
import yaml

from tests.harness import TINY, hash_files, yolobatch
from tests.pipeline.killing import KILLED, run_killed
from tests.pipeline.test_staleness import edit_one_box

pytestmark = pytest.mark.slow


def test_runs_status_and_clean(finished):
    source, out = finished
    train = ["train", "--out", out, *TINY]
    edit_one_box(source)
    yolobatch(
        "prepare", "--data", source, "--out", out, "--val-fraction", 0.3
    ).assert_succeeded()  # no run will use this
    shutil.copy(source / "JPEGImages/0001.jpg", source / "JPEGImages/0002.jpg")
    yolobatch("prepare", "--data", source, "--out", out, "--val-fraction", 0.2).assert_succeeded()
    stopped = run_killed([*train, "--name", "b"], "runs/b/.yolobatch/checkpoint-1", 2)
    assert stopped.status == KILLED
    rows = json.loads(yolobatch("runs", "--out", out, "--json").assert_succeeded())
    assert [(row["name"], row["state"], row["dataset"]) for row in rows] == [
        ("b", "stopped", "v3"),
        ("exp", "finished", "v1"),
    ]
    output = yolobatch("status", "--out", out).assert_succeeded()
    assert f"{rows[1]['map50_95']:.3f}" in output and "b    stopped" in output and "train     done" in output

    before = hash_files(out)
    assert (
        "Would free" in yolobatch("clean", "--out", out, "--dry-run").assert_succeeded() and hash_files(out) == before
    )
    assert "datasets and packs" in yolobatch("clean", "--out", out).assert_succeeded()
    removed_paths = before.keys() - hash_files(out).keys()
    assert "runs/exp/.yolobatch/checkpoint-0" in removed_paths and all(
        ".yolobatch/" in path and "runs/b" not in path for path in removed_paths
    )
    assert "nothing to free" in yolobatch("clean", "--out", out).assert_succeeded()

    shutil.rmtree(source)
    assert "nothing to do" in yolobatch("run", "--out", out, *TINY).assert_succeeded()
    yolobatch("evaluate", "--out", out, "--split", "train").assert_succeeded()
    output = yolobatch(*train, "--name", "b").assert_succeeded()
    assert "resuming at step" in output and "dataset v3" in output
    shutil.move(out / "runs/exp", out / "elsewhere")
    assert json.loads(yolobatch("status", "--out", out, "--json").assert_succeeded())["name"] == "b"


def test_the_next_run_does_not_train_on_a_holdout(finished, tmp_path):
    from yolobatch.demo import write_demo_dataset
    from yolobatch.storage import Location

    _, out = finished
    dataset = hash_files(out / "dataset")
    write_demo_dataset(Location.from_url(tmp_path / "holdout"), count=10, seed=5)
    yolobatch("evaluate", "--out", out, "--data", tmp_path / "holdout").assert_succeeded()
    yolobatch("train", "--out", out, *TINY, "--name", "b").assert_succeeded()
    assert (
        hash_files(out / "runs/b/weights") == hash_files(out / "runs/exp/weights")
        and hash_files(out / "dataset") == dataset
    )


def test_a_moved_source_keeps_its_options(shapes, tmp_path):
    source, arguments = shutil.copytree(shapes, tmp_path / "a"), ["--out", tmp_path / "out"]
    yolobatch("prepare", "--data", source, *arguments, "--classes", "square,disc", "--one-based").assert_succeeded()
    before = hash_files(tmp_path / "out/dataset/labels")
    output = yolobatch(
        "anchors", "--data", source.rename(tmp_path / "b"), *arguments, "--weights", ""
    ).assert_succeeded()
    assert "--one-based" in output and hash_files(tmp_path / "out/dataset/labels") == before
    assert yaml.safe_load((tmp_path / "out/dataset/data.yaml").read_text())["names"] == ["square", "disc"]


def test_a_copied_run_is_exported_and_reports_why_it_cannot_be_evaluated(finished, tmp_path):
    run = shutil.copytree(finished[1] / "runs/exp", tmp_path / "runs/copy")
    arguments = ["--out", tmp_path, "--name", "copy"]
    yolobatch("export", *arguments, "--formats", "torchscript").assert_succeeded()
    assert (run / "export/model.torchscript").exists()
    yolobatch("evaluate", *arguments, "--split", "train").assert_refused("evaluate --data SOURCE")
    yolobatch("evaluate", *arguments, "--split", "train", "--data", finished[0]).assert_succeeded()


def test_the_selected_batch_size_is_stored_and_reused_on_other_gpus(shapes, tmp_path, monkeypatch):
    from tests.training.test_training import stop_at_step
    from yolobatch.config import batch_size

    train = ["train", "--data", shapes, "--out", tmp_path, *TINY[: TINY.index("--batch-size")], "--device", "cpu"]
    monkeypatch.setattr(batch_size, "compute_default_batch_size", lambda *_: 32)  # as for a long run on two GPUs
    stop_at_step(monkeypatch, 0)
    assert yolobatch(*train).status == 75
    monkeypatch.undo()
    assert "batches of 32, ranks: 1 x CPU" in yolobatch(*train).assert_succeeded()
    assert yaml.safe_load((tmp_path / "runs/exp/config.yaml").read_text())["chosen_batch_size"] == 32
