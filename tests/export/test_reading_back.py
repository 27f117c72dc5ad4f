"""The metadata of exports, and the files and options that are rejected."""

import json
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import yaml

import yolobatch as api
from tests.harness import TINY, serve_directory, yolobatch
from yolobatch.config.export_formats import EXPORT_FORMATS
from yolobatch.data.store.tiling import Tiling
from yolobatch.errors import UserError
from yolobatch.exporting.modules import to_ultralytics_model
from yolobatch.imaging.input_images import EncodedImage, letterbox_image
from yolobatch.imaging.tone_mapping import ToneMap
from yolobatch.models.detector import Detector
from yolobatch.models.spec import load_builtin_spec
from yolobatch.models.vendor import ASSETS
from yolobatch.models.weights.files import parse_weights, read_weights_file, resolve_weights_file
from yolobatch.storage import Location

pytestmark = pytest.mark.slow

NAMES = ['a"<b>&\\', "猫 ' {}", "\n\tyolobatch\x12"]


def build_untrained_weights(name, classes):
    """Return weights with a random head and fitted batch norm statistics, so that boxes depend on the image.

    The statistics include the images of `export`'s parity check. With statistics of noise alone, activations on a
    photograph grow so large that float32 rounding exceeds the parity tolerance.
    """
    photos = [EncodedImage(file.read_bytes()).decode_scaled(64).pixels for file in sorted(ASSETS.glob("*.jpg"))]
    nhwc_photos = np.stack([letterbox_image(pixels, 64, 96)[0] for pixels in photos])
    torch.manual_seed(0)
    detector = Detector(load_builtin_spec(name).model_copy(update={"nc": len(classes)}), classes)
    with torch.no_grad():
        for module in detector.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1
        detector(torch.cat([torch.rand(4, 3, 64, 96), torch.from_numpy(nhwc_photos).permute(0, 3, 1, 2) / 255]))
    return detector.to_weights(64)


def export_weights(weights, directory, *options):
    (directory / "weights").write_bytes(weights.to_bytes())
    yolobatch("export", "--weights", directory / "weights", "--out", directory, *options).assert_succeeded()
    return directory / "runs/exp/export"


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    extras = {"max_det": 700, "tone_map": ToneMap(10.0, 4000.5), "tiling": Tiling(0.5, 2, 64)}
    weights = replace(build_untrained_weights("yolov5nu", NAMES), seen=np.array([1, 2**63 + 5], np.uint64), **extras)
    return weights, export_weights(weights, tmp_path_factory.mktemp("own"), "--formats", ",".join(EXPORT_FORMATS))


def test_every_format_stores_the_complete_metadata(described):
    weights, directory = described
    for path in ("model.onnx", "openvino", "openvino/model.xml", "model.pt"):
        loaded = parse_weights(read_weights_file(resolve_weights_file(Location.from_url(directory / path))), path)
        assert (loaded.classes, loaded.max_det, loaded.img_size, loaded.seen.tolist()) == (
            NAMES,
            700,
            64,
            [1, 2**63 + 5],
        )
        assert (loaded.tone_map, loaded.tiling) == (weights.tone_map, weights.tiling)
    torchscript_metadata = json.loads(zipfile.ZipFile(directory / "model.torchscript").read("archive/extra/config.txt"))
    torch.export.load(directory / "model.pt2", extra_files=(extra_files := {"config.txt": ""}))
    ncnn_metadata = yaml.safe_load((directory / "ncnn/metadata.yaml").read_bytes())
    for metadata in (torchscript_metadata, json.loads(extra_files["config.txt"]), ncnn_metadata):
        assert metadata["yolobatch"] == weights.serialize_metadata()


def test_on_a_cluster_an_export_requests_no_gpu(described, shapes, tmp_path):
    predict = ["predict", "--source", shapes, "--out", tmp_path, "--cluster", "default", "--dry-run", "--weights"]
    assert "--gpus-per-node=1" in yolobatch(*predict, described[1] / "model.pt").assert_succeeded()
    assert "--gpus" not in yolobatch(*predict, described[1] / "model.onnx").assert_succeeded()


def test_an_openvino_model_is_read_from_a_url(described):
    with serve_directory(described[1]) as (url, _):
        assert api.load(f"{url}/openvino/model.xml").classes == NAMES


def test_signals_are_handled_after_openvino_models_have_been_freed(described):
    script = """
import gc, signal, sys, yolobatch
models = [yolobatch.load(sys.argv[1], precision="fp32") for _ in range(2)]
while models:
    del models[0]
    gc.collect()
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
signal.raise_signal(signal.SIGTERM)
"""
    assert subprocess.check_output([sys.executable, "-c", script, described[1] / "openvino"], text=True) == "handled\n"


