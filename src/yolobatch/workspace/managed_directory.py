"""Tracking managed files: those that yolobatch wrote and that are unmodified. Only these are deleted or replaced.

A checksum manifest holds the digests of files, and is stored before they are written. A file is therefore recognised by
its content after a kill at any point, in a copy of OUT, and on an object store. A conflicting unmanaged file either
aborts the command before any change, or is backed up under OUT/kept.
"""

import errno
import os
import posixpath
import shutil
import stat
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
import xxhash
from msgspec import Struct

from yolobatch.errors import UserError
from yolobatch.runtime.console import log
from yolobatch.storage import Location, Stat, compute_digest

STATE_DIRECTORY = ".yolobatch"  # holds internal state; everything else under OUT is user-facing
CHECKSUM_FORMAT = 1

UNVERIFIED = "?"  # sentinel digest: yolobatch wrote the file, but cannot tell whether it has changed
_DANGLING = "dangling"  # sentinel digest: a symbolic link without a target
_MAX_LISTED_FILES = 5
_VERIFIED_TIME_FILE, _VERIFIED_STATS_FILE = "settled", "stamps"


class _ChecksumManifest(Struct):
    digests: dict[str, str]  # by path; a space separates the digests of a file and of its replacement
    format: int = CHECKSUM_FORMAT


class _VerifiedStats(Struct):
    stats: dict[str, Stat]  # by path: the remote files' metadata when all of them matched their checksums
    format: int = CHECKSUM_FORMAT


class DirectoryScan(NamedTuple):
    """A recent scan, with which `remove_stale_files` skips up-to-date files. It never justifies a deletion."""

    paths: list[str]
    digests: dict[str, str]


def check_format_version(file: Location, version: int, max_version: int) -> None:
    if version > max_version:
        raise UserError(
            f"{file} has format {version}, and this yolobatch reads up to {max_version}. Upgrade yolobatch."
        )


def make_conflict_error(directory: Location, paths: list[str], hint: str) -> UserError:
    file_lines = "".join(f"\n  - {path}" for path in sorted(paths)[:_MAX_LISTED_FILES])
    suffix = f"\n  - and {len(paths) - _MAX_LISTED_FILES} more" if len(paths) > _MAX_LISTED_FILES else ""
    return UserError(
        f"{directory} holds files that were edited, or that yolobatch did not write, where this command would "
        f"write:{file_lines}{suffix}\n{hint}"
    )


