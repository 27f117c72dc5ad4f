"""Matching of annotations to images."""

import functools
import itertools
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from urllib.parse import unquote

from yolobatch.data.discovery.source import IMAGE_SUFFIXES, Source, get_suffix
from yolobatch.data.records import Annotation, SourceItem
from yolobatch.errors import InvalidSampleError

NO_IMAGE = "image not found"
MAX_ANNOTATION_BYTES = 64 << 20  # of a file that describes one image; LabelMe embeds the image itself

# Directory names that denote a file type, such as `images` or `labels`, rather than a subset of the data.
_FILE_TYPE_DIRECTORY = re.compile(
    r"(jpe?g|png)?_?(image|img|picture|photo)s?|jpe?gs?|anno?t?(ation)?s?|labels?(txt)?|xmls?|jsons?"
)
# The hash that Label Studio prepends to an uploaded file's name. Dates and counters do not match.
UPLOAD_PREFIX = re.compile(r"(?!(?:19|20)\d{6}|\d{4}(?:19|20)\d\d|00\d{6})[0-9a-f]{8}(?:-|__)(?=.)")
_SPLIT = re.compile(r"(?:^|[^a-z])(?:(train(?:ing)?)|(val(?:id|idation)?)|(test(?:ing)?))(?:[^a-z]|$)")


def infer_split_from_name(name: str) -> str | None:
    """Return the split in a name such as `instances_val2017`, or None unless there is exactly one."""
    splits = {
        ("train", "val", "test")[(match.lastindex or 1) - 1]
        for match in _SPLIT.finditer(name.lower().replace("_", "__"))
    }
    return splits.pop() if len(splits) == 1 else None


@functools.lru_cache(maxsize=4096)
def infer_directory_split(directory: str) -> str | None:
    """Return the split of the outermost path component that names one, such as `valid` or `train2017`."""
    names = (
        re.sub(r"\d+$|_?(images|labels|data|set)$|^(obj|images)_", "", part) for part in directory.lower().split("/")
    )
    return next((split for name in names if name.isalpha() and (split := infer_split_from_name(name))), None)


def get_directory(path: str) -> str:
    return path.rpartition("/")[0]


def get_stem(path: str) -> str:
    name = path.rpartition("/")[2]
    return name.rpartition(".")[0] or name


def fold_case(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text).casefold()


def normalize_whitespace(name: str) -> str:
    """Return `name` without NULs and padding, and with each run of whitespace (no-break too) as one space."""
    return " ".join(name.replace("\0", "").split())


def strip_upload_prefix(name: str) -> str:
    """Return `name` without the URL quoting and the hash prefix that a labelling server adds."""
    directory, slash, file_name = unquote(name).rpartition("/")
    prefix = UPLOAD_PREFIX.match(file_name)
    return directory + slash + file_name[prefix.end() if prefix else 0 :]


