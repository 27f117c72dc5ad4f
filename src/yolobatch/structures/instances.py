"""Ground-truth objects, with named fields."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import pairwise
from typing import Self

import numpy as np


class IgnoreFlag(IntEnum):
    """Any flag but NONE marks a region in which a detection is neither a true nor a false positive."""

    NONE = 0
    DIFFICULT = 1
    CROWD = 2


@dataclass(slots=True)
class Instance:
    """One object of an `Instances`, as Python values."""

    xyxy: list[float]
    class_id: int
    ignore_flag: int


@dataclass(frozen=True, slots=True)
class Instances:
    """The labelled objects of one image, or of several concatenated. The arrays may be read-only views."""

    xyxy: np.ndarray  # float64 (n, 4), in pixels
    class_id: np.ndarray  # integer (n,)
    ignore_flag: np.ndarray  # integer (n,), of IgnoreFlag

    def __len__(self) -> int:
        return len(self.xyxy)

    def __iter__(self) -> Iterator[Instance]:
        return map(Instance, self.xyxy.tolist(), self.class_id.tolist(), self.ignore_flag.tolist())

    def __getitem__(self, indices: np.ndarray | slice) -> Self:
        return type(self)(self.xyxy[indices], self.class_id[indices], self.ignore_flag[indices])

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate `parts`, which must not be empty."""
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in cls.__slots__))

    def split(self, instance_counts: np.ndarray) -> list[Self]:
        """Return consecutive views with these lengths: the inverse of `concatenate`."""
        return [self[start:stop] for start, stop in pairwise([0, *instance_counts.cumsum().tolist()])]

    def scale(self, factors: np.ndarray) -> Self:
        """Multiply the coordinates by the x and y `factors`, of shape (2,) or (n, 2)."""
        return replace(self, xyxy=self.xyxy * np.concatenate([factors, factors], axis=-1))

    def drop_ignored(self) -> Self:
        """Return the objects to train on: `self`, not a copy, if none is ignored."""
        return self[self.ignore_flag == IgnoreFlag.NONE.value] if np.count_nonzero(self.ignore_flag) else self
