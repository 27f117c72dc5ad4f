"""Checks that a source and the output directories do not overlap, including through symbolic links."""

import functools
import os
import posixpath
from collections.abc import Collection

from yolobatch.errors import UserError
from yolobatch.storage import Location
from yolobatch.workspace.layout import Workspace


def validate_output_location(
    option: str, source: Location, output_directories: list[Location], workspace: Workspace
) -> None:
    """Raise `UserError` if `source` is inside one of `output_directories`, or would be written to.

    OUT may be a subdirectory of `source`, but no output directory may be a symbolic link into `source`.
    """
    if any(source.relative_to(_resolve_symlinks(directory)) is not None for directory in output_directories):
        raise UserError(f"{option} {source} lies where --out {workspace.out} would be written. Choose another --out.")
    if workspace.out.relative_to(source) == "":
        raise UserError(
            f"--out {workspace.out} is the source directory, which is never written to. Choose another --out."
        )
    for directory in (*output_directories, workspace.run):
        if (resolved := _resolve_symlinks(directory)).relative_to(source) is not None and resolved.relative_to(
            workspace.out
        ) is None:
            raise UserError(
                f"{directory} leads into {option} {source}, which is never written to. Remove that link, or choose "
                "another --out."
            )


def validate_source_links(
    option: str, source: Location, paths: Collection[str], output_directories: list[Location]
) -> None:
    """Raise `UserError` if any of `paths` in `source` resolves through one of `output_directories`."""
    output_prefixes = tuple(
        f"{_resolve_symlinks(directory).path}/"
        for directory in output_directories
        if directory.is_local and directory.exists()
    )
    if not (output_prefixes and source.is_local):
        return
    resolve_path = functools.cache(os.path.realpath)

    def resolves_into_output(path: str) -> bool:
        """Resolve one link at a time, because a file in an output directory may itself link to a path outside it."""
        directory, name = posixpath.split(path)
        if (path := f"{resolve_path(directory)}/{name}").startswith(output_prefixes):
            return True
        try:
            return resolves_into_output(posixpath.join(resolve_path(directory), os.readlink(path)))  # noqa: PTH115  for speed
        except OSError:  # not a symbolic link
            return False

    for directory in sorted({path[: path.rfind("/") + 1] for path in paths}):
        is_inside_output = f"{resolve_path(f'{source.path}/{directory}')}/".startswith(output_prefixes)
        with os.scandir(f"{source.path}/{directory}") as entries:
            for entry in entries:
                if (
                    (is_inside_output or entry.is_symlink())
                    and directory + entry.name in paths
                    and resolves_into_output(entry.path)
                ):
                    raise UserError(
                        f"{directory}{entry.name} in {option} {source} is a link to a file that this command would "
                        "replace. Choose another --out, or put copies in place of the links (cp -rL)."
                    )


def _resolve_symlinks(directory: Location) -> Location:
    return Location.from_url(directory.path) if directory.is_local else directory
