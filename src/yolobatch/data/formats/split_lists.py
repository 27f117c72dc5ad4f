"""Split list files, such as train.txt, which name the images of each split."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from yolobatch.data.discovery.source import Source
from yolobatch.data.formats.class_list import read_text
from yolobatch.data.formats.pairing import ImageFinder, get_directory, get_stem, infer_split_from_name
from yolobatch.data.formats.text import split_content_lines
from yolobatch.data.records import Finding, SourceItem

TRAINVAL = "trainval"
PRECEDENCE = (TRAINVAL, "train", "test", "val")  # an image listed for several splits gets the last of them
SPLIT_LIST_IGNORED = "split list set aside"

_SPLIT_LIST_STEM = re.compile(
    r"(.*[-_ ])?(trainval|train(?:ing)?|val(?:id|idation)?|test(?:ing)?)(20\d\d|[-_ ]?(?:list|files|set|images))?"
)


class SplitAssignment:
    """The predefined split of each image. Splits must be assigned in the order of `PRECEDENCE`."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.scopes: set[str] = set()  # path prefixes of the images that the split files cover
        self._split_by_image: dict[str, str] = {}

    def assign_images(self, file: str, split: str, images: Iterable[str]) -> None:
        assigned = dict.fromkeys(images, split)
        overlaps = Counter(self._split_by_image[image] for image in assigned.keys() & self._split_by_image.keys())
        for other_split in sorted(overlaps.keys() - {split, TRAINVAL}):
            action = f"put in {split} the {overlaps[other_split]} images that are also listed for {other_split}"
            self.findings.append(Finding(file, "listed in two splits", action))
        self._split_by_image |= assigned
        if assigned:
            self.scopes.add(_find_common_directory(file, next(iter(assigned))))

    def assign_listed_images(self, file: str, split: str, items: list[SourceItem], source: Source) -> None:
        self.assign_images(file, split, list(_iter_listed_images(file, split, items, source, self.findings)))

    def to_dict(self) -> dict[str, str]:
        return {image: "train" if split == TRAINVAL else split for image, split in self._split_by_image.items()}


def read_split_lists(source: Source, items: list[SourceItem]) -> SplitAssignment:
    """Read the lists named exactly after a split, or else those with names such as cat_train.txt and val_list.txt."""
    text_files, assignment = source.list_by_suffix(".txt"), SplitAssignment()
    label_files = {item.file for item in items} if text_files else set()
    name_matches = {
        file: match
        for file in text_files
        if file not in label_files and (match := _SPLIT_LIST_STEM.fullmatch(get_stem(file).lower()))
    }
    main_files = [file for file in name_matches if "imagesets/main/" in file.lower()]
    other_files = [
        file for file in name_matches if not re.search("imagesets/(action|layout|segmentation)/", file.lower())
    ]
    exact_name_files = {file for file, match in name_matches.items() if match[0] == match[2]}
    splits = {file: infer_split_from_name(match[2]) or TRAINVAL for file, match in name_matches.items()}
    files = (
        [file for file in main_files if file in exact_name_files]
        or [file for file in other_files if file in exact_name_files]
        or main_files
    )
    if not files:
        stems = {get_stem(item.image) for item in items if item.image} if other_files else set()
        files = [file for file in other_files if get_stem(file) not in stems]
        if len({(get_directory(file), splits[file]) for file in files}) < len(files):  # e.g. one list per fold
            action = "several lists name one split; call those to use train.txt and val.txt"
            assignment.findings += (Finding(file, SPLIT_LIST_IGNORED, action) for file in files)
            return assignment
    for file in sorted(files, key=lambda file: PRECEDENCE.index(splits[file])):
        assignment.assign_listed_images(file, splits[file], items, source)
    return assignment


def _find_common_directory(file: str, image: str) -> str:
    """Return the deepest directory that contains both `file` and `image`, as a path prefix."""
    return "".join(f"{name}/" for name in posixpath.commonprefix([path.split("/")[:-1] for path in (file, image)]))


def _iter_listed_images(
    file: str, split: str, items: list[SourceItem], source: Source, findings: list[Finding]
) -> Iterator[str]:
    # VOC2007 and VOC2012 may be sibling directories, each with its own lists.
    scope = file[: file.lower().find("imagesets/")] if "imagesets/" in file.lower() else ""
    files = {item.image: item.file for item in items if item.image and item.image.startswith(scope)}
    finder, directory = ImageFinder(files), get_directory(file)
    images_by_annotation_stem = {get_stem(annotation_file): [image] for image, annotation_file in files.items()}
    for line in split_content_lines(read_text(source, file)):
        name = line.strip("\"'").removesuffix(".xml")
        matches = finder.find_images(name, directory) or images_by_annotation_stem.get(name, [])
        if not matches:  # a per-class VOC list has a presence flag after each name
            matches = finder.find_images(name := re.sub(r"\s+-?[01]$", "", name), directory)
        if len(matches) > 1:
            matches = finder.find_images(name, directory, split if split != TRAINVAL else "train")
        if len(matches) == 1:
            yield matches[0]
        else:
            kind = "listed name is ambiguous" if matches else "listed name has no labelled image"
            findings.append(Finding(file, kind, f"skipped {line}"))
