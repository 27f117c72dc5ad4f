"""The anchor-free models, compared with Ultralytics' implementation."""

import copy
import functools
import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.harness import TINY, read_json, yolobatch
from yolobatch.config.hyperparameters import Hyperparameters
from yolobatch.errors import UserError
from yolobatch.exporting.modules import to_ultralytics_model
from yolobatch.models.detector import Detector
from yolobatch.models.losses.task_aligned import TaskAlignedLoss
from yolobatch.models.spec import load_builtin_spec, parse_spec
from yolobatch.models.vendor import ASSETS, DetectionModel
from yolobatch.models.weights.files import parse_weights

FILES = {"yolov5nu": "yolov5n.yaml", "yolov8n": "yolov8n.yaml", "yolo11n": "yolo11n.yaml", "yolo26n": "yolo26n.yaml"}


def build_ultralytics_model(file):
    """Return an Ultralytics model with calibrated BatchNorm statistics, and its checkpoint in Ultralytics' format."""
    torch.manual_seed(0)
    model, buffer = DetectionModel(file, nc=3, verbose=False), io.BytesIO()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    model(torch.rand(4, 3, 64, 96))
    model.names, model.args = {0: "cat", 1: "dog", 2: "eel"}, SimpleNamespace(box=7.5, cls=0.5, dfl=1.5, epochs=10)
    saved = copy.deepcopy(model)
    saved.args = vars(model.args)
    torch.save({"model": None, "ema": saved, "train_args": {"imgsz": 64}}, buffer)
    return model, buffer.getvalue()


@pytest.mark.parametrize("name", FILES)
def test_boxes_and_losses_are_those_of_ultralytics(name):
    reference_model, file = build_ultralytics_model(FILES[name])
    weights = parse_weights(parse_weights(file, "best.pt").to_bytes(), "")
    assert weights.spec == load_builtin_spec(name).model_copy(update={"nc": 3}) and weights.classes == [
        "cat",
        "dog",
        "eel",
    ]
    assert parse_spec(weights.spec.to_yaml().encode(), "model.yaml") == weights.spec
    detector, images = Detector.from_weights(weights), torch.rand(2, 3, 64, 96)

    actual, image_indices = detector.eval().head.decode_candidates(detector(images), -1)
    expected = reference_model.eval()(images)[0][1].T
    torch.testing.assert_close(actual[image_indices == 1][:, [0, 1, 2, 3, 5, 6, 7]], expected, atol=2e-3, rtol=1e-3)

    targets = torch.tensor([[0, 1, 30, 20, 24, 30], [1, 0, 50, 40, 60, 30], [1, 2, 20, 20, 18, 18.0]])
    batch = {"batch_idx": targets[:, 0], "cls": targets[:, 1], "bboxes": targets[:, 2:] / torch.tensor([96, 64] * 2)}
    loss, criterion = TaskAlignedLoss(detector.head, Hyperparameters(), epochs=10), reference_model.init_criterion()
    loss.start_epoch(3)
    for _ in range(3 * hasattr(criterion, "update")):
        criterion.update()
    expected = criterion(reference_model.train()(images), batch)[0]
    torch.testing.assert_close(loss(detector.train()(images), targets) * 2, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["yolov8n", "yolo26n"])
