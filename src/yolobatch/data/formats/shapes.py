"""Merging of objects that are annotated as several shapes."""

from typing import NamedTuple

from yolobatch.data.formats.text import compute_bounding_box
from yolobatch.data.records import INVALID_XYXY, Annotation, Xyxy
from yolobatch.structures.instances import IgnoreFlag


class Shape(NamedTuple):
    name: str
    xyxy: Xyxy
    ignore_flag: IgnoreFlag
    is_axis_aligned_box: bool
    group: str | None


def add_shapes(annotation: Annotation, shapes: list[Shape]) -> None:
    """Add `shapes` to `annotation`. Shapes with the same name and group, such as the visible parts of an occluded
    object, are merged into one instance.
    """
    objects: dict[object, list[Shape]] = {}
    for index, shape in enumerate(shapes):
        is_part = shape.group is not None and shape.xyxy is not INVALID_XYXY
        objects.setdefault((shape.name, shape.group) if is_part else index, []).append(shape)
    for first, *others in objects.values():
        xyxy = compute_bounding_box(value for part in (first, *others) for value in part.xyxy) if others else first.xyxy
        annotation.instances.add(first.name, xyxy, first.ignore_flag)
        annotation.enclosed += xyxy is not INVALID_XYXY and (bool(others) or not first.is_axis_aligned_box)
