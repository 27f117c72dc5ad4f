"""Compare each fused kernel with its reference, in values and in time. Prints the results as one line of JSON."""

import copy
import functools
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from yolobatch.config.hyperparameters import Hyperparameters
from yolobatch.inference.backends.replay import DEVICE_CANDIDATES, append_keep_flags, select_kept_rows, to_candidates
from yolobatch.inference.devices import bind_thread, create_autocast
from yolobatch.inference.nms import apply_nms
from yolobatch.inference.thresholds import build_eval_thresholds
from yolobatch.models.fused_blocks import fuse_blocks
from yolobatch.models.vendor import C3, Conv
from yolobatch.ops.convolution import RearrangedConvolutions
from yolobatch.ops.cuda_graphs import EAGER_CALLS, CUDAGraphFunction
from yolobatch.training.data.augmentation import ImagePool, build_parameter_table
from yolobatch.training.data.augmentation_params import sample_augmentation
from yolobatch.training.kernel_selection import KernelCheckResult

_TIMED_CALLS = 5


class KernelComparison(NamedTuple):
    """Two functions that return the same tensors, up to a relative error of `tolerance` in the 2-norm of each."""

    reference: Callable[[], list[Tensor]]
    kernel: Callable[[], list[Tensor]]
    tolerance: float
    is_capturable: bool = True


def _run_forward_backward(model: torch.nn.Module, x: Tensor, dy: Tensor, *leaves: Tensor) -> list[Tensor]:
    with create_autocast(dy.device, dy.dtype):
        y = model(x)
    return [y.detach(), *torch.autograd.grad(y, [*leaves, *model.parameters()], dy), *model.buffers()]


def _get_tolerance(dtype: torch.dtype) -> float:
    return max(1e-2, 8 * torch.finfo(dtype).eps)  # float32 convolutions run in TF32


def build_normalization_comparison(
    device: torch.device, dtype: torch.dtype, batch_size: int, side: int
) -> KernelComparison:
    """Compare on a C3 block, which covers a plain layer, a residual connection and a concatenation."""
    block = C3(64, 64).to(device, memory_format=torch.channels_last)
    fuse_blocks(fused_block := copy.deepcopy(block))
    x, dy = torch.randn(2, batch_size, side, side + 1, 64, device=device, dtype=dtype).permute(0, 1, 4, 2, 3)

    def run_block(block: torch.nn.Module) -> list[Tensor]:
        leaf = x.detach().requires_grad_()
        return _run_forward_backward(block, leaf, dy, leaf)

    return KernelComparison(
        functools.partial(run_block, block), functools.partial(run_block, fused_block), _get_tolerance(dtype)
    )


def build_convolution_comparison(
    device: torch.device, dtype: torch.dtype, batch_size: int, side: int
) -> KernelComparison:
    """Compare on the first three layers of YOLOv5."""
    layers = torch.nn.Sequential(Conv(3, 32, 6, 2, 2), Conv(32, 64, 3, 2), C3(64, 64))
    model = layers.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    convolutions = RearrangedConvolutions(rearranged_model := copy.deepcopy(model), device, dtype)
    images = torch.rand(batch_size, 4 * side, 4 * side, 3, device=device).permute(0, 3, 1, 2)
    dy = torch.randn(batch_size, side, side, 64, device=device, dtype=dtype).permute(0, 3, 1, 2)

    def run_rearranged() -> list[Tensor]:
        convolutions.cast_weights()
        results = _run_forward_backward(rearranged_model, images, dy)
        convolutions.join()
        return results

    return KernelComparison(
        functools.partial(_run_forward_backward, model, images, dy), run_rearranged, _get_tolerance(dtype)
    )


