"""Inference from images to detections, on any backend."""

import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, Self

import numpy as np

from yolobatch.data.store.tiling import Tiling, build_pyramid
from yolobatch.imaging.input_images import InputImage, compute_padded_shape, letterbox_image
from yolobatch.inference.nms import Candidates, ImageSize, apply_nms
from yolobatch.inference.thresholds import Thresholds
from yolobatch.inference.tiled_inference import (
    InferenceTile,
    TileDetections,
    generate_tiles,
    merge_tile_detections,
    select_tile_detections,
)
from yolobatch.models.weights.files import Weights
from yolobatch.runtime.resource_limits import get_usable_memory_bytes
from yolobatch.structures.detections import Detections

MAX_THREADS = 8  # more threads would contend for the GIL
_MAX_TILE_PX, _MAX_TILE_BYTES = 3072, 1 << 30
_BYTES_PER_PIXEL_AND_WIDTH = 400  # peak float32 memory per input pixel, per unit of `width_multiple`
_MAX_DET_REFERENCE_PIXELS = 3072**2  # the image area to which the weights' `max_det` is assumed to apply


class Backend(Protocol):
    """A network in some runtime. Several threads may call it concurrently."""

    classes: list[str]
    stride: int  # an input's height and width are multiples of this
    fixed_shape: tuple[int, int] | None  # the required input height and width, or None if the shape is dynamic

    def get_batch_size(self, img_size: int) -> int: ...

    def compute_candidates(self, images: np.ndarray, thresholds: Thresholds) -> list[Candidates]:
        """Return the top boxes above `thresholds.confidence` for each of uint8 `images` (batch, height, width, 3).

        A box occurs once for each class, with the same coordinates. A backend may apply class-wise NMS only if
        `thresholds.multi_label`, since the host otherwise selects each box's best class first.
        """

    def map_batches[T, R](self, function: Callable[[T], R], batches: Iterable[T], cores: int) -> Iterator[R]:
        """Apply `function` to `batches` on threads configured for this runtime, and yield the results in order."""


