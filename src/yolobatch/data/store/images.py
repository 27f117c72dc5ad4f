"""The content-addressed store of the validated images of all dataset versions.

A stored image shares its inode with no other file, so no write to a source or to OUT/dataset can change it.
"""

from collections.abc import Iterable, Iterator

from yolobatch.storage import FileCopy, Location, compute_digest
from yolobatch.workspace.layout import Workspace


def get_stored_image_file(workspace: Workspace, image_digest: str) -> Location:
    return workspace.images / f"{image_digest[:2]}/{image_digest}"


def list_stored_digests(workspace: Workspace) -> Iterator[str]:
    for directory in workspace.images.list_names():
        yield from (workspace.images / directory).list_names()


def store_image(workspace: Workspace, image_digest: str, contents: bytes | FileCopy) -> None:
    file = get_stored_image_file(workspace, image_digest)
    try:
        file.parent.write_files([(image_digest, contents)])
    except FileExistsError:
        if read_verified_image([file], image_digest) is None:
            file.write(contents if isinstance(contents, bytes) else contents.data)


def read_verified_image(files: Iterable[Location], image_digest: str) -> FileCopy | None:
    """Read the first of `files` that has `image_digest`."""
    for file in files:
        try:
            data = file.read()
        except FileNotFoundError:
            continue
        if compute_digest(data) == image_digest:
            return FileCopy(data, file)
    return None
