"""Tiled runs, from training to prediction."""

import numpy as np
import pytest
from PIL import Image

import yolobatch as package
from tests.cluster.site import DEV_PROFILE, run_cli, run_in_cluster
from tests.harness import TINY, get_shared_path, hash_files, read_json, yolobatch
from tests.servers import build_s3_environment, create_minio_server
from tests.tiling.scenes import generate_scene, write_scenes
from tests.tiling.test_tiles import compute_errors_px
from tests.training.test_training import read_weights, stop_at_step
from yolobatch.data.store.tiling import Tiling
from yolobatch.storage import Location

pytestmark = pytest.mark.slow


def write_small_object_scenes(directory, count=6):
    return write_scenes(directory, count, (1200, 900), lambda rng: rng.integers(16, 30, 60))


def test_a_tiled_model_needs_no_option_and_predicts_in_source_pixels(tmp_path):
    source, out = write_small_object_scenes(tmp_path / "source", 12), tmp_path / "out"
    options = [
        "--weights",
        get_shared_path("weights/yolov5n.pt"),
        "--img-size",
        384,
        "--tile-size",
        128,
        "--epochs",
        14,
    ]
    assert "tiles of 128 px at scale" in yolobatch("run", "--data", source, "--out", out, *options).assert_succeeded()
    run_directory = out / "runs/exp"
    metrics = read_json(run_directory / "metrics.json")
    assert metrics["map50"] > 0.9 and "tiles of 128 px" in (run_directory / "report.html").read_text()

    yolobatch(
        "predict", "--out", out, "--source", out / "dataset/images/val", "--conf", 0.1, "--multi-label"
    ).assert_succeeded()
    predicted = read_json(next(run_directory.glob("predictions/*/detections.json")))
    assert predicted == [
        detection for detection in read_json(run_directory / "detections.json") if detection["score"] > 0.1
    ]

    pixels, boxes = generate_scene(np.random.default_rng(9), (3500, 700), [22] * 200)
    for model in (package.load(run_directory), package.load(run_directory / "export/model.onnx")):
        detections = model(pixels, conf=metrics["confidence"])
        assert np.mean(compute_errors_px(boxes, detections.boxes) < 5) > 0.9 and len(detections) < 1.1 * len(boxes)

    yolobatch("evaluate", "--out", out, "--img-size", 640).assert_refused("--tile-scale")
    yolobatch("evaluate", "--out", out, "--tile", "off").assert_succeeded()
    assert read_json(run_directory / "metrics.json")["map50_95"] < metrics["map50_95"] / 2


def test_a_tiled_run_resumes_bit_identically_and_keeps_its_cache_shards(tmp_path, monkeypatch):
    train_arguments = [
        "train",
        "--data",
        write_small_object_scenes(tmp_path / "source"),
        "--out",
        tmp_path / "out",
        *TINY,
        "--img-size",
        192,
    ]
    train_arguments += ["--tile-size", 64]
    yolobatch(*train_arguments, "--name", "straight").assert_succeeded()
    shard_digests = hash_files(tmp_path / "out/.yolobatch/pack")
    stop_at_step(monkeypatch, 7)
    assert yolobatch(*train_arguments).status == 75
    yolobatch("clean", "--out", tmp_path / "out").assert_succeeded()
    assert hash_files(tmp_path / "out/.yolobatch/pack") == shard_digests
    assert "resuming at step 8" in yolobatch("train", "--resume", tmp_path / "out/runs/exp").assert_succeeded()
    assert hash_files(tmp_path / "out/runs/exp/weights") == hash_files(tmp_path / "out/runs/straight/weights")
    assert read_weights(tmp_path / "out").tiling == Tiling(1, 1, 64)


def test_small_images_train_untiled_and_predict_suggests_tiling(finished, tmp_path):
    source, out = finished
    yolobatch("train", "--data", source, "--out", out, *TINY, "--name", "off", "--tile", "off").assert_succeeded()
    assert hash_files(out / "runs/off/weights") == hash_files(out / "runs/exp/weights")
    Image.new("RGB", (1000, 200)).save(tmp_path / "wide.png")
    predict_arguments = ["predict", "--out", out, "--source"]
    assert "--tile on" in yolobatch(*predict_arguments, tmp_path / "wide.png").assert_succeeded()
    assert "--tile on" not in yolobatch(*predict_arguments, tmp_path / "wide.png", "--tile", "on").assert_succeeded()
    assert "--tile on" not in yolobatch(*predict_arguments, source / "JPEGImages/0000.jpg").assert_succeeded()


@run_in_cluster()
def test_a_tiled_run_on_slurm_and_s3(tmp_path, monkeypatch):
    with create_minio_server(tmp_path / "s3") as server:
        for name, value in build_s3_environment(server).items():
            monkeypatch.setenv(name, value)
        Location.from_url("s3://bucket/source").write_files(
            [(file.name, file.read_bytes()) for file in write_small_object_scenes(tmp_path / "source").iterdir()]
        )
        options = ["--data", "s3://bucket/source", "--out", "s3://bucket/out", "--cluster", DEV_PROFILE, "--wait"]
        output = run_cli("run", *options, *TINY, "--img-size", 128).assert_succeeded()
        assert "tiles of 128 px at scale 1" in output and "On 1 val image" in output
        assert Location.from_url("s3://bucket/out/runs/exp/report.html").exists()
