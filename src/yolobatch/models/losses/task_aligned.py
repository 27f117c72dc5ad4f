"""The loss of the anchor-free heads: task-aligned assignment, then CIoU, class and distribution focal loss.

The values equal Ultralytics', but the shapes depend only on the number of boxes, so the loss never synchronizes with
the device and a CUDA graph can capture it. An anchor is the centre of a cell of one level; each box proposes its top k.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from yolobatch.config.hyperparameters import ANCHOR_FREE_BOX_WEIGHT_SCALE, Hyperparameters
from yolobatch.models.heads.anchor_free import AnchorFreeHead
from yolobatch.models.vendor import bbox_iou
from yolobatch.structures.tensor_views import Targets, unpack_targets

_SCORE_POWER, _IOU_POWER = 0.5, 6
_CPU_CHUNK_PAIRS, _GPU_CHUNK_PAIRS = 1 << 17, 1 << 24  # pairs of a box and an anchor in one chunk


class _AnchorGrid(NamedTuple):
    centres: Tensor  # (anchors, 2), in pixels
    strides: Tensor  # (anchors, 1)
    image_size: Tensor  # (4,): width, height, width, height


class _Assignments(NamedTuple):
    """One row per proposal. A rejected proposal has weight 0, and the proposals of one anchor share its weight."""

    anchor_index: Tensor  # into the anchors of the whole batch
    box_index: Tensor
    weight: Tensor


class TaskAlignedLoss:
    component_names = ("box", "class", "distribution")

    def __init__(self, head: AnchorFreeHead, hyp: Hyperparameters, epochs: int) -> None:
        device = next(head.parameters()).device
        self._head = head
        self._epochs = epochs
        self._loss_weights = torch.tensor([hyp.box * ANCHOR_FREE_BOX_WEIGHT_SCALE, hyp.cls, hyp.dfl], device=device)
        self._one_to_many_weight = torch.ones((), device=device)
        self._grids: dict[tuple[torch.Size, ...], _AnchorGrid] = {}
        self.start_epoch(0)

    def start_epoch(self, epoch_index: int, img_size: int | None = None) -> None:
        """Shift weight from the one-to-many branch to the one-to-one branch. `img_size` has no effect on this loss."""
        if len(self._head.branches) > 1:
            self._one_to_many_weight.fill_(0.1 + 0.7 * max(1 - epoch_index / max(self._epochs - 1, 1), 0))

    def __call__(self, logits: list[Tensor], packed_targets: Tensor) -> Tensor:
        """Return the three weighted components, each a mean over the batch."""
        level_count = len(self._head.strides)
        targets = unpack_targets(functional.pad(packed_targets, (0, 0, 0, 1)))  # so that there is at least one row
        losses = self._compute_branch_loss(logits[:level_count], targets, top_k=10, is_one_to_one=False)
        if len(logits) > level_count:
            one_to_one = self._compute_branch_loss(logits[level_count:], targets, top_k=7, is_one_to_one=True)
            losses = torch.lerp(one_to_one, losses, self._one_to_many_weight)
        return losses * self._loss_weights

    def _compute_branch_loss(
        self, logits: list[Tensor], targets: Targets[Tensor], top_k: int, is_one_to_one: bool
    ) -> Tensor:
        bin_count = self._head.bin_count
        class_count = self._head.class_count
        grid = self._get_grid(logits)
        rows = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in logits], dim=1)
        box_logits, class_logits = rows.split([4 * bin_count, class_count], dim=2)
        class_logits = class_logits.float().contiguous()
        xyxy = _compute_xyxy(targets.centre, targets.size / 2)
        with torch.no_grad():
            predicted = _convert_ltrb_to_xyxy(self._head.compute_ltrb_distances(box_logits), grid.centres, grid.strides)
            matches = self._assign_targets(predicted, class_logits, targets, xyxy, grid, top_k, is_one_to_one)

        cell = matches.anchor_index % len(grid.centres)
        centres = grid.centres[cell]
        strides = grid.strides[cell]
        target_xyxy = xyxy[matches.box_index]
        matched_logits = box_logits.flatten(0, 1).index_select(0, matches.anchor_index).float()
        ltrb = self._head.compute_ltrb_distances(matched_logits)
        matched_xyxy = _convert_ltrb_to_xyxy(ltrb, centres, strides)
        iou = bbox_iou(matched_xyxy / strides, target_xyxy / strides, xywh=False, CIoU=True)
        box_loss = ((1 - iou[:, 0]) * matches.weight).sum()

        positive_indices = matches.anchor_index * class_count + targets.class_id[matches.box_index].long()
        positive_logits = class_logits.flatten().index_select(0, positive_indices)
        class_loss = functional.softplus(class_logits).sum() - (positive_logits * matches.weight).sum()  # BCE

        target_ltrb = torch.cat([centres - target_xyxy[:, :2], target_xyxy[:, 2:] - centres], dim=1) / strides
        if bin_count > 1:  # the two bins around the target distance share its probability
            offset = target_ltrb.clamp(0, bin_count - 1.01)[..., None] - torch.arange(bin_count, device=rows.device)
            log_probabilities = matched_logits.unflatten(1, (4, bin_count)).log_softmax(2)
            errors = -(log_probabilities * (1 - offset.abs()).clamp(min=0)).sum(2)
        else:
            errors = (ltrb - target_ltrb).abs() * strides / grid.image_size
        distribution_loss = (errors.mean(1) * matches.weight).sum()
        return torch.stack([box_loss, class_loss, distribution_loss]) / matches.weight.sum().clamp(min=1)

    def _assign_targets(
        self,
        predicted: Tensor,
        class_logits: Tensor,
        targets: Targets[Tensor],
        xyxy: Tensor,
        grid: _AnchorGrid,
        top_k: int,
        is_one_to_one: bool,
    ) -> _Assignments:
        batch_size, anchor_count, _ = predicted.shape
        box_count = len(xyxy)
        image_index = targets.image_index.long()
        class_id = targets.class_id.long()
        box_indices = torch.arange(box_count, device=xyxy.device)
        # A small box is enlarged to one cell of the second level. Padding, whose width is 0, matches no anchor.
        min_side = self._head.strides[:2][-1]
        regions = _compute_xyxy(targets.centre, targets.size.clamp(min=min_side) * (targets.size[:, :1] > 0) / 2)
        coordinates = predicted.transpose(1, 2).contiguous()
        x, y = grid.centres.T.contiguous()

        ious = predicted.new_empty((box_count, anchor_count))
        proposals = []
        chunk_size = max(1, (_CPU_CHUNK_PAIRS if xyxy.device.type == "cpu" else _GPU_CHUNK_PAIRS) // anchor_count)
        chunks = [slice(start, start + chunk_size) for start in range(0, box_count, chunk_size)]
        for chunk in chunks:
            x0, y0, x1, y1 = regions[chunk, :, None].unbind(1)
            is_inside = (x > x0) & (y > y0) & (x < x1) & (y < y1)
            pairwise_iou = bbox_iou(
                xyxy[chunk, None], coordinates[image_index[chunk]].transpose(1, 2), xywh=False, CIoU=True
            )
            torch.mul(pairwise_iou[..., 0].clamp_(min=0), is_inside, out=ious[chunk])
            alignment = _compute_alignment(class_logits[image_index[chunk], :, class_id[chunk]], ious[chunk])
            proposals.append(alignment.topk(min(top_k, anchor_count), dim=1, sorted=False))
        is_proposed = torch.cat([values for values, _ in proposals]) > 0
        cell = torch.cat([indices for _, indices in proposals])
        anchor_index = image_index[:, None] * anchor_count + cell

        # An anchor that several boxes propose is assigned to the box with the highest IoU.
        counts = ious.new_zeros(batch_size * anchor_count)
        counts = counts.index_add_(0, anchor_index.flatten(), is_proposed.flatten().float())[anchor_index]
        rows = image_index[:, None].expand(-1, anchor_count)
        max_ious = ious.new_zeros((batch_size, anchor_count)).scatter_reduce_(0, rows, ious, "amax")
        best_box_ranks = torch.zeros_like(max_ious)  # counted from the last box, so that ties resolve to the first
        for chunk in chunks:
            ranks = (ious[chunk] == max_ious[image_index[chunk]]) * (box_count - box_indices[chunk, None]).float()
            best_box_ranks.scatter_reduce_(0, rows[chunk], ranks, "amax")
        has_conflict = is_proposed & (counts > 1)
        box_index = torch.where(
            has_conflict, box_count - best_box_ranks.flatten()[anchor_index].long(), box_indices[:, None]
        )

        def compute_box_maxima(values: Tensor) -> Tensor:
            return values.new_zeros(box_count).scatter_reduce_(0, box_index.flatten(), values.flatten(), "amax")[
                box_index
            ]

        iou = ious[box_index, cell] * is_proposed
        alignment = _compute_alignment(class_logits[image_index[:, None], cell, class_id[box_index]], iou)
        max_alignment = compute_box_maxima(alignment)
        if is_one_to_one:
            iou = iou * (alignment == max_alignment)
            alignment = alignment * (alignment == max_alignment)
        weight = alignment * compute_box_maxima(iou) / (max_alignment + 1e-9) / counts.clamp(min=1)
        return _Assignments(anchor_index.flatten(), box_index.flatten(), weight.flatten())

    def _get_grid(self, logits: list[Tensor]) -> _AnchorGrid:
        """Return the anchor grid, cached by shape because a copy to the device would synchronize with it."""
        shapes = tuple(level.shape[2:] for level in logits)
        if shapes not in self._grids:
            centres, strides = [], []
            for (height, width), stride in zip(shapes, self._head.strides, strict=True):
                centres.append((torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1) + 0.5) * stride)
                strides.append(torch.full((height * width, 1), float(stride)))
            fields = torch.cat(centres), torch.cat(strides), torch.tensor(shapes[0][::-1] * 2) * self._head.strides[0]
            self._grids[shapes] = _AnchorGrid(*(field.to(logits[0].device) for field in fields))
        return self._grids[shapes]


def _compute_alignment(class_logits: Tensor, ious: Tensor) -> Tensor:
    return class_logits.sigmoid() ** _SCORE_POWER * (ious ** (_IOU_POWER // 2)).square()  # a cube has a fast kernel


def _compute_xyxy(centres: Tensor, half_sizes: Tensor) -> Tensor:
    return torch.cat([centres - half_sizes, centres + half_sizes], dim=1)


def _convert_ltrb_to_xyxy(ltrb: Tensor, centres: Tensor, strides: Tensor) -> Tensor:
    """Return xyxy boxes in pixels, from `ltrb` distances in cells and `centres` in pixels."""
    return torch.cat([centres - ltrb[..., :2] * strides, centres + ltrb[..., 2:] * strides], dim=-1)