@pytest.mark.parametrize("name", ["yolo26n", "yolov5n"])
def test_exports_with_attention_and_a_single_class_match_torch(name, tmp_path):
    directory = export_weights(
        build_untrained_weights(name, ["thing"]), tmp_path, "--formats", "onnx,openvino", "--nms"
    )
    expected = api.load(tmp_path / "weights", precision="fp32")
    for path in ("model.onnx", "openvino", "model.nms.onnx"):
        is_square = (name, path) == ("yolo26n", "model.onnx")  # its attention was traced at one size
        pixels = np.random.default_rng(0).integers(0, 256, (64, 64 if is_square else 30, 3), np.uint8)
        models = expected, api.load(directory / path, precision="fp32")
        # An untrained model's scores nearly tie, so neither their order nor NMS may decide what is compared.
        reference, actual = (model(pixels, conf=1e-9, iou=1, max_det=1000) for model in models)
        assert len(actual) == len(reference) > 10
        is_same_box = np.abs(reference.boxes[:, None] - actual.boxes).max(2) <= 0.05
        is_match = is_same_box & np.isclose(reference.scores[:, None], actual.scores, rtol=1e-2, atol=0)
        assert is_match.any(0).all() and is_match.any(1).all()
        if is_square:
            assert len(models[1](pixels[:20], conf=1e-4, max_det=3))
            with pytest.raises(UserError, match="up to 64 px"):
                api.load(directory / path, img_size=96)


@pytest.mark.parametrize("name", ["yolo26n", "yolov5n"])
def test_a_dynamic_pt2_program_takes_any_batch_size_and_shape(name, tmp_path):
    weights = build_untrained_weights(name, NAMES)
    program = torch.export.load(
        export_weights(weights, tmp_path, "--formats", "pt2", "--dynamic") / "model.pt2"
    ).module()
    detector = Detector.from_weights(weights).eval().requires_grad_(False)
    reference = to_ultralytics_model(detector) if name == "yolo26n" else lambda x: [detector.head.decode(detector(x))]
    for shape in [(1, 3, 32, 32), (3, 3, 32, 96), (2, 3, 160, 64)]:
        images = torch.rand(shape)
        outputs = program(images), reference(images)[0]
        actual, expected = (output.transpose(1, 2) if name == "yolo26n" else output for output in outputs)
        torch.testing.assert_close(actual[..., :4], expected[..., :4], atol=0.05, rtol=2e-3)
        torch.testing.assert_close(actual[..., 4:], expected[..., 4:], atol=1e-4, rtol=1e-2)
    with pytest.raises(RuntimeError, match="70"):
        program(torch.rand(1, 3, 70, 64))


def test_unsupported_uses_of_an_export_are_rejected(described, shapes, tmp_path):
    model, arguments = described[1] / "model.onnx", ["--out", tmp_path]
    yolobatch("train", "--data", shapes, *arguments, *TINY, "--weights", model).assert_refused("cannot be trained")
    assert not list(tmp_path.iterdir())
    yolobatch("export", *arguments, "--weights", model).assert_refused("is an export already")
    yolobatch("export", *arguments, "--weights", described[1] / "model.pt", "--int8").assert_refused(
        "yolobatch prepare"
    )
    yolobatch("export", *arguments, "--formats", "ncnn", "--int8").assert_refused("--int8 is for ONNX and OpenVINO")
    fixed_size = ["--weights", described[1] / "model.pt", "--formats", "ncnn"]
    yolobatch("export", *arguments, *fixed_size, "--dynamic").assert_refused("--dynamic has no effect")
    yolobatch("predict", *arguments, "--weights", model, "--source", shapes, "--precision", "bf16").assert_refused(
        "bf16"
    )
    with pytest.raises(UserError, match="on the CPU"):
        api.load(model, device="cuda")


def test_errors_name_the_file_that_cannot_be_run(described, tmp_path):
    directory, model = described[1], onnx.load(described[1] / "model.onnx")
    (tmp_path / "cut.onnx").write_bytes((directory / "model.onnx").read_bytes()[:100_000])
    del model.graph.node[5]
    onnx.save(model, tmp_path / "changed.onnx")
    del model.metadata_props[:]
    onnx.save(model, tmp_path / "foreign.onnx")
    shutil.copytree(directory / "openvino", tmp_path / "openvino")
    (tmp_path / "openvino/model.bin").write_bytes(b"0" * 1000)
    for model_path, message in [
        (tmp_path / "cut.onnx", "cut short"),
        (tmp_path / "foreign.onnx", "another tool"),
        (tmp_path / "changed.onnx", "cannot be run"),
        (tmp_path / "openvino", "cannot be run"),
        (directory / "ncnn", "only writes"),
        (directory / "model.torchscript", "only writes"),
        (directory / "model.pt2", "only writes"),
    ]:
        with pytest.raises(UserError, match=f"{model_path}.*{message}"):
            api.load(model_path)(np.zeros((64, 64, 3), np.uint8))
