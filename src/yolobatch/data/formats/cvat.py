"""CVAT for images: one XML file for many images."""

import math
from typing import Any

from yolobatch.data.discovery.source import Source
from yolobatch.data.formats.pairing import (
    ImageFinder,
    get_directory,
    get_stem,
    infer_directory_split,
    infer_split_from_name,
    make_source_item,
)
from yolobatch.data.formats.shapes import Shape, add_shapes
from yolobatch.data.formats.text import (
    compute_bounding_box,
    compute_rotated_bounds,
    parse_image_size,
    parse_number,
    parse_xml,
    read_root_tag,
)
from yolobatch.data.records import INVALID_XYXY, Annotation, SourceIndex, Xyxy
from yolobatch.errors import InvalidSampleError, UserError, describe_placeholder
from yolobatch.structures.instances import IgnoreFlag

SUFFIXES = (".xml",)


def find(source: Source, files: list[str], images: list[str]) -> SourceIndex:
    """Parse the CVAT documents among `files` and match them to `images`. Boxes are xyxy in pixels."""
    stems = set(map(get_stem, images))
    files = [file for file in files if len(files) == 1 or get_stem(file) not in stems]
    source_index = SourceIndex("cvat", [])
    finder = ImageFinder(images if files else [])
    for file in files:
        if read_root_tag(data := source.read_file(file)) != "annotations" and not describe_placeholder(data):
            continue
        try:
            root = parse_xml(data, source.encoding)
        except InvalidSampleError as error:
            raise UserError(f"{source.root / file}: {error}.") from None
        if root.find("track") is not None:
            raise UserError(
                f"{source.root / file} holds video tracks, which are not supported. "
                'In CVAT, export the task as "CVAT for images".'
            )
        class_names = [name.text or "" for name in root.iterfind("meta//labels/label/name")]
        source_index.classes = list(dict.fromkeys([*(source_index.classes or []), *class_names]))
        directory = get_directory(file)
        for image in root.iterfind("image"):
            name, subset = image.get("name", ""), image.get("subset")
            split = (
                infer_split_from_name(subset or "")
                or infer_split_from_name(get_stem(file))
                or infer_directory_split(directory)
            )
            matches = finder.find_images(f"{subset}/{name}" if subset else name, directory, split)
            source_index.items.append(make_source_item(file, name, matches, _parse_annotation(image), split))
    return source_index


def _parse_annotation(image: Any) -> Annotation:
    annotation = Annotation(
        size=parse_image_size(image.get("width"), image.get("height")), image_name=image.get("name", "")
    )
    shapes = []
    for shape in image:
        if shape.tag != "tag":  # a <tag> is an image-level label
            is_difficult = shape.findtext("attribute[@name='difficult']", "").strip().lower() in ("true", "1")
            xyxy = _parse_xyxy(shape)
            group = shape.get("group_id") if shape.tag in ("polygon", "mask") and shape.get("group_id") != "0" else None
            is_axis_aligned_box = shape.tag == "box" and "rotation" not in shape.attrib
            ignore_flag = IgnoreFlag.DIFFICULT if is_difficult else IgnoreFlag.NONE
            shapes.append(Shape(shape.get("label", ""), xyxy, ignore_flag, is_axis_aligned_box, group))
    add_shapes(annotation, shapes)
    return annotation


def _parse_xyxy(shape: Any) -> Xyxy:
    def parse_attributes(*keys: str) -> list[float]:
        return [parse_number(shape.get(key)) for key in keys]

    radians = math.radians(parse_number(shape.get("rotation", 0)))
    match shape.tag:
        case "box":
            x0, y0, x1, y1 = parse_attributes("xtl", "ytl", "xbr", "ybr")
            if not radians:
                return x0, y0, x1, y1
            return compute_rotated_bounds((x0 + x1) / 2, (y0 + y1) / 2, abs(x1 - x0), abs(y1 - y0), radians)
        case "ellipse":
            x, y, radius_x, radius_y = parse_attributes("cx", "cy", "rx", "ry")
            return compute_rotated_bounds(x, y, 2 * radius_x, 2 * radius_y, radians, ellipse=True)
        case "polygon":
            return compute_bounding_box(shape.get("points", "").replace(";", ",").split(","))
        case "mask":
            x, y, width, height = parse_attributes("left", "top", "width", "height")
            return x, y, x + width, y + height
    return INVALID_XYXY
