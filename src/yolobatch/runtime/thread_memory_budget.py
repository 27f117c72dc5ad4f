"""A memory budget that keeps the full-resolution images held by threads within a fraction of the job's memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from yolobatch.runtime.resource_limits import get_usable_memory_bytes

_MEMORY_FRACTION, _MAX_BYTES = 0.25, 768 << 20


class MemoryBudget:
    def __init__(self, limit_mb: int | None) -> None:
        self.total_bytes = max(1, min(_MAX_BYTES, int(get_usable_memory_bytes(limit_mb) * _MEMORY_FRACTION)))
        self._free_bytes = self.total_bytes
        self._condition = threading.Condition()

    @contextmanager
    def reserve(self, size_bytes: int) -> Iterator[None]:
        """Block until `size_bytes` are free, and reserve them. A request above the total budget runs exclusively."""
        size_bytes = min(size_bytes, self.total_bytes)
        with self._condition:
            self._condition.wait_for(lambda: self._free_bytes >= size_bytes)
            self._free_bytes -= size_bytes
        try:
            yield
        finally:
            with self._condition:
                self._free_bytes += size_bytes
                self._condition.notify_all()
