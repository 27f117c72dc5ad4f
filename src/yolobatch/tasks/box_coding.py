"""Box decoding for each head, written with operators that NumPy and torch share.

`cell_xy` is a grid cell's column and row index. Both functions return the box centre and size in pixels.
"""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


def decode_anchor_boxes[Array: (np.ndarray, Tensor)](
    centre_sigmoid: Array, size_sigmoid: Array, cell_xy: Array, anchors_px: Array, stride: int
) -> tuple[Array, Array]:
    return (centre_sigmoid * 2 + (cell_xy - 0.5)) * stride, (size_sigmoid * 2) ** 2 * anchors_px


def decode_ltrb_boxes[Array: (np.ndarray, Tensor)](
    left_top: Array, right_bottom: Array, cell_xy: Array, stride: int
) -> tuple[Array, Array]:
    """Decode `left_top` and `right_bottom`, the distances in grid cells from the cell centre to the box edges."""
    return (cell_xy + 0.5 + (right_bottom - left_top) / 2) * stride, (left_top + right_bottom) * stride
