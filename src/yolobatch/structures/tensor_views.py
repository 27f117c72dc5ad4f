"""Named views of the packed arrays that cross between host and device in one copy. They take NumPy or torch."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


class Targets[Array: (np.ndarray, Tensor)](NamedTuple):
    """A batch's ground truth, packed as float (boxes, 6). A box of size 0 is padding."""

    image_index: Array  # (boxes,), within the batch
    class_id: Array  # (boxes,)
    centre: Array  # (boxes, 2): x and y in pixels
    size: Array  # (boxes, 2): width and height in pixels


class DecodedRows[Array: (np.ndarray, Tensor)](NamedTuple):
    """A head's decoded output, packed as (..., 5 + classes). This is upstream YOLOv5's layout."""

    cxcywh: Array  # (..., 4), in the pixels of the network's input
    objectness: Array  # (..., 1); 1 for an anchor-free head
    class_probabilities: Array  # (..., classes); a score is the product with `objectness`


class CandidateTable[Array: (np.ndarray, Tensor)](NamedTuple):
    """Pairs of a box and a class, packed as float (..., 6), or as (..., 7) after NMS on the device."""

    cxcywh: Array  # (..., 4), in the pixels of the network's input
    score: Array  # (...)
    class_id: Array  # (...)
    keep_flag: Array | None  # (...): 1 if NMS keeps the row, else 0


def unpack_targets[Array: (np.ndarray, Tensor)](packed: Array) -> Targets[Array]:
    return Targets(packed[:, 0], packed[:, 1], packed[:, 2:4], packed[:, 4:6])


def unpack_decoded_rows[Array: (np.ndarray, Tensor)](packed: Array) -> DecodedRows[Array]:
    return DecodedRows(packed[..., :4], packed[..., 4:5], packed[..., 5:])


def unpack_candidate_table[Array: (np.ndarray, Tensor)](packed: Array) -> CandidateTable[Array]:
    keep_flag = packed[..., 6] if packed.shape[-1] > 6 else None
    return CandidateTable(packed[..., :4], packed[..., 4], packed[..., 5], keep_flag)
