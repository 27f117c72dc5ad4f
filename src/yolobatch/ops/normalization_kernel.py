"""Training-mode BatchNorm, SiLU, residual addition and concatenation in three kernels for each direction.

A channels-last tensor (N, C, H, W) is read as a matrix of N*H*W rows and C columns. Row strides are arguments, so a
channel slice of a concatenation needs no copy. Reductions add a fixed set of partial sums, and are deterministic.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

BLOCK_ELEMENTS = 4096
MAX_BLOCK_COLUMNS = 64
REDUCTION_PROGRAMS = 512
WARP_COUNT = 8
_FINAL_COLUMNS = tl.constexpr(4)  # reduced by one program of the kernels that add the partial sums
_MAX_PARTIAL_SUMS = tl.constexpr(1024)


@triton.jit
def _locate_block(column_block, row_block, row_count, C, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return 64-bit row indices (ROWS, 1), column indices (COLUMNS,) and the mask of elements that exist."""
    rows = (row_block * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = column_block * COLUMNS + tl.arange(0, COLUMNS)
    return rows, columns, (rows < row_count) & (columns < C)


@triton.jit
def _locate_elementwise_block(row_count, C, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    block = tl.num_programs(0) - 1 - tl.program_id(0)  # last rows first: the reduction left them in the L2 cache
    return _locate_block(block % tl.cdiv(C, COLUMNS), block // tl.cdiv(C, COLUMNS), row_count, C, ROWS, COLUMNS)


@triton.jit
def _load_pair(pairs, columns, C):
    return tl.load(pairs + columns, columns < C, 0.0), tl.load(pairs + C + columns, columns < C, 0.0)


@triton.jit
def _store_pair(pairs, columns, C, first, second):
    tl.store(pairs + columns, first, columns < C)
    tl.store(pairs + C + columns, second, columns < C)


@triton.jit
def _add_partial_sums(partials, partial_count, C):
    columns = tl.program_id(0) * _FINAL_COLUMNS + tl.arange(0, _FINAL_COLUMNS)
    rows = tl.arange(0, _MAX_PARTIAL_SUMS)[:, None]
    pointers, mask = partials + rows * 2 * C + columns, (rows < partial_count) & (columns < C)
    return columns, tl.sum(tl.load(pointers, mask, 0.0), 0), tl.sum(tl.load(pointers + C, mask, 0.0), 0)


@triton.jit(do_not_specialize=["row_count"])
def sum_moments(x, partials, row_count, C, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The moments are about the first row, so that a large mean does not cancel the variance."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    origin = tl.load(x + columns, columns < C, 0.0).to(tl.float32)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for row_block in range(tl.program_id(1), tl.cdiv(row_count, ROWS), tl.num_programs(1)):
        rows, _, mask = _locate_block(tl.program_id(0), row_block, row_count, C, ROWS, COLUMNS)
        values = tl.where(mask, tl.load(x + rows * C + columns, mask).to(tl.float32) - origin, 0.0)
        total += values
        squares += values * values
    _store_pair(partials + tl.program_id(1) * 2 * C, columns, C, tl.sum(total, 0), tl.sum(squares, 0))


@triton.jit(do_not_specialize=["partial_count", "row_count"])
def finalize_moments(
    x, partials, moments, running_mean, running_var, batch_count, partial_count, row_count, C, eps, momentum
):
    columns, total, squares = _add_partial_sums(partials, partial_count, C)
    mask = columns < C
    offset = total / row_count
    mean = tl.load(x + columns, mask).to(tl.float32) + offset
    variance = tl.maximum(squares / row_count - offset * offset, 0.0)
    _store_pair(moments, columns, C, mean, tl.rsqrt(variance + eps))
    unbiased = variance * row_count / tl.maximum(row_count - 1, 1)
    tl.store(running_mean + columns, tl.load(running_mean + columns, mask) * (1 - momentum) + mean * momentum, mask)
    tl.store(running_var + columns, tl.load(running_var + columns, mask) * (1 - momentum) + unbiased * momentum, mask)
    if tl.program_id(0) == 0:
        tl.store(batch_count, tl.load(batch_count) + 1)


@triton.jit
def _load_parameters(moments, weight, bias, columns, C):
    mean, inverse_std = _load_pair(moments, columns, C)
    return mean, inverse_std, tl.load(weight + columns, columns < C, 0.0), tl.load(bias + columns, columns < C, 0.0)


@triton.jit(do_not_specialize=["row_count", "residual_rows"])
def normalize_rows(
    x, moments, weight, bias, residual, residual_stride, residual_rows, y, y_stride, row_count, C,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, mask = _locate_elementwise_block(row_count, C, ROWS, COLUMNS)
    values = tl.load(x + rows * C + columns, mask, 0.0)
    addend = tl.load(residual + rows * residual_stride + columns, mask & (rows < residual_rows), 0.0)
    mean, inverse_std, gamma, beta = _load_parameters(moments, weight, bias, columns, C)
    z = (values.to(tl.float32) - mean) * (inverse_std * gamma) + beta
    tl.store(y + rows * y_stride + columns, z * tl.sigmoid(z) + addend.to(tl.float32), mask)


@triton.jit
def _backpropagate_silu(values, gradients, mean, inverse_std, gamma, beta):
    normalized = (values.to(tl.float32) - mean) * inverse_std
    z = normalized * gamma + beta
    gate = tl.sigmoid(z)
    return normalized, gradients.to(tl.float32) * gate * (1 + z * (1 - gate))


@triton.jit(do_not_specialize=["row_count"])
def sum_gradients(
    x, dy, dy_stride, moments, weight, bias, partials, row_count, C, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    mean, inverse_std, gamma, beta = _load_parameters(moments, weight, bias, columns, C)
    dbeta = tl.zeros((ROWS, COLUMNS), tl.float32)
    dgamma = tl.zeros((ROWS, COLUMNS), tl.float32)
    for row_block in range(tl.program_id(1), tl.cdiv(row_count, ROWS), tl.num_programs(1)):
        rows, _, mask = _locate_block(tl.program_id(0), row_block, row_count, C, ROWS, COLUMNS)
        values = tl.load(x + rows * C + columns, mask, 0.0)
        gradients = tl.load(dy + rows * dy_stride + columns, mask, 0.0)
        normalized, dz = _backpropagate_silu(values, gradients, mean, inverse_std, gamma, beta)
        dbeta += dz
        dgamma += dz * normalized
    _store_pair(partials + tl.program_id(1) * 2 * C, columns, C, tl.sum(dbeta, 0), tl.sum(dgamma, 0))


@triton.jit(do_not_specialize=["partial_count"])
def finalize_gradients(partials, sums, partial_count, C):
    columns, dbeta, dgamma = _add_partial_sums(partials, partial_count, C)
    _store_pair(sums, columns, C, dbeta, dgamma)


@triton.jit(do_not_specialize=["row_count"])
def backpropagate_rows(
    x, dy, dy_stride, moments, weight, bias, sums, dx, row_count, C, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    rows, columns, mask = _locate_elementwise_block(row_count, C, ROWS, COLUMNS)
    values = tl.load(x + rows * C + columns, mask, 0.0)
    gradients = tl.load(dy + rows * dy_stride + columns, mask, 0.0)
    mean, inverse_std, gamma, beta = _load_parameters(moments, weight, bias, columns, C)
    normalized, dz = _backpropagate_silu(values, gradients, mean, inverse_std, gamma, beta)
    dbeta, dgamma = _load_pair(sums, columns, C)
    centred = dz - dbeta / row_count - normalized * (dgamma / row_count)
    tl.store(dx + rows * C + columns, centred * (gamma * inverse_std), mask)


class _Launch:
    """The grids, block sizes and partial-sum buffer for one input (N, C, H, W)."""

    def __init__(self, x: Tensor) -> None:
        channel_count = x.shape[1]
        block_columns = min(triton.next_power_of_2(channel_count), MAX_BLOCK_COLUMNS)
        block_rows = BLOCK_ELEMENTS // block_columns
        self.sizes = x.numel() // channel_count, channel_count
        self.blocks = {"ROWS": block_rows, "COLUMNS": block_columns, "num_warps": WARP_COUNT}
        row_blocks, column_blocks = triton.cdiv(self.sizes[0], block_rows), triton.cdiv(channel_count, block_columns)
        self.partial_count = min(row_blocks, triton.cdiv(REDUCTION_PROGRAMS, column_blocks))
        self.partials = x.new_empty((self.partial_count, 2, channel_count), dtype=torch.float32)
        self.reduction_grid = column_blocks, self.partial_count
        self.final_grid = (triton.cdiv(channel_count, _FINAL_COLUMNS.value),)
        self.elementwise_grid = (row_blocks * column_blocks,)


def _as_matrix(tensor: Tensor) -> tuple[Tensor, int]:
    """Return the tensor and its row stride. It is copied unless it is channels-last, or a channel slice of such."""
    rows = tensor.permute(0, 2, 3, 1).flatten(0, 2)
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    return rows, rows.stride(0)


class Branch(NamedTuple):
    norm: nn.BatchNorm2d
    input: Tensor  # (N, C, H, W)
    residual: Tensor | None = None  # of the same shape, added after the activation


def normalize_activate(branches: Sequence[Branch]) -> Tensor:
    """Return the branches' `silu(norm(input)) + residual`, concatenated. Running statistics are updated in place."""
    tensors = [tensor for norm, x, residual in branches for tensor in (x, norm.weight, norm.bias, residual)]
    return _NormalizeActivate.apply([branch.norm for branch in branches], *tensors)


class _NormalizeActivate(torch.autograd.Function):
    """`tensors` holds the input, weight, bias and optional residual of each of `norms` in turn."""

    @staticmethod
    def forward(ctx: Any, norms: list[nn.BatchNorm2d], *tensors: Any) -> Tensor:
        batch_size, _, height, width = tensors[0].shape
        ctx.channel_counts = [norm.num_features for norm in norms]
        output = tensors[0].new_empty((batch_size, height, width, sum(ctx.channel_counts))).permute(0, 3, 1, 2)
        saved = []
        for index, (norm, y) in enumerate(zip(norms, output.split(ctx.channel_counts, 1), strict=True)):
            x, weight, bias, residual = tensors[4 * index : 4 * index + 4]
            x = x.contiguous(memory_format=torch.channels_last)
            launch = _Launch(x)
            moments = torch.empty_like(launch.partials[0])
            sum_moments[launch.reduction_grid](x, launch.partials, *launch.sizes, **launch.blocks)
            finalize_moments[launch.final_grid](
                *(x, launch.partials, moments, norm.running_mean, norm.running_var, norm.num_batches_tracked),
                *(launch.partial_count, *launch.sizes, norm.eps, norm.momentum),
            )
            normalize_rows[launch.elementwise_grid](
                *(x, moments, weight, bias, *_as_matrix(x if residual is None else residual)),
                *(0 if residual is None else launch.sizes[0], y, output.shape[1], *launch.sizes),
                **launch.blocks,
            )
            saved += [x, moments, weight, bias]
        ctx.save_for_backward(*saved)
        return output

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = [None]
        saved = ctx.saved_tensors
        for index, dy in enumerate(output_gradient.split(ctx.channel_counts, 1)):
            x, moments, weight, bias = saved[4 * index : 4 * index + 4]
            launch, sums, dx = _Launch(x), torch.empty_like(moments), torch.empty_like(x)
            inputs = x, *_as_matrix(dy), moments, weight, bias
            sum_gradients[launch.reduction_grid](*inputs, launch.partials, *launch.sizes, **launch.blocks)
            finalize_gradients[launch.final_grid](launch.partials, sums, launch.partial_count, x.shape[1])
            backpropagate_rows[launch.elementwise_grid](*inputs, sums, dx, *launch.sizes, **launch.blocks)
            gradients += [dx, sums[1], sums[0], dy if ctx.needs_input_grad[4 * index + 4] else None]
        return tuple(gradients)
