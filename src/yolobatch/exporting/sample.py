"""The images for the parity check, INT8 calibration, evaluation and latency measurement of exports."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from yolobatch.data.store.catalog import Dataset
from yolobatch.data.store.manifest import ImageRecord
from yolobatch.data.store.tiles import sample_tile_pixels
from yolobatch.evaluation.selection import exclude_training_images, find_training_hashes, has_boxes
from yolobatch.imaging.decoding import estimate_decoding_bytes
from yolobatch.imaging.input_images import EncodedImage, compute_padded_shape, letterbox_image
from yolobatch.models.class_names import match_classes
from yolobatch.models.vendor import ASSETS
from yolobatch.models.weights.files import Weights
from yolobatch.runtime.thread_memory_budget import MemoryBudget

MAX_EVALUATION_IMAGES, _MAX_EVALUATION_PIXELS = 1000, 500 * 640**2  # pixels are counted at the network's input
MAX_SINGLE_PASS_PX = 3072  # side of the largest image that is processed in one forward pass
_PARITY_IMAGES, _CALIBRATION_IMAGES = 4, 128


class ExportDataset:
    """Samples of `dataset` for validating and calibrating exports.

    It has no image records if `dataset` is None, has none of the model's classes, or has a different tone map.
    """

    def __init__(self, weights: Weights, dataset: Dataset | None, stride: int) -> None:
        assert weights.img_size
        self._weights, self._img_size, self._dataset, self._stride = weights, weights.img_size, dataset, stride
        self._budget = MemoryBudget(None)
        self.classes: list[str] = []  # the dataset's class names
        self.evaluation_records: list[ImageRecord] = []
        self.val_count = 0
        self._training_records: list[ImageRecord] = []
        if dataset:
            manifest = dataset.load_manifest(single_cls=weights.classes == ["item"])
            if match_classes(weights.classes, manifest.classes) and manifest.matches_tone_map(weights.tone_map):
                val_records = exclude_training_images(
                    manifest.select_split("val"),
                    manifest,
                    dataset.read_groups(),
                    find_training_hashes(weights, dataset, "val"),
                )
                self.classes, self.val_count, self._training_records = (
                    manifest.classes,
                    len(val_records),
                    manifest.select_split("train"),
                )
                selected_records = list(self._limit_to_budget(val_records))
                self.evaluation_records = selected_records if has_boxes(selected_records) else []

    @property
    def fits_single_pass(self) -> bool:
        return not self._weights.tiling or all(
            self._count_pixels(record) <= MAX_SINGLE_PASS_PX**2 for record in self.evaluation_records
        )

    @contextmanager
    def open_image(self, record: ImageRecord) -> Iterator[EncodedImage]:
        """Yield the image of `record`, reserving memory for its full-size pixels until the context exits."""
        assert self._dataset
        with self._budget.reserve(estimate_decoding_bytes(data := self._dataset.read_image(record))):
            yield EncodedImage(data, self._weights.tone_map)

    def load_parity_images(self) -> list[np.ndarray]:
        """Return images of at most `img_size` by `img_size` pixels. For a tiled model, they are training tiles."""
        if self._weights.tiling and (tiles := list(self._load_training_images(_PARITY_IMAGES))):
            return tiles
        return [image.decode_scaled(self._img_size).pixels for image in self._load_example_images(_PARITY_IMAGES)]

    def load_timing_image(self) -> np.ndarray:
        """Return one image resized to `img_size`. For a tiled model, return it at full size, or a top-left crop."""
        image, tiling = next(self._load_example_images(1)), self._weights.tiling
        if not tiling:
            return image.decode_scaled(self._img_size).pixels
        side = int(MAX_SINGLE_PASS_PX / max(1, tiling.scale))
        return image.decode_full_size()[:side, :side].copy()

    def load_calibration_images(self, count: int = _CALIBRATION_IMAGES) -> Iterator[np.ndarray]:
        """Yield up to `count` letterboxed training images, each uint8 (1, height, width, 3)."""
        for pixels in self._load_training_images(count):
            yield letterbox_image(pixels, *compute_padded_shape(pixels, self._stride))[0][None]

    def _load_training_images(self, count: int) -> Iterator[np.ndarray]:
        if self._weights.tiling and self._dataset and self._training_records:
            yield from sample_tile_pixels(self._dataset, self._weights.tiling, self._img_size, count)
            return
        for record in itertools.islice(self._filter_intact_records(self._training_records), count):
            with self.open_image(record) as image:
                pixels = image.decode_scaled(self._img_size).pixels
            yield pixels

    def _load_example_images(self, count: int) -> Iterator[EncodedImage]:
        """Return up to `count` validation images, or the bundled sample images if there are none."""
        if self._dataset and self.evaluation_records:
            files = map(self._dataset.read_image, self.evaluation_records[:count])
            return (EncodedImage(data, self._weights.tone_map) for data in files)
        return (EncodedImage(file.read_bytes()) for file in sorted(ASSETS.glob("*.jpg"))[:count])

    def _limit_to_budget(self, records: list[ImageRecord]) -> Iterator[ImageRecord]:
        pixel_count = 0
        for record in itertools.islice(self._filter_intact_records(records), MAX_EVALUATION_IMAGES):
            yield record
            if (pixel_count := pixel_count + self._count_pixels(record)) >= _MAX_EVALUATION_PIXELS:
                return

    def _count_pixels(self, record: ImageRecord) -> int:
        tiling = self._weights.tiling
        width, height = (
            tiling.compute_level_size(record.width, record.height) if tiling else (self._img_size, self._img_size)
        )
        return width * height

    def _filter_intact_records(self, records: list[ImageRecord]) -> Iterator[ImageRecord]:
        """Return the `records` whose files are unchanged since `prepare`, in digest (pseudorandom) order."""
        shuffled = sorted(records, key=lambda record: record.digest)
        return (record for record in shuffled if self._dataset and self._dataset.try_read_image(record))
