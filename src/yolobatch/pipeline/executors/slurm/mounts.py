"""The host paths, other than OUT, that must be mounted into a job's container."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from yolobatch.data.discovery.source import ANNOTATION_SUFFIXES

_STORAGE_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|FSSPEC)_")
_CREDENTIAL_DIRECTORIES = ("~/.aws", "~/.azure", "~/.config/gcloud", "~/.config/fsspec")


def find_source_directories(source: Path) -> list[str]:
    """Return the directory of `source` and those that its symlinks point to, under every path that the links use."""
    if not source.exists():
        return []
    if source.is_file() and source.suffix.lower() not in ANNOTATION_SUFFIXES:  # an archive, an image or a video
        return [str(source)]
    root = source if source.is_dir() else source.parent
    directories, stack, visited = {root}, [root], {root}
    while stack:
        with os.scandir(stack.pop()) as entries:
            for entry in (entry for entry in entries if not entry.name.startswith(".")):
                if not entry.is_symlink():
                    stack += [Path(entry)] if entry.is_dir() else []
                elif Path(entry).exists():
                    resolved_path = Path(entry).resolve()
                    aliases = [*_follow_link_chain(Path(entry), resolved_path), resolved_path]
                    for directory in aliases if entry.is_dir() else [alias.parent for alias in aliases]:
                        if directories.isdisjoint([directory, *directory.parents]):
                            directories.add(directory)
                    if entry.is_dir() and visited.isdisjoint([resolved_path, *resolved_path.parents]):
                        visited.add(resolved_path)
                        stack.append(aliases[0])
    return sorted(map(str, directories))


def find_credential_paths() -> list[str]:
    """Return the readable files and directories in which remote storage clients look for credentials."""
    environment_paths = [
        value for name, value in os.environ.items() if _STORAGE_VARIABLE.match(name) and value.startswith("/")
    ]
    default_paths = [Path(directory).expanduser() for directory in _CREDENTIAL_DIRECTORIES]
    return [str(path) for path in [*map(Path, environment_paths), *default_paths] if os.access(path, os.R_OK)]


def _follow_link_chain(link: Path, resolved_path: Path) -> Iterator[Path]:
    """Yield each unresolved path in a symlink chain: a host link, such as /scratch, is absent in a container."""
    while link.is_symlink():
        link = Path(os.path.normpath(link.parent / link.readlink()))
        if link.resolve() != resolved_path:  # `..` left a symlinked directory
            return
        yield link