class ImageFinder:
    """Resolves image names that were written on another machine. It only returns paths from `images`."""

    def __init__(self, images: Iterable[str]) -> None:
        self._images = dict.fromkeys(images)
        self._splits = {infer_directory_split(get_directory(image)) for image in self._images}
        self._by_tail: dict[int, dict[str, list[str]]] = {}
        self._by_upload: dict[str, list[str]] | None = None

    def find_images(self, name: str, base_directory: str, split: str | None = None) -> list[str]:
        """Return the best matches for `name`, relative to `base_directory`. Several matches mean it is ambiguous."""
        name = name.strip().replace("\\", "/")
        if matches := self._find_best_matches(name, base_directory, split):
            return matches
        if (normalized_name := normalize_whitespace(name)) != name:
            return self.find_images(normalized_name, base_directory, split)
        if (original_name := strip_upload_prefix(name)) == name:
            return []
        if (
            matches := self._find_best_matches(unquote(name), base_directory, split)
            or self._find_best_matches(original_name, base_directory, split)
        ) or "_" not in original_name:
            return matches
        if self._by_upload is None:  # the server also replaces spaces by underscores, and drops most punctuation
            self._by_upload = defaultdict(list)
            for image in self._images:
                self._by_upload[re.sub(r"[^-\w.]", "", get_stem(image).replace(" ", "_"))].append(image)
        return self._by_upload.get(
            get_stem(original_name)
            if get_suffix(original_name) in IMAGE_SUFFIXES
            else posixpath.basename(original_name),
            [],
        )

    def _find_best_matches(self, name: str, base_directory: str, split: str | None) -> list[str]:
        if (relative_path := posixpath.normpath(posixpath.join(base_directory, name))) in self._images:
            return [relative_path]
        # A dot may belong to the stem, as in `a.jpg.png` or `frame.001`.
        stems = [name.rpartition(".")[0], name] if get_suffix(name) in IMAGE_SUFFIXES else [name]
        matches = next(
            filter(None, (self._match_longest_suffix(fold_case(stem).split("/"), split) for stem in stems)), []
        )
        matches = _select_best_candidates(
            matches, lambda image: len(posixpath.commonprefix([base_directory.split("/"), image.split("/")]))
        )
        matches = _select_best_candidates(matches, lambda image: image.rpartition("/")[2] == name.rpartition("/")[2])
        return _select_best_candidates(matches, lambda image: get_stem(image) == name.rpartition("/")[2])

    def _match_longest_suffix(self, parts: list[str], split: str | None) -> list[str]:
        for length in range(min(len(parts), 6), 0, -1):
            if length not in self._by_tail:
                self._by_tail[length] = defaultdict(list)
                for image in self._images:
                    path_suffix = fold_case(image.rpartition(".")[0]).split("/")[-length:]
                    self._by_tail[length]["/".join(path_suffix)].append(image)
            matches = self._by_tail[length].get("/".join(parts[-length:]), [])
            if split and split in self._splits:  # train/1.jpg must not match a missing val/1.jpg
                matches = [image for image in matches if infer_directory_split(get_directory(image)) in (split, None)]
            if matches:
                return matches
        return []


def make_source_item(
    file: str, name: str, matches: list[str], annotation: Annotation | None, split: str | None = None
) -> SourceItem:
    """Return an item with the image in `matches`, or with an error if there is not exactly one match."""
    if len(matches) == 1:
        return SourceItem(file, matches[0], annotation, split)
    if matches:
        error = ("ambiguous image", f"it fits {matches[0]} and {matches[1]}; choose with --images")
        return SourceItem(file, None, annotation, split, error)
    return SourceItem(file, None, annotation, split, (NO_IMAGE, f"there is no image for {name:.300}"))


def match_images_by_stem(files: list[str], images: list[str]) -> dict[str, list[str]]:
    """Return, for each annotation file, the images with the same stem in the corresponding directory."""
    images_by_directory: dict[tuple[str, ...], dict[str, list[str]]] = defaultdict(dict)
    for directory, paths, stems in _group_by_directory(images if files else []):
        images_by_stem = images_by_directory[_make_directory_key(directory)]
        for image, stem in zip(paths, stems, strict=True):
            images_by_stem.setdefault(stem, []).append(image)
    pairs, regular_directories = {}, set()
    for directory, paths, stems in _group_by_directory(files):
        images_by_stem = images_by_directory[_make_directory_key(directory)]
        for file, stem in zip(paths, stems, strict=True):
            pairs[file] = matches = images_by_stem.get(stem) or []
            if len(matches) != 1:
                pairs[file] = matches = _resolve_stem_match(get_stem(file), matches, images_by_stem)
            if matches:
                regular_directories.add(directory)

    # If no annotation in a directory has an image at the expected path, the layout is non-standard: search everywhere.
    # For a directory that follows the standard layout, a file of the same name elsewhere is a different image.
    if unmatched_files := [
        file for file, matches in pairs.items() if not matches and get_directory(file) not in regular_directories
    ]:
        matched_images = {image for matches in pairs.values() for image in matches}
        finder = ImageFinder(image for image in images if image not in matched_images)
        for file in unmatched_files:
            directory = get_directory(file)
            pairs[file] = finder.find_images(file.rpartition(".")[0], directory, infer_directory_split(directory))
    return pairs


