"""The exponential moving average (EMA) of a model's weights."""

import copy

import torch
from torch import Tensor

from yolobatch.models.detector import Detector


class ModelEMA:
    """Averages the parameters and the floating-point buffers of `source`, whose storage must not move afterwards."""

    def __init__(self, source: Detector) -> None:
        self.model = copy.deepcopy(source).eval().requires_grad_(False)
        self.source_tensors = _list_float_tensors(source)
        self._ema_tensors = _list_float_tensors(self.model)

    def update_weights(self, decay: float) -> None:
        torch._foreach_lerp_(self._ema_tensors, self.source_tensors, 1 - decay)


def _list_float_tensors(model: Detector) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
