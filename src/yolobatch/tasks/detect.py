"""Detection of axis-aligned boxes, with an anchor-based or an anchor-free head. `Task` documents the members.

Heads and losses need torch, so they are imported by name when they are built.
"""

from __future__ import annotations

import math
import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from yolobatch.config.hyperparameters import ANCHOR_FREE_BOX_WEIGHT_SCALE, Hyperparameters
from yolobatch.tasks.box_coding import decode_anchor_boxes, decode_ltrb_boxes
from yolobatch.tasks.task import ExportLayout, Loss

if TYPE_CHECKING:
    from torch import nn

_LOGIT_MARGIN = 1e-3  # so that rounding drops no box that the confidence threshold admits


class AnchorDetection:
    """YOLOv5's head, which predicts offsets from anchors, objectness and classes."""

    uses_anchors = True
    export_layout = ExportLayout.YOLOV5
    export_box_axis = 1

    def __init__(self, class_count: int, anchors_px: np.ndarray) -> None:
        """`anchors_px` has shape (levels, anchors per level, 2) and holds widths and heights in pixels."""
        self.loss_weight_ranges: Mapping[str, tuple[float, float]] = {"cls": (1.5, 1), "obj": (4, 1)}
        self._class_count = class_count
        self._anchors_px = anchors_px.astype(np.float32)

    def build_head(self, channels: list[int], strides: list[int], ultralytics_head: Any) -> nn.Module:
        head_class = pkgutil.resolve_name("yolobatch.models.heads.anchor_based:AnchorHead")
        return head_class(channels, strides, self._anchors_px, self._class_count)

    def build_loss(self, head: nn.Module, hyp: Hyperparameters, img_size: int, epochs: int) -> Loss:
        return pkgutil.resolve_name("yolobatch.models.losses.anchor_based:AnchorLoss")(head, hyp, img_size)

    def resolve_loss_weights(
        self, user_hyp: Hyperparameters, resolved: Mapping[str, float], boost_class_loss: bool
    ) -> dict[str, float]:
        # Upstream's class loss weight is proportional to the class count, so few classes converge slowly from scratch.
        # A pretrained model does not need the boost, which would reduce its localization accuracy.
        if boost_class_loss and "cls" not in resolved:
            return {"cls": user_hyp.cls * max(1, 12 / self._class_count)}
        return {}

    def decode_logits(self, levels: list[list[np.ndarray]], strides: list[int], confidence: float) -> np.ndarray:
        decoded = []
        for (logits,), stride, anchors_px in zip(levels, strides, self._anchors_px, strict=True):
            logits = logits.reshape(len(anchors_px), -1, *logits.shape[1:])
            anchor_index, row, column = _select_indices(logits[:, 4], confidence)
            rows = _compute_sigmoid(logits[anchor_index, :, row, column])
            rows[:, :2], rows[:, 2:4] = decode_anchor_boxes(
                rows[:, :2], rows[:, 2:4], np.column_stack([column, row]), anchors_px[anchor_index], stride
            )
            if rows.shape[1] == 6:  # the class logit of a single-class model is never trained
                rows[:, 5] = 1
            decoded.append(rows)
        return np.concatenate(decoded)

    def compute_export_shape(self, cell_count: int) -> tuple[int, int, int]:
        return 1, cell_count * self._anchors_px.shape[1], 5 + self._class_count

    def convert_export_output(self, output: np.ndarray) -> np.ndarray:
        return output


class AnchorFreeDetection:
    """Ultralytics' head, which predicts the distances to a box's four edges, and classes."""

    uses_anchors = False
    export_layout = ExportLayout.ULTRALYTICS
    export_box_axis = 2

    def __init__(self, class_count: int) -> None:
        self.loss_weight_ranges: Mapping[str, tuple[float, float]] = {}
        self._class_count = class_count

    def build_head(self, channels: list[int], strides: list[int], ultralytics_head: Any) -> nn.Module:
        return pkgutil.resolve_name("yolobatch.models.heads.anchor_free:AnchorFreeHead")(ultralytics_head, strides)

    def build_loss(self, head: nn.Module, hyp: Hyperparameters, img_size: int, epochs: int) -> Loss:
        return pkgutil.resolve_name("yolobatch.models.losses.task_aligned:TaskAlignedLoss")(head, hyp, epochs)

    def resolve_loss_weights(
        self, user_hyp: Hyperparameters, resolved: Mapping[str, float], boost_class_loss: bool
    ) -> dict[str, float]:
        # A box loss weight of 1 or more is on Ultralytics' scale.
        return {"box": user_hyp.box / ANCHOR_FREE_BOX_WEIGHT_SCALE} if user_hyp.box >= 1 else {}

    def decode_logits(self, levels: list[list[np.ndarray]], strides: list[int], confidence: float) -> np.ndarray:
        decoded = []
        for (box_logits, class_logits), stride in zip(levels, strides, strict=True):
            row, column = _select_indices(class_logits.max(0), confidence)
            ltrb = box_logits[:, row, column]
            if (bin_count := len(box_logits) // 4) > 1:  # the expected value of a softmax over the bins
                ltrb = ltrb.reshape(4, bin_count, len(row))
                weights = np.exp(ltrb - ltrb.max(1, keepdims=True))
                ltrb = (weights * np.arange(bin_count, dtype=np.float32)[:, None]).sum(1) / weights.sum(1)
            centre, size = decode_ltrb_boxes(ltrb[:2], ltrb[2:], np.stack([column, row]), stride)
            fields = [centre, size, np.ones((1, len(row))), _compute_sigmoid(class_logits[:, row, column])]
            decoded.append(np.concatenate(fields, dtype=np.float32).T)
        return np.concatenate(decoded)

    def compute_export_shape(self, cell_count: int) -> tuple[int, int, int]:
        return 1, 4 + self._class_count, cell_count

    def convert_export_output(self, output: np.ndarray) -> np.ndarray:
        return np.insert(output.T, 4, 1, axis=1)


def _select_indices(logits: np.ndarray, confidence: float) -> tuple[np.ndarray, ...]:
    """Return the indices, by axis, of the logits whose probability may exceed `confidence`."""
    probability = min(max(confidence, 1e-30), 1 - 1e-6)
    mask = logits > math.log(probability / (1 - probability)) - _LOGIT_MARGIN
    return np.unravel_index(np.flatnonzero(mask), mask.shape)  # np.nonzero is many times slower on several axes


def _compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(np.minimum(-logits, 80)))
