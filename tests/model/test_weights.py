import argparse
import io
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.harness import get_shared_path, serve_directory, yolobatch
from yolobatch.errors import UserError
from yolobatch.models.detector import Detector
from yolobatch.models.spec import load_builtin_spec, parse_spec
from yolobatch.models.weights.files import parse_weights

NANO = load_builtin_spec("yolov5n")


def serialize_checkpoint(checkpoint):
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    return buffer.getvalue()


def test_weights_round_trip_with_their_metadata():
    anchors = np.arange(1, 19).reshape(3, 3, 2) * 3.25
    detector = Detector(NANO.replace_head(2, anchors), ["no", "猫"]).to(memory_format=torch.channels_last).eval()
    weights = parse_weights(detector.to_weights(96).to_bytes(), "")
    reloaded = Detector.from_weights(weights).eval()
    assert (weights.classes, weights.img_size) == (["no", "猫"], 96)
    np.testing.assert_array_equal(reloaded.head.anchors_px, anchors)
    for name, tensor in detector.state_dict().items():
        assert torch.equal(reloaded.state_dict()[name], tensor)


def test_pickled_code_is_never_executed(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match="mkdir, which is refused"):
        parse_weights(serialize_checkpoint({"model": Payload()}), "odd.pt")
    assert not (tmp_path / "ran").exists()


def test_an_unstripped_checkpoint_yields_its_ema_weights_and_trained_anchors(monkeypatch):
    import sys
    import types

    module = types.ModuleType("models.yolo")
    module.Model = type("Model", (torch.nn.Module,), {"__module__": "models.yolo"})
    monkeypatch.setitem(sys.modules, "models", types.ModuleType("models"))
    monkeypatch.setitem(sys.modules, "models.yolo", module)

    def build_model(value):
        stub_model = module.Model()
        stub_model.yaml, stub_model.names, stub_model.stride = (
            NANO.model_dump(),
            {0: "a", 1: "b"},
            torch.tensor([8.0, 16, 32]),
        )
        stub_model.model = torch.nn.ModuleDict(
            {"24": torch.nn.ModuleDict({"m": torch.nn.ModuleList([torch.nn.Conv2d(4, 21, 1)])})}
        )
        stub_model.model["24"].register_buffer("anchors", torch.full((3, 3, 2), 2.0))
        stub_model.model["24"]["m"][0].bias.data.fill_(value)
        return stub_model.half()

    extras = {"best_fitness": np.array([0.5]), "epoch": np.int64(3), "opt": argparse.Namespace(folder=Path("runs"))}
    weights = parse_weights(serialize_checkpoint({"model": build_model(1), "ema": build_model(2), **extras}), "")
    assert weights.classes == ["a", "b"]
    assert weights.tensors["model.24.m.0.bias"].tolist() == [2] * 21
    assert weights.spec.anchors == [[16] * 6, [32] * 6, [64] * 6]


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"<html>Not found</html>",
        serialize_checkpoint({"a": torch.ones(2)}),
        serialize_checkpoint({})[:60],
        b"\x08" + b"\0" * 7 + b"{}",
    ],
)
def test_unreadable_weights_raise_a_user_error(data):
    with pytest.raises(UserError, match=r"w\.pt cannot be read as weights"):
        parse_weights(data, "w.pt")


def test_a_model_yaml_cannot_name_code_or_old_layers():
    text = NANO.to_yaml()
    assert parse_spec(text.encode(), "") == NANO
    for old, new, message in [
        ("SPPF", "os.system", "cannot be"),
        ("[1024, 5]", "[1024, d]", "not a number"),
        ("SPPF", "Focus", "v6.0"),
    ]:
        with pytest.raises(UserError, match=message):
            parse_spec(text.replace(old, new).encode(), "m.yaml")


def test_a_new_head_keeps_box_objectness_and_known_class_rows():
    weights = parse_weights(get_shared_path("weights/yolov5n.pt").read_bytes(), "")
    detector = Detector(NANO.replace_head(2, NANO.anchors_px), ["platelet", "Dog"])
    assert detector.load_pretrained_weights(weights, transfer_head=True) == (342, 342)
    for level in range(3):
        actual = detector.head.m[level].weight.detach().numpy().reshape(3, 7, -1)
        expected = weights.tensors[f"model.24.m.{level}.weight"].reshape(3, 85, -1)
        np.testing.assert_array_equal(actual[:, :5], expected[:, :5])
        np.testing.assert_array_equal(actual[:, 6], expected[:, 5 + weights.classes.index("dog")])


@pytest.mark.slow
def test_official_weights_are_fetched_once_and_only_for_training(tmp_path, shapes, monkeypatch):
    (tmp_path / "yolov5s.pt").write_bytes(Detector(load_builtin_spec("yolov5s"), [""] * 80).to_weights(640).to_bytes())
    options = ["--data", shapes, "--img-size", 64, "--epochs", 1]
    with serve_directory(tmp_path) as (url, requested_paths):
        monkeypatch.setenv("YOLOBATCH_WEIGHTS_URL", url)
        monkeypatch.chdir(shapes)
        yolobatch("anchors", "--data", shapes, "--img-size", 64, "--out", tmp_path / "a").assert_succeeded()
        assert requested_paths == []
        for out in ("a", "b"):
            assert (
                "Starting from yolov5s.pt" in yolobatch("train", *options, "--out", tmp_path / out).assert_succeeded()
            )
        assert requested_paths == ["/yolov5s.pt"] * 2  # HEAD for its size, then GET

        result = yolobatch("run", *options, "--out", tmp_path / "c", "--cfg", "yolov5m")
        result.assert_refused(f"{url}/yolov5m.pt", "--weights PATH/yolov5m.pt")
        assert not (tmp_path / "c/dataset").exists()


def test_tensors_that_do_not_match_the_spec_are_rejected_with_the_file_name():
    weights = Detector(load_builtin_spec("yolov5n"), [str(index) for index in range(80)]).to_weights(64)
    del weights.tensors["model.1.conv.weight"]
    with pytest.raises(UserError, match=r"mine\.safetensors does not hold the model"):
        Detector.from_weights(parse_weights(weights.to_bytes(), "mine.safetensors"))
