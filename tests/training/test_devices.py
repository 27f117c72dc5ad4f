"""Device selection, on mocked hardware."""

import os

import pytest
import torch

from yolobatch.errors import UserError
from yolobatch.inference.devices import choose_devices, resolve_dtype

BUILDS = {
    "13.0": "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120",
    "12.6": "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90",
    None: "",
}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def mock_machine(cuda, smi="Tesla, 580.1", capability=None):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{smi}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capability))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "get_arch_list", BUILDS[cuda].split)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla")

    return mock_machine


@pytest.mark.parametrize(
    ("cuda", "smi", "capability", "words"),
    [
        ("13.0", "Tesla, 580.1", (7, 0), "Tesla has compute capability 7.0.*make setup CUDA=12.6"),
        ("12.6", "Tesla, 580.1", (10, 0), "capability 10.0.*make setup CUDA=13`"),
        ("13.0", "NVIDIA A100, 550.54.15", None, "A100 has driver 550.54.15.*needs 580.*make image sif CUDA=12.6"),
        ("12.6", "NVIDIA A100, 470.82", None, "needs 525 or later. Have the driver updated"),
        (None, "NVIDIA A100, 580.1", None, "built without CUDA.*CUDA=13"),
        ("13.0", "Failed to initialize NVML: Driver/library version mismatch", None, "Restart"),
        ("13.0", "NVIDIA A100, 580.1", None, "does not start"),
    ],
)
def test_an_unusable_gpu_raises_an_error_with_a_hint_instead_of_falling_back(machine, cuda, smi, capability, words):
    machine(cuda, smi, capability)
    with pytest.raises(UserError, match=words):
        choose_devices("auto", None, 1)
    assert choose_devices("cpu", None, 1) == [torch.device("cpu")]


@pytest.mark.parametrize(
    ("cuda", "capability"), [("12.6", (6, 1)), ("12.6", (7, 0)), ("13.0", (8, 9)), ("13.0", (13, 0))]
)
def test_a_gpu_that_the_build_supports_is_selected(machine, cuda, capability):
    machine(cuda, capability=capability)
    assert choose_devices("auto", None, 1) == [torch.device("cuda:0")]


def test_the_cpu_is_selected_when_no_gpu_is_visible(machine, monkeypatch):
    machine("13.0", "No devices were found")
    assert choose_devices("auto", None, 1) == [torch.device("cpu")]
    machine("13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_devices("auto", None, 1) == [torch.device("cpu")]


def test_device_indices_are_relative_to_cuda_visible_devices_and_preserve_it(machine, monkeypatch):
    machine("13.0", capability=(9, 0))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert choose_devices("1,0", None, 2) == [torch.device("cuda:1"), torch.device("cuda:0")]
    with pytest.raises(ValueError, match="only 2 are visible"):
        choose_devices("3", None, 1)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "2,3"


def test_a_precision_that_the_gpu_lacks_is_rejected(machine):
    machine("12.6", capability=(7, 0))
    assert resolve_dtype(torch.device("cuda:0"), "auto") == torch.float16
    with pytest.raises(UserError, match="no bfloat16"):
        resolve_dtype(torch.device("cuda:0"), "bf16")
