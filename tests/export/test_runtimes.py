"""Exports in their real runtimes, decoded as their consumers decode them, and evaluated with pycocotools."""

import ast
import importlib.util
import re
import shutil
import subprocess

import ncnn
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torch.jit._serialization import load as load_torchscript
from torchvision.ops import batched_nms

from tests.harness import TINY, compute_pycocotools_map, get_shared_path, read_json, require_dependency, yolobatch
from yolobatch.exporting import modules

pytestmark = pytest.mark.slow

SIZE = 192  # BCCD's images become 192 x 144


@pytest.fixture(scope="module", params=["--anchors fitted", "--classes WBC --dynamic"])
def run(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported")
    options = [
        "--weights",
        get_shared_path("weights/yolov5n.pt"),
        "--img-size",
        SIZE,
        "--epochs",
        4,
        "--precision",
        "fp32",
    ]
    options += request.param.removesuffix(" --dynamic").split()
    yolobatch("train", "--data", get_shared_path("data/bccd"), "--out", out, *options, "--notest").assert_succeeded()
    formats = ["--formats", "onnx,ncnn,torchscript,pt2", *["--dynamic"] * ("--dynamic" in request.param)]
    yolobatch("export", "--out", out, *formats).assert_succeeded()
    yolobatch("evaluate", "--out", out, "--precision", "fp32").assert_succeeded()
    assert read_json(out / "runs/exp/metrics.json")["map50"] > 0.25
    return out / "runs/exp"


def evaluate_decoded_rows(run, run_model, height, width=SIZE):
    """Return the mAP of `run_model`, which maps a letterboxed CHW image to cxcywh, objectness and class scores."""
    detections, left, top = [], (width - SIZE) // 2, (height - 144) // 2
    for image in read_json(run / "ground_truth.json")["images"]:
        canvas = Image.new("RGB", (width, height), (114, 114, 114))
        canvas.paste(
            Image.open(run / "../../dataset/images/val" / image["file_name"]).resize((SIZE, 144), 2), (left, top)
        )
        rows = torch.as_tensor(run_model(np.asarray(canvas, np.float32).transpose(2, 0, 1).copy() / 255)).float()
        box_index, class_id = (rows[:, 5:] * rows[:, 4:5] > 0.001).nonzero(as_tuple=True)
        score, rows = rows[box_index, 5 + class_id] * rows[box_index, 4], rows[box_index]
        xyxy = torch.cat([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2], 1)
        keep_indices = batched_nms(xyxy, score, class_id, 0.45)[:300]
        xyxy = ((xyxy - torch.tensor([left, top] * 2)) * 640 / SIZE).clamp(torch.zeros(4), torch.tensor([640, 480] * 2))
        detections += [
            {"image_id": image["id"], "category_id": c, "bbox": [x0, y0, x1 - x0, y1 - y0], "score": s}
            for (x0, y0, x1, y1), s, c in zip(
                *(part[keep_indices].tolist() for part in (xyxy, score, class_id)), strict=True
            )
        ]
    return compute_pycocotools_map(run, detections)


def evaluate_with_torch(run, height, width=SIZE):
    from yolobatch.models.detector import Detector
    from yolobatch.models.weights.files import parse_weights

    model = Detector.from_weights(parse_weights((run / "weights/best.safetensors").read_bytes(), "")).to_fused()
    return evaluate_decoded_rows(run, lambda x: model.head.decode(model(torch.from_numpy(x)[None]))[0], height, width)


def test_the_reference_decoding_of_the_torch_model_matches_evaluate(run):
    metrics = read_json(run / "metrics.json")
    assert evaluate_with_torch(run, 160) == pytest.approx((metrics["map50"], metrics["map50_95"]), abs=1e-3)


def test_onnx_as_fastdeploy_reads_it(run):
    model, session = onnx.load(run / "export/model.onnx"), onnxruntime.InferenceSession(run / "export/model.onnx")
    metadata, classes = session.get_modelmeta().custom_metadata_map, list(read_json(run / "metrics.json")["per_class"])
    assert model.ir_version <= 8 and model.opset_import[0].version <= 17
    assert metadata["stride"] == "32" and ast.literal_eval(metadata["names"]) == dict(enumerate(classes))
    height = 160 if (dynamic := len(classes) == 1) else SIZE
    batch = np.zeros((1 + dynamic, 3, height, SIZE), np.float32)
    assert session.run(None, {"images": batch})[0].shape == (len(batch), 63 * height * SIZE // 1024, 5 + len(classes))
    scores = evaluate_decoded_rows(run, lambda x: session.run(None, {"images": x[None]})[0][0], height)
    assert scores == pytest.approx(evaluate_with_torch(run, height), abs=0.005)


def test_ncnn_as_its_example_reads_it(run):
    header = (run / "export/ncnn/model.h").read_text()
    anchors = np.array(re.findall(r"([\d.]+)f\b", header), float).reshape(3, 3, 2)
    net = ncnn.Net()
    net.opt.use_vulkan_compute, net.opt.use_bf16_storage = False, False
    net.load_param(str(run / "export/ncnn/model.param")), net.load_model(str(run / "export/ncnn/model.bin"))

    def run_model(image):
        rows = []
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image).clone())
            for level, stride in enumerate((8, 16, 32)):
                raw = np.array(extractor.extract(f"out{level}")[1])
                assert raw.shape[1:] == (image.shape[1] // stride, SIZE // stride)
                for anchor, activations in zip(anchors[level], np.split(1 / (1 + np.exp(-raw)), 3), strict=True):
                    activations[:2] = (activations[:2] * 2 - 0.5 + np.indices(raw.shape[1:])[::-1]) * stride
                    activations[2:4] = (activations[2:4] * 2) ** 2 * anchor[:, None, None]
                    rows.append(activations.reshape(len(activations), -1).T)
        return np.concatenate(rows)

    assert evaluate_decoded_rows(run, run_model, 160) == pytest.approx(evaluate_with_torch(run, 160), abs=0.005)


def test_torchscript(run):
    model = load_torchscript(run / "export/model.torchscript")
    assert evaluate_decoded_rows(run, lambda x: model(torch.from_numpy(x)[None])[0], SIZE) == pytest.approx(
        evaluate_with_torch(run, SIZE), abs=0.005
    )


def test_pt2_map_matches_the_torch_model_and_export_json(run):
    model = torch.export.load(run / "export/model.pt2").module()
    height = 160 if len(read_json(run / "metrics.json")["per_class"]) == 1 else SIZE  # with and without --dynamic
    scores = evaluate_decoded_rows(run, lambda x: model(torch.from_numpy(x)[None])[0], height)
    assert scores == pytest.approx(evaluate_with_torch(run, height), abs=0.005)
    (reported,) = (file for file in read_json(run / "export/export.json")["files"] if file["path"] == "model.pt2")
    assert (reported["map50"], reported["map50_95"]) == pytest.approx(scores, abs=0.005) and reported[
        "milliseconds"
    ] > 0


def test_any_class_name_round_trips_through_the_c_header(finished, tmp_path):
    from yolobatch.models.weights.files import parse_weights

    require_dependency(shutil.which("gcc"), "needs a C compiler: install gcc")
    weights = parse_weights((finished[1] / "runs/exp/weights/best.safetensors").read_bytes(), "")
    weights.classes = ['a"b\\', "猫 ??/", "*/ 1%s"]
    (tmp_path / "w").write_bytes(weights.to_bytes())
    yolobatch("export", "--weights", tmp_path / "w", "--out", tmp_path, "--formats", "ncnn").assert_succeeded()
    body = 'for (int i = 0; i < kClassCount; i++) puts(kClassNames[i]); printf("%d %g", kImageSize, kAnchors[2][5]);'
    (tmp_path / "a.c").write_text(f'#include <stdio.h>\n#include "runs/exp/export/ncnn/model.h"\nint main() {{{body}}}')
    output = subprocess.check_output("gcc a.c && ./a.out", shell=True, cwd=tmp_path).decode()
    assert output.splitlines() == [*weights.classes, f"64 {weights.spec.anchors[2][5]:g}"]

    yolobatch("export", "--weights", tmp_path / "w", "--out", tmp_path).assert_succeeded()
    assert sorted(file.name for file in tmp_path.glob("runs/exp/export/*")) == ["export.json", "model.onnx", "ncnn"]
    listed = read_json(tmp_path / "runs/exp/export/export.json")["files"]
    assert [(file["path"], file["map50_95"]) for file in listed] == [("ncnn", None), ("model.onnx", None)]
    yolobatch(
        "export", "--weights", finished[1] / "runs/exp/weights/best.safetensors", "--out", tmp_path
    ).assert_succeeded()
    assert sorted(file.name for file in tmp_path.glob("runs/exp/export/*")) == ["export.json", "model.onnx"]


def test_an_export_that_fails_the_parity_check_is_not_written(finished, monkeypatch):
    source, out = finished
    shutil.rmtree(out / "runs/exp/export")
    to_fused = modules.Detector.to_fused

    def fuse_with_scaled_anchors(self):
        detector = to_fused(self)
        detector.head.anchors_px.mul_(1.1)
        return detector

    monkeypatch.setattr(modules.Detector, "to_fused", fuse_with_scaled_anchors)
    yolobatch("run", "--data", source, "--out", out, *TINY).assert_refused("ONNX model differs")
    assert not (out / "runs/exp/export").exists()


@pytest.mark.parametrize("where", [[], ["--cluster", "default"]])
def test_a_missing_exporter_is_reported_before_anything_starts(shapes, tmp_path, monkeypatch, where):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "pnnx" else find_spec(name))
    yolobatch("run", "--data", shapes, "--out", tmp_path, *TINY, "--formats", "ncnn", *where).assert_refused("[ncnn]")
    assert not list(tmp_path.iterdir())
