"""Ultralytics' anchor-free head, with the interface of `AnchorHead`."""

from typing import Any

import torch
from torch import Tensor, nn

from yolobatch.models.heads.anchor_based import select_indices
from yolobatch.models.spec import ModelSpec
from yolobatch.tasks.box_coding import decode_ltrb_boxes


def build_ultralytics_config(spec: ModelSpec) -> dict[str, Any]:
    """Return the model config for Ultralytics, which derives the class branch width from `nc`.

    `set_class_count` must then correct the number of output channels.
    """
    return spec.to_dict() | {"nc": spec.class_width or spec.nc}


def set_class_count(ultralytics_head: Any, count: int) -> None:
    if ultralytics_head.nc != count:
        ultralytics_head.nc = count
        ultralytics_head.no = count + 4 * ultralytics_head.reg_max
        for layers in (*ultralytics_head.cv3, *getattr(ultralytics_head, "one2one_cv3", ())):
            layers[-1] = nn.Conv2d(layers[-1].in_channels, count, 1)


class AnchorFreeHead(nn.Module):
    """Holds the layers of Ultralytics' head under their original names, so that both can load the same weights."""

    def __init__(self, ultralytics_head: Any, strides: list[int]) -> None:
        super().__init__()
        self.strides = strides
        self.class_count = ultralytics_head.nc
        self.bin_count = ultralytics_head.reg_max
        ultralytics_head.stride = torch.tensor(strides)
        ultralytics_head.bias_init()
        for name, layers in ultralytics_head.named_children():
            self.add_module(name, layers)
        self.branches = [(ultralytics_head.cv2, ultralytics_head.cv3)]
        if hasattr(ultralytics_head, "one2one_cv2"):  # yolo26 also trains a branch that needs no NMS
            self.branches.append((ultralytics_head.one2one_cv2, ultralytics_head.one2one_cv3))

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        """Return logits (batch, 4 * bin_count + classes, height, width) per level and, in training, per branch."""
        logits = []
        for box_layers, class_layers in self.branches if self.training else self.branches[:1]:
            for box, classes, feature in zip(box_layers, class_layers, features, strict=True):
                logits.append(torch.cat([box(feature), classes(feature)], dim=1))
            features = [feature.detach() for feature in features]
        return logits

    def compute_ltrb_distances(self, box_logits: Tensor) -> Tensor:
        """Map (..., 4 * bin_count) to (..., 4): the distances in cells to a box's left, top, right and bottom."""
        if self.bin_count == 1:
            return box_logits.float()
        probabilities = box_logits.unflatten(-1, (4, self.bin_count)).softmax(-1, dtype=torch.float32)
        return (probabilities * torch.arange(self.bin_count, dtype=torch.float32, device=box_logits.device)).sum(-1)

    def decode(self, logits: list[Tensor]) -> Tensor:
        """Return packed `DecodedRows` (batch, boxes, 5 + classes), in Ultralytics' order."""
        decoded, image_indices = self.decode_candidates(logits, None)
        return decoded[image_indices.argsort(stable=True)].unflatten(0, (len(logits[0]), -1))

    def decode_candidates(self, logits: list[Tensor], confidence: float | None) -> tuple[Tensor, Tensor]:
        """Decode only the rows that score above `confidence`. Returns them and their image indices."""
        decoded = []
        image_indices = []
        box_channels = 4 * self.bin_count
        for level, stride in zip(logits, self.strides, strict=True):
            by_cell = level.permute(0, 2, 3, 1)
            image, row, column = select_indices(by_cell[..., box_channels:].amax(3), confidence)
            box_logits, class_logits = by_cell[image, row, column].float().split([box_channels, self.class_count], 1)
            left_top, right_bottom = self.compute_ltrb_distances(box_logits).split(2, dim=1)
            centre, size = decode_ltrb_boxes(left_top, right_bottom, torch.stack([column, row], dim=1), stride)
            decoded.append(torch.cat([centre, size, torch.ones_like(size[:, :1]), class_logits.sigmoid()], dim=1))
            image_indices.append(image)
        return torch.cat(decoded), torch.cat(image_indices)

    def transfer_head_weights(
        self, pretrained: dict[str, Tensor], spec: ModelSpec, shared_classes: dict[int, int]
    ) -> None:
        """Copy the `pretrained` tensors whose shapes match; of the final class layers, only the `shared_classes`."""
        for name, tensor in self.state_dict().items():
            if name not in pretrained or pretrained[name].shape[1:] != tensor.shape[1:]:
                continue
            branch, *path = name.split(".")
            if branch.endswith("cv3") and len(path) == 3:
                tensor[list(shared_classes)] = pretrained[name][list(shared_classes.values())]
            elif pretrained[name].shape == tensor.shape:
                tensor.copy_(pretrained[name])
