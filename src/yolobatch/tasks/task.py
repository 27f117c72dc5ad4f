"""The interface between a head type and the rest of the package. `ModelSpec.task` returns a model's task."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from yolobatch.config.hyperparameters import Hyperparameters

if TYPE_CHECKING:
    from torch import Tensor, nn


class ExportLayout(Enum):
    """The output convention of exported files, which determines the tools that can read them."""

    YOLOV5 = auto()  # output (batch, boxes, 5 + classes); ncnn files output the raw logits
    ULTRALYTICS = auto()  # output (batch, 4 + classes, boxes)


class Loss(Protocol):
    @property
    def component_names(self) -> tuple[str, ...]: ...

    def start_epoch(self, epoch_index: int, img_size: int) -> None:
        """Update the loss weights in place, so that a captured CUDA graph stays valid. Epochs count from 0."""

    def __call__(self, logits: list[Tensor], packed_targets: Tensor) -> Tensor:
        """Return the weighted loss components, each a mean over the batch, without a device-to-host copy."""


class Task(Protocol):
    uses_anchors: bool  # whether the step `anchors` has anything to fit
    loss_weight_ranges: Mapping[str, tuple[float, float]]  # the default recipe's values for a short and a long run
    export_layout: ExportLayout
    export_box_axis: int  # the axis of an exported graph's output that indexes the boxes

    def build_head(self, channels: list[int], strides: list[int], ultralytics_head: Any) -> nn.Module:
        """Build the detection head. `ultralytics_head` is the last layer of the spec, if Ultralytics builds it."""

    def build_loss(self, head: nn.Module, hyp: Hyperparameters, img_size: int, epochs: int) -> Loss: ...

    def resolve_loss_weights(
        self, user_hyp: Hyperparameters, resolved: Mapping[str, float], boost_class_loss: bool
    ) -> dict[str, float]:
        """Return the loss weights that override the `resolved` hyperparameters."""

    def decode_logits(self, levels: list[list[np.ndarray]], strides: list[int], confidence: float) -> np.ndarray:
        """Return the packed `DecodedRows` of one image that may score above `confidence`.

        Each level holds the outputs (channels, height, width) of the head's last convolutions.
        """

    def compute_export_shape(self, cell_count: int) -> tuple[int, int, int]:
        """Return the shape of an exported graph's output for one image with `cell_count` cells over all levels."""

    def convert_export_output(self, output: np.ndarray) -> np.ndarray:
        """Convert one image's output of an exported graph to packed `DecodedRows`."""
