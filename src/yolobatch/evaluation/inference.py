"""Inference on a dataset's images, for evaluation."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from yolobatch.config.options import DeviceResources
from yolobatch.data.store.catalog import Dataset
from yolobatch.data.store.manifest import ImageRecord
from yolobatch.data.store.pack import CachedImages
from yolobatch.data.store.staging import stage_cache_shards
from yolobatch.imaging.decoding import decode_rgb, estimate_decoding_bytes
from yolobatch.imaging.input_images import InputImage
from yolobatch.inference.backends.selection import load_tuned_backend
from yolobatch.inference.predictor import Predictor
from yolobatch.inference.thresholds import Thresholds
from yolobatch.models.weights.files import Weights
from yolobatch.runtime.resource_limits import count_usable_cores
from yolobatch.runtime.thread_memory_budget import MemoryBudget
from yolobatch.structures.tables import DetectionTable

_MULTI_LABEL_VALUES = (True, False)


def detect_dataset(
    weights: Weights,
    dataset: Dataset,
    records: list[ImageRecord],
    img_size: int,
    resources: DeviceResources,
    on_cluster: bool,
    temporary_directory: Path,
    thresholds: Thresholds,
) -> Iterator[list[DetectionTable]]:
    """Yield two tables per image: the multi-label detections, and those that `predict` would return.

    Class ids are the model's. The dataset's image cache must have been built at `img_size`.
    """
    backend = load_tuned_backend(weights, resources.device, resources.precision, resources.gpus)
    cores, budget = count_usable_cores(resources.cores), MemoryBudget(resources.memory_mb)
    predictor = Predictor.from_weights(weights, backend, img_size, cores, resources.memory_mb)
    if weights.tiling:
        return _detect_tiled_images(predictor, thresholds, dataset, records, budget, cores)
    cached_images = CachedImages(
        records, stage_cache_shards(dataset, img_size, temporary_directory, on_cluster), img_size
    )

    def read_pixels(index: int) -> np.ndarray:
        """Return an image's pixels as `predict` would see them.

        Downscaled training images are cached as JPEG, which is lossy, so they are decoded from the original.
        """
        record = records[index]
        if (
            record.split == "train"
            and max(record.width, record.height) > img_size
            and (data := dataset.try_read_image(record))
        ):
            with budget.reserve(estimate_decoding_bytes(data)):
                return decode_rgb(data, img_size)
        return cached_images.read_pixels(index)

    batches = group_by_aspect_ratio(records, predictor.batch_size)
    return _detect_batches(predictor, thresholds, _MULTI_LABEL_VALUES, records, read_pixels, batches, cores)


def _detect_tiled_images(
    predictor: Predictor,
    thresholds: Thresholds,
    dataset: Dataset,
    records: list[ImageRecord],
    budget: MemoryBudget,
    cores: int,
) -> Iterator[list[DetectionTable]]:
    """Yield the detections of a tiled model, reading the original image files instead of the cache."""

    def detect_image(index: int) -> list[DetectionTable]:
        record = records[index]
        with budget.reserve(estimate_decoding_bytes(data := dataset.read_image(record))):
            pixels = decode_rgb(data, predictor.compute_max_side(record.width, record.height))
            image = InputImage(pixels, record.width, record.height)
            (variants,) = predictor.detect_variants([image], thresholds, _MULTI_LABEL_VALUES)
            return [detections.to_table(index + 1) for detections in variants]

    return predictor.backend.map_batches(detect_image, range(len(records)), cores)


def group_by_aspect_ratio(records: list[ImageRecord], batch_size: int) -> list[Sequence[int]]:
    """Return batches of indices into `records`, sorted by aspect ratio."""
    indices = sorted(range(len(records)), key=lambda index: records[index].width / records[index].height)
    return list(itertools.batched(indices, batch_size))


def detect_images(
    predictor: Predictor,
    thresholds: Thresholds,
    records: list[ImageRecord],
    read_pixels: Callable[[int], np.ndarray],
    batches: list[Sequence[int]],
    cores: int,
) -> Iterator[DetectionTable]:
    """Yield the detections of each image. An image id is the image's index in `records` plus 1."""
    by_image = _detect_batches(predictor, thresholds, [thresholds.multi_label], records, read_pixels, batches, cores)
    return (detections for (detections,) in by_image)


def _detect_batches(
    predictor: Predictor,
    thresholds: Thresholds,
    multi_label_values: Sequence[bool],
    records: list[ImageRecord],
    read_pixels: Callable[[int], np.ndarray],
    batches: list[Sequence[int]],
    cores: int,
) -> Iterator[list[DetectionTable]]:
    def detect_batch(indices: Sequence[int]) -> list[list[DetectionTable]]:
        images = [InputImage(read_pixels(index), records[index].width, records[index].height) for index in indices]
        by_image = zip(indices, predictor.detect_variants(images, thresholds, multi_label_values), strict=True)
        return [[detections.to_table(index + 1) for detections in variants] for index, variants in by_image]

    return itertools.chain.from_iterable(predictor.backend.map_batches(detect_batch, batches, cores))
