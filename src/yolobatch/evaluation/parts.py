"""A split's detections in chunks that never divide an image, so that millions can be evaluated in little memory."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from yolobatch.structures.tables import DetectionTable

CHUNK_ROWS = 200_000


def split_into_chunks(detections: DetectionTable) -> Iterable[DetectionTable]:
    """Split in-memory `detections` into chunks. Like `OnDiskChunks`, the result can be iterated repeatedly."""
    return [detections] if len(detections) <= CHUNK_ROWS else _InMemoryChunks(detections)


class _InMemoryChunks:
    def __init__(self, detections: DetectionTable) -> None:
        self._detections = detections
        self._order = np.argsort(detections.image_id, kind="stable")
        image_ids = detections.image_id[self._order]
        self._boundaries = np.searchsorted(image_ids, image_ids[CHUNK_ROWS::CHUNK_ROWS])

    def __iter__(self) -> Iterator[DetectionTable]:
        return (self._detections[indices] for indices in np.split(self._order, self._boundaries))


class OnDiskChunks:
    """Accumulates detections image by image, and stores them as chunks in a temporary directory."""

    def __init__(self, by_image: Iterable[DetectionTable], directory: Path) -> None:
        self._directory = Path(tempfile.mkdtemp(dir=directory))
        self._files: list[Path] = []
        self._pending: list[DetectionTable] = []
        self.row_count = self._saved_row_count = 0
        for detections in by_image:
            self.append(detections)

    def append(self, detections: DetectionTable) -> None:
        """Add all the detections of one image."""
        self._pending.append(detections)
        self.row_count += len(detections)
        if self.row_count - self._saved_row_count >= CHUNK_ROWS:
            self._flush()

    def _flush(self) -> None:
        self._files.append(self._directory / f"{len(self._files)}.npy")
        np.save(self._files[-1], DetectionTable.concatenate(self._pending).rows)
        self._pending, self._saved_row_count = [], self.row_count

    def __iter__(self) -> Iterator[DetectionTable]:
        if self._pending or not self._files:
            self._flush()
        return (DetectionTable(np.load(file)) for file in self._files)
