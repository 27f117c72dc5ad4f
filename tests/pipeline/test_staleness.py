"""Which steps a change invalidates, and which outputs are never overwritten."""

import os
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.harness import COMMAND, TINY, hash_files, read_json, yolobatch

pytestmark = pytest.mark.slow


def run_pipeline(source, out, *options):
    return yolobatch("run", "--data", source, "--out", out, *TINY, *options)


def edit_one_box(source):
    """Change one box coordinate without changing the file size. Return the file and its previous text."""
    file = source / "Annotations/0003.xml"
    original_text = file.read_text()
    end = original_text.index("</xmax>")
    file.write_text(f"{original_text[: end - 1]}{int(original_text[end - 1]) ^ 1}{original_text[end:]}")
    return file, original_text


def test_a_run_writes_the_documented_files(finished):
    _, out = finished
    dataset = "data.yaml audit.json audit.html train.txt val.txt test.txt ImageSets/Main/trainval.txt"
    files = (
        "config.yaml anchors.json anchors.txt model.yaml results.csv metrics.json detections.json ground_truth.json "
        "weights/best.safetensors weights/last.safetensors export/model.onnx report.html split.txt"
    )
    assert set(dataset.split()) <= set(hash_files(out / "dataset"))
    assert set(files.split()) <= set(hash_files(out / "runs/exp"))
    assert "Epoch 2/2" in next((out / "runs/exp/logs").iterdir()).read_text()
    header, *rows = (out / "runs/exp/results.csv").read_text().splitlines()
    assert {"epoch", "seconds", "images_per_second", "data_wait_seconds", "map50", "map50_95"} <= set(header.split(","))
    assert [row.split(",")[0] for row in rows] == ["1", "2"]
    assert yaml.safe_load((out / "runs/exp/model.yaml").read_text())["nc"] == 3


def test_the_same_command_again_does_nothing_and_loads_no_torch(up_to_date):
    source, out = up_to_date
    before = hash_files(out)
    command = [COMMAND[0], "-X", "importtime", *COMMAND[1:], "run", "--data", source, "--out", out, *TINY]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "nothing to do" in process.stdout and "report.html" in process.stdout
    assert "torch" not in process.stderr.split()
    assert hash_files(out) == before


def test_the_saved_config_repeats_the_run(up_to_date):
    assert "nothing to do" in yolobatch("run", "--config", up_to_date[1] / "runs/exp/config.yaml").assert_succeeded()


def test_an_edited_annotation_changes_nothing_without_overwrite(finished):
    source, out = finished
    before = hash_files(out)
    edit_one_box(source)
    run_pipeline(source, out).assert_refused("stale", "Annotations/0003.xml was changed", "--name", "--overwrite")
    assert hash_files(out) == before


def test_a_run_survives_a_new_dataset_version_and_matches_its_restored_version(finished):
    source, out = finished
    trained, labels = hash_files(out / "runs/exp/weights"), hash_files(out / "dataset/labels")
    file, text = edit_one_box(source)
    yolobatch("prepare", "--data", source, "--out", out).assert_succeeded()
    assert len(set(hash_files(out / "dataset/labels").items()) - set(labels.items())) == 1
    run_pipeline(source, out).assert_refused("prepared again")
    assert "nothing to do" in yolobatch("evaluate", "--out", out).assert_succeeded()

    file.write_text(text)
    yolobatch("prepare", "--data", source, "--out", out).assert_succeeded()
    assert "Epoch" not in run_pipeline(source, out).assert_succeeded()
    assert hash_files(out / "runs/exp/weights") == trained


def test_an_added_image_is_detected(finished):
    source, out = finished
    shutil.copy(source / "JPEGImages/0000.jpg", source / "JPEGImages/new.jpg")
    run_pipeline(source, out).assert_refused("JPEGImages/new.jpg was added")


def test_a_copied_source_and_another_shard_count_retrain_nothing(finished, tmp_path):
    source, out = finished
    before = hash_files(out / "runs/exp/weights")
    shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copy)
    assert "Epoch" not in run_pipeline(tmp_path / "copy", out, "--shards", 3).assert_succeeded()
    assert hash_files(out / "runs/exp/weights") == before


@pytest.mark.parametrize("change", [("--epochs", 1), ("--img-size", 96), ("--val-fraction", 0.3)])
def test_a_changed_option_needs_a_new_name_or_overwrite(finished, change):
    source, out = finished
    before = hash_files(out)
    run_pipeline(source, out, *change).assert_refused(f"{change[0]} was ", f"is now {change[1]}")
    assert hash_files(out) == before
    assert "Epoch 1/" in run_pipeline(source, out, *change, "--overwrite").assert_succeeded()
    assert hash_files(out / "runs/exp/weights")["last.safetensors"] != before["runs/exp/weights/last.safetensors"]
    assert "nothing to do" in run_pipeline(source, out, *change).assert_succeeded()


