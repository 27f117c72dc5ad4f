"""Inference at fixed shapes, so that a CUDA graph replays a batch from its pixels to its candidates."""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from yolobatch.inference.nms import Candidates
from yolobatch.inference.thresholds import Thresholds
from yolobatch.models.detector import Detector
from yolobatch.ops.cuda_graphs import CUDAGraphFunction
from yolobatch.structures.geometry import convert_cxcywh_to_xyxy
from yolobatch.structures.tensor_views import unpack_candidate_table, unpack_decoded_rows

DEVICE_CANDIDATES = 4096  # per image
_BATCH_SIZES = (1, 4, 16, 32)  # batches are padded to these, since cuDNN builds a plan per layer for each new shape
_MAX_GRAPHS = 64
_MAX_DENSE_SCORES = 1 << 26  # a replayed batch decodes every anchor's score for every class
_PIXELS_PER_ANCHOR = 16


class CUDAGraphNetwork:
    """A fused model on a GPU, with one CUDA graph per batch shape. The graphs share a memory pool."""

    def __init__(self, network: Detector, dtype: torch.dtype, use_nms_kernel: bool) -> None:
        """`use_nms_kernel` supports only confidence thresholds that are the same for all classes."""
        self._network, self._dtype, self._use_nms_kernel = network, dtype, use_nms_kernel
        self._device = next(network.parameters()).device
        self._graphs: dict[tuple[int, int, int, Thresholds], CUDAGraphFunction[Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def compute_candidates(self, images: np.ndarray, thresholds: Thresholds) -> list[Candidates] | None:
        """Return the candidates of uint8 `images` (batch, height, width, 3), with one device-to-host copy.

        Returns None if the batch or its candidates exceed the fixed-shape limits.
        """
        image_count, height, width, _ = images.shape
        batch_size = next((size for size in _BATCH_SIZES if size >= image_count), image_count)
        use_nms = self._use_nms_kernel and thresholds.multi_label  # else the host first selects each box's class
        if (key := (batch_size, height, width, thresholds)) not in self._graphs:
            score_count = batch_size * height * width // _PIXELS_PER_ANCHOR * len(self._network.classes)
            if len(self._graphs) >= _MAX_GRAPHS or score_count > _MAX_DENSE_SCORES:
                return None
            function = functools.partial(self._compute_table, thresholds if use_nms else None)
            self._graphs[key] = CUDAGraphFunction(function, "inference", resets_peak=False, pool=self._pool)
        batch = functional.pad(torch.from_numpy(images).to(self._device), (0,) * 7 + (batch_size - image_count,))
        candidates = []
        for table in self._graphs[key](batch)[:image_count].cpu().numpy():
            is_candidate = unpack_candidate_table(table).score > thresholds.confidence
            rows = select_kept_rows(table) if use_nms else table[is_candidate]
            is_full = use_nms and len(rows) > thresholds.get_max_detections(unpack_candidate_table(rows).score)
            if len(table) == DEVICE_CANDIDATES and is_candidate[-1] and not is_full:
                return None
            candidates.append(to_candidates(rows))
        return candidates

    def _compute_table(self, nms_thresholds: Thresholds | None, images: Tensor) -> Tensor:
        logits = self._network(normalize_images(images, self._dtype))
        decoded, image_ids = self._network.head.decode_candidates(logits, None)
        table = select_top_candidates(decoded[image_ids.argsort(stable=True)].unflatten(0, (len(images), -1)))
        return append_keep_flags(table, nms_thresholds) if nms_thresholds else table


def normalize_images(images: Tensor, dtype: torch.dtype) -> Tensor:
    return images.permute(0, 3, 1, 2).to(dtype).div_(255)


def select_top_candidates(decoded: Tensor) -> Tensor:
    """Return the top candidates of packed `DecodedRows` (batch, boxes, 5 + classes), at fixed shapes.

    This is the counterpart of `rank_candidates`, and returns a packed `CandidateTable` (batch, DEVICE_CANDIDATES, 6).
    The top (box, class) pairs always belong to the boxes with the highest maximum scores.
    """

    def select_top(scores: Tensor) -> Tensor:
        # The bits of positive floats sort as the floats do. Among equal scores, the lower index comes first.
        keys = (scores.view(torch.int32).long() << 32) - torch.arange(scores.shape[1], device=scores.device)
        return keys.topk(min(DEVICE_CANDIDATES, scores.shape[1])).indices

    rows = unpack_decoded_rows(decoded)
    class_count = rows.class_probabilities.shape[2]
    best_boxes = select_top(rows.class_probabilities.amax(2) * rows.objectness.squeeze(2)).sort().values
    rows = unpack_decoded_rows(decoded.take_along_dim(best_boxes[..., None], 1))
    scores = (rows.class_probabilities * rows.objectness).flatten(1).nan_to_num_(0)
    pairs = select_top(scores)
    boxes = rows.cxcywh.take_along_dim(pairs[..., None] // class_count, 1)
    return torch.dstack([boxes, scores.gather(1, pairs), pairs % class_count])


def append_keep_flags(table: Tensor, thresholds: Thresholds) -> Tensor:
    """Add a column to `select_top_candidates`' table: 1 for the rows that NMS keeps, up to the limit plus one."""
    from yolobatch.ops.nms_kernel import mark_kept_boxes

    limits = thresholds.confidence, thresholds.iou, thresholds.max_det, thresholds.unlimited_above
    return torch.dstack([table, mark_kept_boxes(table, *limits)])


def select_kept_rows(table: np.ndarray) -> np.ndarray:
    """Return the rows of one image's table that `append_keep_flags` marked."""
    return table[unpack_candidate_table(table).keep_flag == 1]


def to_candidates(table: np.ndarray) -> Candidates:
    """Convert one image's packed `CandidateTable` to `Candidates`."""
    fields = unpack_candidate_table(table.astype(float))
    return Candidates(convert_cxcywh_to_xyxy(fields.cxcywh), fields.score, fields.class_id.astype(int))
