"""The search space: the searchable hyperparameters, their bounds, and their mapping from search coordinates."""

import math
from typing import NamedTuple

from yolobatch.config.hyperparameters import Hyperparameters
from yolobatch.config.options import SearchOptions
from yolobatch.config.yaml_file import validate_model
from yolobatch.errors import UserError, format_suggestion

# Upstream YOLOv5's bounds, plus those of `muon_lr`.
BOUNDS: dict[str, tuple[float, float]] = {
    "lr0": (1e-5, 0.1),
    "muon_lr": (0, 0.05),
    "lrf": (0.01, 1),
    "momentum": (0.6, 0.98),
    "weight_decay": (0, 0.001),
    "warmup_epochs": (0, 5),
    "warmup_momentum": (0.01, 0.95),
    "warmup_bias_lr": (0, 0.2),
    "box": (0.02, 0.2),
    "cls": (0.2, 8),
    "cls_pw": (0.5, 2),
    "obj": (0.2, 12),
    "obj_pw": (0.5, 2),
    "anchor_t": (2, 8),
    "hsv_h": (0, 0.1),
    "hsv_s": (0, 0.9),
    "hsv_v": (0, 0.9),
    "degrees": (0, 45),
    "translate": (0, 0.9),
    "scale": (0, 0.9),
    "shear": (0, 10),
    "flipud": (0, 1),
    "mosaic": (0, 1),
    "mixup": (0, 1),
}
_UNUSED_HYPERPARAMETERS = ("iou_t", "copy_paste", "anchors")
_ANCHOR_HYPERPARAMETERS = ("cls_pw", "obj", "obj_pw", "anchor_t", "fl_gamma", "label_smoothing")
_MAX_ADAM_LEARNING_RATE = 0.0099  # training treats a higher value as an SGD learning rate and scales it down


class SearchParameter(NamedTuple):
    name: str
    start: float
    low: float
    high: float

    def compute_value(self, coordinate: float) -> float:
        """Return the value at `coordinate`, clamped. 0 gives `start`, and a unit step is about a factor of e."""
        start = min(max(self.start, self.low), self.high)
        if self.name.endswith("momentum"):  # momentum is searched on the log scale of 1 - momentum
            value = 1 - (1 - start) * math.exp(-coordinate)
        else:
            value = start * math.exp(coordinate) if start else abs(coordinate) * self.high / 2
        return float(f"{min(max(value, self.low), self.high):.5g}")


def validate_search_space(options: SearchOptions) -> None:
    known = [name for name in Hyperparameters.model_fields if name not in _UNUSED_HYPERPARAMETERS]
    for option, name in [
        *(("bounds", name) for name in options.bounds),
        *(("frozen", name) for name in options.frozen),
    ]:
        if name not in known and not (option == "frozen" and name in _UNUSED_HYPERPARAMETERS):
            raise UserError(
                f"--{option}: {name} is not a hyperparameter that a search can change.{format_suggestion(name, known)}"
            )
    for name, (low, high) in options.bounds.items():
        if low >= high:
            raise UserError(
                f"--bounds: {name} must be [low, high], not [{low}, {high}]. To fix its value, use --frozen."
            )
        for value in (low, high):
            validate_model(Hyperparameters, {name: value}, "--bounds")


def build_search_space(
    initial_hyp: Hyperparameters, options: SearchOptions, has_anchors: bool
) -> list[SearchParameter]:
    """Return the parameters to search. As in upstream YOLOv5, one that starts at 0 is fixed unless in `--bounds`."""
    values, parameters = initial_hyp.model_dump(), []
    for name, (low, high) in (BOUNDS | options.bounds).items():
        if name in options.frozen or name in (("dfl",) if has_anchors else _ANCHOR_HYPERPARAMETERS):
            continue
        if name not in options.bounds:
            low, high = min(low, values[name]), max(high, values[name])
        if name == "lr0" and options.optimizer in ("adam", "adamw"):
            high = min(high, _MAX_ADAM_LEARNING_RATE)
        if values[name] or name in options.bounds:
            parameters.append(SearchParameter(name, values[name], low, high))
    if not parameters:
        raise UserError("--frozen leaves no hyperparameter to search.")
    return parameters


def decode_point(search_space: list[SearchParameter], point: list[float]) -> dict[str, float]:
    return {
        parameter.name: parameter.compute_value(coordinate)
        for parameter, coordinate in zip(search_space, point, strict=False)
    }
