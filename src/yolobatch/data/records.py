"""Records that the annotation readers produce and the dataset steps consume."""

import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec import Struct, field

from yolobatch.structures.instances import IgnoreFlag, Instances

SPLITS = ("train", "val", "test")
UNLISTED = "unlisted"  # pseudo-split for an image that the dataset's predefined splits omit
IN_NO_SPLIT = "in no split", "left out; list it, or split all images anew with --resplit"


Xyxy = tuple[float, float, float, float]  # x0, y0, x1, y1
INVALID_XYXY: Xyxy = (float("nan"),) * 4

_ROW = struct.Struct("<5d")
_ROW_XYXY = struct.Struct("<4d8x")
_ROW_IGNORE_FLAG = struct.Struct("<32xd")


class Finding(Struct, gc=False, omit_defaults=True):
    """One dataset validation result: something that was repaired, was dropped or needs review."""

    file: str
    kind: str
    action: str
    other: str = ""  # the second file, for a duplicate
    boxes: int = 0  # number of boxes affected, for a finding about boxes


class RawInstance(Struct, gc=False):
    """One object of a `PackedInstances`."""

    class_name: str
    xyxy: Xyxy
    ignore_flag: int


class PackedInstances(Struct, gc=False, array_like=True):
    """One image's objects before class ids are assigned. Packed, because a large dataset holds millions."""

    class_names: list[str] = field(default_factory=list)
    rows: bytearray = field(default_factory=bytearray)  # five little-endian float64 each: xyxy and the ignore flag

    def add(self, class_name: str, xyxy: Xyxy, ignore_flag: int = IgnoreFlag.NONE) -> None:
        self.class_names.append(class_name)
        self.rows += _ROW.pack(*xyxy, ignore_flag)

    def __len__(self) -> int:
        return len(self.class_names)

    def __iter__(self) -> Iterator[RawInstance]:
        ignore_flags = map(int, itertools.chain.from_iterable(_ROW_IGNORE_FLAG.iter_unpack(self.rows)))
        return map(RawInstance, self.class_names, _ROW_XYXY.iter_unpack(self.rows), ignore_flags)


def unpack_instances(parts: Sequence[PackedInstances], class_ids: Mapping[str, int]) -> Instances:
    """Concatenate `parts`. A class name that is not in `class_ids` gets the id -1."""
    rows = np.frombuffer(b"".join([part.rows for part in parts]), "<f8").reshape(-1, 5)
    class_names = itertools.chain.from_iterable([part.class_names for part in parts])
    class_id = np.fromiter(map(class_ids.get, class_names, itertools.repeat(-1)), int, len(rows))
    return Instances(rows[:, :4], class_id, rows[:, 4].astype(int))


class Annotation(Struct, gc=False, array_like=True):
    """The unvalidated annotation of one image."""

    instances: PackedInstances = field(default_factory=PackedInstances)
    size: tuple[float, float] | None = None  # (width, height) as declared in the annotation
    normalized: bool = False  # coordinates are fractions of the image size, not pixels
    image_name: str = ""
    image_base64: str = ""
    enclosed: int = 0  # number of boxes converted from other shapes, such as polygons
    hints: tuple[str, ...] = ()  # row formats, for misinterpretations that are only detectable dataset-wide


class SourceItem(Struct, gc=False, array_like=True):
    """One image to convert. Paths are relative to the source."""

    file: str  # the annotation file, or the image itself if it has no annotation
    image: str | None
    annotation: Annotation | None = None  # None if `file` has not been parsed yet
    split: str | None = None  # the predefined split
    error: tuple[str, str] | None = None  # error kind and detail, if the item is already known to be invalid

    @property
    def is_unlabelled(self) -> bool:
        """Whether the image has no annotation file."""
        return self.annotation is not None and self.file == self.image


class SourceIndex(Struct):
    """The items and dataset metadata that one format's reader found in a source."""

    format: str
    items: list[SourceItem]
    classes: list[str] | None = None  # the class names that the dataset declares
    keypoint_values: int = 0  # YOLO pose: number of columns after the box
    findings: list[Finding] = field(default_factory=list)
    has_polygons: bool = False  # YOLO: data.yaml declares that long rows are polygons
    is_predicted: bool = False  # the boxes have confidence scores, so the index is only used as a fallback


class Sample(Struct, gc=False, array_like=True):
    """A validated image. Its boxes are xyxy in pixels, after orientation correction."""

    file: str
    image: str
    split: str | None
    width: int
    height: int
    digest: str  # of the file that goes into the dataset
    thumbnail: bytes
    repaired: str | None  # ends with the suffix of the repaired copy; None if no repair was needed
    instances: PackedInstances
    part: int = 0  # this field and the following ones are set when the sources are merged
    prefix: str = ""
    is_high_bit_depth: bool = False

    @property
    def display_path(self) -> str:
        """The image path as reported in findings."""
        return self.prefix + self.image