def build_augmentation_comparison(
    device: torch.device, _dtype: torch.dtype, batch_size: int, side: int
) -> KernelComparison:
    hyp, shape = Hyperparameters(degrees=20, perspective=0.001, mosaic=0.7), (side, side + 1)
    images = torch.randint(256, (batch_size, side, side, 3), dtype=torch.uint8, device=device)
    params = sample_augmentation(
        np.arange(batch_size), np.full((batch_size, 2), side), shape, 1, hyp, True, np.random.default_rng(0)
    )
    table = build_parameter_table(params).to(device)

    def build_renderer(use_kernel: bool) -> Callable[[], list[Tensor]]:
        pool = ImagePool(batch_size, side, hyp, device, use_kernel)
        pool.store_images(0, images)
        return lambda: [pool.render_batch(table, shape)]

    return KernelComparison(build_renderer(False), build_renderer(True), 2e-3)


def build_nms_comparison(device: torch.device, _dtype: torch.dtype, batch_size: int, side: int) -> KernelComparison:
    """Compare on coordinates that are multiples of 1/4, so that device float32 and host float64 IoUs agree."""
    rng, thresholds, row_count = (
        np.random.default_rng(0),
        build_eval_thresholds(side),
        min(12 * side, DEVICE_CANDIDATES),
    )
    boxes = rng.integers((0, 0, 40, 40), (2 * side, 2 * side, 200, 200), (batch_size, row_count, 4)) / 4
    scores = np.broadcast_to(np.geomspace(0.5, 0.002, row_count), (batch_size, row_count))
    rows = np.dstack([boxes, scores, rng.integers(3, size=scores.shape)])
    table = torch.from_numpy(rows).to(device, torch.float32)

    def run_nms(use_kernel: bool) -> list[Tensor]:
        tables = (append_keep_flags(table, thresholds) if use_kernel else table).cpu().numpy()
        candidates = (to_candidates(select_kept_rows(rows) if use_kernel else rows) for rows in tables)
        return [torch.from_numpy(apply_nms(image_candidates, thresholds)[0].boxes) for image_candidates in candidates]

    return KernelComparison(functools.partial(run_nms, False), functools.partial(run_nms, True), 0, is_capturable=False)


def measure_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Return the largest relative error among the tensors: infinity for a shape mismatch, NaN for a NaN."""
    errors = [
        float((tensor.double() - reference.double()).norm() / reference.double().norm().clamp(min=1e-30))
        if tensor.shape == reference.shape
        else np.inf
        for tensor, reference in zip(actual, expected, strict=True)
    ]
    return float(np.max(errors))


def _run_timed(
    function: Callable[[], list[Tensor]], device: torch.device, is_capturable: bool
) -> tuple[list[Tensor], float]:
    """Return the last call's results and the minimum time in seconds. Uses a CUDA graph where training would."""
    graph = CUDAGraphFunction(function, "a kernel's check", resets_peak=False)
    graph.is_enabled = use_graph = is_capturable and device.type == "cuda"
    seconds = []
    for _ in range(EAGER_CALLS + _TIMED_CALLS):
        started = time.perf_counter()
        results = graph()
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - started)
    return [tensor.clone() for tensor in results], min(seconds) if graph.is_captured == use_graph else float("inf")


def evaluate_kernel(comparison: KernelComparison, device: torch.device) -> KernelCheckResult:
    expected, reference_seconds = _run_timed(comparison.reference, device, comparison.is_capturable)
    actual, kernel_seconds = _run_timed(comparison.kernel, device, comparison.is_capturable)
    if not (error := measure_error(actual, expected)) <= comparison.tolerance:
        return KernelCheckResult(False, f"relative error {error:.1e}, over {comparison.tolerance:.1e}")
    return KernelCheckResult(kernel_seconds < reference_seconds, f"{reference_seconds / kernel_seconds:.1f}x")


COMPARISONS = {
    "normalization": build_normalization_comparison,
    "convolution": build_convolution_comparison,
    "augmentation": build_augmentation_comparison,
    "nms": build_nms_comparison,
}


def main(device_name: str, dtype_name: str) -> None:
    device, dtype = torch.device(device_name), getattr(torch, dtype_name)
    bind_thread(device)
    torch.manual_seed(0)
    results = {name: evaluate_kernel(build(device, dtype, 16, 160), device) for name, build in COMPARISONS.items()}
    print(msgspec.json.encode(results).decode())


if __name__ == "__main__":
    main(*sys.argv[1:])
