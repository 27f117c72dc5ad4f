"""Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the image size."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qs, urlsplit

from yolobatch.data.discovery.source import IMAGE_SUFFIXES, Source, get_suffix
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
    compute_rotated_bounds,
    has_json_key,
    parse_image_size,
    parse_json,
    parse_number,
    to_text,
)
from yolobatch.data.records import INVALID_XYXY, Annotation, Finding, SourceIndex, Xyxy
from yolobatch.errors import InvalidSampleError, UserError

SUFFIXES = (".json",)

_MARKER_KEYS = ("original_width", "rectanglelabels", "polygonlabels", "was_cancelled")
_SHAPE_KEYS = {"x", "points", "rle", "sequence"}
_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "keypointlabels", "brushlabels", "labels")

Region = dict[str, Any]  # a shape's values, its labels and the size of its image


def find(source: Source, files: list[str], images: list[str]) -> SourceIndex:
    """Parse the Label Studio exports among `files` and match them to `images`. Boxes are normalized xyxy."""
    source_index, finder = SourceIndex("labelstudio", []), None
    for file in files:
        data = source.read_file(file)
        if has_json_key(data, "shapes") or not any(has_json_key(data, key) for key in _MARKER_KEYS):
            continue
        finder, directory = finder or ImageFinder(images), get_directory(file)
        split = infer_split_from_name(get_stem(file)) or infer_directory_split(directory)
        try:
            for name, versions in _group_by_image(parse_json(data, source.encoding)).items():
                if len(versions) > 1:
                    action = f"used the ground truth or else the latest of {len(versions)}"
                    source_index.findings.append(Finding(f"{file}: {name:.300}", "several annotations", action))
                annotation = _parse_annotation(name, max(reversed(versions), key=_rank_annotation))
                source_index.items.append(
                    make_source_item(file, name, finder.find_images(name, directory, split), annotation, split)
                )
        except InvalidSampleError as sample_error:
            raise UserError(f"{source.root / file}: {sample_error}.") from None
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise UserError(
                f"{source.root / file} is not valid Label Studio JSON: a key is missing or of the wrong type "
                f"({error!s:.200})."
            ) from None
    return source_index


def _group_by_image(document: Any) -> dict[str, list[dict[str, Any]]]:
    """Return the annotations by image name. Skipped tasks and predictions are not ground truth and are omitted."""
    versions_by_image = defaultdict(list)
    for task in document if isinstance(document, list) else [document]:
        if "result" in task and "task" in task:  # a single annotation, as exported to a storage backend
            data, versions = task["task"]["data"], [task]
        elif isinstance(task.get("data"), dict):
            data, versions = task["data"], task.get("annotations") or task.get("completions") or []
        elif "annotation_id" in task or any(_iter_flat_results(task)):
            results = list(_iter_flat_results(task))
            data, versions = task, [task | {"result": results}] if results or task["annotation_id"] else []
        else:
            continue
        for version in versions:
            if not (version.get("was_cancelled") or version.get("skipped")):
                versions_by_image[_parse_image_name(data)].append(version)
    return versions_by_image


def _iter_flat_results(task: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for values in task.values():
        for value in values if isinstance(values, list) else ():
            if isinstance(value, dict) and value.keys() & _SHAPE_KEYS:
                yield value | {"value": value}


def _rank_annotation(version: dict[str, Any]) -> tuple[bool, str]:
    return bool(version.get("ground_truth")), to_text(version.get("updated_at") or version.get("created_at"))


def _parse_image_name(data: dict[str, Any]) -> str:
    """Return the task's image path, without a URL's host and query, which may contain a secret."""

    def extract_path(value: str) -> str:
        if not ("://" in value or value.startswith("/data/")):
            return value
        url = urlsplit(value)
        return parse_qs(url.query).get("d", [url.path])[0]

    paths = {key: extract_path(to_text(value)) for key, value in data.items() if isinstance(value, str)}
    image_paths = [path for path in paths.values() if get_suffix(path) in IMAGE_SUFFIXES]
    if paths.get("image") or len(set(image_paths)) == 1:
        return paths.get("image") or image_paths[0]
    raise InvalidSampleError(
        UNREADABLE, "a task does not name exactly one image. Videos and sets of images are not supported"
    )


def _parse_annotation(name: str, version: dict[str, Any]) -> Annotation:
    regions: dict[Any, Region] = defaultdict(dict)
    for index, result in enumerate(version["result"]):  # a shape and its labels may be two results with one id
        size = {key: result[key] for key in ("original_width", "original_height") if key in result}
        regions[result.get("id") or index] |= size | (result.get("value") or {})
    annotation = Annotation(normalized=True, image_name=name)
    for region in regions.values():
        if region.keys() & _SHAPE_KEYS:
            xyxy = _parse_xyxy(region)
            annotation.enclosed += xyxy is not INVALID_XYXY and ("height" not in region or bool(region.get("rotation")))
            labels = next(filter(None, map(region.get, (*_LABEL_KEYS, "choices"))), [""])
            for label in [labels] if isinstance(labels, str) else labels:
                annotation.instances.add(to_text(label), xyxy)
    return annotation


def _parse_xyxy(region: Region) -> Xyxy:
    def parse_fractions(*keys: str) -> list[float]:
        return [parse_number(region.get(key)) / 100 for key in keys]

    if "sequence" in region:
        raise InvalidSampleError(
            UNREADABLE, "it holds video tracks, which are not supported. Export the frames as images"
        )
    if "points" in region:
        return compute_bounding_box(parse_number(value) / 100 for point in region["points"] for value in point)
    is_ellipse = "radiusX" in region
    if not (is_ellipse or "height" in region):  # a keypoint or a brush stroke
        return INVALID_XYXY
    x, y, width, height = parse_fractions("x", "y", *(("radiusX", "radiusY") if is_ellipse else ("width", "height")))
    radians = math.radians(parse_number(region.get("rotation") or 0))
    if not radians:
        return (x - width, y - height, x + width, y + height) if is_ellipse else (x, y, x + width, y + height)
    if not (size := parse_image_size(region.get("original_width"), region.get("original_height"))):
        raise InvalidSampleError(UNREADABLE, "a rotated shape has no original_width and original_height")
    x, y, width, height = x * size[0], y * size[1], width * size[0], height * size[1]
    if is_ellipse:
        width, height = 2 * width, 2 * height
    else:  # a rectangle rotates clockwise about its first corner
        cos, sin = math.cos(radians), math.sin(radians)
        x, y = x + (width * cos - height * sin) / 2, y + (width * sin + height * cos) / 2
    x0, y0, x1, y1 = compute_rotated_bounds(x, y, width, height, radians, is_ellipse)
    return x0 / size[0], y0 / size[1], x1 / size[0], y1 / size[1]
