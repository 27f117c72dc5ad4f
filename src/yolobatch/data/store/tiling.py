"""Deciding whether large images are tiled, and at which scale."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from PIL import Image

from yolobatch.config.options import TileOptions
from yolobatch.data.store.manifest import Manifest, collect_training_instances
from yolobatch.errors import UserError
from yolobatch.imaging.decoding import compute_scaled_size, decode_rgb
from yolobatch.structures.geometry import compute_box_sizes

LEVEL_STEP = 4
_LARGE_IMAGE_PX = 1024  # no image up to this size is tiled unless tiling is requested
# Images are tiled if downscaling takes at least _MIN_TINY_FRACTION of the boxes below _TINY_BOX_PX.
_TINY_BOX_PX, _MIN_TINY_FRACTION = 12, 0.25
_TARGET_BOX_PX = 20  # the size that 75% of the boxes should reach after scaling
_SCALES = (
    1 / 16,
    3 / 32,
    1 / 8,
    3 / 16,
    1 / 4,
    3 / 8,
    1 / 2,
    3 / 4,
    1.0,
)  # few, so added data seldom changes the scale
_MAX_LEVELS = 5


class Tiling(Struct, frozen=True):
    """An image pyramid and a tile size.

    Level 0 is the image resized by `scale`. Each further level is downscaled by LEVEL_STEP, for larger objects.
    """

    scale: Annotated[float, Meta(ge=0.01, le=4)]
    levels: Annotated[int, Meta(ge=1, le=_MAX_LEVELS)]
    window: Annotated[int, Meta(ge=32, le=4096)]  # the side of a training tile, in network input pixels

    @property
    def max_object_px(self) -> float:
        """The size limit of a level: an object belongs to the first level at which its max side is at most this."""
        return self.window / 2

    def compute_max_side(self, width: int, height: int) -> int:
        return max(1, round(max(width, height) * self.scale))

    def compute_level_size(self, width: int, height: int, level: int = 0) -> tuple[int, int]:
        width, height = compute_scaled_size(width, height, self.compute_max_side(width, height))
        return math.ceil(width / LEVEL_STEP**level), math.ceil(height / LEVEL_STEP**level)

    def assign_levels(self, max_sides: np.ndarray) -> np.ndarray:
        """Return the pyramid level of each object, from `max_sides` in level 0 pixels."""
        return np.searchsorted(self.max_object_px * LEVEL_STEP ** np.arange(self.levels - 1), max_sides)

    def count_tiles_per_image(self, img_size: int) -> int:
        """Return the number of tiles per image and epoch that costs as much as one untiled image of `img_size`."""
        return max(1, round((img_size / self.window) ** 2))

    def format_summary(self) -> str:
        suffix = f", and {self.levels - 1} coarser for large objects" if self.levels > 1 else ""
        return f"tiles of {self.window} px at scale {self.scale:g}{suffix}"


def choose_tiling(manifest: Manifest, options: TileOptions) -> tuple[Tiling | None, str]:
    """Return the tiling for the training box sizes, or None, and the reason to log, which may be empty."""
    instances, image_sizes, _ = collect_training_instances(manifest.select_split("train"))
    if not len(instances):
        return None, ""
    img_size = options.img_size
    sides, image_sides = compute_box_sizes(instances.xyxy), image_sizes.max(1)
    sizes = np.sqrt(sides.prod(1))
    is_large = (image_sides > _LARGE_IMAGE_PX) & (image_sides >= 2 * img_size)
    tiny_fraction = np.mean(is_large & (sizes * img_size / image_sides < _TINY_BOX_PX))
    reason = (
        f"shrinking whole images to {img_size} px would take {tiny_fraction:.0%} of the boxes below {_TINY_BOX_PX} px"
    )
    if not options.is_tiling_requested and (options.tile == "off" or tiny_fraction < _MIN_TINY_FRACTION):
        return None, reason if tiny_fraction >= _MIN_TINY_FRACTION else ""

    lower_quartile = float(np.quantile(sizes, 0.25))
    scale = options.tile_scale or next((scale for scale in _SCALES if lower_quartile * scale >= _TARGET_BOX_PX), 1.0)
    tile_size = options.tile_size or min(img_size, max(256, math.ceil(img_size / 128) * 64))
    levels = int(Tiling(scale, _MAX_LEVELS, tile_size).assign_levels(sides.max() * scale)) + 1
    return Tiling(
        scale, levels, tile_size
    ), f"{reason}; at this scale three in four have {lower_quartile * scale:.0f} px or more"


def resolve_inference_tiling(
    trained_tiling: Tiling | None, trained_size: int | None, options: TileOptions
) -> Tiling | None:
    """Return the inference tiling for weights that were trained with `trained_tiling`, or None for no tiling.

    Weights that were trained without tiling are assumed to detect objects of up to half the image size.
    """
    if options.tile == "off" or not (trained_tiling or options.is_tiling_requested):
        return None
    if trained_tiling and trained_size not in (None, options.img_size):
        raise UserError(
            f"These weights take images in {trained_tiling.format_summary()}, so --img-size would have no effect. "
            "Give --tile-scale for another scale, or --tile off to shrink whole images."
        )
    default = trained_tiling or Tiling(1.0, 3, options.img_size)
    return Tiling(options.tile_scale or default.scale, default.levels, options.tile_size or default.window)


def count_samples_per_epoch(image_count: int, img_size: int, tiling: Tiling | None) -> int:
    return image_count * tiling.count_tiles_per_image(img_size) if tiling else image_count


def compute_training_box_sizes(manifest: Manifest, img_size: int, tiling: Tiling | None) -> np.ndarray:
    """Return the (n, 2) width and height of the training boxes in network input pixels, each at its pyramid level."""
    if not tiling:
        return manifest.compute_box_sizes("train", img_size)
    instances, _, _ = collect_training_instances(manifest.select_split("train"))
    sides = compute_box_sizes(instances.xyxy) * tiling.scale
    return sides / LEVEL_STEP ** tiling.assign_levels(sides.max(1))[:, None]


def build_pyramid(pixels: np.ndarray, levels: int) -> list[np.ndarray]:
    """Return the pixels of each level, from `pixels` at level 0. Downscaling in strips avoids a full copy."""
    pyramid, strip_height = [pixels], 256 * LEVEL_STEP
    for _ in range(levels - 1):
        strips = (pyramid[-1][top : top + strip_height] for top in range(0, len(pyramid[-1]), strip_height))
        pyramid.append(np.concatenate([np.asarray(Image.fromarray(strip).reduce(LEVEL_STEP)) for strip in strips]))
    return pyramid


def decode_pyramid(data: bytes, width: int, height: int, tiling: Tiling) -> list[np.ndarray]:
    return build_pyramid(decode_rgb(data, tiling.compute_max_side(width, height)), tiling.levels)
