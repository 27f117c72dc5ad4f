"""Checkpoints of older releases, and models that cannot be built."""

import io
import zipfile

import pytest
import torch
import yaml

from tests.checkpoints import ANCHOR_BASED, ANCHOR_FREE, build_checkpoint, build_small_weights
from tests.harness import hash_files, read_json, yolobatch
from yolobatch.errors import UserError
from yolobatch.models.detector import Detector
from yolobatch.models.spec import parse_spec
from yolobatch.models.weights.files import parse_weights

TENSORS, KEYS = build_small_weights(ANCHOR_FREE).tensors, yaml.safe_load(ANCHOR_FREE)


def rewrite_pickle(data, transform):
    with zipfile.ZipFile(io.BytesIO(data)) as original, zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in original.namelist():
            archive.writestr(name, transform(original.read(name)) if name.endswith("data.pkl") else original.read(name))
    return buffer.getvalue()


def test_a_checkpoint_of_ultralytics_8_0_saved_with_dill():
    def convert_to_dill(pickled):
        assert b"c__builtin__\nset\n" in pickled
        array = b"Vscores\ncdill._dill\n_create_array\n(cnumpy.core.multiarray\n_reconstruct\n))NtRs."
        return pickled.replace(b"c__builtin__\nset\n", b"cdill._dill\n_load_type\nVset\n\x85R")[:-1] + array

    data = rewrite_pickle(build_checkpoint(TENSORS, {"yaml": KEYS}, "ultralytics.yolo.utils"), convert_to_dill)
    state = Detector.from_weights(parse_weights(data, "best.pt")).state_dict()
    assert all((state[name].numpy() == tensor).all() for name, tensor in TENSORS.items())


def test_a_dill_pickled_function_is_rejected():
    data = rewrite_pickle(build_checkpoint({}, {}), lambda _: b"cdill._dill\n_create_function\n.")
    with pytest.raises(UserError, match="_create_function, which is refused"):
        parse_weights(data, "best.pt")


@pytest.mark.parametrize("name", ["best.pt", "yolov8s-mine.pt"])
def test_a_checkpoint_without_a_scale_uses_the_first_scale(name):
    assert parse_weights(build_checkpoint(TENSORS, {"yaml": KEYS | {"scale": ""}}), name).spec.scale == "n"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"3, C3, [32,", b"100, C3, [60000,", "parameters"),
        (b"[32, 3, 2]", b"[32, 30001, 2]", "kernel"),
        (b"1, nn.Upsample, [None, 2,", b"6, nn.Upsample, [None, 30,", "outputs per pixel"),
        (b"[32, False]", b"[32, {a: b}]", "mapping"),
        (b"nc: 2", b"nc: 999999999", "nc"),
        (b"[[-1, 2], 1", b"[[-1, 4], 1", "different strides"),
        (b"[[6, 4], 1", b"[[6, 40], 1", "only 7 layers"),
        (b"1, Detect", b"9, Detect", "repeated"),
    ],
)
def test_an_invalid_model_yaml_is_rejected_before_it_is_built(old, new, message):
    with pytest.raises(UserError, match=rf"m\.yaml.*{message}"):
        parse_spec(ANCHOR_BASED.replace(old, new), "m.yaml")


def test_a_model_whose_feature_maps_exceed_the_image_size_is_rejected():
    spec = parse_spec(ANCHOR_FREE.replace(b"[32, 3, 4]", b"[32, 4]"), "m.yaml")  # an even kernel adds a row
    with pytest.raises(UserError, match="larger than the image"):
        Detector(spec, ["a", "b"])


def test_a_small_checkpoint_that_expands_past_the_size_limit_is_rejected():
    layers = [1]
    for _ in range(12):
        layers = [layers] * 10
    repeated_list = build_checkpoint({}, {"yaml": KEYS | {"backbone": layers}})
    repeated_value = build_checkpoint({"weight": torch.zeros(1).expand(600_000_000)}, {"yaml": KEYS})
    for data in (repeated_list, repeated_value):
        with pytest.raises(UserError, match=r"best\.pt.*limit"):
            parse_weights(data, "best.pt")


@pytest.mark.slow
def test_the_hint_for_mismatched_class_names_works_and_preserves_the_dataset(tmp_path, shapes):
    (weights := tmp_path / "pets.safetensors").write_bytes(build_small_weights(ANCHOR_BASED).to_bytes())
    evaluate_command, out = ["evaluate", "--weights", weights, "--device", "cpu"], tmp_path / "out"
    yolobatch("prepare", "--data", shapes, "--out", out).assert_succeeded()
    original_hashes, name = hash_files(out / "dataset"), read_json(out / "dataset/audit.json")["classes"][0]
    yolobatch(*evaluate_command, "--out", out).assert_refused("--single-cls", "--data and --rename")
    yolobatch(*evaluate_command, "--out", out, "--single-cls").assert_succeeded()
    yolobatch(
        *evaluate_command, "--out", out, "--name", "new", "--data", shapes, "--rename", f"{name}=cat"
    ).assert_succeeded()
    assert hash_files(out / "dataset") == original_hashes
