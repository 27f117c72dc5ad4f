"""YOLOv5's anchor-based head."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from yolobatch.models.spec import ModelSpec
from yolobatch.tasks.box_coding import decode_anchor_boxes


def select_indices(logits: Tensor, confidence: float | None) -> tuple[Tensor, ...]:
    """Return the indices of the logits whose probability exceeds `confidence`, with one tensor for each dimension.

    A `confidence` of None selects all indices, in the same order and without a device synchronization.
    """
    if confidence is not None:
        return (logits.float().sigmoid() > confidence).nonzero(as_tuple=True)
    ranges = [torch.arange(size, device=logits.device) for size in logits.shape]
    return tuple(indices.flatten() for indices in torch.meshgrid(ranges, indexing="ij"))


class AnchorHead(nn.Module):
    anchors_px: Tensor  # (levels, anchors, 2)

    def __init__(self, widths: list[int], strides: list[int], anchors_px: np.ndarray, class_count: int) -> None:
        super().__init__()
        self.strides = strides
        self.class_count = class_count
        self.anchor_count = anchors_px.shape[1]
        # Not in the state dict, so that loading weights cannot replace them.
        self.register_buffer("anchors_px", torch.from_numpy(anchors_px), persistent=False)
        self.m = nn.ModuleList()  # named as in upstream YOLOv5 checkpoints
        for width, stride in zip(widths, strides, strict=True):
            convolution = nn.Conv2d(width, self.anchor_count * (5 + class_count), 1)
            assert convolution.bias is not None
            bias = convolution.bias.data.view(self.anchor_count, -1)
            bias[:, 4] += math.log(8 / (640 / stride) ** 2)  # about 8 objects in a 640-pixel image
            bias[:, 5:] += math.log(0.6 / (class_count - 0.99999))
            self.m.append(convolution)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        """Return the logits (batch, anchors * (5 + classes), height, width) for each level."""
        return [convolution(feature) for convolution, feature in zip(self.m, features, strict=True)]

    def decode(self, logits: list[Tensor]) -> Tensor:
        """Return packed `DecodedRows` (batch, boxes, 5 + classes), in upstream YOLOv5's order."""
        decoded = []
        for level, stride, anchors in zip(logits, self.strides, self.anchors_px, strict=True):
            batch, _, height, width = level.shape
            by_anchor = level.reshape(batch, self.anchor_count, -1, height, width).permute(0, 1, 3, 4, 2)
            rows, columns = (torch.arange(side, device=level.device, dtype=torch.float32) for side in (height, width))
            cell_xy = torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1], dim=2)
            boxes = self._decode_rows(by_anchor, cell_xy, anchors.view(-1, 1, 1, 2), stride)
            decoded.append(boxes.reshape(batch, -1, 5 + self.class_count))
        return torch.cat(decoded, dim=1)

    def decode_candidates(self, logits: list[Tensor], confidence: float | None) -> tuple[Tensor, Tensor]:
        """Decode only the rows that may score above `confidence`. Returns them and their image indices."""
        decoded = []
        image_indices = []
        for level, stride, anchors in zip(logits, self.strides, self.anchors_px, strict=True):
            by_anchor = level.permute(0, 2, 3, 1).unflatten(3, (self.anchor_count, -1))
            image, row, column, anchor = select_indices(by_anchor[..., 4], confidence)
            cell_xy = torch.stack([column, row], dim=1)
            decoded.append(self._decode_rows(by_anchor[image, row, column, anchor], cell_xy, anchors[anchor], stride))
            image_indices.append(image)
        return torch.cat(decoded), torch.cat(image_indices)

    def _decode_rows(self, logits: Tensor, cell_xy: Tensor, anchors_px: Tensor, stride: int) -> Tensor:
        centre, size, objectness, classes = logits.float().sigmoid().split([2, 2, 1, self.class_count], dim=-1)
        if self.class_count == 1:  # the class logit is untrained, and runtimes multiply the score by it
            classes = torch.ones_like(classes)
        return torch.cat([*decode_anchor_boxes(centre, size, cell_xy, anchors_px, stride), objectness, classes], -1)

    def transfer_head_weights(
        self, pretrained: dict[str, Tensor], spec: ModelSpec, shared_classes: dict[int, int]
    ) -> None:
        """Copy the box, objectness and `shared_classes` channels of a `pretrained` head, from each nearest anchor."""
        shared = shared_classes if spec.nc > 1 else {}  # a single-class head's class channel is untrained
        target_rows, source_rows = (
            [*range(5), *(5 + class_id for class_id in ids)] for ids in (shared, shared.values())
        )
        state = self.state_dict()
        for level, (anchors, source_anchors) in enumerate(
            zip(self.anchors_px, torch.from_numpy(spec.anchors_px), strict=False)
        ):
            nearest = (anchors[:, None] / source_anchors[None]).log().abs().sum(2).argmin(1)
            for name in (f"m.{level}.weight", f"m.{level}.bias"):
                if name in pretrained and pretrained[name].shape[1:] == state[name].shape[1:]:
                    source = pretrained[name].reshape(len(source_anchors), 5 + spec.nc, -1)
                    state[name].view(len(anchors), 5 + self.class_count, -1)[:, target_rows] = source[nearest][
                        :, source_rows
                    ]
