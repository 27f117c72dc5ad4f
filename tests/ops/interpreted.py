"""Comparisons of the Triton kernels with their references, for a process that sets TRITON_INTERPRET=1."""

import copy
from unittest import mock

import torch
from ultralytics.nn.modules import C3, SPPF, C2f, C3k2

from yolobatch.models.fused_blocks import fuse_blocks
from yolobatch.ops import normalization_kernel
from yolobatch.ops.normalization_kernel import Branch, normalize_activate
from yolobatch.training import kernel_checks

CPU = torch.device("cpu")


def compare_normalization():
    """Against float64, for odd sizes, a mean far above the deviation, and channel slices of residual and gradient."""
    for channel_counts, shape in [((8,), (1, 3, 5)), ((5, 70), (3, 7, 11)), ((16, 24), (2, 37, 9))]:
        norms = [torch.nn.BatchNorm2d(count, eps=1e-3, momentum=0.03) for count in channel_counts]
        for parameter in (parameter for norm in norms for parameter in norm.parameters()):
            torch.nn.init.normal_(parameter)

        def draw_slice(count, shape=shape):
            return torch.randn(*shape, count + 7).permute(0, 3, 1, 2)[:, 3 : 3 + count]

        inputs = [draw_slice(count) + 300 for count in channel_counts]
        residual, gradient = draw_slice(channel_counts[0]), draw_slice(sum(channel_counts))
        results = []
        for dtype in (torch.float32, torch.float64):
            own_norms = [copy.deepcopy(norm).to(dtype) for norm in norms]
            leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in (residual, *inputs)]
            branches = [Branch(*branch) for branch in zip(own_norms, leaves[1:], [leaves[0], None], strict=False)]
            if dtype == torch.float32:
                output = normalize_activate(branches)
            else:
                parts = [torch.nn.functional.silu(norm(x)) for norm, x, _ in branches]
                output = torch.cat([parts[0] + leaves[0], *parts[1:]], 1)
            leaves += [parameter for norm in own_norms for parameter in norm.parameters()]
            gradients = torch.autograd.grad(output, leaves, gradient.to(dtype))
            results.append([output, *gradients, *(buffer for norm in own_norms for buffer in norm.buffers())])
        torch.testing.assert_close(*results, rtol=1e-3, atol=2e-3, check_dtype=False, check_stride=False)


def compare_as_on_first_use():
    for name, build_comparison in kernel_checks.COMPARISONS.items():
        comparison = build_comparison(CPU, torch.float32, 3, 13)
        error = kernel_checks.measure_error(comparison.kernel(), comparison.reference())
        assert error < 1e-4, f"{name}: {error}"


def compare_blocks():
    """The blocks of both heads' models, among them those that pass channel slices as residuals."""
    for block in (
        C3(8, 16, 2),
        C3(8, 16, shortcut=False),
        C2f(8, 16, shortcut=True),
        C3k2(8, 16, c3k=True),
        SPPF(8, 8),
    ):
        fuse_blocks(fused_block := copy.deepcopy(block))
        x, results = torch.randn(2, 8, 5, 7, requires_grad=True), []
        for variant in (fused_block, block):
            y = variant(x)
            results.append([y, *torch.autograd.grad(y.square().sum(), [x, *variant.parameters()]), *variant.buffers()])
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3, check_stride=False)


def reject_incorrect_kernel():
    """Its input gradient is 5% too large."""

    class PlantedKernel:
        def __getitem__(self, grid):
            return lambda *arguments, **blocks: (correct_kernel[grid](*arguments, **blocks), arguments[7].mul_(1.05))

    correct_kernel = normalization_kernel.backpropagate_rows
    with (
        mock.patch.object(normalization_kernel, "backpropagate_rows", PlantedKernel()),
        mock.patch.multiple(kernel_checks, EAGER_CALLS=0, _TIMED_CALLS=1),
    ):
        verdict = kernel_checks.evaluate_kernel(
            kernel_checks.build_normalization_comparison(CPU, torch.float32, 1, 4), CPU
        )
    assert not verdict.is_selected and "relative error" in verdict.reason


if __name__ == "__main__":
    torch.manual_seed(0)
    compare_normalization()
    compare_blocks()
    compare_as_on_first_use()
    reject_incorrect_kernel()
