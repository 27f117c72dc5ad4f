"""Muon: a convolution's update is its momentum matrix, approximately orthogonalized.

Each of these convolutions is followed by a normalization layer, so its weights are scale-invariant. An update therefore
has a norm relative to that of the weights, and preserves their norm.
"""

import itertools

import torch
from torch import Tensor, nn

from yolobatch.models.vendor import Conv
from yolobatch.ops.streams import SideStreams

_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 3  # the usual five iterations did not improve accuracy
_STREAM_COUNT = 8  # the matrix batches are small, so a single CUDA stream leaves most of a GPU idle


def select_muon_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the weights that Muon can train, by name, sorted by matrix shape.

    Grouped and depthwise convolutions are excluded, because their weights are not one matrix.
    """
    weights = {
        f"{name}.conv.weight": module.conv.weight
        for name, module in model.named_modules()
        if isinstance(module, Conv) and module.conv.groups == 1 and module.conv.weight.requires_grad
    }
    return dict(sorted(weights.items(), key=lambda item: _get_matrix_shape(item[1])))


class Muon:
    """Updates `weights` through flat buffers in the same order. Matrices of equal shape are processed as one batch."""

    def __init__(self, weights: list[Tensor], flat_buffers: tuple[Tensor, Tensor, Tensor], dtype: torch.dtype) -> None:
        """`flat_buffers` holds the weights, their gradients and their momentum."""
        shapes = [(len(list(group)), *shape) for shape, group in itertools.groupby(weights, _get_matrix_shape)]
        sizes = [count * rows * columns for count, rows, columns in shapes]
        self._weights, self._gradients, self._momentum = flat_buffers
        self._directions = torch.zeros_like(self._weights)
        parts = zip(self._weights.split(sizes), self._directions.split(sizes), shapes, strict=True)
        self._batches = [(values.view(shape), directions.view(shape)) for values, directions, shape in parts]
        self._dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        self._streams = SideStreams(self._weights.device, _STREAM_COUNT)

    def step(self, learning_rate: Tensor, momentum: Tensor) -> Tensor:
        """Update the weights. Call after the SGD step, which updates the momentum buffer."""
        torch.addcmul(self._gradients, self._momentum, momentum, out=self._directions)  # Nesterov momentum
        self._directions.nan_to_num_(0, 0, 0)  # skips the update after a float16 overflow
        for index, (weights, directions) in enumerate(self._batches):
            with self._streams.fork(index):
                updates, norms = _orthogonalize_matrices(directions, self._dtype).float(), _compute_norms(weights)
                weights.addcmul_(updates, learning_rate * norms / _compute_norms(updates), value=-1)
                weights.mul_(norms / _compute_norms(weights))
        self._streams.join()
        return learning_rate


def _orthogonalize_matrices(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = (matrices / _compute_norms(matrices)).to(dtype)
    wide = wide.mT if is_tall else wide
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.mT if is_tall else wide


def _compute_norms(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_(min=1e-20)


def _get_matrix_shape(weight: Tensor) -> tuple[int, int]:
    return len(weight), weight[0].numel()