def _group_by_directory(paths: list[str]) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yield (directory, paths, case-folded stems) for each run of consecutive `paths` in one directory."""
    for directory, group in itertools.groupby(paths, get_directory):
        directory_paths, start = list(group), len(directory) + bool(directory)
        yield (
            directory,
            directory_paths,
            fold_case("\0".join([path[start : path.rfind(".")] for path in directory_paths])).split("\0"),
        )


def _resolve_stem_match(stem: str, matches: list[str], by_stem: dict[str, list[str]]) -> list[str]:
    """Return the best matches for a `stem` that matches no image, or several, in the corresponding directory."""
    if not matches and get_suffix(stem) in IMAGE_SUFFIXES:  # a.jpg.xml
        matches = by_stem.get(fold_case(get_stem(stem)), [])
    return _select_best_candidates(
        matches or by_stem.get(fold_case(strip_upload_prefix(stem)), []), lambda image: get_stem(image) == stem
    )


def pair_files(
    source: Source,
    files: list[str],
    images: list[str],
    is_format: Callable[[bytes], bool],
    parse: Callable[[bytes], Annotation],
) -> list[SourceItem]:
    """Return the items for a format with one file per image, in which the file may name its image.

    The list is empty if `is_format` rejects the contents of the files.
    """
    pairs = match_images_by_stem(files, images)

    def is_within_size_limit(file: str) -> bool:
        return source.files[file].size <= MAX_ANNOTATION_BYTES

    paired_files = [file for file in files if pairs[file]]
    if paired_files and not any(
        is_format(source.read_file(file))
        for file in filter(is_within_size_limit, paired_files[:: len(paired_files) // 50 + 1])
    ):
        files = [file for file in files if not pairs[file]]
    items = [SourceItem(file, pairs[file][0]) for file in files if len(pairs[file]) == 1]
    unresolved_files = [file for file in files if len(pairs[file]) != 1 and is_within_size_limit(file)]
    if not unresolved_files:
        return items
    finder = ImageFinder(images)
    directory_pairs = {(get_directory(item.file), get_directory(item.image or "")) for item in items}
    regular_directories = {directory for directory, _ in directory_pairs}
    for file, data in zip(unresolved_files, source.root.map(source.read_file, unresolved_files), strict=True):
        if not is_format(data):
            continue
        try:
            annotation = parse(data)
        except InvalidSampleError as error:
            items.append(SourceItem(file, None, error=(error.kind, str(error))))
            continue
        directory, name = get_directory(file), annotation.image_name
        if pairs[file]:
            matches = _select_best_candidates(
                pairs[file],
                lambda image, name=name: get_suffix(image) == get_suffix(name),  # type: ignore[misc]
            )
        elif annotation.image_base64:
            items.append(SourceItem(file, file))
            continue
        else:
            matches = finder.find_images(name, directory, infer_directory_split(directory)) if name else []
            if directory in regular_directories:
                matches = [image for image in matches if (directory, get_directory(image)) in directory_pairs]
        items.append(make_source_item(file, name or get_stem(file), matches, None))
    return items


@functools.lru_cache(maxsize=4096)
def _make_directory_key(directory: str) -> tuple[str, ...]:
    return tuple(part for part in fold_case(directory).split("/") if part and not _FILE_TYPE_DIRECTORY.fullmatch(part))


def _select_best_candidates[T](candidates: list[T], score: Callable[[T], int]) -> list[T]:
    if len(candidates) < 2:
        return candidates
    best_score = max(map(score, candidates))
    return [candidate for candidate in candidates if score(candidate) == best_score]
