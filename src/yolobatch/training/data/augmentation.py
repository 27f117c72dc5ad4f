"""Device-side augmentation: one sampling pass applies the mosaic, warp and flips to a whole batch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from yolobatch.config.hyperparameters import Hyperparameters
from yolobatch.imaging.input_images import PADDING_VALUE
from yolobatch.training.data.augmentation_params import AugmentationParams

_CPU_CHUNK_PIXELS = 1 << 18  # pixels rendered per chunk on a CPU, so that a chunk fits in the CPU cache


class _ParameterTable[T](NamedTuple):
    """The column groups of the table that `build_parameter_table` returns."""

    image_to_canvas: T
    origins: T
    pool_indices: T
    mosaic_centre: T
    hue_rotation: T
    saturation: T
    value: T
    mixup_ratio: T


_COLUMN_WIDTHS = _ParameterTable(
    image_to_canvas=9, origins=8, pool_indices=4, mosaic_centre=1, hue_rotation=9, saturation=1, value=1, mixup_ratio=1
)


def build_parameter_table(params: AugmentationParams) -> Tensor:
    """Pack the fields of `params` that the device needs into float32 (batch, 34), for one host-to-device copy."""
    hue, saturation, value = params.hsv.T
    # The hue shift is a rotation of the RGB cube about its grey diagonal.
    cross_product_matrix = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)
    cos, sin = np.cos(hue)[:, None, None], np.sin(hue)[:, None, None]
    hue_rotation = cos * np.eye(3) + (1 - cos) / 3 + sin * cross_product_matrix
    parts = _ParameterTable(
        np.linalg.inv(params.canvas_to_image),
        params.origins,
        params.pool_indices,
        params.mosaic_centre,
        hue_rotation,
        saturation,
        value,
        params.mixup_ratio,
    )
    return torch.from_numpy(np.concatenate([part.reshape(len(hue), -1) for part in parts], axis=1).astype(np.float32))


class ImagePool:
    """The most recent images, stacked vertically in one tensor on the device.

    Each image is decoded and uploaded once per epoch, and is reused in mosaics until it is overwritten.
    """

    def __init__(
        self, capacity: int, img_size: int, hyp: Hyperparameters, device: torch.device, use_kernel: bool = False
    ) -> None:
        self._use_kernel = use_kernel
        self._is_axis_aligned, self._uses_mixup = not (hyp.degrees or hyp.shear or hyp.perspective), hyp.mixup > 0
        self._padded_size = img_size + 2  # a 1 px grey border, to which out-of-bounds coordinates are clamped
        self._pixels = torch.full(
            (capacity, self._padded_size, self._padded_size, 3), PADDING_VALUE / 255, device=device
        )

    def store_images(self, start_index: int, images: Tensor) -> None:
        """Store `images` from `start_index` on: uint8 (count, size, size, 3), padded at the right and bottom."""
        torch.div(images, 255, out=self._pixels[start_index : start_index + len(images), 1:-1, 1:-1])

    def render_batch(self, table: Tensor, shape: tuple[int, int]) -> Tensor:
        """Return the augmented images (batch, 3, height, width) in [0, 1], in channels-last memory format."""
        images = torch.empty((len(table), 3, *shape), device=table.device, memory_format=torch.channels_last)
        if self._use_kernel:
            from yolobatch.ops.augmentation_kernel import augment_images

            augment_images(self._pixels, table.split(_COLUMN_WIDTHS, dim=1)[:-1], images)
        else:
            self._render_reference(table, shape, images)
        return images.lerp_(images.roll(1, 0), table[:, -1].view(-1, 1, 1, 1)) if self._uses_mixup else images

    def _render_reference(self, table: Tensor, shape: tuple[int, int], images: Tensor) -> None:
        # A CPU is fastest on cache-sized chunks, one channel at a time: otherwise its inner loop has only 3 elements.
        on_cpu = table.device.type == "cpu"
        chunk_size = max(torch.get_num_threads(), _CPU_CHUNK_PIXELS // (shape[0] * shape[1])) if on_cpu else len(table)
        channels = [slice(channel, channel + 1) for channel in range(3)] if on_cpu else [slice(3)]
        for table_chunk, image_chunk in zip(table.split(chunk_size), images.split(chunk_size), strict=True):
            params = _ParameterTable(*table_chunk.split(_COLUMN_WIDTHS, dim=1))
            colours, gain, offset = _apply_hsv_jitter(self._warp_images(params, shape), params)
            for channel_slice in channels:
                torch.addcmul(offset, colours[:, channel_slice], gain, out=image_chunk[:, channel_slice])

    def _warp_images(self, table: _ParameterTable[Tensor], shape: tuple[int, int]) -> Tensor:
        """Sample the mosaics from the pool, and return (batch, 3, height, width).

        With an axis-aligned transform, x depends only on the column and y only on the row, so both are broadcast to
        full size only in the last operation.
        """
        rows, columns = (torch.arange(side, device=table.pool_indices.device) + 0.5 for side in shape)
        x_coefficients, y_coefficients, translation = table.image_to_canvas.view(-1, 3, 3, 1, 1).unbind(2)
        if self._is_axis_aligned:
            x, y = (
                x_coefficients[:, 0] * columns + translation[:, 0],
                y_coefficients[:, 1] * rows[:, None] + translation[:, 1],
            )
        else:
            x, y, homogeneous_w = ((x_coefficients * columns + translation) + y_coefficients * rows[:, None]).unbind(1)
            homogeneous_w = homogeneous_w.clamp(min=1e-6)
            x, y = x / homogeneous_w, y / homogeneous_w
        # Quadrants are selected arithmetically, because `torch.where` is several times slower on a CPU.
        is_right, is_below = (
            (x >= table.mosaic_centre[..., None]).float(),
            (y >= table.mosaic_centre[..., None]).float(),
        )
        side, pool_size = self._padded_size, len(self._pixels)
        lefts, tops = (table.origins.view(-1, 4, 2, 1, 1) - 1).unbind(2)
        row_offsets = table.pool_indices[..., None, None] * side

        def interpolate_quadrants(values: Tensor, first: int, second: int, weight: Tensor) -> Tensor:
            return torch.lerp(values[:, first], values[:, second], weight)

        def compute_grid_x(*quadrants: int) -> Tensor:
            return (
                (x - interpolate_quadrants(lefts, quadrants[0], quadrants[1], is_right))
                .clamp_(0.5, side - 0.5)
                .mul_(2 / side)
                .sub_(1)
            )

        def compute_grid_y(*quadrants: int) -> Tensor:
            local_y = (y - interpolate_quadrants(tops, quadrants[0], quadrants[1], is_below)).clamp_(0.5, side - 0.5)
            return (
                local_y.add_(interpolate_quadrants(row_offsets, quadrants[0], quadrants[1], is_below))
                .mul_(2 / (side * pool_size))
                .sub_(1)
            )

        grid = torch.empty((2, len(x), *shape), device=x.device)
        torch.lerp(compute_grid_x(0, 1), compute_grid_x(2, 3), is_below, out=grid[0])
        torch.lerp(compute_grid_y(0, 2), compute_grid_y(1, 3), is_right, out=grid[1])
        stacked_images = self._pixels.view(1, -1, side, 3).permute(0, 3, 1, 2).expand(len(x), -1, -1, -1)
        return functional.grid_sample(
            stacked_images, grid.permute(1, 2, 3, 0), padding_mode="border", align_corners=False
        )


def _apply_hsv_jitter(colours: Tensor, table: _ParameterTable[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Rotate the hue and scale the saturation and value, each clamped to 1, without converting from RGB.

    Returns (colours, gain, offset). The jittered colours are `colours * gain + offset`.
    """
    colours = torch.bmm(table.hue_rotation.view(-1, 3, 3), colours.flatten(2)).clamp_(0, 1).view_as(colours)
    red, green, blue = colours.split(1, dim=1)
    value = torch.maximum(torch.maximum(red, green), blue).add_(1e-6)
    chroma = value - torch.minimum(torch.minimum(red, green), blue)
    new_value = (value * table.value[..., None, None]).clamp_(max=1)
    gain = torch.minimum(table.saturation[..., None, None] / value, chroma.reciprocal_()).mul_(new_value)
    return colours, gain, new_value.addcmul_(value, gain, value=-1)
