"""Ultralytics and YOLOv5's `detect.py` on every export: each returns the expected detections or raises."""

import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import yolobatch as api
from tests import formats
from tests.classic import call_with_upstream
from tests.export.test_reading_back import build_untrained_weights, export_weights
from tests.harness import get_shared_path, yolobatch
from yolobatch.config.export_formats import EXPORT_FORMATS
from yolobatch.models.vendor import ASSETS

pytestmark = pytest.mark.slow

SIZE = 192
# Both tools recognize a directory's format by the suffix of its name.
DIRECTORY_NAMES = {"openvino": "a_openvino_model", "openvino-int8": "int8_openvino_model", "ncnn": "a_ncnn_model"}


def run_ultralytics(model_path, image_path, img_size):
    from ultralytics import YOLO

    boxes = YOLO(model_path, task="detect")(image_path, imgsz=img_size, iou=0.45, device="cpu")[0].boxes
    return np.column_stack([boxes.cls, boxes.xywhn, boxes.conf])


def run_detect_py(model_path, image_path, img_size):
    from tests.benchmarks.peers import detect_upstream

    output_directory = image_path.parent / f"detect-{model_path.name}"
    detect_upstream(image_path, model_path, output_directory, img_size, False)
    return np.loadtxt(output_directory / f"exp/labels/{image_path.stem}.txt", ndmin=2)[::-1]


def collect_results(run_tool, model_paths, image_path, img_size):
    """Return rows of class, normalized cxcywh and score, or the error's text, for each path."""
    import openvino
    import torch

    # The tools call these by the names that they had in earlier releases of torch and OpenVINO.
    torch.jit.load, sys.modules["openvino.runtime"] = torch.jit._serialization.load, openvino
    results = {}
    for name, model_path in model_paths.items():
        try:
            results[name] = run_tool(model_path, image_path, img_size)
        except Exception as error:
            results[name] = f"{type(error).__name__}: {error}"
    return results


def get_model_paths(export_directory):
    paths = {path.name: path for path in export_directory.iterdir() if path.name != "export.json"}
    for name in DIRECTORY_NAMES.keys() & paths.keys():
        paths[name] = shutil.copytree(paths[name], export_directory.parent / DIRECTORY_NAMES[name], dirs_exist_ok=True)
    return paths


@pytest.fixture
def image_path(tmp_path):
    """An image at the model's input size, because the tools resize images differently."""
    Image.open(ASSETS / "bus.jpg").resize((SIZE, SIZE)).save(tmp_path / "bus.png")
    return tmp_path / "bus.png"


@pytest.fixture(scope="module")
def anchor_based(tmp_path_factory):
    source, out = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("anchor-based")
    # For INT8 calibration. The model detects nothing in the val image, so no INT8 attempt is repeated.
    files = {"train/images/a.jpg": (ASSETS / "bus.jpg").read_bytes(), "val/images/a.jpg": formats.make_jpeg(0)}
    files |= {f"{split}/labels/a.txt": "0 0.5 0.5 0.2 0.2\n" for split in ("train", "val")}
    yolobatch(
        "prepare", "--data", formats.write_files(source, files | {"classes.txt": "person"}), "--out", out
    ).assert_succeeded()
    options = [
        "--weights",
        get_shared_path("weights/yolov5n.pt"),
        "--img-size",
        SIZE,
        "--formats",
        ",".join(EXPORT_FORMATS),
    ]
    yolobatch("export", "--out", out, *options, "--int8", "--nms").assert_succeeded()
    return get_model_paths(out / "runs/exp/export")


def test_ultralytics_rejects_every_anchor_based_export(anchor_based, image_path):
    results = call_with_upstream(collect_results, run_ultralytics, anchor_based, image_path, SIZE)
    assert len(results) == len(EXPORT_FORMATS) + 3
    assert isinstance(results.pop("model.pt2"), str)  # it has no loader for this format
    for name, result in results.items():
        assert "cannot decode an anchor-based" in str(result) and "--cfg yolov5nu" in result, name


def test_detect_py_returns_the_detections_of_the_checkpoint_for_anchor_based_exports(anchor_based, image_path):
    model_paths = anchor_based | {"checkpoint": get_shared_path("weights/yolov5n.pt")}
    results = call_with_upstream(collect_results, run_detect_py, model_paths, image_path, SIZE)
    for name in ("model.nms.onnx", "model.pt2", "ncnn"):
        assert isinstance(results.pop(name), str), name
    expected = results.pop("checkpoint")
    assert len(results) == 5 and expected.shape == (4, 6)
    for name, rows in results.items():
        assert not isinstance(rows, str), f"{name}: {rows}"
        if "int8" in name:  # quantization can reorder detections, and move a low score across the threshold
            assert np.abs(rows - expected[0]).max(1).min() < 0.1, name
        else:
            np.testing.assert_allclose(rows, expected, atol=1.01 / SIZE, err_msg=name)  # it rounds to whole pixels


def test_load_runs_anchor_based_exports_with_the_metadata_that_ultralytics_rejects(anchor_based, image_path):
    for name in ("model.onnx", "model.int8.onnx", "model.nms.onnx", "openvino", "openvino-int8"):
        assert api.load(anchor_based[name])(image_path).names[0] == "person", name


def test_detect_py_raises_for_anchor_free_exports(image_path, tmp_path):
    """`detect.py` reads a box index as a class id, which `names` lacks, or finds no model.yaml for OpenVINO."""
    export_directory = export_weights(
        build_untrained_weights("yolov5nu", ["a", "b"]), tmp_path, "--formats", "onnx,openvino,torchscript"
    )
    results = call_with_upstream(collect_results, run_detect_py, get_model_paths(export_directory), image_path, 64)
    assert str(results.pop("openvino")).startswith("TypeError")
    assert len(results) == 3 and all(str(result).startswith("KeyError") for result in results.values()), results