class ManagedDirectory:
    """A directory shared with the user. Paths are relative to `root`; `names` are files or subdirectories."""

    def __init__(self, root: Location, checksum_directory: Location, out: Location) -> None:
        self.root, self._checksum_directory, self._out = root, checksum_directory, out
        self._written: dict[str, tuple[Stat, str]] = {}  # avoids reading the weights back in every epoch
        # The backup directory under OUT/kept, and the paths that it contains.
        self._backup_name, self._backed_up_paths = "", set[str]()

    # Reading

    def list_files(self, names: Iterable[str]) -> list[str]:
        """Return the existing files at or below `names`."""
        paths = []
        for name in names:
            location = self.root / name
            if (kind := location.get_kind()) != "directory":
                if kind or (location.is_local and Path(location.path).is_symlink()):
                    paths.append(name)
            elif location.is_local:
                paths += (path for path, entry in _scan_directory(location.path, name) if not entry.is_dir())
            else:
                paths += (f"{name}/{path}" for path, _ in location.walk(lambda _: False))
        return paths

    def find_unmanaged_files(self, names: Collection[str]) -> list[str]:
        """Return the unmanaged files among those in `names` and those once written below `names`."""
        if not (paths := self.list_files(names)):
            return []
        known_digests = self._read_known_digests()
        return _select_unmanaged(
            self._compute_digests([path for path in paths if path in known_digests or path in names]), known_digests
        )

    def scan_files(self, names: Collection[str]) -> DirectoryScan:
        """Scan `names` for `remove_stale_files`. Only files that changed since `mark_verified` are read."""
        self._reject_linked_directories(names)
        if self.root.is_local:
            unchanged_paths = self._select_unchanged_files(paths := self.list_files(names))
        else:
            stats, verified_stats = self._list_remote_files(), self._read_verified_stats()
            paths = [path for path in stats if path in names or path.partition("/")[0] in names]
            unchanged_paths = [path for path in paths if stats[path].stamp and stats[path] == verified_stats.get(path)]
        known_digests = self._read_known_digests()
        digests = {path: known_digests[path] for path in unchanged_paths if path in known_digests}
        return DirectoryScan(
            paths,
            digests | self._compute_digests([path for path in paths if path in known_digests and path not in digests]),
        )

    def _list_remote_files(self) -> dict[str, Stat]:
        return dict(self.root.walk(lambda _: False))

    def _read_verified_stats(self) -> dict[str, Stat]:
        try:
            verified = msgspec.msgpack.decode(
                (file := self._checksum_directory / _VERIFIED_STATS_FILE).read(), type=_VerifiedStats
            )
        except (FileNotFoundError, msgspec.DecodeError):
            return {}
        check_format_version(file, verified.format, CHECKSUM_FORMAT)
        return verified.stats

    def _select_unchanged_files(self, paths: list[str]) -> list[str]:
        """Return the regular files in `paths` that, like their ancestors, are unchanged since `mark_verified`."""
        try:
            verified_ns = int((self._checksum_directory / _VERIFIED_TIME_FILE).read() or 0)
        except FileNotFoundError:
            return []

        @cache
        def is_unchanged_directory(directory: str) -> bool:
            is_old = os.stat(f"{self.root.path}/{directory}").st_ctime_ns < verified_ns  # noqa: PTH116
            return is_old and (not directory or is_unchanged_directory(posixpath.dirname(directory)))

        def is_old_file(status: os.stat_result) -> bool:
            return status.st_ctime_ns < verified_ns and stat.S_ISREG(status.st_mode)

        root = self.root.path
        return [
            path
            for path in paths
            if is_unchanged_directory(path.rpartition("/")[0]) and is_old_file(os.lstat(f"{root}/{path}"))
        ]

    def has_checksums(self) -> bool:
        return (self._checksum_directory / "started").exists()

    # Writing

    def initialize_checksums(self, get_legacy_digests: Callable[[], Mapping[str, str]]) -> None:
        """Start tracking checksums. Call this before any write.

        `get_legacy_digests` returns, by path, the digests of files written by a release without checksum manifests.
        """
        if not self.has_checksums():
            if digests := get_legacy_digests():
                self._write_checksums("earlier", digests)
            (self._checksum_directory / "started").write("")

    @contextmanager
    def open_writer(self, path: str, replaces: str | None = None) -> Iterator[IO[bytes]]:
        """Replace `path` atomically. Back up the old file first, unless it is managed or has the digest `replaces`."""
        target, name = self.root / path, compute_digest(path.encode())
        with target.open_writer() as file:
            yield file
            file.flush()
            with Path(file.name).open("rb") as spooled:
                new_digest = _compute_stream_digest(spooled.read)
            old_digest = self._get_current_digest(path)
            if (
                old_digest
                and old_digest not in (new_digest, replaces)
                and old_digest not in self._read_checksums(name).get(path, "")
            ):
                self._back_up_files([path], move=False)
                old_digest = None
            self._write_checksums(name, {path: f"{old_digest} {new_digest}" if old_digest else new_digest})
        self._written[path] = target.stat(), new_digest

    def write(self, path: str, data: bytes, replaces: str | None = None) -> None:
        with self.open_writer(path, replaces) as file:
            file.write(data)

    @contextmanager
    def track_new_files(self, digests: Mapping[str, str]) -> Iterator[None]:
        """Record `digests` while new files are written. A kill may truncate one, so all are unverified until exit."""
        name = uuid.uuid4().hex
        self._checksum_directory.write_files([(f"{name}.open", b""), (f"{name}.msgpack", _encode_checksums(digests))])
        yield
        (self._checksum_directory / f"{name}.open").remove()

    def add_files(self, files: Mapping[str, bytes]) -> None:
        """Write `files`, a mapping from path to content. None of the paths may exist."""
        with self.track_new_files({path: compute_digest(data) for path, data in files.items()}):
            self.root.write_files(files.items())

    def mark_verified(self) -> None:
        """Record that all files match their checksums, so that `scan_files` reads only those that change later."""
        if self.root.is_local:
            (file := self._checksum_directory / _VERIFIED_TIME_FILE).write("")
            file.write(str(Path(file.path).stat().st_ctime_ns))  # uses the filesystem's clock, not this machine's
        else:
            (self._checksum_directory / _VERIFIED_STATS_FILE).write(
                msgspec.msgpack.encode(_VerifiedStats(self._list_remote_files()))
            )

    # Deleting

    def discard_files(self, paths: Iterable[str], include_unmanaged: bool = False) -> None:
        """Delete the managed files in `paths`, and move edited ones to OUT/kept.

        Files that yolobatch never wrote are left in place or, with `include_unmanaged`, also moved there.
        """
        if paths := list(paths):
            known_digests = self._read_known_digests()
            self._remove_files(
                self._compute_digests([path for path in paths if include_unmanaged or path in known_digests]),
                known_digests,
            )

    def remove_stale_files(
        self,
        names: Collection[str],
        expected_digests: Mapping[str, str],
        hint: str,
        scan: DirectoryScan | None = None,
    ) -> dict[str, str]:
        """Remove the files that do not match `expected_digests`, and return the digests of those that do.

        `names` are all the files and subdirectories that yolobatch writes in this directory. If an unmanaged file
        conflicts, raise UserError with `hint` before any change.
        """
        if scan:
            up_to_date = {path: digest for path, digest in scan.digests.items() if digest == expected_digests.get(path)}
            paths = [path for path in scan.paths if path not in up_to_date]
            if self.root.is_local:
                paths = [path for path in paths if os.path.lexists(f"{self.root.path}/{path}")]
        else:
            self._reject_linked_directories(names)
            paths, up_to_date = self.list_files(names), {}
        known_digests = self._read_known_digests() if paths else {}
        actual_digests = self._compute_digests(
            [path for path in paths if path in known_digests or path in expected_digests or path in names]
        )
        also_up_to_date = {
            path: digest for path, digest in actual_digests.items() if digest == expected_digests.get(path)
        }
        up_to_date |= also_up_to_date
        known_digests |= also_up_to_date
        if unmanaged_paths := _select_unmanaged(actual_digests, known_digests):
            raise make_conflict_error(self.root, unmanaged_paths, hint)

        self._remove_files(
            {path: digest for path, digest in actual_digests.items() if path not in up_to_date}, known_digests
        )
        outdated = [name for name in self._checksum_directory.list_names() if name != "started"]
        if up_to_date:
            self._write_checksums(uuid.uuid4().hex, up_to_date)
        for _ in self._checksum_directory.map(lambda name: (self._checksum_directory / name).remove(), outdated):
            pass
        return up_to_date

    def remove_if_empty(self) -> None:
        self._remove_empty_directories({"."})

    def _remove_files(self, actual_digests: dict[str, str], known_digests: dict[str, str]) -> None:
        managed_paths = [path for path, digest in actual_digests.items() if digest in known_digests.get(path, "")]
        if len(managed_paths) < len(actual_digests):
            self._back_up_files(sorted(actual_digests.keys() - managed_paths), move=True)
        if not self.root.is_local:
            for _ in self.root.map(lambda path: (self.root / path).remove(), managed_paths):
                pass
            return
        for path in managed_paths:
            os.unlink(f"{self.root.path}/{path}")  # noqa: PTH108  a Path would double the cost
        directories = {
            str(parent)
            for directory in set(map(posixpath.dirname, actual_digests))
            for parent in Path(directory, "_").parents
        }
        self._remove_empty_directories(directories - {"."})

    def _remove_empty_directories(self, directories: set[str]) -> None:
        for directory in sorted(directories, reverse=True) if self.root.is_local else ():
            with suppress(OSError):  # it is not empty
                Path(self.root.path, directory).rmdir()

    def _back_up_files(self, paths: list[str], move: bool) -> None:
        if not self._backup_name or self._backed_up_paths.intersection(paths):
            self._backup_name, self._backed_up_paths = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}", set()
        self._backed_up_paths.update(paths)
        directory = self._out / f"kept/{self._backup_name}/{self.root.relative_to(self._out)}"

        def back_up_file(path: str) -> None:
            file, copy = self.root / path, directory / path
            if file.is_local and move:
                copy.parent.make_directory()
                try:
                    shutil.move(file.path, copy.path)
                except OSError as error:
                    if error.errno in (errno.ENOSPC, errno.EDQUOT):  # across file systems, a move is a copy
                        copy.remove()
                    raise
                return
            copy.write(file.read())
            if move:
                file.remove()

        for _ in self.root.map(back_up_file, paths):
            pass
        suffix = f" and {len(paths) - 1} more files" if len(paths) > 1 else ""
        log.info(f"Kept {paths[0]}{suffix}, which may hold your changes, in {directory}.")

    def _reject_linked_directories(self, names: Iterable[str]) -> None:
        """Raise UserError for a symlinked directory at or below `names`: new files could be written into a source."""
        if not self.root.is_local:
            return
        directories = [name for name in names if Path(self.root.path, name).is_dir()]
        links = [name for name in directories if Path(self.root.path, name).is_symlink()]
        for name in set(directories) - set(links):
            links += (path for path, entry in _scan_directory(f"{self.root.path}/{name}", name) if entry.is_dir())
        if links:
            raise UserError(
                f"{self.root / links[0]} is a link to another directory, and yolobatch does not write through it. "
                f"Remove the link. To use another disk, make {self.root} itself a link."
            )

    def _compute_digests(self, paths: list[str]) -> dict[str, str]:
        return dict(zip(paths, self.root.map(self._compute_digest, paths), strict=True))

    def _compute_digest(self, path: str) -> str:
        if not self.root.is_local:
            return compute_digest((self.root / path).read())
        try:
            return compute_file_digest(f"{self.root.path}/{path}")
        except FileNotFoundError:
            return _DANGLING

    def _get_current_digest(self, path: str) -> str | None:
        try:
            current_stat = (self.root / path).stat()
        except FileNotFoundError:
            return None
        written_stat, digest = self._written.get(path, (None, None))
        return digest if current_stat == written_stat else self._compute_digest(path)

    def _read_known_digests(self) -> dict[str, str]:
        """Return the accepted digests of each path, separated by spaces."""
        files = set(self._checksum_directory.list_names())
        # Legacy digests apply only to files that no later checksum manifest lists.
        names = sorted({file.removesuffix(".msgpack") for file in files if file.endswith(".msgpack")} - {"earlier"})
        known_digests: dict[str, str] = {}
        for name, digests in zip(names, self._checksum_directory.map(self._read_checksums, names), strict=True):
            if f"{name}.open" in files:
                digests = {path: f"{digest} {UNVERIFIED}" for path, digest in digests.items()}
            known_digests |= digests | {
                path: f"{known_digests[path]} {digests[path]}" for path in digests.keys() & known_digests.keys()
            }
        return self._read_checksums("earlier") | known_digests if "earlier.msgpack" in files else known_digests

    def _read_checksums(self, name: str) -> dict[str, str]:
        file = self._checksum_directory / f"{name}.msgpack"
        try:
            manifest = msgspec.msgpack.decode(file.read(), type=_ChecksumManifest)
        except (FileNotFoundError, msgspec.DecodeError):  # a manifest truncated by a kill covers no files yet
            return {}
        check_format_version(file, manifest.format, CHECKSUM_FORMAT)
        return manifest.digests

    def _write_checksums(self, name: str, digests: Mapping[str, str]) -> None:
        (self._checksum_directory / f"{name}.msgpack").write(_encode_checksums(digests))


