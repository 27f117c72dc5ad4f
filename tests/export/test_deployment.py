"""Exports of trained models: their mAP, and parity of the detections across runtimes."""

import os
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace
from importlib import metadata

import numpy as np
import onnxruntime
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image

import yolobatch as api
from tests.harness import (
    COMMAND,
    ROOT,
    compute_pycocotools_map,
    get_shared_path,
    hash_files,
    read_json,
    require_dependency,
    yolobatch,
)
from yolobatch.data.store.tiling import Tiling
from yolobatch.exporting import quantization
from yolobatch.inference.backends.runtimes import get_openvino_core
from yolobatch.models.weights.files import parse_weights

pytestmark = pytest.mark.slow

SIZE = 128
# Box (pixels) and score tolerances. At a non-integer resize ratio, ONNX Runtime and Pillow round a few pixels in 1,000
# to adjacent levels.
RESCALED = (0.5, 0.01)
FILES = ["model.onnx", "openvino", "model.nms.onnx", "model.int8.onnx", "openvino-int8"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("deployed")
    options = [
        "--data",
        get_shared_path("data/bccd"),
        "--weights",
        get_shared_path("weights/yolov5n.pt"),
        "--img-size",
        SIZE,
        "--notest",
    ]
    for cfg in ("yolov5n", "yolov5nu"):
        model = ["--out", out, "--name", cfg, "--cfg", cfg, "--epochs", 5, *options]
        model += ["--precision", "fp32"]  # or CPUs with bfloat16 would train other weights
        yolobatch("train", *model).assert_succeeded()
        yolobatch("run", *model, "--formats", "onnx,openvino", "--int8", "--nms").assert_succeeded()
        assert read_json(out / f"runs/{cfg}/metrics.json")["map50"] > 0.25
    return out


@pytest.fixture(params=["yolov5n", "yolov5nu"])
def run(request, trained):
    return trained / "runs" / request.param


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Images of common and unusual aspect ratios, larger and smaller than the network's input."""
    directory, originals = (
        tmp_path_factory.mktemp("photos"),
        sorted(get_shared_path("data/bccd/BCCD/JPEGImages").iterdir()),
    )
    for original, size in zip(originals, [(640, 480), (480, 640), (333, 121), (101, 77), (SIZE, SIZE)], strict=False):
        Image.open(original).resize(size).save(directory / f"{original.stem}.png")
    return directory


def assert_same_boxes(actual, expected, pixels=0.05, score=5e-4):
    """Compare rows of xyxy, score and class id. Near-tied scores may be reordered, or straddle a threshold."""
    assert len(expected) and abs(len(actual) - len(expected)) <= 0.02 * len(expected) + 1
    for rows, other_rows in ((actual, expected), (expected, actual)):
        is_close = (np.abs(rows[:, None] - other_rows[None]) <= [pixels] * 4 + [score, 0]).all(2).any(1)
        assert (~is_close).sum() <= 0.02 * len(rows) + (len(rows) > 10)


def stack_detections(detections):
    return np.column_stack([detections.boxes, detections.scores, detections.class_ids])


def test_each_export_is_evaluated_and_timed_and_has_a_small_map_drop(run):
    summary, metrics = read_json(run / "export/export.json"), read_json(run / "metrics.json")
    assert [file["path"] for file in summary["files"]] == FILES + ["model.pt"] * (run.name == "yolov5nu")
    assert summary["torch"]["map50_95"] == pytest.approx(metrics["map50_95"], abs=1e-4)
    assert (summary["images"], summary["is_sample"]) == (metrics["images"], False)
    for file in summary["files"]:
        export_path = run / "export" / file["path"]
        assert file["bytes"] == sum(
            part.stat().st_size for part in (export_path.iterdir() if export_path.is_dir() else [export_path])
        )
        assert file["milliseconds"] > 0 and f"{file['path']}, at" in (run / "report.html").read_text()
        map_drop = metrics["map50_95"] - file["map50_95"]
        if "int8" in file["path"] and map_drop > 0.01:  # any quantization moves so weak a model's mAP this much
            assert map_drop < 0.015 and file["float_layers"] and "more than 0.01" in file["warning"]
        else:
            assert map_drop <= (0.01 if "int8" in file["path"] else 0.005)


@pytest.mark.parametrize("path", ["model.int8.onnx", "openvino", "openvino-int8/model.xml"])
def test_evaluate_reproduces_the_reported_map_of_an_export(run, path, tmp_path):
    name = tmp_path.name
    yolobatch(
        "evaluate", "--out", run.parent.parent, "--name", name, "--weights", run / "export" / path
    ).assert_succeeded()
    reported_map = {file["path"]: file["map50_95"] for file in read_json(run / "export/export.json")["files"]}
    assert compute_pycocotools_map(run.parent / name)[1] == pytest.approx(
        reported_map[path.partition("/")[0]], abs=1e-4
    )
    excluded_counts = [
        read_json(directory / "metrics.json")["left_out_as_seen"] for directory in (run, run.parent / name)
    ]
    assert excluded_counts[0] == excluded_counts[1]


@pytest.mark.parametrize("path", FILES[:3])
def test_an_export_gives_the_boxes_of_its_weights(run, path, photos):
    model, files = api.load(run / "export" / path, precision="fp32"), sorted(photos.iterdir())
    expected = api.load(run, precision="fp32")(files, conf=0.005)
    for file, batched, reference in zip(files, model(files, conf=0.005), expected, strict=True):
        assert_same_boxes(stack_detections(batched), stack_detections(reference))
        assert_same_boxes(stack_detections(model(file, conf=0.005)), stack_detections(reference))


def test_the_nms_model_gives_the_boxes_of_predict(run, photos, tmp_path):
    options = ["--weights", run, "--source", photos, "--precision", "fp32", "--conf", 0.005, "--iou", 0.6]
    yolobatch("predict", "--out", tmp_path, *options).assert_succeeded()
    (results,) = tmp_path.glob("runs/exp/predictions/*")
    session = onnxruntime.InferenceSession(run / "export/model.nms.onnx")
    for image in read_json(results / "images.json")["images"]:
        pixels = np.asarray(Image.open(photos / image["file_name"]))
        threshold_inputs = {"conf": np.float32([0.005]), "iou": np.float32([0.6]), "max_det": np.int64([300])}
        rows = [row for row in read_json(results / "detections.json") if row["image_id"] == image["id"]]
        expected = np.array([[*row["bbox"], row["score"], row["category_id"]] for row in rows])
        expected[:, 2:4] += expected[:, :2]
        tolerances = () if max(pixels.shape) % SIZE == 0 else RESCALED
        assert_same_boxes(
            np.column_stack(session.run(None, {"image": pixels, **threshold_inputs})), expected, *tolerances
        )
        assert session.run(["scores"], {"image": pixels})[0].min(initial=1) > 0.25
    assert session.run(None, {"image": pixels, "conf": np.float32([1])})[0].shape == (0, 4)


@pytest.mark.parametrize("tiling", [Tiling(0.25, 1, 128), Tiling(0.75, 3, 128)])
def test_tiled_exports_give_the_boxes_of_their_weights(trained, photos, tmp_path, tiling):
    weights = parse_weights((trained / "runs/yolov5n/weights/best.safetensors").read_bytes(), "")
    (file := tmp_path / "tiled").write_bytes(replace(weights, tiling=tiling, max_det=2000).to_bytes())
    yolobatch("export", "--weights", file, "--out", tmp_path, "--formats", "onnx,openvino", "--nms").assert_succeeded()
    directory = tmp_path / "runs/exp/export"
    models = [
        api.load(model_path, precision="fp32")
        for model_path in (file, directory / "model.onnx", directory / "openvino")
    ]
    session = onnxruntime.InferenceSession(directory / "model.nms.onnx")
    for photo in sorted(photos.iterdir())[:3]:
        expected, *others = (stack_detections(model(photo, conf=0.05)) for model in models)
        inputs = {"image": np.asarray(Image.open(photo)), "conf": np.float32([0.05])}
        assert_same_boxes(np.column_stack(session.run(None, inputs)), expected, *RESCALED)
        for actual in others:
            assert_same_boxes(actual, expected)
    assert session.run(None, {"image": np.zeros((1, 1, 3), np.uint8), "conf": np.float32([1])})[0].shape == (0, 4)


def test_a_tiled_model_is_calibrated_on_tiles_and_its_map_matches_evaluate(trained, tmp_path):
    weights = parse_weights((trained / "runs/yolov5n/weights/best.safetensors").read_bytes(), "")
    (file := tmp_path / "tiled").write_bytes(replace(weights, tiling=Tiling(0.25, 2, 128)).to_bytes())
    arguments, run = ["--out", trained, "--name", tmp_path.name, "--weights", file], trained / "runs" / tmp_path.name
    yolobatch("export", *arguments, "--int8").assert_succeeded()
    yolobatch("evaluate", *arguments, "--precision", "fp32").assert_succeeded()
    expected = read_json(run / "metrics.json")["map50_95"]
    float_map, int8_map = (file["map50_95"] for file in read_json(run / "export/export.json")["files"])
    assert expected > 0.05 and float_map == pytest.approx(expected, abs=1e-3) and int8_map >= expected - 0.01


def test_int8_exports_decode_in_float_when_the_full_graph_is_run(run, photos):
    """Run the full graph, as a program without yolobatch does. Scores sharing a scale with coordinates would be 0."""
    image = np.asarray(Image.open(sorted(photos.iterdir())[-1]), np.float32).transpose(2, 0, 1)[None] / 255
    sessions = [onnxruntime.InferenceSession(run / "export" / file) for file in ("model.onnx", "model.int8.onnx")]
    float_output, int8_output = (session.run(None, {"images": image})[0][0] for session in sessions)
    assert sessions[1].get_outputs()[0].shape == [1, *float_output.shape]
    compiled = get_openvino_core().compile_model(run / "export/openvino-int8/model.xml", "CPU")
    for output in (int8_output, compiled(image)[0][0]):
        actual, expected = (rows if run.name == "yolov5n" else rows.T for rows in (output, float_output))
        top_indices = np.argsort(-expected[:, 4:].prod(1) if run.name == "yolov5n" else -expected[:, 4:].max(1))[:20]
        assert (
            np.abs(actual - expected)[top_indices, :4].mean() < 1
            and np.abs(actual - expected)[top_indices, 4:].mean() < 0.03
        )


@pytest.mark.parametrize("spoilt", ["one layer", "every layer"])
def test_an_int8_model_with_a_large_map_drop_is_retried(trained, tmp_path, monkeypatch, spoilt):
    quantize_weights = quantization.Quantizer._quantize_weights

    def corrupt_weights(self, graph, node, input_scale):
        is_corrupted = spoilt == "every layer" or "model.3." in node.input[1]
        quantize_weights(self, graph, node, input_scale)
        if is_corrupted:
            quantized = next(tensor for tensor in graph.initializer if tensor.name == f"{node.input[1]}/steps")
            quantized.raw_data = bytes(len(quantized.raw_data))

    monkeypatch.setattr(quantization.Quantizer, "_quantize_weights", corrupt_weights)
    if spoilt == "every layer":
        monkeypatch.setattr("yolobatch.exporting.int8._ERROR_FRACTIONS", [0.1])
    arguments = ["--out", trained, "--name", tmp_path.name, "--weights", trained / "runs/yolov5n"]
    output = yolobatch("export", *arguments, "--int8").assert_succeeded()
    _, int8 = read_json(trained / f"runs/{tmp_path.name}/export/export.json")["files"]
    assert "Trying again" in output
    if spoilt == "one layer":
        assert "model.3" in int8["float_layers"] and int8["loss"] <= 0.01 and "Warning" not in output
    else:
        assert int8["loss"] > 0.01 and f"Warning: model.int8.onnx loses {int8['loss']:.3f}" in output


def test_a_large_val_split_is_sampled(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("yolobatch.exporting.sample.MAX_EVALUATION_IMAGES", 10)
    arguments = ["--out", trained, "--name", tmp_path.name, "--weights", trained / "runs/yolov5n"]
    assert "On 10 of the " in yolobatch("export", *arguments).assert_succeeded()
    summary = read_json(trained / f"runs/{tmp_path.name}/export/export.json")
    assert summary["is_sample"] and summary["images"] == 10 and abs(summary["files"][0]["loss"]) < 1e-3


def test_a_later_export_updates_the_report_unless_it_was_edited(finished):
    report = finished[1] / "runs/exp/report.html"
    yolobatch("export", "--out", finished[1], "--formats", "torchscript").assert_succeeded()
    assert "model.torchscript, at" in report.read_text() and "model.onnx, at" in report.read_text()
    report.write_text("my notes")
    yolobatch("export", "--out", finished[1], "--nms").assert_succeeded()
    assert report.read_text() == "my notes"


def test_exports_run_without_torch(trained, photos, tmp_path):
    """Only the packages of images/inference.txt, their dependencies and the runtimes are importable."""
    listed = {line for line in (ROOT / "images/inference.txt").read_text().splitlines() if not line.startswith("#")}
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [line for line in listed - set(dependencies) if not line.startswith("opencv")] == []
    installed, pending = {"yolobatch"}, [Requirement(line) for line in [*listed, "onnx", "onnxruntime", "openvino"]]
    while pending:
        installed.add(canonicalize_name((requirement := pending.pop()).name))
        for dependency in map(Requirement, metadata.requires(requirement.name) or []):
            if not dependency.marker or any(
                dependency.marker.evaluate({"extra": extra}) for extra in requirement.extras or [""]
            ):
                pending.append(dependency)
    owners = metadata.packages_distributions().items()
    absent = [module for module, names in owners if not installed & set(map(canonicalize_name, names))]
    assert "torch" in absent
    script = """if True:
        import os, sys
        sys.modules.update({module: None for module in os.environ["ABSENT"].split() if module not in sys.modules})
        import yolobatch, yolobatch.cli
        exports, photos, out = sys.argv[1:]
        for path in ("model.onnx", "openvino-int8"):
            assert len(yolobatch.load(f"{exports}/{path}")(f"{photos}/BloodImage_00000.png", conf=0.005))
            yolobatch.cli.main(["predict", "--weights", f"{exports}/{path}", "--source", photos, "--out", out])
        place = ["--out", f"{exports}/../../..", "--name", "without-torch"]
        yolobatch.cli.main(["evaluate", "--weights", f"{exports}/model.onnx", *place])
        yolobatch.cli.main(["predict", "--weights", f"{exports}/..", "--source", photos, "--out", out])
    """
    command = [sys.executable, "-c", script, trained / "runs/yolov5n/export", photos, tmp_path]
    process = subprocess.run(command, env=os.environ | {"ABSENT": " ".join(absent)}, capture_output=True, text=True)
    assert process.stdout.count("objects in 5 images") == 2 and "Score:" in process.stdout, process.stderr
    assert process.stderr.startswith("yolobatch: This environment has no torch")


def test_nothing_is_sent_or_stored_for_telemetry(finished, tmp_path):
    require_dependency(shutil.which("strace"), "needs strace")
    require_dependency(not subprocess.run(["unshare", "-rn", "true"]).returncode, "needs network namespaces")
    (home := tmp_path / "home").mkdir()
    opt_out_names = ("TELEMETRY", "CI", "XDG_CACHE_HOME", "TF_BUILD", "JENKINS_URL")  # these would disable telemetry
    environment = {name: value for name, value in os.environ.items() if not any(word in name for word in opt_out_names)}
    traced = ["unshare", "-rn", "strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o", tmp_path / "trace"]
    export = ["export", "--out", finished[1], "--formats", "onnx,openvino", "--int8"]
    subprocess.run([*traced, *COMMAND, *export], env=environment | {"HOME": str(home)}, check=True)
    assert "AF_INET" not in (tmp_path / "trace").read_text() and not hash_files(home)
