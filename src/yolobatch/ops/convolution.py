"""Two rearrangements of training convolutions that a GPU runs faster. Neither changes the parameters."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from yolobatch.ops.streams import SideStreams

_STREAM_COUNT = 1


def is_stem(conv: nn.Conv2d) -> bool:
    """Return whether this is YOLOv5's first convolution: 6x6 with stride 2, of RGB."""
    geometry = conv.in_channels, conv.groups, conv.kernel_size, conv.stride, conv.padding, conv.dilation
    return geometry == (3, 1, (6, 6), (2, 2), (2, 2), (1, 1))


def convolve_stem(conv: nn.Conv2d, dtype: torch.dtype, images: Tensor) -> Tensor:
    """Compute the stem as a 3x3 convolution of 2x2 pixel blocks. Tensor cores take 16 channels, but not 3."""
    batch_size, _, height, width = images.shape
    blocks = images.new_zeros((batch_size, height // 2, width // 2, 16), dtype=dtype)
    pixels = images.permute(0, 2, 3, 1).reshape(batch_size, height // 2, 2, width // 2, 6)
    blocks[..., :12].unflatten(3, (2, 6)).copy_(pixels.transpose(2, 3))
    weight = conv.weight.reshape(-1, 3, 3, 2, 3, 2).permute(0, 2, 4, 3, 5, 1).reshape(-1, 3, 3, 12)
    weight = functional.pad(weight, (0, 4)).permute(0, 3, 1, 2)
    return functional.conv2d(blocks.permute(0, 3, 1, 2), weight, conv.bias, padding=1)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _weight: Tensor, cast_weight: Tensor, conv: nn.Conv2d, streams: Any) -> Tensor:
        ctx.save_for_backward(x, cast_weight)
        ctx.options = None, conv.stride, conv.padding, conv.dilation, False, (0, 0), conv.groups
        ctx.streams = streams
        return torch.ops.aten.convolution(x, cast_weight, *ctx.options)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, cast_weight = ctx.saved_tensors
        backpropagate = functools.partial(torch.ops.aten.convolution_backward, dy, x, cast_weight, *ctx.options)
        weight_gradient = None
        if ctx.needs_input_grad[1]:
            with ctx.streams.fork(0, x, dy):
                weight_gradient = backpropagate((False, True, False))[1].float()
        dx = backpropagate((True, False, False))[0] if ctx.needs_input_grad[0] else None
        return dx, weight_gradient, None, None, None


class RearrangedConvolutions:
    """Takes over `model`'s stem, and its convolutions without bias, whose weight gradients move to a side stream.

    Call `cast_weights` before each forward pass, and `join` before the gradients are read. Gradients must come from
    `torch.autograd.grad`, since accumulation into `.grad` would not wait for the side stream.
    """

    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self._weights: list[Tensor] = []
        self._cast_weights: list[Tensor] = []
        self._streams = SideStreams(device, _STREAM_COUNT)
        for conv in (module for module in model.modules() if isinstance(module, nn.Conv2d)):
            if is_stem(conv):
                conv.forward = functools.partial(convolve_stem, conv, dtype)  # type: ignore[method-assign]
            elif conv.bias is None:
                self._weights.append(conv.weight)
                self._cast_weights.append(cast_weight := torch.empty_like(conv.weight, dtype=dtype))
                conv.forward = functools.partial(self._convolve, conv, cast_weight)  # type: ignore[method-assign]

    def _convolve(self, conv: nn.Conv2d, cast_weight: Tensor, x: Tensor) -> Tensor:
        return _Convolution.apply(x.to(cast_weight.dtype), conv.weight, cast_weight, conv, self._streams)

    @torch.no_grad()
    def cast_weights(self) -> None:
        if self._weights:
            torch._foreach_copy_(self._cast_weights, self._weights)

    def join(self) -> None:
        self._streams.join()
