"""Training-mode forward passes of Ultralytics' blocks through the fused normalization kernel.

The blocks' original forward passes are the reference implementation.
"""

import functools
from typing import Any

from torch import Tensor, nn

from yolobatch.models.vendor import C3, Bottleneck, Conv
from yolobatch.ops.normalization_kernel import Branch, normalize_activate


def fuse_blocks(model: nn.Module) -> None:
    """Replace the forward pass of each block that the kernel supports. `model` must stay in training mode."""
    for block in model.modules():
        if _is_fusable_conv(block):
            block.forward = functools.partial(_forward_conv, block)
        elif _is_fusable_bottleneck(block):
            block.forward = functools.partial(_forward_bottleneck, block)
        elif _is_fusable_c3(block):
            block.forward = functools.partial(_forward_c3, block)


def _is_fusable_conv(block: Any) -> bool:
    return type(block).forward is Conv.forward and type(block.act) is nn.SiLU


def _is_fusable_bottleneck(block: Any) -> bool:
    return type(block).forward is Bottleneck.forward and _is_fusable_conv(block.cv2)


def _is_fusable_c3(block: Any) -> bool:
    return type(block).forward is C3.forward and _is_fusable_conv(block.cv2) and _is_fusable_bottleneck(block.m[-1])


def _convolve(block: Any, x: Tensor, residual: Tensor | None = None) -> Branch:
    return Branch(block.bn, block.conv(x), residual)


def _convolve_bottleneck(block: Any, x: Tensor) -> Branch:
    return _convolve(block.cv2, block.cv1(x), x if block.add else None)


def _forward_conv(block: Any, x: Tensor) -> Tensor:
    return normalize_activate([_convolve(block, x)])


def _forward_bottleneck(block: Any, x: Tensor) -> Tensor:
    return normalize_activate([_convolve_bottleneck(block, x)])


def _forward_c3(block: Any, x: Tensor) -> Tensor:
    *inner, last = block.m
    hidden = block.cv1(x)
    for bottleneck in inner:
        hidden = bottleneck(hidden)
    return block.cv3(normalize_activate([_convolve_bottleneck(last, hidden), _convolve(block.cv2, x)]))