class ManagedLocation(Location):
    """A location in a `ManagedDirectory`. Writes and deletions through it apply that directory's protection."""

    def __init__(self, location: Location, owner: ManagedDirectory) -> None:
        vars(self).update(vars(location))
        self._directory = owner

    def __truediv__(self, name: str) -> Location:
        child = super().__truediv__(name)
        return child if STATE_DIRECTORY in name.split("/") else ManagedLocation(child, self._directory)

    @contextmanager
    def open_writer(self) -> Iterator[IO[bytes]]:
        with self._directory.open_writer(self.relative_to(self._directory.root) or "") as file:
            yield file

    def remove(self) -> None:
        self._directory.discard_files(self._directory.list_files([self.relative_to(self._directory.root) or ""]))


def _select_unmanaged(actual_digests: dict[str, str], known_digests: dict[str, str]) -> list[str]:
    return [
        path
        for path, digest in actual_digests.items()
        if digest not in (accepted_digests := known_digests.get(path, "")) and UNVERIFIED not in accepted_digests
    ]


def _encode_checksums(digests: Mapping[str, str]) -> bytes:
    return msgspec.msgpack.encode(_ChecksumManifest(dict(digests)))


def _compute_stream_digest(read: Callable[[int], bytes]) -> str:
    """Return the same digest as `compute_digest`, without loading a large file into memory."""
    first, second = read(1 << 16), read(1 << 16)
    if not second:
        return compute_digest(first)
    hasher = xxhash.xxh3_128(first + second)
    while chunk := read(1 << 16):
        hasher.update(chunk)
    return hasher.hexdigest()


def compute_file_digest(path: str) -> str:
    descriptor = os.open(path, os.O_RDONLY)  # a file object would double the cost
    try:
        return _compute_stream_digest(partial(os.read, descriptor))
    finally:
        os.close(descriptor)


def _scan_directory(directory: str, prefix: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield files and symlinks. Unlike `Location.walk`, follow no directory symlinks, and include dangling ones."""
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _scan_directory(entry.path, f"{prefix}/{entry.name}")
            else:
                yield f"{prefix}/{entry.name}", entry
