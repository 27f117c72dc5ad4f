"""The error for a source in which no annotation matches an image."""

from collections import Counter

from yolobatch.data.discovery.source import TABLE_SUFFIXES, Source, get_suffix
from yolobatch.data.formats.class_list import is_class_list
from yolobatch.data.formats.table import USUAL_COLUMNS
from yolobatch.data.records import SourceIndex
from yolobatch.errors import UserError

_FORMATS = "VOC XML, COCO JSON, CVAT XML, LabelMe JSON, Label Studio JSON, CSV or YOLO text"
_NAMING_HINT = "An annotation file needs the name of its image, with another suffix"
_HINT_BY_SUFFIX = {
    ".txt": _NAMING_HINT,
    ".xml": "It is neither a VOC <annotation> nor CVAT's <annotations>",
    ".json": "It is not COCO or LabelMe JSON, nor Label Studio's with submitted annotations",
} | dict.fromkeys(TABLE_SUFFIXES, f"It has no rows below a header that names columns such as {USUAL_COLUMNS}")


def make_unpaired_error(
    source: Source, files: list[str], images: list[str], source_indexes: list[SourceIndex], requested_format: str
) -> UserError:
    formats = _FORMATS if requested_format == "auto" else requested_format.upper()
    message = f"None of the {len(images)} images under {source.root} has an annotation in {formats}."
    if item_errors := [
        (item.file, item.error[1]) for source_index in source_indexes for item in source_index.items if item.error
    ]:
        return UserError(
            f"{message} {len(item_errors)} annotations match no image. For example {item_errors[0][0]}: "
            f"{item_errors[0][1]}, and the images have names such as {images[0]}."
        )
    files = [file for file in files if get_suffix(file) in _HINT_BY_SUFFIX and not is_class_list(file)]
    if not files:
        return UserError(f"{message} There is no annotation file. Give --data a directory that holds those too.")
    ((suffix, count),) = Counter(map(get_suffix, files)).most_common(1)
    example = next(file for file in files if get_suffix(file) == suffix)
    hint = (
        _HINT_BY_SUFFIX[suffix]
        if requested_format in ("auto", "yolo") and (requested_format == "auto" or suffix == ".txt")
        else "Check --format"
    )
    return UserError(
        f"{message} {count} {suffix} file{'s match' if count > 1 else ' matches'} no image, such as {example}. {hint}; "
        f"the images have names such as {images[0]}."
    )
