"""Resolution of the dataset directory of a data.yaml that is stored outside it."""

import os
from pathlib import Path, PurePosixPath
from typing import Any

from yolobatch.config.yaml_file import MAX_YAML_BYTES, parse_yaml
from yolobatch.data.records import SPLITS
from yolobatch.errors import UserError
from yolobatch.storage import Location

_KEY_ALIASES = {"val": ("valid", "validation")}


def list_split_paths(keys: dict[str, Any], split: str) -> list[str]:
    """Return the directories and list files that the data.yaml `keys` declare for `split`."""
    value: Any = next(filter(None, map(keys.get, (split, *_KEY_ALIASES.get(split, ())))), [])
    split_paths = value if isinstance(value, list) else [value]
    return [
        split_path
        for split_path in split_paths
        if isinstance(split_path, str) and split_path.lower() not in ("", "null", "none", "~")
    ]


def resolve_dataset_directory(file: Location) -> Location:
    """Return the dataset directory for the data.yaml `file`.

    This is the parent of `file`, unless the training images are not there and the declared paths exist locally.
    """
    if not file.is_local:
        return file.parent
    try:
        keys = parse_yaml(file.read_with_limit(MAX_YAML_BYTES), str(file))
    except UserError:  # reported later, when the dataset is read
        return file.parent
    yaml_directory, base = Path(file.parent.path), str(keys.get("path") or "")
    split_paths = [PurePosixPath(base, split_path) for split in SPLITS for split_path in list_split_paths(keys, split)]
    if not split_paths or any(
        _is_existing_path(yaml_directory.joinpath(*path_suffix)) for path_suffix in _list_path_suffixes(split_paths[0])
    ):
        return file.parent
    for base_directory in (
        yaml_directory,
        yaml_directory.parent,
    ):  # YOLOv5 keeps these files in data/, and resolves paths from its parent
        if _is_existing_path(base_directory / split_paths[0]):
            existing_paths = [
                os.path.normpath(base_directory / split_path)
                for split_path in split_paths
                if _is_existing_path(base_directory / split_path)
            ]
            # Labels are in a sibling directory of `images`, or else next to each image or list file.
            directories = [f"{path}/".rpartition("/images/")[0] or os.path.dirname(path) for path in existing_paths]  # noqa: PTH120
            if len(Path(common := os.path.commonpath(directories)).parts) > 1:
                return Location.from_url(common)
    return file.parent


def _list_path_suffixes(path: PurePosixPath) -> list[list[str]]:
    parts = [part for part in path.parts if part not in ("/", "..")]
    # Never reduce `train/images` to `images`.
    last_index = len(parts) - 1 - (len(parts) > 1 and parts[-1].lower() == "images")
    return [parts[start:] for start in range(max(last_index, 0) + 1)]


def _is_existing_path(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110  accepts overlong and invalid paths
