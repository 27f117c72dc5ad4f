"""Label writers, for labelling tools and for `--data`. Label files and images share one flat directory."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from lxml import etree

from yolobatch.data.formats.class_list import is_class_list
from yolobatch.data.formats.coco_index import build_coco_categories, build_coco_images
from yolobatch.data.formats.pairing import fold_case, get_stem
from yolobatch.data.formats.unique_names import reserve_hashed_stem
from yolobatch.structures.geometry import convert_xyxy_to_cxcywh
from yolobatch.structures.instances import IgnoreFlag, Instance, Instances
from yolobatch.workspace.layout import encode_json

_LABELME_VERSION = "5.0.1"  # of its file format
_MAX_STEM_BYTES = 200
_INVALID_NAME_CHARACTERS = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^[. ]| $')  # invalid on some OS, or a hidden file
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")

EncodedFiles = Iterator[tuple[str, bytes]]


class LabelledImage(NamedTuple):
    name: str  # file name in the output directory
    width: int
    height: int
    instances: Instances


def encode_label_files(label_format: str, images: list[LabelledImage], classes: list[str]) -> EncodedFiles:
    """Yield (name, contents) for each file except the images. An image without boxes gets an empty annotation."""
    yield "classes.txt", encode_class_list(classes)
    yield from WRITERS[label_format](images, classes)


def make_unique_stems(paths: list[str]) -> list[str]:
    """Return a unique stem for each of `paths`, which have no suffix. A base name that is unique is kept."""
    stems = [_INVALID_NAME_CHARACTERS.sub("_", path.rpartition("/")[2]) for path in paths]
    stems = [stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore") for stem in stems]
    stem_counts = Counter(map(fold_case, stems))
    used_stems = set(stem_counts)
    return [
        stem
        if stem_counts[fold_case(stem)] == 1 and not is_class_list(f"{stem}.txt")
        else reserve_hashed_stem(stem, path, used_stems)
        for stem, path in zip(stems, paths, strict=True)
    ]


def encode_class_list(classes: list[str]) -> bytes:
    return "".join(f"{name}\n" for name in classes).encode()


def format_yolo_files(table: np.ndarray, row_counts: Iterable[int], decimals: int) -> Iterator[bytes]:
    """Yield a label file for each of `row_counts`, from that many consecutive rows of `table`.

    A row of `table` is a class id, then cxcywh as fractions of the image size, then any further values.
    """
    line = b"%d" + b" %%.%df" % decimals * (table.shape[1] - 1) + b"\n"
    values = iter(table.ravel().tolist())
    return (line * count % tuple(islice(values, count * table.shape[1])) for count in row_counts)


def encode_yolo_labels(
    class_ids: np.ndarray, xyxy: np.ndarray, size: tuple[int, int], *extra_columns: np.ndarray
) -> bytes:
    """Return one image's label file. `xyxy` is (n, 4) in pixels, and `size` is the image's width and height."""
    table = np.column_stack([class_ids, convert_xyxy_to_cxcywh(xyxy / (*size, *size)), *extra_columns])
    return next(format_yolo_files(table, [len(table)], decimals=6))


def _encode_yolo(images: list[LabelledImage], classes: list[str]) -> EncodedFiles:
    """Yield one label file per image. YOLO has no difficult or crowd flag, so those instances are omitted."""
    for image in images:
        instances = image.instances.drop_ignored()
        yield (
            f"{get_stem(image.name)}.txt",
            encode_yolo_labels(instances.class_id, instances.xyxy, (image.width, image.height)),
        )


def _encode_voc(images: list[LabelledImage], classes: list[str]) -> EncodedFiles:
    for image in images:
        _add_elements(root := etree.Element("annotation"), filename=image.name)
        _add_elements(etree.SubElement(root, "size"), width=image.width, height=image.height, depth=3)
        for instance in _round_coordinates(image.instances):
            element = etree.SubElement(root, "object")
            difficult = int(instance.ignore_flag != IgnoreFlag.NONE)
            _add_elements(
                element, name=classes[instance.class_id], pose="Unspecified", truncated=0, difficult=difficult
            )
            x0, y0, x1, y1 = instance.xyxy
            _add_elements(etree.SubElement(element, "bndbox"), xmin=x0, ymin=y0, xmax=x1, ymax=y1)
        yield f"{get_stem(image.name)}.xml", etree.tostring(root, encoding="utf-8", pretty_print=True)


def _encode_cvat(images: list[LabelledImage], classes: list[str]) -> EncodedFiles:
    _add_elements(root := etree.Element("annotations"), version="1.1")
    labels = etree.SubElement(etree.SubElement(etree.SubElement(root, "meta"), "task"), "labels")
    for name in classes:
        _add_elements(etree.SubElement(labels, "label"), name=name)
    # CVAT numbers a task's frames in the order of their names.
    for frame, image in enumerate(sorted(images, key=lambda image: image.name)):
        attributes = _to_xml_strings(id=frame, name=image.name, width=image.width, height=image.height)
        element = etree.SubElement(root, "image", attributes)
        for instance in _round_coordinates(image.instances):
            x0, y0, x1, y1 = instance.xyxy
            attributes = _to_xml_strings(
                label=classes[instance.class_id], occluded=0, xtl=x0, ytl=y0, xbr=x1, ybr=y1, z_order=0
            )
            box = etree.SubElement(element, "box", attributes)
            if instance.ignore_flag != IgnoreFlag.NONE:
                etree.SubElement(box, "attribute", name="difficult").text = "true"
    yield "annotations.xml", etree.tostring(root, encoding="utf-8", xml_declaration=True, pretty_print=True)


def _encode_labelme(images: list[LabelledImage], classes: list[str]) -> EncodedFiles:
    for image in images:
        shapes: list[dict[str, Any]] = [
            {"label": classes[instance.class_id], "points": [instance.xyxy[:2], instance.xyxy[2:]]}
            | {"shape_type": "rectangle", "group_id": None, "flags": {}}
            | ({} if instance.ignore_flag == IgnoreFlag.NONE else {"difficult": True})
            for instance in _round_coordinates(image.instances)
        ]
        image_metadata = {
            "imagePath": image.name,
            "imageData": None,
            "imageHeight": image.height,
            "imageWidth": image.width,
        }
        document = {"version": _LABELME_VERSION, "flags": {}, "shapes": shapes} | image_metadata
        yield f"{get_stem(image.name)}.json", encode_json(document)


def _encode_coco(images: list[LabelledImage], classes: list[str]) -> EncodedFiles:
    """Yield annotations.json. Category ids start at 1, because several tools treat 0 as the background."""
    coco_images = build_coco_images(images)
    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(images, 1):
        for instance in _round_coordinates(image.instances):
            x0, y0, x1, y1 = instance.xyxy
            width, height = round(x1 - x0, 3), round(y1 - y0, 3)
            annotations.append(
                {"id": len(annotations) + 1, "image_id": image_id, "category_id": instance.class_id + 1}
                | {"bbox": [x0, y0, width, height], "area": round(width * height, 3), "segmentation": []}
                | {"iscrowd": int(instance.ignore_flag == IgnoreFlag.CROWD)}
                | ({"ignore": 1} if instance.ignore_flag == IgnoreFlag.DIFFICULT else {})
            )
    categories = [category | {"supercategory": ""} for category in build_coco_categories(classes, first_id=1)]
    document = {"info": {}, "licenses": [], "categories": categories, "images": coco_images, "annotations": annotations}
    yield "annotations.json", encode_json(document)


WRITERS: dict[str, Callable[[list[LabelledImage], list[str]], EncodedFiles]] = {
    "yolo": _encode_yolo,
    "voc": _encode_voc,
    "coco": _encode_coco,
    "labelme": _encode_labelme,
    "cvat": _encode_cvat,
}


def _round_coordinates(instances: Instances) -> Iterator[Instance]:
    """Round to three decimals. An integral coordinate becomes an `int`, and so is written without a decimal point."""
    for instance in replace(instances, xyxy=instances.xyxy.round(3)):
        instance.xyxy = [int(value) if value.is_integer() else value for value in instance.xyxy]
        yield instance


def _to_xml_strings(**values: object) -> dict[str, str]:
    return {key: _INVALID_XML_CHARACTERS.sub("", str(value)) for key, value in values.items()}


def _add_elements(parent: Any, **values: object) -> None:
    for tag, text in _to_xml_strings(**values).items():
        etree.SubElement(parent, tag).text = text
