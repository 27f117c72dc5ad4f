"""PASCAL VOC: one XML file per image."""

from typing import Any

from yolobatch.data.discovery.source import Source
from yolobatch.data.formats.pairing import pair_files
from yolobatch.data.formats.text import (
    UNREADABLE,
    compute_bounding_box,
    compute_rotated_bounds,
    normalize_tag,
    parse_image_size,
    parse_number,
    parse_xml,
    read_root_tag,
)
from yolobatch.data.records import INVALID_XYXY, Annotation, SourceIndex, Xyxy
from yolobatch.errors import InvalidSampleError
from yolobatch.structures.instances import IgnoreFlag

SUFFIXES = (".xml",)

_IGNORED_TAGS = frozenset({"pose", "truncated", "occluded"})
_COMMON_TAGS = frozenset({"name", "bndbox", "difficult"})


def find(source: Source, files: list[str], images: list[str]) -> SourceIndex:
    source_index = SourceIndex("voc", [])
    source_index.items = pair_files(
        source,
        files,
        images,
        lambda data: read_root_tag(data) == "annotation",
        lambda data: parse(data, source, source_index),
    )
    return source_index


def parse(data: bytes, source: Source, source_index: SourceIndex) -> Annotation:
    """Parse one VOC file. Boxes are xyxy in pixels; polygons and rotated boxes become bounding boxes."""
    root = parse_xml(data, source.encoding)
    if normalize_tag(root.tag) != "annotation":
        raise InvalidSampleError(UNREADABLE, f"its outer element is <{normalize_tag(root.tag):.100}>, not <annotation>")
    annotation = Annotation()
    for element in root:
        match normalize_tag(element.tag):
            case "object":
                _add_object(element, annotation)
            case "objects":
                for child in element:
                    _add_object(child, annotation)
            case "size":
                size = _read_child_texts(element)
                annotation.size = parse_image_size(size.get("width"), size.get("height"))
            case "filename":
                annotation.image_name = (element.text or "").strip()
    return annotation


def _add_object(element: Any, annotation: Annotation) -> None:
    """Add one <object> to `annotation`. Only direct children are read: <part> and <attributes> have their own names and
    boxes.
    """
    name, ignore_flag, boxes, shape_bounds = "", IgnoreFlag.NONE, [], None
    for child in element:
        if (tag := child.tag) in _IGNORED_TAGS:
            continue
        match tag if tag in _COMMON_TAGS else normalize_tag(tag):
            case "name":
                name = child.text or ""
            case "bndbox":
                boxes.append(_parse_xyxy(child))
            case "difficult":
                if (text := child.text) != "0" and (text or "").strip().lower() in ("1", "1.0", "true", "yes"):
                    ignore_flag = IgnoreFlag.DIFFICULT
            case "robndbox":
                get_text = _read_child_texts(child).get
                x, y, width, height, angle = (parse_number(get_text(key)) for key in ("cx", "cy", "w", "h", "angle"))
                shape_bounds = compute_rotated_bounds(x, y, width, height, angle)
            case "polygon":
                xs, ys = (
                    [point.text for point in child.iter("*") if normalize_tag(point.tag).rstrip("0123456789") == axis]
                    for axis in "xy"
                )
                shape_bounds = compute_bounding_box(value for point in zip(xs, ys, strict=False) for value in point)
    if shape_bounds and not boxes:
        annotation.enclosed += 1
    for xyxy in boxes or [shape_bounds or INVALID_XYXY]:
        annotation.instances.add(name, xyxy, ignore_flag)


def _parse_xyxy(element: Any) -> Xyxy:
    try:  # fast path: lower-case tags and valid numbers
        text_by_tag = {child.tag: child.text for child in element}
        return (
            float(text_by_tag["xmin"]),
            float(text_by_tag["ymin"]),
            float(text_by_tag["xmax"]),
            float(text_by_tag["ymax"]),
        )
    except (KeyError, TypeError, ValueError):
        get_text = _read_child_texts(element).get
        return (
            parse_number(get_text("xmin")),
            parse_number(get_text("ymin")),
            parse_number(get_text("xmax")),
            parse_number(get_text("ymax")),
        )


def _read_child_texts(element: Any) -> dict[str, str | None]:
    return {normalize_tag(child.tag): child.text for child in element}
