"""What the Triton kernels can show without a GPU. `make bench-gpu` checks the rest."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

from tests.harness import ROOT
from tests.ops.compiled import compile_launches
from tests.training import stand_in
from tests.training.steps import build_trainer_and_loader
from yolobatch.runtime.console import capture_messages, log
from yolobatch.training import kernel_checks, kernel_selection
from yolobatch.training.distributed import RankContext
from yolobatch.training.kernel_checks import KernelComparison, evaluate_kernel
from yolobatch.training.kernel_selection import KernelCheckResult, KernelSelection, load_check_results

CPU = torch.device("cpu")


@pytest.mark.slow
def test_kernels_match_their_references_in_the_interpreter():
    command, environment = [sys.executable, "-m", "tests.ops.interpreted"], os.environ | {"TRITON_INTERPRET": "1"}
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dtype"), [(80, torch.float16), (90, torch.bfloat16)])
def test_every_kernel_compiles(capability, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with compile_launches(capability) as compiled:
        for build_comparison in kernel_checks.COMPARISONS.values():
            build_comparison(CPU, dtype, 1, 4).kernel()
    assert len(compiled) == 8 and all(f".target sm_{capability}" in kernel.asm["ptx"] for kernel in compiled.values())


def test_the_faster_of_two_equal_implementations_is_selected(monkeypatch):
    def get_fast():
        return [torch.ones(3)]

    def get_slow():
        return [torch.ones(3)]

    monkeypatch.setattr(
        kernel_checks, "_run_timed", lambda function, *_: (function(), 1 if function is get_fast else 4)
    )
    assert evaluate_kernel(KernelComparison(get_slow, get_fast, 0), CPU) == KernelCheckResult(True, "4.0x")
    assert not evaluate_kernel(KernelComparison(get_fast, get_slow, 0), CPU).is_selected


@pytest.mark.parametrize("values", [[1, 1, 1.1], [1, 1, torch.nan], [1, 1]])
def test_other_values_are_rejected(values):
    verdict = evaluate_kernel(
        KernelComparison(lambda: [torch.ones(3)] * 2, lambda: [torch.ones(3), torch.tensor(values)], 1e-2), CPU
    )
    assert not verdict.is_selected and "relative error" in verdict.reason


def test_a_verdict_is_cached_and_a_crashed_check_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(kernel_selection, "_CHECK_MODULE", "planted_check")
    cache_file, check = tmp_path / "verdicts.json", tmp_path / "planted_check.py"
    check.write_text("raise RuntimeError('an illegal memory access was encountered')")
    log.setLevel("INFO")
    with capture_messages() as lines:
        verdicts = load_check_results(cache_file, CPU, torch.float32)
    assert (
        verdicts == dict.fromkeys(KernelSelection._fields, KernelCheckResult(False, "not checked"))
        and not cache_file.exists()
    )
    assert "illegal memory access" in lines[-1]

    check.write_text("""print('{"nms": {"is_selected": true, "reason": "2.0x"}}')""")
    assert load_check_results(cache_file, CPU, torch.float32) == {"nms": KernelCheckResult(True, "2.0x")}
    check.unlink()
    assert load_check_results(cache_file, CPU, torch.float32) == {"nms": KernelCheckResult(True, "2.0x")}


def test_without_a_writable_home_the_cache_is_in_the_temporary_directory(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(kernel_selection.tempfile, "tempdir", str(tmp_path))
    directory = kernel_selection._find_writable_cache()
    assert directory.parent == tmp_path and directory == kernel_selection._find_writable_cache()


class ElementCounter(TorchDispatchMode):
    """Counts the elements that torch's operations and Triton's kernels read and write."""

    def __init__(self):
        super().__init__()
        self.element_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view and "empty" not in function.__name__:
            # The two gradients of a convolution count as one operation, whether they take one call or two.
            is_second_call = function is torch.ops.aten.convolution_backward.default and not args[-1][1]
            if not (is_second_call or function.__name__.startswith("new_")):
                self.add_tensors(*stand_in.collect_tensors(args[1:] if function.__name__.startswith("copy_") else args))
            if "batch_norm" in function.__name__:  # one pass for the sums, and one to apply them
                self.add_tensors(*stand_in.collect_tensors(args))
            self.add_tensors(*stand_in.collect_tensors(result))
        return result

    def add_tensors(self, *tensors):
        """A tensor that is passed twice moves once."""
        self.element_count += sum(size for _, size in {(tensor.data_ptr(), tensor.numel()) for tensor in tensors})


def count_step_elements(model, batch_size):
    counter, images = ElementCounter(), torch.rand(batch_size, 128, 128, 3).permute(0, 3, 1, 2)

    def count_launch(kernel, *arguments, **_):
        if not kernel.__name__.startswith("finalize"):  # the partial sums, of 3 dimensions, are few at any batch size
            counter.add_tensors(*(tensor for tensor in stand_in.collect_tensors(arguments) if tensor.ndim != 3))

    with mock.patch.object(JITFunction, "run", count_launch), counter:
        logits = model(images)
        torch.autograd.grad(logits, list(model.parameters()), [level.detach() for level in logits])
    return counter.element_count


@pytest.mark.slow
@pytest.mark.parametrize(("is_fused", "least_gb", "most_gb"), [(True, 20, 27), (False, 32, 38)])
def test_the_memory_traffic_of_a_yolov5s_step(monkeypatch, is_fused, least_gb, most_gb):
    """Forward and backward at batch 32 and 640 px in 16 bits, extrapolated from two small batches."""
    stand_in.install_cuda_mocks(monkeypatch)
    options = {
        "kernels": KernelSelection(normalization=is_fused, convolution=is_fused),
        "cuda_graphs": is_fused,
        "optimizer": "sgd",
    }
    model = build_trainer_and_loader("yolov5s", RankContext(0, 1, CPU), **options)[0].detector
    one, two = (count_step_elements(model, batch_size) for batch_size in (1, 2))
    gigabytes = 2 * (one + (two - one) * (32 * 5**2 - 1)) / 1e9
    print(f"{gigabytes:.1f} GB")
    assert least_gb < gigabytes < most_gb
