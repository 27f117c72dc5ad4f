"""Detection of a source's annotation formats, and selection of one annotation per image."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

from yolobatch.config.options import SourceOptions
from yolobatch.data.discovery.source import (
    ANNOTATION_SUFFIXES,
    IMAGE_SUFFIXES,
    MAX_FILE_BYTES,
    Listing,
    Origin,
    Source,
    get_suffix,
    make_no_images_error,
)
from yolobatch.data.discovery.unlabelled import add_unlabelled_images, filter_unlabelled_images
from yolobatch.data.discovery.unpaired import make_unpaired_error
from yolobatch.data.formats import coco, cvat, data_yaml, label_studio, labelme, table, voc, yolo
from yolobatch.data.formats.class_list import ClassListConflictError, find_class_list, is_class_list
from yolobatch.data.formats.pairing import MAX_ANNOTATION_BYTES, NO_IMAGE, get_directory
from yolobatch.data.records import Annotation, Finding, SourceIndex, SourceItem
from yolobatch.data.splitting.predefined import assign_predefined_split
from yolobatch.errors import UserError
from yolobatch.runtime.console import log
from yolobatch.storage import Location

# In order of preference, where several formats label equally many images.
READERS: dict[str, Any] = {
    "voc": voc,
    "coco": coco,
    "cvat": cvat,
    "labelme": labelme,
    "yolo": yolo,
    "labelstudio": label_studio,
    "csv": table,
}

TOO_LARGE = "over a limit"
ANNOTATED_TWICE = "annotated twice"

_YAML_SUFFIXES = (".yaml", ".yml")


class _ReaderResults(NamedTuple):
    source_indexes: list[SourceIndex]  # one per detected format
    errors: list[UserError]


def build_source_indexes(source: Source, origin: Origin, options: SourceOptions) -> list[SourceIndex]:
    """Return one `SourceIndex` per format and class list in use. No image is in more than one."""
    images = _filter_by_subpath(source, options.images, "--images", source.list_by_suffix(*IMAGE_SUFFIXES))
    images = [image for image in images if "SegmentationClass" not in image and "SegmentationObject" not in image]
    files = source.list_by_suffix(*ANNOTATION_SUFFIXES)
    annotation_path = options.annotations or origin.annotations
    is_yaml = get_suffix(annotation_path or "") in _YAML_SUFFIXES
    files = _filter_by_subpath(source, annotation_path, "--annotations", files)
    if is_yaml:
        files += source.list_by_suffix(*ANNOTATION_SUFFIXES.difference(_YAML_SUFFIXES))

    source_indexes, unlabelled_datasets = [], []
    for dataset in [source] if annotation_path else _iter_datasets(source, ""):
        dataset_images = images if dataset is source else [image for image in images if image in dataset.files]
        allowed_files = set(files) if annotation_path else None
        reader_results = (
            _run_readers(dataset, allowed_files, dataset_images, "yolo")
            if is_yaml and options.format == "auto"
            else None
        )
        reader_results = (
            reader_results
            if reader_results and any(reader_results)
            else _run_readers(dataset, allowed_files, dataset_images, options.format)
        )
        if selected_indexes := _select_formats(reader_results, dataset, len(dataset_images)):
            _finalize_source_indexes(
                selected_indexes,
                reader_results,
                dataset,
                files,
                dataset_images,
                options,
                is_partial=bool(annotation_path) or options.format != "auto",
            )
        else:
            unlabelled_datasets.append((dataset, dataset_images))
        source_indexes += selected_indexes
    if not any(item.image for source_index in source_indexes for item in source_index.items if not item.is_unlabelled):
        if not images:
            raise make_no_images_error(origin.root)
        items = (item for source_index in source_indexes for item in source_index.items)
        if all(item.error[0] == NO_IMAGE for item in items if item.error):
            raise make_unpaired_error(source, files, images, source_indexes, options.format)
    for dataset, dataset_images in unlabelled_datasets:
        _add_unlabelled_directory(source_indexes[0], dataset, dataset_images, options.keep_unlabelled)
    for source_index in source_indexes:
        _mark_oversized_items(source_index.items, source.files)
    return source_indexes


def _add_unlabelled_directory(
    source_index: SourceIndex, dataset: Source, images: list[str], keep_unlabelled: bool
) -> None:
    unlabelled_index = SourceIndex("", [], findings=source_index.findings)
    add_unlabelled_images([unlabelled_index], images, keep_unlabelled)
    filter_unlabelled_images([unlabelled_index], dataset, keep_unlabelled, dict)
    split = "train" if any(item.split for item in source_index.items) else None
    source_index.items += (SourceItem(item.file, item.image, item.annotation, split) for item in unlabelled_index.items)


def _iter_datasets(source: Source, prefix: str) -> Iterator[Source]:
    """Yield `source` or, if its directories have conflicting class names, each of those and the remaining files."""
    metadata_files = list(filter(is_class_list, source.list_by_suffix(".txt", ".names")))
    with suppress(UserError):  # a YAML file that cannot be read is reported if it is needed
        metadata_files += data_yaml.list_candidate_files(source, [])
    directories = {file[: end + 1] for file in metadata_files if (end := file.find("/", len(prefix))) > 0}
    has_root_yaml = any(get_directory(file) == prefix[:-1] and not is_class_list(file) for file in metadata_files)
    if has_root_yaml or not directories or not _has_conflicting_classes(source, metadata_files):
        yield source
        return
    remaining_files = dict(source.files)
    for directory in sorted(directories):
        directory_files = [path for path in remaining_files if path.startswith(directory)]
        if any(get_suffix(path) in IMAGE_SUFFIXES for path in directory_files):
            yield from _iter_datasets(
                source.select_files({path: remaining_files.pop(path) for path in directory_files}), directory
            )
    if remaining_files:
        yield source.select_files(remaining_files)


def _has_conflicting_classes(source: Source, metadata_files: list[str]) -> bool:
    if yaml_files := [file for file in metadata_files if not is_class_list(file)]:
        return len(yaml_files) > 1 or not all(
            file.startswith(f"{get_directory(yaml_files[0])}/") for file in metadata_files
        )
    try:
        find_class_list(source)
    except UserError as error:  # a list that cannot be read is reported if it is needed
        return isinstance(error, ClassListConflictError)
    return False


def _filter_by_subpath(source: Source, subpath: str | None, option: str, files: list[str]) -> list[str]:
    """Return the `files` at or below `subpath`, which is relative to the source or any path that resolves into it."""
    if not subpath:
        return files
    for path in (posixpath.normpath(subpath.replace("\\", "/")), Location.from_url(subpath).relative_to(source.root)):
        if path in ("", "."):
            return files
        if path and (matches := [file for file in files if file == path or file.startswith(path + "/")]):
            return matches
    raise UserError(
        f"{option} {subpath} holds no such files within {source.root}. --data must be a directory above it."
    )


def _run_readers(
    source: Source, allowed_files: set[str] | None, images: list[str], requested_format: str
) -> _ReaderResults:
    """Run the readers of `requested_format` on `allowed_files`, or on all files if that is None.

    A file that describes a single image is not passed to later readers.
    """
    reader_results, consumed_files = _ReaderResults([], []), set[str]()
    for name in READERS if requested_format == "auto" else [requested_format]:
        files = [file for file in source.list_by_suffix(*READERS[name].SUFFIXES) if file not in consumed_files]
        if files := files if allowed_files is None else [file for file in files if file in allowed_files]:
            try:
                if (source_index := READERS[name].find(source, files, images)).items:
                    reader_results.source_indexes.append(source_index)
                    consumed_files.update([item.file for item in source_index.items])
            except UserError as error:
                reader_results.errors.append(error)
    return reader_results


def _select_formats(reader_results: _ReaderResults, source: Source, image_count: int) -> list[SourceIndex]:
    """Return the format that labels the most images, then the other formats for the images that it does not cover.

    CSV has the lowest priority, because it is often a summary or an export of the other files.
    """
    candidates = [
        source_index for source_index in reader_results.source_indexes if not source_index.is_predicted
    ] or reader_results.source_indexes
    if len(candidates) > 1:
        candidates.sort(
            key=lambda source_index: (
                source_index.format == "csv",
                -len(_find_images_with_objects(source_index, source)),
            )
        )
    # An invalid file of one format is skipped only when another format covers the images.
    if reader_results.errors and (
        not candidates or 2 * len(_find_images_with_objects(candidates[0], source)) <= image_count
    ):
        raise reader_results.errors[0]

    selected = candidates[:1]
    for error in reader_results.errors:
        selected[0].findings.append(Finding("", "annotations not read", str(error).replace(f"{source.root}/", "")))
    for other in candidates[1:]:
        other_images = _find_images_with_objects(other, source)
        covered_images = {
            image for source_index in selected for image in _find_images_with_objects(source_index, source)
        }
        if other_images & covered_images:
            action = f"used {selected[0].format}; --format {other.format} would use the other"
            selected[0].findings.append(Finding(other.items[0].file, "several formats", action))
            log.info(f"The source holds several formats: {action}.")
        if other_images - covered_images:
            for source_index in selected:  # an empty annotation does not override one with objects
                source_index.items = [
                    item
                    for item in source_index.items
                    if item.image in covered_images or item.image not in other_images
                ]
            annotated_images = {item.image for source_index in selected for item in source_index.items if item.image}
            other.items = [item for item in other.items if item.image not in annotated_images]
            selected.append(other)
    return selected


def _find_images_with_objects(source_index: SourceIndex, source: Source) -> set[str]:
    """Return the images whose annotation is not obviously empty."""
    return {
        item.image
        for item in source_index.items
        if item.image and (item.annotation.instances if item.annotation else source.files[item.file].size > 2)
    }


def _finalize_source_indexes(
    source_indexes: list[SourceIndex],
    reader_results: _ReaderResults,
    source: Source,
    files: list[str],
    images: list[str],
    options: SourceOptions,
    is_partial: bool,
) -> None:
    """Order the classes, resolve conflicts, handle unlabelled images and assign predefined splits, in place.

    `is_partial` is true if `options` excluded some annotations from being read.
    """

    def find_unused_annotations() -> dict[str, str]:
        if reader_results.errors:
            return dict.fromkeys(images, "an annotation file that cannot be read")
        other_indexes = (
            _run_readers(source.select_files(source.files), None, images, "auto").source_indexes if is_partial else []
        )
        return {
            item.image: item.file
            for other in other_indexes
            if not other.is_predicted
            for item in other.items
            if item.image
        }

    dataset_yaml = None
    with suppress(UserError):  # if the YOLO reader needs the file, it has already reported the error
        dataset_yaml = data_yaml.find_data_yaml(source, files)
    has_yolo_labels = any(source_index.format == "yolo" for source_index in reader_results.source_indexes)
    for source_index in source_indexes:
        if source_index.format != "yolo":
            _order_classes(source_index, source, None if has_yolo_labels else dataset_yaml)
        _resolve_annotation_conflicts(source_index.items)
    add_unlabelled_images(source_indexes, images, options.keep_unlabelled)
    assign_predefined_split(source, source_indexes, dataset_yaml)
    filter_unlabelled_images(source_indexes, source, options.keep_unlabelled, find_unused_annotations)


def _order_classes(source_index: SourceIndex, source: Source, dataset_yaml: data_yaml.DataYaml | None) -> None:
    """Set the class order from `dataset_yaml` or a class list, for formats whose boxes have class names."""
    with suppress(UserError):
        if dataset_yaml and (names := dataset_yaml.parse_class_names()):
            source_index.classes = list(dict.fromkeys([*names, *(source_index.classes or [])]))
    try:
        source_index.classes = source_index.classes or find_class_list(source)
    except ClassListConflictError as error:
        source_index.findings.append(Finding(error.file, "class lists differ", "took the order from none of them"))


def _mark_oversized_items(items: list[SourceItem], files: Listing) -> None:
    for item in items if max(map(attrgetter("size"), files.values())) > MAX_ANNOTATION_BYTES else ():
        if item.annotation is None and files[item.file].size > MAX_ANNOTATION_BYTES:
            item.error = TOO_LARGE, f"an annotation file may have {MAX_ANNOTATION_BYTES >> 20} MB"
            item.annotation = Annotation()
        elif item.image and files[item.image].size > MAX_FILE_BYTES:
            item.error = TOO_LARGE, f"an image file may have {MAX_FILE_BYTES >> 30} GB"


def _resolve_annotation_conflicts(items: list[SourceItem]) -> None:
    """Keep at most one annotation per image, and mark the other `items` as invalid."""
    conflicting_images = {image for image, count in Counter(map(attrgetter("image"), items)).items() if count > 1}
    candidates_by_image = defaultdict(list)
    for item in items if conflicting_images else ():
        if item.image and item.image in conflicting_images:
            candidates_by_image[item.image].append(item)
    for image, candidates in candidates_by_image.items():
        _select_best_annotation(image, candidates)


def _select_best_annotation(image: str, candidates: list[SourceItem]) -> None:
    """Keep the candidate whose name best matches `image`, preferring a held-out split on a tie.

    If the two best candidates tie but have different names, all candidates are rejected as ambiguous.
    """

    def get_name(item: SourceItem) -> str:
        return item.annotation.image_name.replace("\\", "/") if item.annotation else item.file

    def score_match(item: SourceItem) -> int:
        reversed_parts = [path.rpartition(".")[0].split("/")[::-1] for path in (get_name(item), image)]
        return len(posixpath.commonprefix(reversed_parts))

    first, second, *_ = candidates = sorted(
        candidates, key=lambda item: (-score_match(item), ("test", "val", "train", None).index(item.split))
    )
    if score_match(first) == score_match(second) and get_name(first) != get_name(second):
        error = (
            "ambiguous annotation",
            f"{get_name(first)} and {get_name(second)} both fit {image}; choose with --annotations",
        )
    else:
        error, candidates = (ANNOTATED_TWICE, f"{image} takes its boxes from {first.file}"), candidates[1:]
    for item in candidates:
        item.image, item.error = None, error
