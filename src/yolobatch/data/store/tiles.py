"""Sampling tiles from large images, and cropping their instances."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from yolobatch.data.store.catalog import Dataset
from yolobatch.data.store.manifest import ImageRecord
from yolobatch.data.store.tiling import LEVEL_STEP, Tiling, decode_pyramid
from yolobatch.structures.geometry import compute_box_sizes
from yolobatch.structures.instances import IgnoreFlag, Instances

_OBJECT_TILE_FRACTION = 0.75  # of the tiles are placed on an object; the others at random, to cover the background
_MIN_BOX_PX = 2


class Tile(NamedTuple):
    """A rectangle in the pixels of one pyramid level of an image."""

    level: int
    left: int
    top: int
    width: int
    height: int


def sample_tile(record: ImageRecord, tiling: Tiling, tile_size: int, rng: np.random.Generator) -> Tile:
    """Return a random tile of the image, at most `tile_size` pixels square.

    Levels are weighted by the square root of their instance count, so that rare large objects are sampled too.
    """
    xyxy = _scale_to_level(record, tiling, 0).drop_ignored().xyxy
    levels = tiling.assign_levels(compute_box_sizes(xyxy).max(1))
    weights = np.sqrt(np.bincount(levels, minlength=tiling.levels)) + 0.5 / LEVEL_STEP ** np.arange(tiling.levels)
    level = int(rng.choice(tiling.levels, p=weights / weights.sum()))
    level_size, level_xyxy = (
        np.array(tiling.compute_level_size(record.width, record.height, level)),
        xyxy[levels == level] / LEVEL_STEP**level,
    )
    if len(level_xyxy) and rng.random() < _OBJECT_TILE_FRACTION:
        top_left, bottom_right = level_xyxy[rng.integers(len(level_xyxy))].reshape(2, 2)
        origin = bottom_right - tile_size + rng.random(2) * (top_left - bottom_right + tile_size)
    else:
        origin = rng.random(2) * level_size - tile_size / 2
    extent = np.minimum(level_size, tile_size)
    return Tile(level, *origin.round().clip(0, level_size - extent).astype(int).tolist(), *extent.tolist())


def crop_instances(record: ImageRecord, tiling: Tiling, tile: Tile) -> Instances:
    """Return the instances that are visible in `tile`, as xyxy in tile pixels, clipped to it.

    An instance that is larger than a tile is left to the coarser level, and one of at most _MIN_BOX_PX to the finer.
    """
    instances = _scale_to_level(record, tiling, tile.level)
    sizes = compute_box_sizes(instances.xyxy)
    fits = (sizes.max(1) <= tiling.window) | (tile.level == tiling.levels - 1)
    min_size = np.minimum(_MIN_BOX_PX, 0.9 * sizes) if tile.level == 0 else _MIN_BOX_PX
    xyxy = (instances.xyxy - (tile.left, tile.top) * 2).clip(0, (tile.width, tile.height) * 2)
    return replace(instances, xyxy=xyxy)[fits & (compute_box_sizes(xyxy) > min_size).all(1)]


def crop_validation_instances(record: ImageRecord, tiling: Tiling, tile: Tile) -> Instances:
    """Return the result of `crop_instances`, with the instances that belong to a finer level flagged as difficult."""
    instances = crop_instances(record, tiling, tile)
    if tile.level:
        is_small = compute_box_sizes(instances.xyxy).max(1) < tiling.max_object_px / LEVEL_STEP
        instances.ignore_flag[is_small & (instances.ignore_flag == IgnoreFlag.NONE)] = IgnoreFlag.DIFFICULT
    return instances


def sample_tile_pixels(dataset: Dataset, tiling: Tiling, tile_size: int, count: int) -> Iterator[np.ndarray]:
    """Yield the pixels of up to `count` training tiles, each at most `tile_size` square, sampled with a fixed seed."""
    rng, records = np.random.default_rng(0), dataset.load_manifest().select_split("train")
    image_indices = rng.permutation(len(records))[: max(1, count // 4)]
    for image_index, tile_indices in zip(
        image_indices, np.array_split(np.arange(count), len(image_indices)), strict=True
    ):
        if data := dataset.try_read_image(record := records[image_index]):
            levels = decode_pyramid(data, record.width, record.height, tiling)
            for level, left, top, width, height in (sample_tile(record, tiling, tile_size, rng) for _ in tile_indices):
                yield levels[level][top : top + height, left : left + width].copy()


def _scale_to_level(record: ImageRecord, tiling: Tiling, level: int) -> Instances:
    factors = (
        np.divide(tiling.compute_level_size(record.width, record.height), (record.width, record.height))
        / LEVEL_STEP**level
    )
    return record.instances.scale(factors)
