"""Creating local files: as a reflink where the file system supports it, and never as a hard or symbolic link."""

import fcntl
import os
from contextlib import suppress

_FICLONE = 0x40049409  # from linux/fs.h


def try_reflink(source_path: str, descriptor: int) -> bool:
    """Make the empty file `descriptor` share the blocks of `source_path`, copy-on-write. Returns True on success."""
    try:
        source_descriptor = os.open(source_path, os.O_RDONLY)
        try:
            fcntl.ioctl(descriptor, _FICLONE, source_descriptor)
        finally:
            os.close(source_descriptor)
    except OSError:
        return False
    return True


def create_file(directory_descriptor: int, name: str, data: bytes, source_path: str | None) -> None:
    """Create the file `name` with `data`, and remove it on failure.

    `source_path` is the local file that `data` was read from, if any.
    """
    descriptor = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=directory_descriptor)
    try:
        try:
            if source_path and try_reflink(source_path, descriptor):
                # The source may have changed since `data` was read.
                if os.pread(descriptor, len(data) + 1, 0) == data:
                    return
                os.ftruncate(descriptor, 0)
            while data:
                data = data[os.write(descriptor, data) :]
        finally:
            os.close(descriptor)  # NFS reports a full disk here
    except BaseException:
        with suppress(OSError):
            os.unlink(name, dir_fd=directory_descriptor)
        raise
