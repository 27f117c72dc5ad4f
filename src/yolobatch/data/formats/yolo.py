"""YOLO text: one file of rows per image, with or without a data.yaml."""

import math
from contextlib import suppress

from yolobatch.data.discovery.source import Source
from yolobatch.data.formats import data_yaml
from yolobatch.data.formats.class_list import find_class_list, is_class_list, read_class_lists
from yolobatch.data.formats.pairing import get_directory, get_stem, make_source_item, match_images_by_stem
from yolobatch.data.formats.text import UNREADABLE, compute_bounding_box, decode_annotation, parse_number
from yolobatch.data.records import Annotation, Finding, SourceIndex, SourceItem
from yolobatch.errors import InvalidSampleError, UserError, describe_placeholder

SUFFIXES = (".txt", ".yaml", ".yml")
BAD_ROW = "bad label row"
MAX_CLASS_ID = 9999
POLYGON, LANDMARKS = "polygon", "landmarks"  # in `Annotation.hints`, followed by the row's value count

_POSE_HINT = "pose rows need kpt_shape in data.yaml"


def find(source: Source, files: list[str], images: list[str]) -> SourceIndex:
    pairs = match_images_by_stem([file for file in files if file[-4:].lower() == ".txt"], images)
    label_directories = {get_directory(file) for file, matches in pairs.items() if matches}
    source_index = SourceIndex("yolo", [])
    if not label_directories:
        return source_index
    dataset_yaml = data_yaml.find_data_yaml(source, files)
    if dataset_yaml and (ambiguous_files := [file for file, matches in pairs.items() if len(matches) > 1]):
        image_prefixes = dataset_yaml.list_image_prefixes()
        pairs |= {
            file: [image for image in pairs[file] if image.startswith(image_prefixes)] or pairs[file]
            for file in ambiguous_files
        }
    for file, matches in pairs.items():
        if len(matches) == 1:
            source_index.items.append(SourceItem(file, matches[0]))
        elif matches or (
            (directory := get_directory(file)) in label_directories
            and "label" in directory.lower()
            and not is_class_list(file)
        ):
            source_index.items.append(make_source_item(file, get_stem(file), matches, None))

    if dataset_yaml:
        source_index.keypoint_values, source_index.has_polygons = (
            dataset_yaml.count_keypoint_values(),
            dataset_yaml.has_polygons(),
        )
    if dataset_yaml and (names := dataset_yaml.parse_class_names()) is not None:
        source_index.classes = names
        with suppress(UserError):  # data.yaml has the names, so an unreadable class list is not an error
            for file, listed_names in read_class_lists(source).items():
                if listed_names != names[: len(listed_names)]:
                    source_index.findings.append(Finding(file, "class list set aside", f"used {dataset_yaml.file}"))
    else:
        source_index.classes = find_class_list(source) or (dataset_yaml.make_numeric_names() if dataset_yaml else None)
    if source_index.classes is None:
        source_index.findings.append(
            Finding("", "no class names", "used the ids; name them in data.yaml or classes.txt")
        )
    return source_index


def parse(data: bytes, source: Source, source_index: SourceIndex) -> Annotation:
    """Parse one label file. Rows are normalized cxcywh boxes or polygons; the returned boxes are normalized xyxy."""
    if data.strip() and (reason := describe_placeholder(data)):
        raise InvalidSampleError(UNREADABLE, reason)
    annotation = Annotation(normalized=True)
    for line_number, line in enumerate(decode_annotation(data, source.encoding).splitlines(), 1):
        columns = line.partition("#")[0].replace(", ", " ").replace(";", " ").split()
        if len(columns) == 1:
            columns = columns[0].rstrip(",").split(",")
        if any(columns):
            try:
                _add_row(columns, annotation, source_index)
            except ValueError as error:
                raise InvalidSampleError(BAD_ROW, f"line {line_number}, {line.strip()[:80]!r}: {error}") from None
    return annotation


def _add_row(columns: list[str], annotation: Annotation, source_index: SourceIndex) -> None:
    class_id, *values = map(parse_number, columns)
    _validate_row_format(class_id, values)
    if not class_id.is_integer() or class_id < 0:
        raise ValueError("a row starts with a class id, a whole number from 0")
    class_count = MAX_CLASS_ID + 1 if source_index.classes is None else len(source_index.classes)
    if class_id >= class_count:
        raise ValueError(f"class id {class_id:.0f} is past the last of the names, {class_count - 1}")

    if len(values) in (4, 5, 4 + source_index.keypoint_values):
        if len(values) == 5 and not 0 <= values[4] <= 1:
            raise ValueError("a sixth column can only be a confidence, from 0 to 1. Angles and track ids are not read")
        x, y, width, height = values[:4]
        xyxy = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    elif len(values) >= 6 and len(values) % 2 == 0 and not source_index.keypoint_values:
        if max(values) >= 2 or min(values) <= -1:
            raise ValueError(f"the columns after the box are no polygon's. Track ids are not read, and {_POSE_HINT}")
        xyxy = compute_bounding_box(values)
        annotation.enclosed += 1
        if not source_index.has_polygons:
            annotation.hints += (f"{LANDMARKS if _is_landmark_like(values) else POLYGON} {len(values)}",)
    elif source_index.keypoint_values:
        raise ValueError(f"it has {len(columns)} columns, but kpt_shape makes that {5 + source_index.keypoint_values}")
    else:
        raise ValueError(f"{len(columns)} columns are neither a box nor a polygon; {_POSE_HINT}")
    class_name = str(int(class_id)) if source_index.classes is None else source_index.classes[int(class_id)]
    annotation.instances.add(class_name, xyxy)


def _validate_row_format(class_id: float, values: list[float]) -> None:
    if len(values) == 9 and math.isnan(values[7]):
        raise ValueError("rotated boxes in DOTA form are not supported; export axis-aligned boxes or YOLO OBB")
    if len(values) in (14, 15) and math.isnan(class_id):
        raise ValueError("KITTI rows are not supported; convert them to YOLO or VOC")
    if values and max(values[:4]) >= 2:
        format_hint = ", as in VisDrone's own files" if len(values) == 7 and all(map(float.is_integer, values)) else ""
        raise ValueError(
            f"these look like pixels{format_hint}; YOLO coordinates are fractions of the image, from 0 to 1"
        )


def _is_landmark_like(values: list[float]) -> bool:
    """Return whether `values` are more likely a cxcywh box with keypoints inside it than a polygon."""
    x, y, width, height, *point_values = values
    if len(point_values) % 3 == 0 and set(point_values[2::3]) <= {0, 1}:  # each point with its visibility
        del point_values[2::3]
    points = [
        (px - x, py - y) for px, py in zip(point_values[::2], point_values[1::2], strict=False) if px > 0 or py > 0
    ]
    if any(abs(dx) > 0.6 * width or abs(dy) > 0.6 * height for dx, dy in points):
        return False
    if not points:
        return True
    # A polygon's first vertex is unlikely to be surrounded by the others, and its second to be far from them.
    angles = sorted(math.atan2(dy, dx) for dx, dy in points)
    gaps = [b - a for a, b in zip(angles, [*angles[1:], angles[0] + math.tau], strict=True)]
    max_distance = max(math.hypot(*point) for point in points)
    return max(gaps) < 0.95 * math.pi or math.dist((x, y), (width, height)) > 2.5 * max_distance
