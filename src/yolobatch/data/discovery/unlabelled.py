"""Classification of unlabelled images as background images or as excluded."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from urllib.parse import unquote

from yolobatch.data.discovery.source import TABLE_SUFFIXES, Source
from yolobatch.data.formats.class_list import is_class_list
from yolobatch.data.formats.pairing import fold_case, get_directory, get_stem
from yolobatch.data.records import UNLISTED, Annotation, Finding, SourceIndex, SourceItem

NO_ANNOTATION, BACKGROUND = "no annotation", "taken as background"

_KEEP_HINT = "--keep-unlabelled keeps it"
_BACKGROUND_DIRECTORY = re.compile(r"back.?ground|negative|empty|(?<![a-z])(bg|neg)s?(?![a-z])", re.IGNORECASE)
_MAX_WORDS = 12

# Returns a mapping from image to an unused annotation file that may describe it.
UnusedAnnotationLookup = Callable[[], dict[str, str]]


def add_unlabelled_images(source_indexes: list[SourceIndex], images: list[str], keep_unlabelled: bool) -> None:
    """Add an item for each possible background image, so that it is assigned a split. Report the rest as excluded."""
    labelled = {item.image for source_index in source_indexes for item in source_index.items}
    if not (unlabelled_images := [image for image in images if image not in labelled]):
        return
    directories = [
        {get_directory(item.image) for item in source_index.items if item.image} for source_index in source_indexes
    ]
    yolo_index = next(
        (index for index, source_index in enumerate(source_indexes) if source_index.format == "yolo"), None
    )
    non_yolo_directories = {
        directory
        for index, image_directories in enumerate(directories)
        if index != yolo_index
        for directory in image_directories
    }
    invalid_stems = {
        get_stem(_get_annotation_name(item))
        for source_index in source_indexes
        for item in source_index.items
        if item.error
    }
    for image in unlabelled_images:
        # In YOLO, an image without a label file is background. This excludes stray plots and other formats' images.
        directory = get_directory(image)
        is_yolo = (
            yolo_index is not None
            and directory not in non_yolo_directories
            and (directory in directories[yolo_index] or "/images/" in f"/{image.lower()}")
        )
        source_index = source_indexes[yolo_index if yolo_index is not None and is_yolo else 0]
        if get_stem(image) in invalid_stems:
            source_index.findings.append(Finding(image, NO_ANNOTATION, "left out; an unusable annotation has its name"))
        elif keep_unlabelled or is_yolo:
            source_index.items.append(SourceItem(image, image, Annotation()))
        else:
            source_index.findings.append(Finding(image, NO_ANNOTATION, f"left out; {_KEEP_HINT}"))


def filter_unlabelled_images(
    source_indexes: list[SourceIndex],
    source: Source,
    keep_unlabelled: bool,
    find_unused_annotations: UnusedAnnotationLookup,
) -> None:
    """Remove from `source_indexes` the unlabelled images that probably contain objects."""
    items = [item for source_index in source_indexes for item in source_index.items]
    if not (unlabelled_images := [item.file for item in items if item.is_unlabelled]):
        return
    annotated = find_unused_annotations() | _match_similar_names(
        unlabelled_images, _find_unmatched_annotations(items, source)
    )
    for source_index in source_indexes:
        included_items = [item for item in source_index.items if item.image and item.split != UNLISTED]
        image_counts = Counter(get_directory(item.image or "") for item in included_items)
        unlabelled_counts = Counter(get_directory(item.file) for item in included_items if item.is_unlabelled)
        is_mostly_unlabelled, kept_items = 2 * unlabelled_counts.total() > len(included_items), []
        for item in source_index.items:
            directory, reason = get_directory(item.file), None
            if not item.is_unlabelled:
                pass
            elif item.file in annotated:
                reason = f"left out, because {annotated[item.file]} may describe it"
            elif keep_unlabelled:
                pass
            elif item.split == UNLISTED:
                reason = "left out, and in no split"
            elif is_mostly_unlabelled:
                reason = f"left out, because most images have none; {_KEEP_HINT}"
            elif 2 * unlabelled_counts[directory] > image_counts[directory] and not _BACKGROUND_DIRECTORY.search(
                directory
            ):
                reason = f"left out, because most images in its folder have none; {_KEEP_HINT}"
            if reason:
                source_index.findings.append(Finding(item.file, NO_ANNOTATION, reason))
                continue
            kept_items.append(item)
            if item.is_unlabelled and item.split != UNLISTED:
                source_index.findings.append(Finding(item.file, BACKGROUND, "it has no annotation"))
        source_index.items = kept_items


def _get_annotation_name(item: SourceItem) -> str:
    return item.annotation.image_name.replace("\\", "/") if item.annotation else item.file


def _find_unmatched_annotations(items: list[SourceItem], source: Source) -> dict[str, str]:
    """Return a mapping from stem to file for the annotations that match no image."""
    used_files = {item.file for item in items if item.image}
    files = (file for file in source.list_by_suffix(".txt", ".xml", ".json", *TABLE_SUFFIXES) if file not in used_files)
    file_by_stem = {
        get_stem(file): file for file in files if not is_class_list(file) and "imagesets/" not in file.lower()
    }
    return file_by_stem | {get_stem(_get_annotation_name(item)): item.file for item in items if not item.image}


def _match_similar_names(images: list[str], annotations: dict[str, str]) -> dict[str, str]:
    """Return a mapping from image to an annotation file with a similar name.

    Punctuation and leading zeros are ignored, and one name may have extra tokens at its start or end.
    """
    file_by_tokens = {_tokenize_name(name): file for name, file in annotations.items()}
    file_by_affix = {affix: file for tokens, file in file_by_tokens.items() for affix in _iter_affixes(tokens)}
    matches = {}
    for image in images if file_by_tokens else ():
        tokens = _tokenize_name(get_stem(image))
        affix_matches = (
            file_by_tokens[affix]
            for affix in _iter_affixes(tokens)
            if affix in file_by_tokens and any(map(str.isdecimal, affix))
        )
        if file := file_by_affix.get(tokens) or next(affix_matches, None):
            matches[image] = file
    return matches


def _tokenize_name(name: str) -> tuple[str, ...]:
    return tuple(token.lstrip("0") or "0" for token in re.findall(r"\d+|[^\W\d_]+", fold_case(unquote(name))))


def _iter_affixes(tokens: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    yield tokens
    for count in range(1, min(len(tokens), _MAX_WORDS)):
        yield from (tokens[:count], tokens[-count:])
