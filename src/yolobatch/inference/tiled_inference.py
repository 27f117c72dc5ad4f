"""Splitting a large image into tiles, and merging their detections.

Adjacent tiles overlap by a level's maximum object size, so each object lies entirely within the tile whose core
contains its centre. Only that tile's boxes are kept, so no box is truncated by a tile edge and no boxes are fused.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from yolobatch.data.store.tiling import LEVEL_STEP, Tiling
from yolobatch.inference.nms import Candidates, ImageSize, apply_class_nms, apply_cross_class_nms, select_detections
from yolobatch.inference.thresholds import Thresholds
from yolobatch.structures.geometry import compute_box_centres, compute_box_sizes

_CENTRE_TOLERANCE_PX = 12  # the maximum difference between two tiles' estimates of an object's centre
SIZE_TOLERANCE = 1.25  # the maximum ratio between two levels' estimates of an object's size
_CONTEXT_PX = 16


class InferenceTile(NamedTuple):
    level: int
    box: tuple[int, int, int, int]  # x0, y0, x1, y1 in the level's pixels
    core: tuple[float, float, float, float]  # xyxy; infinite on a side where the tile has no neighbour


class TileDetections(NamedTuple):
    """The detections assigned to one tile, in the pixels of level 0."""

    candidates: Candidates
    is_shared: np.ndarray  # per detection: whether another tile or level may have detected it too
    is_truncated: bool


def generate_tiles(
    shapes: Sequence[tuple[int, ...]], tiling: Tiling, max_shape: tuple[int, int], stride: int
) -> Iterator[InferenceTile]:
    """Yield the tiles of the pyramid levels with `shapes`, each at most `max_shape` (height, width)."""
    margin = math.ceil((tiling.max_object_px * SIZE_TOLERANCE / 2 + _CONTEXT_PX) / stride) * stride
    for level, shape in enumerate(shapes):
        y_spans, x_spans = (
            _compute_spans(length, max_length, margin, stride)
            for length, max_length in zip(shape, max_shape, strict=False)
        )
        for (y0, y1, top, bottom), (x0, x1, left, right) in itertools.product(y_spans, x_spans):
            yield InferenceTile(level, (x0, y0, x1, y1), (left, top, right, bottom))


def _compute_spans(length: int, max_length: int, margin: int, stride: int) -> list[tuple[int, int, float, float]]:
    """Return (start, end, core start, core end) for each tile along one axis.

    Every start is a multiple of `stride`, so that overlapping tiles share the network's grid.
    """
    if length <= max_length:
        return [(0, length, -math.inf, math.inf)]
    overlap = min(2 * margin, max_length // 2 // stride * stride)
    count = math.ceil((length - overlap) / (max_length - overlap))
    step = math.ceil((length - overlap) / count / stride) * stride
    starts = range(0, length - overlap, step)
    boundaries = [-math.inf, *(start + overlap / 2 for start in starts[1:]), math.inf]
    return [
        (start, min(length, start + step + overlap), *core)
        for start, core in zip(starts, itertools.pairwise(boundaries), strict=True)
    ]


def select_tile_detections(
    candidates: Candidates, tile: InferenceTile, tiling: Tiling, thresholds: Thresholds
) -> TileDetections:
    """Return the detections assigned to `tile`, from `candidates` in the tile's pixels.

    `merge_tile_detections` applies cross-class NMS, the per-class thresholds and the detection limit.
    """
    min_size = tiling.max_object_px / LEVEL_STEP if tile.level else 0
    max_size = tiling.max_object_px if tile.level < tiling.levels - 1 else math.inf

    def is_within_limits(boxes: np.ndarray, margin: float, factor: float) -> np.ndarray:
        centres = compute_box_centres(boxes) + tile.box[:2]
        sizes = compute_box_sizes(boxes).max(1)
        inside = ((centres + margin >= tile.core[:2]) & (centres - margin <= tile.core[2:])).all(1)
        return inside & (sizes >= min_size / factor) & (sizes <= max_size * factor)

    # NMS runs first: an inaccurate box of an object assigned to another tile may lie within this tile's limits.
    kept, is_truncated = apply_class_nms(candidates, thresholds), thresholds.may_truncate(len(candidates.scores))
    kept = kept.take(is_within_limits(kept.boxes, _CENTRE_TOLERANCE_PX, SIZE_TOLERANCE))
    # Twice the tolerance, because a neighbouring tile may have an equally large error.
    is_shared = ~is_within_limits(kept.boxes, -2 * _CENTRE_TOLERANCE_PX, SIZE_TOLERANCE**-2)
    return TileDetections(
        kept._replace(boxes=(kept.boxes + tile.box[:2] * 2) * LEVEL_STEP**tile.level), is_shared, is_truncated
    )


def merge_tile_detections(
    tiles: Sequence[TileDetections], thresholds: Thresholds, image_size: ImageSize
) -> tuple[Candidates, bool]:
    """Return an image's detections, sorted by descending score, and whether a limit excluded any."""
    unshared = _merge_by_score([tile.candidates.take(~tile.is_shared) for tile in tiles])
    shared = _merge_by_score([tile.candidates.take(tile.is_shared) for tile in tiles])
    candidates = _merge_by_score([unshared, apply_class_nms(shared, thresholds)])
    detections, is_truncated = select_detections(
        candidates, thresholds, lambda top_candidates: apply_cross_class_nms(top_candidates, thresholds, image_size)
    )
    return detections, is_truncated or any(tile.is_truncated for tile in tiles)


def _merge_by_score(groups: list[Candidates]) -> Candidates:
    merged = Candidates(*map(np.concatenate, zip(*groups, strict=True)))
    return merged.take(np.argsort(-merged.scores, kind="stable"))
