"""A memory budget that keeps the large images decoded concurrently by worker processes within the job's limit."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from yolobatch.runtime.processes import create_memory_file
from yolobatch.runtime.resource_limits import get_usable_memory_bytes

_MEMORY_FRACTION = 0.6
_NEGLIGIBLE_BYTES = 64 << 20

# Each byte of this empty file represents a byte of memory, and a process locks as many as it needs. The workers that
# are forked after this import share it, and the kernel releases the locks of one that is killed.
_LOCK_FILE = create_memory_file("yolobatch-memory")


class SharedMemoryBudget:
    """A budget shared among worker processes. Only one thread per worker may use it."""

    def __init__(self, limit_mb: int | None) -> None:
        self._limit_mb, self._is_held = limit_mb, False

    @contextmanager
    def reserve_bytes(self, size_bytes: int) -> Iterator[None]:
        """Block until `size_bytes` are free, and reserve them. A request above the total budget runs exclusively."""
        if self._is_held or size_bytes < _NEGLIGIBLE_BYTES:
            yield
            return
        total_bytes = int(get_usable_memory_bytes(self._limit_mb) * _MEMORY_FRACTION)
        for start in range(0, total_bytes - size_bytes + 1, _NEGLIGIBLE_BYTES):
            with suppress(BlockingIOError):
                fcntl.lockf(_LOCK_FILE, fcntl.LOCK_EX | fcntl.LOCK_NB, size_bytes, start)
                break
        else:
            fcntl.lockf(_LOCK_FILE, fcntl.LOCK_EX, size_bytes)
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
            fcntl.lockf(_LOCK_FILE, fcntl.LOCK_UN)
