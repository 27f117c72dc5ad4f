"""Writing many small files to a `ManagedDirectory`."""

import threading

from yolobatch.workspace.managed_directory import ManagedDirectory

_MAX_FILES, _MAX_BYTES = 256, 16 << 20


class BufferedFiles:
    """A thread-safe buffer that writes new files in batches, with one checksum manifest per batch."""

    def __init__(self, directory: ManagedDirectory) -> None:
        self._directory, self._lock = directory, threading.Lock()
        self._unwritten: dict[str, bytes] = {}

    def add_file(self, path: str, data: bytes) -> None:
        with self._lock:
            self._unwritten[path] = data
            is_full = len(self._unwritten) >= _MAX_FILES or sum(map(len, self._unwritten.values())) > _MAX_BYTES
        if is_full:
            self.flush()

    def flush(self) -> None:
        with self._lock:
            files, self._unwritten = self._unwritten, {}
        if files:
            self._directory.add_files(files)
