"""Validation of an annotation's raw boxes, and their conversion to xyxy pixels of the upright image."""

import functools
import math
import re
import unicodedata
from collections import defaultdict

from yolobatch.data.records import Annotation, PackedInstances
from yolobatch.errors import InvalidSampleError
from yolobatch.imaging.decoding import CheckedImage

MAX_BOXES_PER_IMAGE = 20_000
SWAPPED = "corners swapped"
FAR_OUT_OF_BOUNDS = "far out of bounds"  # counted with the box errors, but not reported as a finding

_ACTIONS = {
    "no class name": "dropped",
    "no usable coordinates": "dropped",
    "no area": "dropped",
    "outside the image": "dropped",
    "out of bounds": "clipped",
    SWAPPED: "put in order",
    "not a plain box": "took the enclosing box of",
}
_MIN_INSIDE_FRACTION = 0.85
_TOLERANCE_PX = 0.01  # rounding error in a label file produces no finding


def check_boxes(annotation: Annotation, image: CheckedImage, one_based: bool) -> tuple[PackedInstances, dict[str, int]]:
    """Return the valid instances, as xyxy in pixels of the upright `image`, and the count of each kind of box error."""
    if len(annotation.instances) > MAX_BOXES_PER_IMAGE:
        raise InvalidSampleError("over a limit", f"an image may have {MAX_BOXES_PER_IMAGE} boxes")
    width, height = image.width, image.height
    frame_width, frame_height, orientation = resolve_annotation_frame(annotation, image)
    scale_x, scale_y = (
        (height / frame_width, width / frame_height)
        if orientation > 4
        else (width / frame_width, height / frame_height)
    )
    origin = 1 if one_based and not annotation.normalized else 0

    error_counts: dict[str, int] = defaultdict(int)
    kept, max_coordinate = PackedInstances(), 0.0
    for instance in annotation.instances:
        name = normalize_class_name(instance.class_name)
        x0, y0, x1, y1 = instance.xyxy
        if not name or not math.isfinite(x0 + y0 + x1 + y1):
            error_counts["no usable coordinates" if name else "no class name"] += 1
            continue
        if x0 > x1 or y0 > y1:
            x0, x1, y0, y1 = min(x0, x1), max(x0, x1), min(y0, y1), max(y0, y1)
            error_counts[SWAPPED] += 1
        max_coordinate = max(max_coordinate, x1, y1)
        x0, y0, x1, y1 = (x0 - origin) * scale_x, (y0 - origin) * scale_y, x1 * scale_x, y1 * scale_y
        if orientation != 1:
            x0, y0, x1, y1 = _apply_exif_orientation(x0, y0, x1, y1, orientation, width, height)
        if x1 - x0 < _TOLERANCE_PX or y1 - y0 < _TOLERANCE_PX:
            error_counts["no area"] += 1
            continue
        if x0 < 0 or y0 < 0 or x1 > width or y1 > height:
            overhang = max(-x0, -y0, x1 - width, y1 - height)
            area = (x1 - x0) * (y1 - y0)
            x0, y0, x1, y1 = max(x0, 0), max(y0, 0), min(x1, width), min(y1, height)
            if max(x1 - x0, 0) * max(y1 - y0, 0) < _MIN_INSIDE_FRACTION * area:
                error_counts[FAR_OUT_OF_BOUNDS] += 1
            if x1 - x0 < _TOLERANCE_PX or y1 - y0 < _TOLERANCE_PX:
                error_counts["outside the image"] += 1
                continue
            if overhang > _TOLERANCE_PX:
                error_counts["out of bounds"] += 1
        kept.add(name, (x0, y0, x1, y1), instance.ignore_flag)

    if kept and max_coordinate <= 1 and min(frame_width, frame_height) > 32:
        raise InvalidSampleError(
            "coordinates are fractions", "its boxes lie within one pixel; this format gives them in pixels"
        )
    if annotation.enclosed:
        error_counts["not a plain box"] = annotation.enclosed
    return kept, error_counts


@functools.lru_cache(maxsize=4096)
def normalize_class_name(name: str) -> str:
    """Return `name` in NFC, without the extra whitespace and invisible characters that make equal names differ."""
    return " ".join(re.sub("[\0\u200b\ufeff]", "", unicodedata.normalize("NFC", name)).split())


def format_box_action(kind: str, count: int) -> str:
    return f"{_ACTIONS[kind]} {format_box_count(count)}"


def format_box_count(count: int) -> str:
    return "1 box" if count == 1 else f"{count} boxes"


def resolve_annotation_frame(annotation: Annotation, image: CheckedImage) -> tuple[float, float, int]:
    """Return the width and height of the annotation's coordinate frame, and the EXIF orientation to apply to it."""
    if annotation.normalized:
        return 1, 1, 1
    if annotation.size is None:
        return image.width, image.height, 1
    if _has_same_aspect_ratio(*annotation.size, image.width, image.height):
        return *annotation.size, 1
    if image.orientation > 4 and _has_same_aspect_ratio(*annotation.size, image.height, image.width):
        return *annotation.size, image.orientation
    declared_size = "x".join(f"{side:g}" for side in annotation.size)
    raise InvalidSampleError(
        "size differs from the image", f"it states {declared_size}, but the image is {image.width}x{image.height}"
    )


def check_annotation_size(annotation: Annotation, image: CheckedImage) -> tuple[str, str] | None:
    """Return the kind and action of the finding about the annotation's coordinate frame, or None if there is none."""
    sides = sorted((image.width, image.height))
    if image.orientation != 1 and (annotation.size is None or image.orientation <= 4 or sides[0] == sides[1]):
        return "orientation of the boxes unknown", "took them as drawn on the upright image"
    if annotation.size is None:
        has_pixel_boxes = annotation.instances and not annotation.normalized
        return ("size not stated", "used the image's own") if has_pixel_boxes else None
    if sorted(annotation.size) != sides:
        return "image was resized", "scaled the boxes"
    return None


def _has_same_aspect_ratio(width: float, height: float, other_width: float, other_height: float) -> bool:
    """Return whether one size is a scaled version of the other, to within one pixel of the smaller size."""
    if width * height > other_width * other_height:
        return _has_same_aspect_ratio(other_width, other_height, width, height)
    scale = max(width, height) / max(other_width, other_height)
    return max(abs(other_width * scale - width), abs(other_height * scale - height)) <= 1


def _apply_exif_orientation(
    x0: float, y0: float, x1: float, y1: float, orientation: int, width: int, height: int
) -> tuple[float, ...]:
    """Map an xyxy box from stored pixels with EXIF `orientation` 5 to 8 to the upright `width` x `height` image."""
    x0, y0, x1, y1 = y0, x0, y1, x1
    if orientation in (6, 7):
        x0, x1 = width - x1, width - x0
    if orientation in (7, 8):
        y0, y1 = height - y1, height - y0
    return x0, y0, x1, y1