def test_user_errors_change_no_file_even_with_overwrite(finished, tmp_path, monkeypatch):
    source, out = finished
    before = hash_files(out)
    (tmp_path / "empty").mkdir()
    (tmp_path / "bad.pt").write_text("<html>")
    run_pipeline(tmp_path / "missing", out, "--overwrite").assert_refused("missing does not exist")
    run_pipeline(tmp_path / "empty", out, "--overwrite").assert_refused("no images under")
    run_pipeline(source, out, "--overwrite", "--weights", tmp_path / "bad.pt").assert_refused(
        "bad.pt cannot be read as weights"
    )
    run_pipeline(source, out, "--overwrite", "--weights", "yolo5s.pt").assert_refused(
        "no file", "Did you mean yolov5s.pt"
    )
    run_pipeline(source, out, "--overwrite", "--epoch", 1).assert_refused("Did you mean --epochs")
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    run_pipeline(source, out, "--overwrite", "--epochs", 1, "--cluster", "default").assert_refused(
        "sbatch was not found"
    )
    assert hash_files(out) == before


def test_later_commands_need_only_out_and_redo_only_what_is_missing(finished):
    source, out = finished
    exported = (out / "runs/exp/export/model.onnx").read_bytes()
    (out / "runs/exp/export/model.onnx").unlink()
    shutil.rmtree(source)
    assert "Epoch" not in yolobatch("export", "--out", out).assert_succeeded()
    assert (out / "runs/exp/export/model.onnx").read_bytes() == exported
    yolobatch("evaluate", "--out", out, "--split", "train").assert_succeeded()
    assert read_json(out / "runs/exp/metrics.json")["split"] == "train"
    yolobatch("export", "--out", out, "--name", "typo").assert_refused("There is no run")
    assert "train     done" in yolobatch("status", "--out", out).assert_succeeded()


def test_a_dry_run_changes_nothing(shapes, tmp_path):
    text = yolobatch("run", "--data", shapes, "--out", tmp_path / "out", "--dry-run").assert_succeeded()
    assert text.count("run here") == 9
    assert not (tmp_path / "out").exists()


def test_training_uses_the_dataset_as_prepared(shapes, tmp_path):
    yolobatch("prepare", "--data", shapes, "--out", tmp_path, "--classes", "square,disc").assert_succeeded()
    text = yolobatch("anchors", "--data", shapes, "--out", tmp_path, "--weights", "").assert_succeeded()
    assert "--classes square,disc" in text
    assert yaml.safe_load((tmp_path / "runs/exp/model.yaml").read_text())["nc"] == 2


def test_each_step_runs_on_its_own_and_checks_its_inputs(shapes, finished, tmp_path):
    def run_step(name, *options):
        command = [sys.executable, "-m", f"yolobatch.jobs.{name}", "--out", tmp_path, *options]
        return subprocess.run(command, capture_output=True, text=True)

    assert run_step("index", "--data", shapes).returncode == 0
    assert run_step("convert", "--shard", "1", "--shards", "2").returncode == 0
    premature_process = run_step("split")
    assert (
        premature_process.returncode == 1
        and "split needs convert" in premature_process.stderr
        and "Traceback" not in premature_process.stderr
    )
    for name, *options in [
        ("convert", "--shard", "0", "--shards", "2"),
        ("split",),
        ("anchors", *TINY),
        ("pack", *TINY),
        ("train", *TINY),
        ("evaluate",),
        ("export",),
        ("report",),
    ]:
        process = run_step(name, *options)
        assert process.returncode == 0, process.stderr
    assert "nothing to do" in run_pipeline(shapes, tmp_path).assert_succeeded()
    assert hash_files(tmp_path / "runs/exp/weights") == hash_files(finished[1] / "runs/exp/weights")


def test_a_full_pipeline_from_and_to_s3(shapes, finished, s3):
    from yolobatch.storage import Location

    for name in hash_files(shapes):
        (Location.from_url(f"{s3}/shapes") / name).write((shapes / name).read_bytes())
    run_pipeline(f"{s3}/shapes", f"{s3}/out").assert_succeeded()
    for name in ("dataset/audit.json", "runs/exp/weights/best.safetensors"):
        assert (Location.from_url(f"{s3}/out") / name).read() == (finished[1] / name).read_bytes()
    assert "nothing to do" in run_pipeline(f"{s3}/shapes", f"{s3}/out").assert_succeeded()