@pytest.mark.parametrize("count", [0, 3, 60, 700])
def test_crowded_and_padded_boxes_give_the_loss_and_gradients_of_ultralytics(name, count):
    reference_model, rng = build_ultralytics_model(FILES[name])[0], np.random.default_rng(count)
    detector = Detector(load_builtin_spec(name).model_copy(update={"nc": 3}), list("abc"))
    channels, levels = 4 * detector.head.bin_count + 3, [(16, 20), (8, 10), (4, 5)] * len(detector.head.branches)
    logits = [torch.randn(3, channels, *shape).requires_grad_() for shape in levels]
    logit_bias = torch.cat([-0.5 * torch.arange(detector.head.bin_count).repeat(4), torch.zeros(3)]) + 2 * (
        detector.head.bin_count == 1
    )
    biased_logits = [level + logit_bias.view(-1, 1, 1) for level in logits]  # towards boxes of the targets' sizes
    columns = np.sort(rng.integers(3, size=count)), rng.integers(3, size=count), rng.uniform(20, 110, (count, 2))
    targets = torch.tensor(np.column_stack([*columns, rng.uniform(6, 70, (count, 2))]), dtype=torch.float32)

    def build_branch_outputs(feats):
        boxes, scores = torch.cat([level.flatten(2) for level in feats], 2).split([channels - 3, 3], 1)
        return {"boxes": boxes, "scores": scores, "feats": feats}

    predictions = (
        {"one2many": build_branch_outputs(biased_logits[:3]), "one2one": build_branch_outputs(biased_logits[3:])}
        if biased_logits[3:]
        else build_branch_outputs(biased_logits)
    )
    batch = {"batch_idx": targets[:, 0], "cls": targets[:, 1], "bboxes": targets[:, 2:] / torch.tensor([160, 128] * 2)}
    expected = reference_model.init_criterion()(predictions, batch)[0] / 3
    actual = TaskAlignedLoss(detector.head, Hyperparameters(), epochs=10)(
        biased_logits, torch.cat([targets, torch.zeros(9, 6)])
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    gradients = (torch.autograd.grad(loss.sum(), logits, retain_graph=True) for loss in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize("name", ["yolov5mu", "yolov8m", "yolo11m", "yolo26s"])
def test_other_model_sizes_have_the_ultralytics_tensor_shapes(name):
    models = (
        Detector(load_builtin_spec(name), [""] * 80),
        DetectionModel(f"{name.removesuffix('u')}.yaml", verbose=False),
    )
    actual, expected = ({key: value.shape for key, value in model.state_dict().items()} for model in models)
    assert actual == expected


def test_an_ultralytics_yaml_needs_a_scale_in_its_file_name():
    text = (ASSETS.parent / "cfg/models/11/yolo11.yaml").read_bytes()
    assert parse_spec(text, "mine/yolo11s-wide.yaml") == load_builtin_spec("yolo11s")
    with pytest.raises(UserError, match="scale: n"):
        parse_spec(text, "yolo11s/mine.yaml")
    with pytest.raises(UserError, match="Segment"):
        parse_spec((ASSETS.parent / "cfg/models/11/yolo11-seg.yaml").read_bytes(), "yolo11n-seg.yaml")


def test_a_new_head_keeps_the_box_layers_and_known_classes():
    weights = parse_weights(build_ultralytics_model("yolov8n.yaml")[1], "")
    detector = Detector(weights.spec.model_copy(update={"nc": 2}), ["Eel", "fox"])
    detector.load_pretrained_weights(weights, transfer_head=True)
    actual, expected = detector.to_weights(64).tensors, weights.tensors
    np.testing.assert_array_equal(actual["model.22.cv2.1.2.weight"], expected["model.22.cv2.1.2.weight"])
    np.testing.assert_array_equal(actual["model.22.cv3.1.2.weight"][0], expected["model.22.cv3.1.2.weight"][2])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov8n", "yolo26n"])
def test_a_full_run_exports_files_that_ultralytics_loads(name, shapes, tmp_path, monkeypatch):
    from ultralytics import YOLO
    from ultralytics.utils import nms

    import yolobatch as api

    monkeypatch.setattr(torch.jit, "load", torch.jit._serialization.load, raising=False)  # as docs/export.md says
    (tmp_path / "start.pt").write_bytes(build_ultralytics_model(FILES[name])[1])
    options = [*TINY, "--cfg", name, "--weights", tmp_path / "start.pt", "--formats", "onnx,ncnn,torchscript"]
    yolobatch("run", "--data", shapes, "--out", tmp_path, *options).assert_succeeded()
    run = tmp_path / "runs/exp"
    assert read_json(run / "anchors.json")["used"] == "none"

    pixels = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    actual = api.load(run, precision="fp32")(pixels, conf=1e-5, iou=1, max_det=3, multi_label=True)
    monkeypatch.setattr(nms, "non_max_suppression", functools.partial(nms.non_max_suppression, multi_label=True))
    for file in ("model.pt", "model.onnx", "model.torchscript"):
        (expected,) = YOLO(run / "export" / file).predict(
            pixels[..., ::-1], conf=1e-5, iou=1, max_det=300, device="cpu"
        )
        # Ultralytics keeps yolo26's boxes of negative width or height.
        expected = expected[(expected.boxes.xywh[:, 2:] > 0).all(1)][:3]
        assert [expected.names[int(class_id)] for class_id in expected.boxes.cls] == actual.names and len(actual) == 3
        np.testing.assert_allclose(expected.boxes.xyxy, actual.boxes, atol=0.05)
    model = ["--cfg", name, "--weights", tmp_path / "start.pt", "--img-size", 64]
    yolobatch("anchors", "--out", tmp_path, *model, "--name", "b", "--anchors", "fitted").assert_refused("anchor-free")


@pytest.mark.parametrize("name", ["yolov5nu", "yolo26n"])
def test_a_model_that_ultralytics_fine_tuned_keeps_the_width_of_its_class_layers(name):
    reference_model, buffer = DetectionModel(FILES[name], nc=3, verbose=False), io.BytesIO()
    reference_model.load(DetectionModel(FILES[name], nc=80, verbose=False), verbose=False)
    torch.save({"model": reference_model}, buffer)
    weights = parse_weights(parse_weights(buffer.getvalue(), "best.pt").to_bytes(), "")
    assert weights.spec.class_width == 80 and parse_spec(weights.spec.to_yaml().encode(), "model.yaml") == weights.spec
    detector, images = Detector.from_weights(weights).eval(), torch.rand(1, 3, 64, 64)
    expected = reference_model.eval()(images)[0][0].T
    actual = detector.head.decode_candidates(detector(images), -1)[0][:, [0, 1, 2, 3, 5, 6, 7]]
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)
    exported = to_ultralytics_model(detector)
    torch.testing.assert_close(exported(images)[0][0].T, expected, atol=2e-3, rtol=1e-3)
    assert exported.yaml["nc"] == len(exported.names) == 3
