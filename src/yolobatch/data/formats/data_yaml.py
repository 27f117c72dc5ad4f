"""Class names and splits from a YOLO dataset's data.yaml. The `download:` key is ignored."""

import functools
import posixpath
import re
from typing import Any

from yolobatch.config.yaml_file import MAX_YAML_BYTES, parse_yaml
from yolobatch.data.discovery.source import Source
from yolobatch.data.discovery.yaml_paths import list_split_paths
from yolobatch.data.formats.class_list import read_text
from yolobatch.data.formats.pairing import fold_case, get_directory, infer_directory_split, infer_split_from_name
from yolobatch.data.formats.split_lists import PRECEDENCE, SplitAssignment
from yolobatch.data.records import SPLITS, Finding, SourceItem
from yolobatch.errors import UserError


def list_candidate_files(source: Source, files: list[str]) -> list[str]:
    """Return the YAML files that describe a dataset. Search `files`, or all of `source` if `files` has no YAML."""
    yaml_files = source.list_by_suffix(".yaml", ".yml")
    yaml_files = sorted(set(yaml_files).intersection(files)) or yaml_files
    for file in yaml_files:
        (source.root / file).check_size(source.files[file].size, MAX_YAML_BYTES)
    return [file for file in yaml_files if re.search(r"""\b(names|train)["']?\s*:""", read_text(source, file))]


def find_data_yaml(source: Source, files: list[str]) -> "DataYaml | None":
    candidates = list_candidate_files(source, files)
    candidates = [
        file for file in candidates if posixpath.basename(file) in ("data.yaml", "dataset.yaml")
    ] or candidates
    if len(candidates) > 1:
        raise UserError(
            f"{candidates[0]} and {candidates[1]} both describe a dataset under {source.root}. Give one as --data."
        )
    if not candidates:
        return None
    return DataYaml(
        candidates[0], parse_yaml(read_text(source, candidates[0]).encode(), str(source.root / candidates[0])), source
    )


class DataYaml:
    def __init__(self, file: str, keys: dict[str, Any], source: Source) -> None:
        self.file, self._keys, self._source, self._display_path = file, keys, source, str(source.root / file)

    def parse_class_names(self) -> list[str] | None:
        names, class_count, display_path = self._keys.get("names"), self._parse_class_count(), self._display_path
        if names is None:
            return None
        if isinstance(names, dict):
            if set(names) != set(map(str, range(len(names)))):
                raise UserError(f"{display_path}: the ids in `names` must run from 0 to {len(names) - 1}.")
            names = [names[str(class_id)] for class_id in range(len(names))]
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise UserError(f"{display_path}: `names` must be a list of class names, such as [cat, dog].")
        if class_count not in (None, len(names)):
            raise UserError(
                f"{display_path}: nc is {class_count}, but there are {len(names)} names. Correct one of them."
            )
        return names

    def make_numeric_names(self) -> list[str] | None:
        """Return the class ids as names, or None if `nc` is not set."""
        return (
            None
            if (class_count := self._parse_class_count()) is None
            else [str(class_id) for class_id in range(min(class_count, 10_000))]
        )

    def count_keypoint_values(self) -> int:
        if not (shape := self._keys.get("kpt_shape")):
            return 0
        if not (isinstance(shape, list) and len(shape) == 2 and all(map(_is_count, shape))):
            raise UserError(f"{self._display_path}: kpt_shape must be two whole numbers, such as [17, 3].")
        return int(shape[0]) * int(shape[1])

    def has_polygons(self) -> bool:
        return self._keys.get("task") in ("segment", "obb")

    def list_image_prefixes(self) -> tuple[str, ...]:
        """Return the image path prefixes of the splits that are declared as directories."""
        return tuple(f"{path}/" if path else "" for _, _, path in self._split_paths if path is not None)

    def build_split_assignment(self, items: list[SourceItem]) -> SplitAssignment:
        assignment, images, unresolved = SplitAssignment(), [item.image for item in items if item.image], {}
        for split, declared_path, path in self._split_paths:
            if path is None:
                unresolved[split] = declared_path[:300]
            elif path in self._source.files:
                assignment.assign_listed_images(path, split, items, self._source)
            else:
                prefix = f"{path}/" if path else ""
                assignment.assign_images(self.file, split, [image for image in images if image.startswith(prefix)])
        split_by_image = assignment.to_dict() if unresolved else {}
        inferred_splits = {
            image: infer_directory_split(get_directory(image))
            for image in images
            if unresolved and image not in split_by_image
        }
        for split, declared_path in unresolved.items():
            split_images = [image for image, inferred_split in inferred_splits.items() if inferred_split == split]
            if not split_images and any(
                inferred_split not in unresolved for inferred_split in inferred_splits.values()
            ):
                raise UserError(
                    f"{self._display_path}: `{split}: {declared_path}` is not a directory or list file beside it. "
                    "Correct that key."
                )
            assignment.assign_images(self.file, split, split_images)
            action = (
                f"used the folders named for {split}, not {declared_path}"
                if split_images
                else f"took no {split} from {declared_path}"
            )
            assignment.findings.append(Finding(self.file, "path not found", action))
        return assignment

    def _parse_class_count(self) -> int | None:
        if (class_count := self._keys.get("nc")) is not None and not _is_count(class_count):
            raise UserError(f"{self._display_path}: nc must be the number of classes, not {class_count!s:.40}.")
        return None if class_count is None else int(class_count)

    @functools.cached_property
    def _split_paths(self) -> list[tuple[str, str, str | None]]:
        """(split, declared path, resolved path in the source or None) for each declared directory or list file."""
        directories = {*map(get_directory, self._source.files)}
        paths = {
            "/".join(directory.split("/")[:end]) for directory in directories for end in range(directory.count("/") + 2)
        }
        paths |= {"", *self._source.list_by_suffix(".txt")}
        # The file may have been written on a case-insensitive file system.
        path_by_spelling = {fold_case(path): path for path in sorted(paths)} | {path: path for path in paths}
        base, yaml_directory = str(self._keys.get("path") or ""), get_directory(self.file)
        return [
            (split, declared_path, _resolve_split_path(declared_path, base, yaml_directory, path_by_spelling))
            for split in sorted(SPLITS, key=PRECEDENCE.index)
            for declared_path in list_split_paths(self._keys, split)
        ]


def _is_count(value: Any) -> bool:
    return isinstance(value, str) and value.isdecimal() and len(value) < 10


def _resolve_split_path(
    declared_path: str, base: str, yaml_directory: str, path_by_spelling: dict[str, str]
) -> str | None:
    """Return the longest suffix of `declared_path`, possibly from another machine, that exists in the source."""
    parts = posixpath.normpath(posixpath.join(base.replace("\\", "/"), declared_path.replace("\\", "/"))).split("/")
    parts = [part for part in parts if part not in ("", ".", "..")]
    for start in range(max(len(parts), 1)):
        for directory in (yaml_directory, ""):
            path = "/".join(filter(None, [directory, *parts[start:]]))
            if (resolved_path := path_by_spelling.get(path, path_by_spelling.get(fold_case(path)))) is not None:
                return resolved_path
        if parts[start].isalpha() and infer_split_from_name(parts[start]):  # never reduce `valid/images` to `images`
            break
    return None
