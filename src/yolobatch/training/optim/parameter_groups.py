"""A fused SGD, Adam or AdamW over parameter groups that differ in learning rate and weight decay."""

from collections.abc import Collection

import torch
from torch import Tensor

from yolobatch.training.recipe import Recipe


def build_optimizer(
    parameters: dict[str, Tensor], muon_names: Collection[str], recipe: Recipe, algorithm: str
) -> torch.optim.Optimizer:
    """Return the fused optimizer for `algorithm`, with its state allocated.

    Each group's key `kind` is "biases", "scales", "weights" or "muon". Only "weights" has weight decay.
    """
    members: dict[str, list[Tensor]] = {"biases": [], "scales": [], "weights": [], "muon": []}
    for name, parameter in parameters.items():
        kind = "biases" if name.endswith(".bias") else "weights" if parameter.ndim > 1 else "scales"
        members["muon" if name in muon_names else kind].append(parameter)
    groups = [
        {"params": group, "kind": kind, "weight_decay": recipe.weight_decay if kind == "weights" else 0}
        for kind, group in members.items()
        if group
    ]
    is_sgd = algorithm in ("auto", "sgd")
    optimizer: torch.optim.Optimizer
    if is_sgd:
        optimizer = torch.optim.SGD(groups, momentum=recipe.hyp.momentum, nesterov=True, fused=True)
    else:
        adam = torch.optim.Adam if algorithm == "adam" else torch.optim.AdamW
        optimizer = adam(groups, betas=(recipe.hyp.momentum, 0.999), fused=True)
    # The state is allocated before the first step, so that starting and resuming are one code path.
    state_names = ["momentum_buffer"] if is_sgd else ["exp_avg", "exp_avg_sq"]
    for parameter in parameters.values():
        optimizer.state[parameter] = {name: torch.zeros_like(parameter) for name in state_names}
        if not is_sgd:
            optimizer.state[parameter]["step"] = torch.zeros((), device=parameter.device)
    return optimizer
