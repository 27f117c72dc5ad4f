"""Detecting whether a lease or submission record was written in this OUT, or was copied from another."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from yolobatch.errors import UserError
from yolobatch.storage import Location
from yolobatch.workspace.layout import STATE_DIRECTORY, Workspace

Relation = Literal["same", "copy", "unknown"]


class Origin(Struct):
    """The OUT that a command wrote to."""

    path: str  # without the protocol, if it is remote
    inodes: list[int] | None  # None if remote. Unlike device numbers, inodes are the same through most mounts


def get_origin(workspace: Workspace) -> Origin:
    if not workspace.out.is_local:
        return Origin(workspace.out.path, None)
    directories = workspace.out, workspace.state, workspace.state / "claims"
    return Origin(
        workspace.out.path, [Path(directory.path).stat().st_ino for directory in directories if directory.exists()]
    )


def compare_origin(origin: Origin | None, workspace: Workspace, new_file: Location | None = None) -> Relation:
    """Return whether `workspace` is the OUT that `origin` identifies ("same"), a "copy" of it, or "unknown".

    `origin` is None in records of older releases. `new_file` was just created in `workspace`, so no copy contains it.
    The relation is unknown if the original is unreachable: `workspace` may be a mount of it, such as by sshfs.
    """
    current = get_origin(workspace)
    if origin is None or origin.path == current.path or (origin.inodes and origin.inodes == current.inodes):
        return "same"
    if origin.inodes is None:
        return "copy" if current.inodes is None else "unknown"
    original = Location.from_url(origin.path)
    with suppress(UserError):  # it belongs to another user
        if new_file and (original / (new_file.relative_to(workspace.out) or "")).exists():
            return "same"
        if (original / STATE_DIRECTORY).exists():
            return "copy"
    return "unknown"


@contextmanager
def create_probe_file(workspace: Workspace) -> Iterator[Location | None]:
    """Yield a `new_file` for `compare_origin`, if OUT is local and can be written."""
    if not workspace.out.is_local:
        yield None
        return
    file = workspace.state / f".probe-{uuid.uuid4().hex}"
    with suppress(OSError):
        Path(file.path).touch()
    try:
        yield file
    finally:
        with suppress(OSError):
            file.remove()
