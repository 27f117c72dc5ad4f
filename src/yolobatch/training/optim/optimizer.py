"""From accumulated gradients to updated weights: all-reduce, loss scaling, clipping, SGD or Adam, and Muon."""

from collections.abc import Callable

import torch
from torch import Tensor

from yolobatch.models.detector import Detector
from yolobatch.ops.cuda_graphs import CUDAGraphFunction
from yolobatch.training.distributed import RankContext
from yolobatch.training.optim.muon import Muon, select_muon_weights
from yolobatch.training.optim.parameter_groups import build_optimizer
from yolobatch.training.recipe import Recipe

MAX_GRADIENT_NORM = 10.0
_INITIAL_LOSS_SCALE = 2.0**10  # for float16. torch's default overflows, so a short run would skip its first steps


class DistributedOptimizer:
    """Updates the trainable parameters of `detector`. It moves their gradients, and Muon's weights, to flat buffers."""

    def __init__(
        self,
        detector: Detector,
        recipe: Recipe,
        algorithm: str,
        rank: RankContext,
        dtype: torch.dtype,
        use_graphs: bool,
    ) -> None:
        self._recipe = recipe
        self._rank = rank
        muon_parameters = select_muon_weights(detector) if recipe.hyp.muon_lr else {}
        trainable = {name: parameter for name, parameter in detector.named_parameters() if parameter.requires_grad}
        # Muon's parameters come first, so that they are contiguous in the flat buffer.
        self.parameters = muon_parameters | trainable
        self._optimizer = build_optimizer(self.parameters, muon_parameters, recipe, algorithm)
        self.scaler = torch.amp.GradScaler(rank.device.type, _INITIAL_LOSS_SCALE, enabled=dtype == torch.float16)

        # One buffer holds the gradients and then the BatchNorm statistics, so that one all-reduce covers both.
        # Its summation order is the same after a restart, unlike that of DDP's buckets.
        parameters = list(self.parameters.values())
        self._statistics = [tensor for name, tensor in detector.named_buffers() if ".running_" in name]
        self.flat_buffer, views = _allocate_flat_buffer([*parameters, *self._statistics])
        self._statistics_views = views[len(parameters) :]
        gradient_count = sum(parameter.numel() for parameter in parameters)
        self._flat_gradients, self._flat_statistics = self.flat_buffer.tensor_split([gradient_count])
        for parameter, gradient in zip(parameters, views, strict=False):
            parameter.grad = gradient

        self._muon_step: Callable[[Tensor, Tensor], Tensor] | None = None
        if muon_parameters:
            step = self._build_muon(list(muon_parameters.values()), dtype).step
            self._muon_step = CUDAGraphFunction(step, "the optimizer", resets_peak=False) if use_graphs else step
        self._muon_learning_rate, self._muon_momentum = torch.zeros(2, device=rank.device)

    def _build_muon(self, weights: list[Tensor], dtype: torch.dtype) -> Muon:
        flat_weights, weight_views = _allocate_flat_buffer(weights)
        flat_momentum, momentum_views = _allocate_flat_buffer(weights)
        for weight, view, momentum in zip(weights, weight_views, momentum_views, strict=True):
            weight.data = view.copy_(weight.detach())
            self._optimizer.state[weight]["momentum_buffer"] = momentum
        return Muon(weights, (flat_weights, self.flat_buffer[: len(flat_weights)], flat_momentum), dtype)

    def apply_gradients(self, step: int) -> None:
        """Update the weights with the learning rates of batch `step`, and zero the gradients."""
        learning_rate, bias_learning_rate, momentum = self._recipe.compute_schedule(step)
        for group in self._optimizer.param_groups:
            # For Muon's weights, the fused SGD kernel only updates the momentum, and skips that after an overflow.
            group["lr"] = {"biases": bias_learning_rate, "muon": 0.0}.get(group["kind"], learning_rate)
            if "momentum" in group:
                group["momentum"] = momentum
        if self._rank.world_size > 1:
            torch._foreach_copy_(self._statistics_views, self._statistics)
            self._rank.all_reduce(self.flat_buffer)
            self._flat_statistics.div_(self._rank.world_size)
            torch._foreach_copy_(self._statistics, self._statistics_views)
        self.scaler.unscale_(self._optimizer)
        norm = torch.linalg.vector_norm(self._flat_gradients)
        self._flat_gradients.mul_((MAX_GRADIENT_NORM / (norm + 1e-6)).clamp(max=1))
        self.scaler.step(self._optimizer)
        self.scaler.update()
        if self._muon_step:
            self._muon_learning_rate.fill_(self._recipe.compute_muon_lr(step))
            self._muon_step(self._muon_learning_rate, self._muon_momentum.fill_(momentum))
        self._flat_gradients.zero_()

    def get_state_tensors(self) -> dict[str, Tensor]:
        """Return the optimizer's state tensors, not copies, under keys such as "momentum_buffer.PARAMETER_NAME"."""
        return {
            f"{state_name}.{name}": tensor
            for name, parameter in self.parameters.items()
            for state_name, tensor in self._optimizer.state[parameter].items()
        }


def _allocate_flat_buffer(tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return a buffer of zeros, and views of it with the shapes and strides of `tensors`, as fused kernels require."""
    sizes = [tensor.numel() for tensor in tensors]
    buffer = torch.zeros(sum(sizes), device=tensors[0].device)
    parts = zip(buffer.split(sizes), tensors, strict=True)
    return buffer, [part.as_strided(tensor.shape, tensor.stride()) for part, tensor in parts]
