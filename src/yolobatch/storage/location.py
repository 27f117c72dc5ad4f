"""A file or directory, on disk or at a URL."""

import io
import itertools
import os
import posixpath
import shutil
import tarfile
import tempfile
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import xxhash
from fsspec.implementations.local import LocalFileSystem
from msgspec import Struct

from yolobatch.errors import UserError, redact_secrets
from yolobatch.runtime.threads import map_concurrently
from yolobatch.storage.local_files import create_file
from yolobatch.storage.remote import open_url

MAX_CONCURRENT_REQUESTS = 16  # in flight at once, per process


class Stat(Struct, array_like=True, frozen=True, gc=False):
    size: int
    stamp: str  # changes when the file is rewritten: a modification time or an ETag


class FileCopy(NamedTuple):
    """The contents of a file, with its location so that a copy can be a reflink."""

    data: bytes
    source: "Location"


compute_digest: Callable[[bytes], str] = xxhash.xxh3_128_hexdigest


class Location:
    """A file or directory. `location / "name"` names a child; names are literal, never globs."""

    def __init__(self, fs: Any, path: str, url: str) -> None:
        self._fs = fs
        self.path = path
        self.url = url
        self.is_local = type(fs) is LocalFileSystem

    @classmethod
    def from_url(cls, url: str | Path) -> "Location":
        url = str(url)
        if "://" not in url or url.startswith("file://"):
            path = str(Path(url.removeprefix("file://")).expanduser().resolve())
            return cls(LocalFileSystem(), path, path)
        fs, path = open_url(url)
        return cls(fs, path.rstrip("/"), url.rstrip("/"))

    def __truediv__(self, name: str) -> "Location":
        return Location(self._fs, f"{self.path}/{name}", f"{self.url}/{name}")

    def __str__(self) -> str:
        return redact_secrets(self.url)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path.partition("?")[0] if self.url.startswith("http") else self.path)

    @property
    def parent(self) -> "Location":
        return Location(self._fs, posixpath.dirname(self.path), posixpath.dirname(self.url))

    def relative_to(self, directory: "Location") -> str | None:
        """Return the path relative to `directory`: empty if they are equal, None if this location is outside it."""
        url, prefix = self.url + "/", directory.url.rstrip("/") + "/"
        return url[len(prefix) : -1] if url.startswith(prefix) else None

    # Reading

    def get_kind(self) -> str | None:
        """Return "file", "directory" or None. This is the first request to a URL, so it reports access errors."""
        try:
            return "directory" if self._fs.info(self.path)["type"] == "directory" else "file"
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise UserError(f"Cannot reach {self}: {error.strerror}." if self.is_local else str(error)) from None

    def exists(self) -> bool:
        return self.get_kind() is not None

    def stat(self, use_ctime: bool = False) -> Stat:
        """Return the size and modification token.

        With `use_ctime`, the token of a rewritten local file changes even if its mtime was restored.
        """
        if use_ctime and self.is_local:
            return Stat((status := Path(self.path).stat()).st_size, str(status.st_ctime_ns))
        return _parse_stat(self._fs.info(self.path))

    def read(self) -> bytes:
        if self.is_local:  # fsspec's file object would double the cost of a small file
            with io.FileIO(self.path) as file:
                return file.readall()
        return self._fs.cat_file(self.path)

    def read_with_limit(self, limit_bytes: int) -> bytes:
        """Read a user-specified file. Raise UserError if it exceeds `limit_bytes`, without reading past the limit."""
        self.check_size(self.stat().size, limit_bytes)
        if self.is_local:
            return self.read()
        with tempfile.TemporaryDirectory() as temporary_directory:  # a web server may omit Content-Length
            local_copy = Path(temporary_directory, "file")
            self._fs.get_file(self.path, str(local_copy), lambda size: self.check_size(size, limit_bytes))
            return local_copy.read_bytes()

    def check_size(self, size_bytes: int, limit_bytes: int) -> None:
        if size_bytes > limit_bytes:
            raise UserError(f"{self} is over the limit of {limit_bytes >> 20:,} MB for such a file.")

    def prefetch_file(self) -> None:
        """Advise the kernel to start fetching a local file that will be read soon."""
        if self.is_local:
            with suppress(OSError):
                descriptor = os.open(self.path, os.O_RDONLY)
                try:
                    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)
                finally:
                    os.close(descriptor)

    def list_names(self) -> list[str]:
        """Return the sorted names of this directory's children, or an empty list if it does not exist."""
        try:
            return sorted(posixpath.basename(path.rstrip("/")) for path in self._fs.ls(self.path, detail=False))
        except FileNotFoundError:
            return []

    def walk(self, skip: Callable[[str], bool], by_ctime: tuple[str, ...] = ()) -> Iterator[tuple[str, Stat]]:
        """Yield each file's relative path and `Stat`, recursively, omitting names for which `skip` returns True.

        For local files with a suffix in `by_ctime`, the modification token changes even if the mtime was restored.
        """
        if self.is_local:
            ancestors = {os.path.realpath(self.path)}
            return itertools.chain.from_iterable(_walk_local(self.path, "", skip, by_ctime, ancestors))
        return self._walk_remote(skip)

    def _walk_remote(self, skip: Callable[[str], bool]) -> Iterator[tuple[str, Stat]]:
        for path, info in self._fs.find(self.path, detail=True).items():
            relative = path[len(self.path) :].lstrip("/")
            if info["type"] == "file" and relative and not any(map(skip, relative.split("/"))):
                yield relative, _parse_stat(info)

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Apply `function`, which accesses this storage, to `items` in order; concurrently if the storage is remote."""
        return map(function, items) if self.is_local else map_concurrently(function, items, MAX_CONCURRENT_REQUESTS)

    def fetch_local_file(self, temporary_directory: Path) -> Path:
        """Return a local path to this file, downloading it into `temporary_directory` if it is remote."""
        if self.is_local:
            return Path(self.path)
        local_copy = temporary_directory / uuid.uuid4().hex
        self._fs.get_file(self.path, str(local_copy))
        return local_copy

    def iterate_archive_members(self, temporary_directory: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
        """Yield the name, size and contents of each file in this zip or tar archive, in stored order."""
        with self.fetch_local_file(temporary_directory).open("rb") as file:
            if zipfile.is_zipfile(file):
                with zipfile.ZipFile(file) as zip_file:
                    for info in zip_file.infolist():
                        if not info.is_dir():
                            yield info.filename, info.file_size, zip_file.open(info)
                return
            file.seek(0)
            with tarfile.open(fileobj=file) as tar:
                for member in tar:
                    if (member.isfile() or member.islnk()) and (contents := tar.extractfile(member)):
                        yield member.name, member.size, contents

    # Writing

    @contextmanager
    def open_writer(self) -> Iterator[IO[bytes]]:
        """Yield a file object whose contents atomically replace this file if the block exits without an exception."""
        if not self.is_local:
            # Streaming to an object store would publish the part written before an exception.
            with (
                _set_error_filename(f"{self}, via {tempfile.gettempdir()}"),
                tempfile.NamedTemporaryFile() as spool,
            ):
                yield spool
                spool.flush()
                self._fs.put_file(spool.name, self.path)
            return
        self.parent.make_directory()
        target, prefix = Path(self.path), f".{compute_digest(os.fsencode(self.name))[:16]}-"
        partial = target.with_name(f"{prefix}{uuid.uuid4().hex}.partial")
        try:
            with _set_error_filename(self.path, str(partial)), partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            try:
                partial.replace(target)
            except FileNotFoundError:
                if not target.exists():  # otherwise a concurrent writer replaced it and deleted `partial`
                    raise
            for stale_file in target.parent.glob(f"{prefix}*.partial"):
                stale_file.unlink(missing_ok=True)
        finally:
            partial.unlink(missing_ok=True)

    def write(self, data: bytes | str) -> None:
        """Replace this file atomically."""
        with self.open_writer() as file:
            file.write(data.encode() if isinstance(data, str) else data)

    def write_files(self, files: Iterable[tuple[str, bytes | FileCopy]]) -> None:
        """Create many new files in this directory, without fsync; a later completion marker covers them all.

        A write that fails leaves no partial file.
        """
        if not self.is_local:

            def upload_file(file: tuple[str, bytes | FileCopy]) -> None:
                name, contents = file
                self._fs.pipe_file(f"{self.path}/{name}", contents if isinstance(contents, bytes) else contents.data)

            list(self.map(upload_file, files))
            return
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except FileNotFoundError:
            self.make_directory()
            descriptor = os.open(self.path, os.O_RDONLY)
        try:
            for name, contents in files:
                data, source = (contents, None) if isinstance(contents, bytes) else contents
                source_path = source.path if source and source.is_local else None
                try:
                    try:
                        create_file(descriptor, name, data, source_path)
                    except FileNotFoundError:
                        (self / name).parent.make_directory()
                        create_file(descriptor, name, data, source_path)
                except OSError as error:
                    raise OSError(error.errno, error.strerror, f"{self.path}/{name}") from None
        finally:
            os.close(descriptor)

    def make_directory(self) -> None:
        if self.is_local:
            Path(self.path).mkdir(parents=True, exist_ok=True)

    def remove(self) -> None:
        """Delete this file or directory, if it exists."""
        with suppress(FileNotFoundError):
            if not self.is_local:
                for _ in self.map(self._fs.rm_file, paths := self._fs.find(self.path)):
                    pass
                if paths != [self.path]:
                    self._fs.remove_empty_directories(self.path)
            elif Path(self.path).is_dir() and not Path(self.path).is_symlink():
                shutil.rmtree(self.path)
            else:
                Path(self.path).unlink()


@contextmanager
def _set_error_filename(file: str, temporary: str | None = None) -> Iterator[None]:
    """Set `file` as the filename of an OSError that names no file, or names the internal `temporary` file."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename in (None, temporary):
            raise OSError(error.errno, error.strerror, file) from None
        raise


