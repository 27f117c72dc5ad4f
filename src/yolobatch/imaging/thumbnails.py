"""Perceptual image signatures for near-duplicate detection: a greyscale thumbnail, followed by a detail map."""

import functools

import numpy as np
from PIL import Image

SIDE = 16
DETAIL_SIDE = 30  # in cells; each records whether it is brighter or darker than its four neighbours
THUMBNAIL_BYTES = SIDE**2 + 2 * DETAIL_SIDE**2 // 8
MIN_WIDTH, MIN_HEIGHT = 4 * SIDE, 3 * SIDE  # minimum size at which a JPEG is decoded for its thumbnail

_DETAIL_THRESHOLD = 0.5  # grey levels: a cell that differs less from its neighbours has no detail
_INNER_INDICES = np.arange(DETAIL_SIDE * (DETAIL_SIDE + 2)).reshape(DETAIL_SIDE, -1)[:, 1:-1].ravel()


def compute_thumbnail(grey: np.ndarray) -> bytes:
    row_weights, column_weights, sums, detail_column_weights, detail_sums = _build_resize_weights(*grey.shape)
    rows = row_weights.dot(grey.astype(np.float32)).astype(float)
    thumbnail, detail = rows[:SIDE].dot(column_weights), rows[SIDE:].dot(detail_column_weights).ravel()
    thumbnail /= sums
    detail /= detail_sums
    # Compute the Laplacian on the flattened rows, which is faster, then drop the first and last cell of each row.
    width = DETAIL_SIDE + 2
    laplacian = detail[width:-width] * 4
    laplacian -= detail[: -2 * width]
    laplacian -= detail[2 * width :]
    laplacian -= detail[width - 1 : -width - 1]
    laplacian -= detail[width + 1 : 1 - width]
    laplacian = laplacian.take(_INNER_INDICES)
    return (
        thumbnail.astype(np.uint8).tobytes()
        + np.packbits(np.concatenate((laplacian > _DETAIL_THRESHOLD, laplacian < -_DETAIL_THRESHOLD))).tobytes()
    )


def compute_image_thumbnail(image: Image.Image) -> bytes:
    return compute_thumbnail(np.asarray(image.convert("L").resize((8 * SIDE,) * 2, Image.Resampling.BOX)))


def unpack_detail_maps(thumbnails: np.ndarray) -> np.ndarray:
    """Unpack uint8 (n, THUMBNAIL_BYTES) to int8 (n, cells): 1 for brighter, -1 for darker, and 0 for neither."""
    bits = np.unpackbits(thumbnails[:, SIDE**2 :], axis=1).view(np.int8)
    return bits[:, : DETAIL_SIDE**2] - bits[:, DETAIL_SIDE**2 :]


@functools.lru_cache(maxsize=256)
def _build_resize_weights(height: int, width: int) -> tuple[np.ndarray, ...]:
    """Return the weights for resizing to the thumbnail and the detail map, and their sums.

    The weights are integers, so the results are exact on any machine.
    """
    row_weights, detail_row_weights, column_weights, detail_column_weights = (
        _build_triangle_filter(input_size, n) for input_size in (height, width) for n in (SIDE, DETAIL_SIDE + 2)
    )
    sums, detail_sums = (
        np.outer(row_weights.sum(1), column_weights.sum(1)),
        np.outer(detail_row_weights.sum(1), detail_column_weights.sum(1)).ravel(),
    )
    return (
        np.vstack([row_weights, detail_row_weights]).astype(np.float32),
        column_weights.T.copy(),
        sums,
        detail_column_weights.T.copy(),
        detail_sums,
    )


def _build_triangle_filter(input_size: int, output_size: int) -> np.ndarray:
    distance = np.abs(
        np.arange(input_size) + 0.5 - (np.arange(output_size)[:, None] + 0.5) * (step := input_size / output_size)
    )
    return (64 * (1 - distance / max(step, 1))).clip(0).round()
