"""Detections and ground truth of many images, with named fields over one float64 array of 56 bytes per box."""

from collections.abc import Iterable
from typing import Self

import numpy as np

from yolobatch.structures.geometry import convert_xywh_to_xyxy


class _Field:
    """Columns of a table. A float field is a view. Any other is a copy, so assign to the field as a whole."""

    def __init__(self, columns: int | slice, dtype: type = float) -> None:
        self._columns = columns
        self._dtype = dtype

    def __get__(self, table: "BoxTable", owner: type) -> np.ndarray:
        return table.rows[:, self._columns].astype(self._dtype, copy=False)

    def __set__(self, table: "BoxTable", values: np.ndarray) -> None:
        table.rows[:, self._columns] = values


class BoxTable:
    """Boxes in COCO's coordinate format, in pixels. `xywh` is (n, 4), and every other field is (n,)."""

    image_id = _Field(0, int)  # the image's index plus 1
    xywh = _Field(slice(1, 5))
    left = _Field(1)
    width = _Field(3)
    height = _Field(4)
    class_id = _Field(6, int)

    def __init__(self, rows: np.ndarray) -> None:
        """`rows` is (n, 7), as it is stored: image id, xywh, the score or the crowd flag, and class id."""
        self.rows = rows

    @classmethod
    def from_bytes(cls, data: bytes | bytearray) -> Self:
        """Return a view of `data`, which is read-only if `data` is."""
        return cls(np.frombuffer(data, "<f8").reshape(-1, 7))

    def to_bytes(self) -> bytes:
        return self.rows.astype("<f8", copy=False).tobytes()

    @classmethod
    def concatenate(cls, tables: Iterable[Self]) -> Self:
        """Copy `tables` into one buffer that grows in place, so that an iterator's rows are never held twice."""
        data = bytearray()
        for table in tables:
            data += np.ascontiguousarray(table.rows, "<f8").data
        return cls.from_bytes(data)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: np.ndarray | slice) -> Self:
        """Select rows by a slice, a boolean mask or an integer array."""
        if isinstance(indices, slice):
            return type(self)(self.rows[indices])
        select = self.rows.compress if indices.dtype == bool else self.rows.take  # both are faster than indexing
        return type(self)(select(indices, axis=0))

    def select_images(self, image_ids: np.ndarray) -> Self:
        return self[np.isin(self.image_id, image_ids, kind="table")]

    @property
    def xyxy(self) -> np.ndarray:
        return convert_xywh_to_xyxy(self.xywh)

    @property
    def area(self) -> np.ndarray:
        return self.width * self.height


class DetectionTable(BoxTable):
    score = _Field(5)

    @classmethod
    def from_fields(cls, image_id: int, xywh: np.ndarray, score: np.ndarray, class_id: np.ndarray) -> Self:
        """Return the detections of one image."""
        return cls(np.column_stack([np.full(len(xywh), image_id), xywh, score, class_id]))

    def map_classes(self, class_ids: np.ndarray) -> Self:
        """Return a copy in which class `i` is `class_ids[i]`, without the detections for which that is -1."""
        mapped = self[class_ids[self.class_id] >= 0]
        mapped.class_id = class_ids[mapped.class_id]
        return mapped


class GroundTruthTable(BoxTable):
    is_crowd = _Field(5, bool)  # a detection on such a box is neither a true nor a false positive

    @classmethod
    def from_fields(cls, image_id: np.ndarray, xywh: np.ndarray, is_crowd: np.ndarray, class_id: np.ndarray) -> Self:
        return cls(np.column_stack([image_id, xywh, is_crowd, class_id]))
