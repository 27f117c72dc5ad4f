"""Following the hint in an error message that names an option resolves the error."""

import shutil

import pytest

from tests.harness import TINY, get_shared_path, hash_files, yolobatch

pytestmark = pytest.mark.slow


def test_weights_and_a_model_of_another_size(finished):
    source, out = finished
    anchors = ["anchors", "--data", source, "--out", out, "--img-size", 64, "--name", "b"]
    weights = ["--weights", out / "runs/exp/weights/best.safetensors"]
    yolobatch(*anchors, *weights, "--cfg", "yolov5s").assert_refused("Leave out --cfg", "--weights ''")
    yolobatch(*anchors, *weights).assert_succeeded()
    yolobatch(*anchors, "--weights", "", "--cfg", "yolov5s").assert_succeeded()


def test_nothing_to_resume_to_export_or_to_predict_with(finished):
    source, out = finished
    before, weights = hash_files(out / "runs/exp"), ["--weights", out / "runs/exp/weights/best.safetensors"]
    predict = ["predict", "--out", out, "--name", "b", "--source", source / "JPEGImages/0000.jpg"]
    yolobatch(*predict).assert_refused("give --weights")
    yolobatch(*predict, *weights).assert_succeeded()
    yolobatch("train", "--out", out, "--name", "b", "--resume").assert_refused("give --weights in place of --resume")
    yolobatch("train", "--out", out, "--name", "b", *TINY, "--epochs", 1, *weights).assert_succeeded()
    yolobatch("evaluate", "--out", out, "--name", "c", "--data", source).assert_refused(
        "train one with `yolobatch run`"
    )
    assert "run here" in yolobatch("run", "--out", out, "--name", "c", *TINY, "--dry-run").assert_succeeded()
    yolobatch("evaluate", "--out", out, *weights).assert_refused("Use a new --name")
    yolobatch("evaluate", "--out", out, *weights, "--name", "d").assert_succeeded()
    assert hash_files(out / "runs/exp") == before


def test_a_split_without_boxes_in_a_dataset_with_predefined_splits(finished, tmp_path):
    source = shutil.copytree(finished[1] / "dataset", tmp_path / "source")
    weights = [
        "--weights",
        get_shared_path("weights/yolov5n.pt"),
        "--single-cls",
        "--img-size",
        64,
    ]  # not trained on any of these images
    evaluate = ["evaluate", "--data", source, "--out", tmp_path / "out", *weights, "--split", "test"]
    yolobatch(*evaluate).assert_refused("--resplit and a larger --test-fraction")
    assert " test images" in yolobatch(*evaluate, "--resplit", "--test-fraction", 0.2).assert_succeeded()
