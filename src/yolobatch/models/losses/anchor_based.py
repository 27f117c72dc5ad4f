"""YOLOv5's loss, with shapes that depend only on the box count, so that it never synchronizes with the device.

Every box is a candidate at 5 cells and every anchor of every level; a mask marks the candidates that are matches.
"""

import torch
from torch import Tensor
from torch.nn import functional

from yolobatch.config.hyperparameters import Hyperparameters
from yolobatch.models.heads.anchor_based import AnchorHead
from yolobatch.models.vendor import bbox_iou
from yolobatch.structures.tensor_views import unpack_targets


class AnchorLoss:
    component_names = ("box", "objectness", "class")

    def __init__(self, head: AnchorHead, hyp: Hyperparameters, img_size: int) -> None:
        device, levels = head.anchors_px.device, len(head.strides)
        self._hyp = hyp
        self._class_count = head.class_count
        self._strides = torch.tensor(head.strides, device=device).view(levels, 1, 1, 1, 1)
        self._anchors_cells = head.anchors_px.view(levels, 1, -1, 1, 2) / self._strides
        self._shifts = torch.tensor([[0, 0], [0.5, 0], [0, 0.5], [-0.5, 0], [0, -0.5]], device=device).view(5, 1, 1, 2)
        self._level_weights = [4.0, 1.0, 0.4] if levels == 3 else [4.0, 1.0, 0.25, 0.06, 0.02][:levels]
        self._loss_weights = torch.empty(3, device=device)
        self.start_epoch(0, img_size)
        self._positive_weights = torch.tensor([hyp.obj_pw, hyp.cls_pw], device=device)
        self._grids: dict[tuple[torch.Size, ...], Tensor] = {}

    def start_epoch(self, epoch_index: int, img_size: int) -> None:
        """Objectness is a mean over the cells, so its loss weight is proportional to their number."""
        weights = self._hyp.box, self._hyp.obj * (img_size / 640) ** 2, self._hyp.cls * self._class_count / 80
        self._loss_weights.copy_(torch.tensor(weights) * 3 / len(self._strides))

    def __call__(self, logits: list[Tensor], packed_targets: Tensor) -> Tensor:
        """Return the three weighted components, each a mean over the batch."""
        targets = unpack_targets(packed_targets)
        anchor_count, column_count = self._anchors_cells.shape[2], 5 + self._class_count
        # A view, when the logits are channels-last: one row for each image, cell and anchor.
        predictions = [level.permute(0, 2, 3, 1).reshape(-1, column_count) for level in logits]
        grid = self._get_grid_sizes(logits)

        # From here on the axes are level, cell, anchor, box.
        centre, size = targets.centre / self._strides, targets.size / self._strides
        ratio = size / self._anchors_cells
        matches_anchor = torch.maximum(ratio, 1 / ratio).amax(-1) < self._hyp.anchor_t
        near_low, near_high = ((offset % 1 < 0.5) & (offset > 1) for offset in (centre, grid - centre))
        cell_is_near = [torch.ones_like(near_low[..., 0]), *near_low.unbind(-1), *near_high.unbind(-1)]
        matched = torch.cat(cell_is_near, dim=1) & matches_anchor
        cell = torch.minimum((centre - self._shifts).long().clamp(min=0), grid - 1)
        image, anchor = targets.image_index.long(), torch.arange(anchor_count, device=packed_targets.device).view(-1, 1)
        prediction_indices = (
            ((image * grid[..., 1] + cell[..., 1]) * grid[..., 0] + cell[..., 0]) * anchor_count + anchor
        ).flatten(1)
        class_id = targets.class_id.long().expand(matched.shape[1:]).flatten()
        candidates = torch.stack(
            [
                self._gather_predictions(rows, index, class_id)
                for rows, index in zip(predictions, prediction_indices, strict=True)
            ]
        )
        box_logits, class_logit, negative_loss = (candidates.view(*matched.shape, 6) * matched[..., None]).split(
            [4, 1, 1], -1
        )

        scores = box_logits.sigmoid()
        predicted = torch.cat([scores[..., :2] * 2 - 0.5, (scores[..., 2:] * 2) ** 2 * self._anchors_cells], dim=-1)
        target_boxes = torch.cat([centre - cell, size.clamp(min=1e-3).expand_as(cell)], dim=-1)
        iou = bbox_iou(predicted, target_boxes, CIoU=True).squeeze(-1)
        match_weights = matched / matched.sum((1, 2, 3), keepdim=True).clamp(min=1)
        box_loss = ((1 - iou) * match_weights).sum()

        objectness_loss = box_loss.new_zeros(())
        objectness_targets = (iou.detach().clamp(min=0) * matched).flatten(1)
        for rows, index, values, weight in zip(
            predictions, prediction_indices, objectness_targets, self._level_weights, strict=True
        ):
            # Matches that share a prediction use the maximum IoU, which is deterministic on every device.
            target = values.new_zeros(len(rows)).scatter_reduce_(0, index, values, "amax")
            objectness_loss = objectness_loss + weight * self._compute_bce(rows[:, 4].float(), target, 0).mean()

        class_loss = box_loss.new_zeros(())
        if self._class_count > 1:
            negative_target = self._hyp.label_smoothing / 2
            class_bce = [self._compute_bce(class_logit, target, 1) for target in (1 - negative_target, negative_target)]
            class_losses = (negative_loss + class_bce[0] - class_bce[1]).squeeze(-1)
            class_loss = (class_losses * match_weights).sum() / self._class_count
        return torch.stack([box_loss, objectness_loss, class_loss]) * self._loss_weights

    def _gather_predictions(self, rows: Tensor, index: Tensor, class_id: Tensor) -> Tensor:
        """Return (candidates, 6): the 4 box logits, the target class logit, and the all-negative class loss.

        The class losses are summed for the candidates or for all `rows`, whichever are fewer.
        """
        if len(index) < len(rows):
            rows, index = rows.index_select(0, index), torch.arange(len(index), device=index.device)
        rows = rows.float()
        negative_loss = self._compute_bce(rows[:, 5:], self._hyp.label_smoothing / 2, 1).sum(1)
        class_logit = rows.flatten().index_select(0, index * rows.shape[1] + 5 + class_id)
        return torch.column_stack(
            [rows[:, :4].index_select(0, index), class_logit, negative_loss.index_select(0, index)]
        )

    def _get_grid_sizes(self, logits: list[Tensor]) -> Tensor:
        """Return each level's width and height in cells. Cached, because a copy to the device synchronizes with it."""
        shapes = tuple(level.shape[2:] for level in logits)
        if shapes not in self._grids:
            sizes = [(width, height) for height, width in shapes]
            self._grids[shapes] = torch.tensor(sizes, device=logits[0].device).view(-1, 1, 1, 1, 2)
        return self._grids[shapes]

    def _compute_bce(self, logits: Tensor, target: Tensor | float, component_index: int) -> Tensor:
        if not isinstance(target, Tensor):
            target = logits.new_full((), target).expand_as(logits)
        is_weighted = (self._hyp.obj_pw, self._hyp.cls_pw)[component_index] != 1
        losses = functional.binary_cross_entropy_with_logits(
            logits,
            target,
            pos_weight=self._positive_weights[component_index] if is_weighted else None,
            reduction="none",
        )
        if not self._hyp.fl_gamma:
            return losses
        probability = logits.sigmoid()
        error_probability = (target * (1 - probability) + (1 - target) * probability).clamp(min=1e-12)
        return losses * (0.25 * target + 0.75 * (1 - target)) * error_probability**self._hyp.fl_gamma
