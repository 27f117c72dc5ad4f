"""COCO JSON: one file for many images."""

import struct
from typing import Any, NamedTuple

from yolobatch.data.discovery.source import Source
from yolobatch.data.formats.pairing import (
    ImageFinder,
    get_directory,
    get_stem,
    infer_directory_split,
    infer_split_from_name,
    make_source_item,
)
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
from yolobatch.errors import InvalidSampleError, UserError, describe_placeholder
from yolobatch.structures.instances import IgnoreFlag

SUFFIXES = (".json",)

_XYXY_STRUCT = struct.Struct("4d")


class _CocoObject(NamedTuple):
    image_id: Any
    category_id: Any
    packed_xyxy: bytes
    ignore_flag: IgnoreFlag
    is_polygon: bool


def find(source: Source, files: list[str], images: list[str]) -> SourceIndex:
    """Parse the COCO documents among `files` and match them to `images`. Boxes are xyxy in pixels."""
    stems = set(map(get_stem, images))
    files = _drop_other_task_files([file for file in files if len(files) == 1 or get_stem(file) not in stems])
    source_index, files_without_boxes = SourceIndex("coco", []), []
    finder = ImageFinder(images if files else [])
    for file in files:
        try:
            document = _load_document(source, file)
            if not isinstance(document, dict) or "images" not in document:
                continue
            if any(isinstance(record, _CocoObject) for record in document.get("annotations") or []):
                _add_document(document, file, finder, source_index)
            else:
                files_without_boxes.append(file)
        except InvalidSampleError as sample_error:
            raise UserError(f"{source.root / file}: {sample_error}.") from None
        except (AttributeError, KeyError, TypeError, RecursionError) as error:
            raise UserError(
                f"{source.root / file} is not valid COCO JSON: a key is missing or of the wrong type ({error})."
            ) from None
    if files_without_boxes and not source_index.items:
        raise UserError(
            f"{source.root / files_without_boxes[0]} is COCO JSON without boxes. Captions, image labels and panoptic "
            "segmentation are not supported; export the dataset for object detection."
        )
    return source_index


def _drop_other_task_files(files: list[str]) -> list[str]:
    """Return `files` without those for captions, keypoints and stuff, which repeat the splits of `instances_*`."""
    instance_files = {file for file in files if get_stem(file).startswith("instances_")}
    covered_splits = {
        (get_directory(file), split)
        for file in instance_files
        for split in (infer_split_from_name(get_stem(file)), None)
    }
    return [
        file
        for file in files
        if file in instance_files or (get_directory(file), infer_split_from_name(get_stem(file))) not in covered_splits
    ]


def _load_document(source: Source, file: str) -> Any:
    data = source.read_file(file)
    if reason := describe_placeholder(data):
        raise InvalidSampleError(UNREADABLE, reason)
    is_coco = has_json_key(data, "file_name") or has_json_key(data, "image_id")
    return parse_json(data, source.encoding, _compact_annotation) if is_coco else None


def _compact_annotation(record: dict[str, Any]) -> Any:
    """Convert an annotation to a `_CocoObject` during parsing, to save memory: polygons make up most of a file."""
    if "image_id" not in record or not ("bbox" in record or "segmentation" in record):
        return record
    box, segmentation = record.get("bbox"), record.get("segmentation")
    is_polygon = not box and isinstance(segmentation, list) and bool(segmentation)
    if isinstance(box, list) and len(box) == 4:
        x, y, width, height = map(parse_number, box)
        xyxy = x, y, x + width, y + height
    elif isinstance(box, list) and len(box) == 5:
        raise InvalidSampleError(
            UNREADABLE, "a bbox has five numbers. Rotated boxes are not read from COCO; export axis-aligned boxes"
        )
    elif is_polygon:
        xyxy = compute_bounding_box(value for polygon in record["segmentation"] for value in polygon)
    else:
        xyxy = INVALID_XYXY
    is_crowd = record.get("iscrowd") in (1, "1") or record.get("ignore") in (1, "1")
    ignore_flag = IgnoreFlag.CROWD if is_crowd else IgnoreFlag.NONE
    return _CocoObject(record["image_id"], record.get("category_id"), _XYXY_STRUCT.pack(*xyxy), ignore_flag, is_polygon)


def _add_document(document: dict[str, Any], file: str, finder: ImageFinder, source_index: SourceIndex) -> None:
    categories = sorted(document["categories"], key=lambda category: parse_number(category["id"]))
    names = {_normalize_id(category["id"]): to_text(category["name"]) for category in categories}
    directory = get_directory(file)
    split = infer_split_from_name(get_stem(file)) or infer_directory_split(directory)
    annotations: dict[str, Annotation] = {}
    annotations_by_name: dict[str, Annotation] = {}
    for image in document["images"]:
        name = to_text(image["file_name"])
        if name not in annotations_by_name:  # some converters list an image once for each of its boxes
            annotations_by_name[name] = Annotation(
                size=parse_image_size(image.get("width"), image.get("height")), image_name=name
            )
            source_index.items.append(
                make_source_item(
                    file, name, finder.find_images(name, directory, split), annotations_by_name[name], split
                )
            )
        if (
            annotations.setdefault(_normalize_id(image["id"]), annotations_by_name[name])
            is not annotations_by_name[name]
        ):
            raise InvalidSampleError(
                UNREADABLE, f"image id {image['id']!r:.100} is used twice, so its boxes cannot be placed"
            )

    used_category_ids = set()
    records = document["annotations"][::-1]
    document["annotations"].clear()
    while records:  # pop each record, so that its memory is freed as it is converted
        record = records.pop()
        if not isinstance(record, _CocoObject):
            record = _compact_annotation({"bbox": None} | record)
        image_id, category_id = _normalize_id(record.image_id), _normalize_id(record.category_id)
        if category_id not in names:
            raise InvalidSampleError(
                UNREADABLE, f"an annotation has category_id {category_id:.100}, which `categories` does not list"
            )
        if image_id not in annotations:
            annotations[image_id] = Annotation()
            source_index.items.append(
                make_source_item(file, f"image_id {to_text(image_id)}", [], annotations[image_id], split)
            )
        annotations[image_id].instances.add(
            names[category_id], _XYXY_STRUCT.unpack(record.packed_xyxy), record.ignore_flag
        )
        annotations[image_id].enclosed += record.is_polygon
        used_category_ids.add(category_id)

    supercategories = {
        category.get("supercategory") for category in categories if category.get("supercategory") != category["name"]
    }
    class_names = [name for key, name in names.items() if key in used_category_ids or name not in supercategories]
    source_index.classes = list(dict.fromkeys([*(source_index.classes or []), *class_names]))


def _normalize_id(value: Any) -> str:
    """Return the id as a string, so that 7, 7.0 and "7" compare equal."""
    return str(value).removesuffix(".0")