class Predictor:
    """Runs a backend on images downscaled to `img_size` or, with a `tiling`, on tiles shared among `cores` threads."""

    def __init__(
        self, backend: Backend, img_size: int, tiling: Tiling | None = None, tile_px: int = 0, cores: int = 1
    ) -> None:
        self.backend, self.img_size, self.tiling = backend, img_size, tiling
        self.batch_size = 1 if tiling else backend.get_batch_size(img_size)
        self._tile_shape, self._cores = backend.fixed_shape or (tile_px, tile_px), cores
        self._semaphore = threading.Semaphore(min(cores, MAX_THREADS))  # several images may be in flight

    @classmethod
    def from_weights(
        cls, weights: Weights, backend: Backend, img_size: int, cores: int, memory_mb: int | None = None
    ) -> Self:
        """Create a predictor with the weights' tiling, and the largest tiles that fit in a quarter of usable memory."""
        available_bytes = min(_MAX_TILE_BYTES, get_usable_memory_bytes(memory_mb) / 4 / min(cores, MAX_THREADS))
        tile_px = math.sqrt(available_bytes / (_BYTES_PER_PIXEL_AND_WIDTH * weights.spec.width_multiple))
        tile_px = max(min(tile_px, _MAX_TILE_PX), 2 * weights.tiling.window if weights.tiling else 0)
        return cls(backend, img_size, weights.tiling, int(tile_px // backend.stride) * backend.stride, cores)

    def compute_max_side(self, width: int, height: int) -> int:
        """Return the length to which the longer side of a `width` x `height` image is scaled."""
        return self.tiling.compute_max_side(width, height) if self.tiling else self.img_size

    def __call__(self, images: Sequence[InputImage], thresholds: Thresholds) -> list[Detections]:
        """Return each image's detections. Padding depends only on the image's size, so not on the rest of the batch."""
        return [detections for (detections,) in self.detect_variants(images, thresholds, [thresholds.multi_label])]

    def detect_variants(
        self, images: Sequence[InputImage], thresholds: Thresholds, multi_label_values: Sequence[bool]
    ) -> list[list[Detections]]:
        """Return each image's detections for each value of `thresholds.multi_label`, from one forward pass."""
        scaled = [image.scale_to(self.compute_max_side(image.width, image.height)) for image in images]
        thresholds = thresholds._replace(multi_label=all(multi_label_values))
        if self.tiling:
            results = [
                self._detect_tiled(image.pixels, self.tiling, thresholds, multi_label_values) for image in scaled
            ]
        else:
            by_image = self._compute_candidates([image.pixels for image in scaled], thresholds, centred=True)
            variants = [thresholds._replace(multi_label=value) for value in multi_label_values]
            results = [
                [apply_nms(candidates, variant, _get_size(image.pixels)) for variant in variants]
                for candidates, image in zip(by_image, scaled, strict=True)
            ]
        return [
            [self._build_detections(kept, is_truncated, image) for kept, is_truncated in by_variant]
            for by_variant, image in zip(results, scaled, strict=True)
        ]

    def _detect_tiled(
        self, pixels: np.ndarray, tiling: Tiling, thresholds: Thresholds, multi_label_values: Sequence[bool]
    ) -> list[tuple[Candidates, bool]]:
        if thresholds.scale_max_det:
            thresholds = thresholds._replace(
                max_det=thresholds.max_det * math.ceil(pixels[..., 0].size / _MAX_DET_REFERENCE_PIXELS)
            )
        variants = [thresholds._replace(multi_label=value) for value in multi_label_values]
        levels = build_pyramid(pixels, tiling.levels)
        inference_tiles = list(
            generate_tiles([level.shape for level in levels], tiling, self._tile_shape, self.backend.stride)
        )

        def detect_batch(batch: Sequence[InferenceTile]) -> list[list[TileDetections]]:
            crops = [levels[level][y0:y1, x0:x1] for level, (x0, y0, x1, y1), _ in batch]
            with self._semaphore:
                return [
                    [select_tile_detections(candidates, tile, tiling, variant) for variant in variants]
                    for candidates, tile in zip(
                        self._compute_candidates(crops, thresholds, centred=False), batch, strict=True
                    )
                ]

        batches = itertools.batched(inference_tiles, self.backend.get_batch_size(max(self._tile_shape)))
        is_single_tile = len(inference_tiles) == tiling.levels
        by_batch = (
            map(detect_batch, batches)
            if is_single_tile
            else self.backend.map_batches(detect_batch, batches, self._cores)
        )
        by_variant = zip(*itertools.chain.from_iterable(by_batch), strict=True)
        return [
            merge_tile_detections(tile_detections, variant, _get_size(pixels))
            for tile_detections, variant in zip(by_variant, variants, strict=True)
        ]

    def _compute_candidates(self, images: list[np.ndarray], thresholds: Thresholds, centred: bool) -> list[Candidates]:
        """Return each image's candidates, in its pixel coordinates.

        Tiles are not `centred` in their padding, so that they share one grid.
        """
        indices_by_shape, candidates_by_index = defaultdict(list), {}
        for index, pixels in enumerate(images):
            indices_by_shape[self.backend.fixed_shape or compute_padded_shape(pixels, self.backend.stride)].append(
                index
            )
        for shape, indices in indices_by_shape.items():
            padded, origins = zip(*(letterbox_image(images[index], *shape, centred) for index in indices), strict=True)
            batch_candidates = self.backend.compute_candidates(np.stack(padded), thresholds)
            for index, origin, candidates in zip(indices, origins, batch_candidates, strict=True):
                candidates_by_index[index] = candidates._replace(boxes=candidates.boxes - origin * 2)
        return [candidates_by_index[index] for index in range(len(images))]

    def _build_detections(self, kept: Candidates, is_truncated: bool, image: InputImage) -> Detections:
        size = image.width, image.height
        xyxy = (kept.boxes.reshape(-1, 2, 2) * size / _get_size(image.pixels)).clip(0, size)
        names = [self.backend.classes[class_id] for class_id in kept.class_ids.tolist()]
        return Detections(xyxy.reshape(-1, 4), kept.scores, kept.class_ids, names, is_truncated)


def _get_size(pixels: np.ndarray) -> ImageSize:
    return pixels.shape[1], pixels.shape[0]