def _parse_stat(info: dict[str, Any]) -> Stat:
    tokens = (info[key] for key in ("ETag", "etag", "mtime", "LastModified", "updated", "created") if info.get(key))
    return Stat(info["size"] or 0, str(next(tokens, "")))


def _walk_local(
    directory: str, prefix: str, skip: Callable[[str], bool], by_ctime: tuple[str, ...], ancestors: set[str]
) -> Iterator[list[tuple[str, Stat]]]:
    """Yield the files below `directory` in batches.

    fsspec's walk does not follow directory symlinks, and is several times slower.
    """
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)  # so that stat need not resolve the full path
    try:
        with os.scandir(descriptor) as entries:
            for batch in itertools.batched(entries, 256):
                files, subdirectories = [], []
                for entry in batch:
                    if skip(name := entry.name):
                        continue
                    if entry.is_file():
                        status = entry.stat()
                        changed_ns = status.st_mtime_ns
                        if status.st_ctime_ns != changed_ns and name.lower().endswith(by_ctime):
                            changed_ns = status.st_ctime_ns
                        files.append((prefix + name, Stat(status.st_size, str(changed_ns))))
                    elif entry.is_dir():
                        subdirectories.append(name)
                yield files
                for name in subdirectories:
                    if (real_path := os.path.realpath(f"{directory}/{name}")) not in ancestors:
                        yield from _walk_local(
                            f"{directory}/{name}", f"{prefix}{name}/", skip, by_ctime, ancestors | {real_path}
                        )
    except OSError as error:
        if isinstance(error.filename, str) and "/" not in error.filename:
            raise OSError(error.errno, error.strerror, f"{directory}/{error.filename}") from None
        raise
    finally:
        os.close(descriptor)
