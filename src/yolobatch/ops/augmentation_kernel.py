"""Mosaic, perspective warp, bilinear sampling and colour jitter in one kernel. The reference is `ImagePool`'s."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

_BLOCK_PIXELS = 512


@triton.jit
def _multiply_row(matrix_row, first, second, third):
    return tl.load(matrix_row) * first + tl.load(matrix_row + 1) * second + tl.load(matrix_row + 2) * third


@triton.jit
def _sample_bilinear(source, side, fraction_x, fraction_y):
    top = tl.load(source) * (1 - fraction_x) + tl.load(source + 3) * fraction_x
    bottom = tl.load(source + 3 * side) * (1 - fraction_x) + tl.load(source + 3 * side + 3) * fraction_x
    return top * (1 - fraction_y) + bottom * fraction_y


@triton.jit
def _clamp(values, low, high):
    return tl.minimum(tl.maximum(values, low), high)


@triton.jit(do_not_specialize=["height", "width", "side"])
def augment_pixels(
    pool, output, to_canvas, origins, pool_indices, mosaic_centres, hue_rotations, saturation_gains, value_gains,
    row_stride, height, width, side, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(1) * row_stride
    pixel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    u, v = (pixel % width).to(tl.float32) + 0.5, (pixel // width).to(tl.float32) + 0.5
    depth = tl.maximum(_multiply_row(to_canvas + row + 6, u, v, 1.0), 1e-6)
    x = _multiply_row(to_canvas + row, u, v, 1.0) / depth
    y = _multiply_row(to_canvas + row + 3, u, v, 1.0) / depth
    centre = tl.load(mosaic_centres + row)
    quadrant = (x >= centre).to(tl.int32) + 2 * (y >= centre).to(tl.int32)
    # Clamped to the pooled image's grey border, so every load is in bounds.
    x = _clamp(x - tl.load(origins + row + 2 * quadrant) + 0.5, 0.0, side - 1.0)
    y = _clamp(y - tl.load(origins + row + 2 * quadrant + 1) + 0.5, 0.0, side - 1.0)
    x0, y0 = tl.minimum(x.to(tl.int32), side - 2), tl.minimum(y.to(tl.int32), side - 2)
    source = pool + ((tl.load(pool_indices + row + quadrant).to(tl.int64) * side + y0) * side + x0) * 3
    r = _sample_bilinear(source, side, x - x0, y - y0)
    g = _sample_bilinear(source + 1, side, x - x0, y - y0)
    b = _sample_bilinear(source + 2, side, x - x0, y - y0)

    red = _clamp(_multiply_row(hue_rotations + row, r, g, b), 0.0, 1.0)
    green = _clamp(_multiply_row(hue_rotations + row + 3, r, g, b), 0.0, 1.0)
    blue = _clamp(_multiply_row(hue_rotations + row + 6, r, g, b), 0.0, 1.0)
    value = tl.maximum(tl.maximum(red, green), blue) + 1e-6
    chroma = value - tl.minimum(tl.minimum(red, green), blue)
    new_value = tl.minimum(value * tl.load(value_gains + row), 1.0)
    gain = tl.minimum(tl.load(saturation_gains + row) / value, 1 / chroma) * new_value
    target = output + (tl.program_id(1).to(tl.int64) * height * width + pixel) * 3
    mask = pixel < height * width
    tl.store(target, new_value + (red - value) * gain, mask)
    tl.store(target + 1, new_value + (green - value) * gain, mask)
    tl.store(target + 2, new_value + (blue - value) * gain, mask)


def augment_images(pool: Tensor, parameters: Sequence[Tensor], output: Tensor) -> None:
    """Fill the channels-last `output` (batch, 3, height, width) from `pool` (images, side, side, 3).

    `parameters` are column slices of one table with a row for each output image, in `augment_pixels`' order.
    """
    batch_size, _, height, width = output.shape
    grid = triton.cdiv(height * width, _BLOCK_PIXELS), batch_size
    augment_pixels[grid](
        pool, output, *parameters, parameters[0].stride(0), height, width, pool.shape[1], _BLOCK_PIXELS
    )
