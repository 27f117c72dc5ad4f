"""A size-limited cache of decoded images, shared by the ranks of a node."""

import mmap
import os
import tempfile
from collections.abc import Callable
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any, Self

import numpy as np

from yolobatch.data.store.pack import CachedImages
from yolobatch.imaging.decoding import compute_scaled_size
from yolobatch.runtime.processes import create_memory_file


class SharedMemory:
    """An anonymous sparse file that child processes inherit. It is freed when its last user closes it.

    It is created in `directory` or, by default, in memory, where unlike /dev/shm only the job's memory limit applies.
    """

    def __init__(self, size_bytes: int, directory: Path | None = None) -> None:
        self.size_bytes = size_bytes
        if directory:
            with tempfile.TemporaryFile(dir=directory) as file:
                self._descriptor = os.dup(file.fileno())
        else:
            self._descriptor = create_memory_file("yolobatch-images")
        os.ftruncate(self._descriptor, size_bytes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def __getstate__(self) -> tuple[int, Any]:
        return self.size_bytes, DupFd(self._descriptor)

    def __setstate__(self, state: tuple[int, Any]) -> None:
        self.size_bytes, self._descriptor = state[0], state[1].detach()

    def map_array(self) -> np.ndarray:
        return np.frombuffer(mmap.mmap(self._descriptor, self.size_bytes) if self.size_bytes else b"", np.uint8)


class PixelCache:
    """Caches the first images that fit. Every epoch reads all images, so eviction would not raise the hit rate.

    `buffer` must be zero-filled. Ranks share it without a lock: concurrent decodes of one image write identical pixels.
    """

    def __init__(self, sizes: np.ndarray, decode: Callable[[int], np.ndarray], buffer: np.ndarray) -> None:
        """`sizes` (n, 2) holds the width and height of each image."""
        self.sizes, self._decode = sizes, decode
        self._starts = np.concatenate([[0], np.cumsum(sizes.prod(1) * 3)])
        capacity = int(np.searchsorted(self._starts + np.arange(len(self._starts)), len(buffer), side="right")) - 1
        self.size_bytes = int(self._starts[capacity]) + capacity
        self._filled, self._store = buffer[:capacity], buffer[capacity : self.size_bytes]

    def read_pixels(self, index: int) -> np.ndarray:
        if index >= len(self._filled):
            return self._decode(index)
        width, height = self.sizes[index]
        cached = self._store[self._starts[index] : self._starts[index + 1]].reshape(height, width, 3)
        if not self._filled[index]:
            cached[:] = self._decode(index)
            self._filled[index] = True
        return cached


class ImageCache(PixelCache):
    """A cache of whole images, scaled to the training size."""

    def __init__(self, images: CachedImages, buffer: np.ndarray) -> None:
        self.image_records = images.image_records
        sizes = [compute_scaled_size(record.width, record.height, images.img_size) for record in self.image_records]
        super().__init__(np.array(sizes, np.int64).reshape(-1, 2), images.read_pixels, buffer)
