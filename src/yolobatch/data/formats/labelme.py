"""LabelMe: one JSON file per image."""

import math

from yolobatch.data.discovery.source import Source
from yolobatch.data.formats.pairing import pair_files
from yolobatch.data.formats.shapes import Shape, add_shapes
from yolobatch.data.formats.text import (
    UNREADABLE,
    compute_bounding_box,
    has_json_key,
    parse_image_size,
    parse_json,
    parse_number,
    to_text,
)
from yolobatch.data.records import INVALID_XYXY, Annotation, SourceIndex
from yolobatch.errors import InvalidSampleError
from yolobatch.structures.instances import IgnoreFlag

SUFFIXES = (".json",)


def find(source: Source, files: list[str], images: list[str]) -> SourceIndex:
    source_index = SourceIndex("labelme", [])
    source_index.items = pair_files(
        source, files, images, lambda data: has_json_key(data, "shapes"), lambda data: parse(data, source, source_index)
    )
    return source_index


def parse(data: bytes, source: Source, source_index: SourceIndex) -> Annotation:
    """Parse one LabelMe file. Boxes are xyxy in pixels; polygons and circles become bounding boxes."""
    document = parse_json(data, source.encoding)
    try:
        annotation = Annotation(
            size=parse_image_size(document.get("imageWidth"), document.get("imageHeight")),
            image_name=to_text(document.get("imagePath") or ""),
            image_base64=to_text(document.get("imageData") or ""),
        )
        shapes = []
        for shape in document["shapes"]:
            shape_type = (shape.get("shape_type") or "polygon").strip().lower()
            points = [(parse_number(x), parse_number(y)) for x, y in shape.get("points") or []]
            if shape_type == "circle" and len(points) == 2:  # the centre, then a point on the circumference
                (x, y), radius = points[0], math.dist(*points)
                points = [(x - radius, y - radius), (x + radius, y + radius)]
            has_area = shape_type not in ("point", "points", "line", "linestrip")
            xyxy = compute_bounding_box(value for point in points for value in point) if has_area else INVALID_XYXY
            name = to_text(shape.get("label"))
            is_ignored = shape.get("difficult") is True or name == "__ignore__"
            group = to_text(shape.get("group_id")) or None
            ignore_flag = IgnoreFlag.DIFFICULT if is_ignored else IgnoreFlag.NONE
            shapes.append(Shape(name, xyxy, ignore_flag, shape_type == "rectangle", group))
        add_shapes(annotation, shapes)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise InvalidSampleError(UNREADABLE, f"it has no list of LabelMe shapes with points ({error})") from None
    return annotation
