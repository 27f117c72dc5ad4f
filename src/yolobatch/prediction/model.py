"""The Python API for inference with a trained model."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import overload

import numpy as np
from PIL import Image

from yolobatch.config.options import DEFAULT_CONF, DEFAULT_IOU, DetectionOptions, DeviceResources, TileOptions
from yolobatch.config.yaml_file import validate_model
from yolobatch.data.store.tiling import resolve_inference_tiling
from yolobatch.errors import UserError
from yolobatch.imaging.input_images import ImageLike, read_input_image
from yolobatch.inference.backends.selection import get_backend_device, load_backend
from yolobatch.inference.predictor import Predictor
from yolobatch.inference.thresholds import resolve_thresholds
from yolobatch.models.weights.files import Weights, parse_weights, read_weights_file, resolve_weights_file
from yolobatch.runtime.console import log
from yolobatch.runtime.resource_limits import count_usable_cores
from yolobatch.runtime.thread_memory_budget import MemoryBudget
from yolobatch.storage import Location
from yolobatch.structures.detections import Detections

Confidence = float | Mapping[str, float] | str | os.PathLike[str]


class Model:
    def __init__(self, weights: Weights, device: str, img_size: int, precision: str) -> None:
        backend = load_backend(weights, device, precision)
        self.classes, self.img_size, self.device = weights.classes, img_size, get_backend_device(backend)
        self._predictor = Predictor.from_weights(weights, backend, img_size, count_usable_cores(None))
        self._max_det, self._budget = weights.max_det, MemoryBudget(None)
        self._tone_map = weights.tone_map

    @overload
    def __call__(
        self,
        images: ImageLike,
        conf: Confidence = ...,
        iou: float = ...,
        max_det: int | None = ...,
        multi_label: bool = ...,
    ) -> Detections: ...

    @overload
    def __call__(
        self,
        images: list[ImageLike],
        conf: Confidence = ...,
        iou: float = ...,
        max_det: int | None = ...,
        multi_label: bool = ...,
    ) -> list[Detections]: ...

    def __call__(
        self,
        images: ImageLike | list[ImageLike],
        conf: Confidence = DEFAULT_CONF,
        iou: float = DEFAULT_IOU,
        max_det: int | None = None,
        multi_label: bool = False,
    ) -> Detections | list[Detections]:
        """Detect objects in a path, URL, encoded bytes, PIL image or uint8 RGB array, or in each of a list of them.

        `conf` is one threshold, a mapping from class name to threshold, or the path of a metrics.json with thresholds.
        With `multi_label`, a box is reported under every class whose score exceeds `conf`.
        """
        options = validate_model(
            DetectionOptions, {"conf": conf, "iou": iou, "max_det": max_det, "multi_label": multi_label}
        )
        predictor, thresholds = self._predictor, resolve_thresholds(options, self.classes, self._max_det)

        def detect_batch(batch: Sequence[ImageLike]) -> list[Detections]:
            input_images = [
                read_input_image(image, predictor.compute_max_side, self._budget, self._tone_map) for image in batch
            ]
            results = predictor(input_images, thresholds)
            if max_det is None and any(detections.capped for detections in results):
                log.warning(f"Detections below {DEFAULT_CONF} exceed the cap of {thresholds.max_det}. Raise max_det.")
            return results

        if isinstance(images, str | os.PathLike | bytes | np.ndarray | Image.Image):
            return detect_batch([images])[0]
        batches = list(itertools.batched(images, predictor.batch_size))
        # Large images are processed one at a time; their tiles are distributed over the cores.
        results = (
            map(detect_batch, batches)
            if predictor.tiling
            else predictor.backend.map_batches(detect_batch, batches, count_usable_cores(None))
        )
        return [result for batch in results for result in batch]


class _LoadOptions(TileOptions, DeviceResources):
    pass


def load(
    weights: str | os.PathLike[str],
    device: str = "auto",
    img_size: int | None = None,
    precision: str = "auto",
    tile: str = "auto",
    tile_scale: float | None = None,
) -> Model:
    """Load a model from a weights file, an export, or the best weights of a run directory.

    `img_size` defaults to the size that is stored with the model.
    """
    file = resolve_weights_file(Location.from_url(os.fspath(weights)))
    if not file.exists():
        raise UserError(f"There is no file {file}. Give a weights file, an export, or a directory OUT/runs/NAME.")
    loaded = parse_weights(read_weights_file(file), str(file))
    user_options = {"device": str(device), "img_size": img_size or loaded.img_size or 640, "precision": precision}
    options = validate_model(_LoadOptions, user_options | {"tile": tile, "tile_scale": tile_scale})
    loaded.tiling = resolve_inference_tiling(loaded.tiling, loaded.img_size, options)
    return Model(loaded, options.device, options.img_size, options.precision)
