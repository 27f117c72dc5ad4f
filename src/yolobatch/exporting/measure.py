"""Parity check, mAP evaluation and latency measurement of an export in its own runtime."""

import statistics
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch

from yolobatch.config.options import DEFAULT_CONF
from yolobatch.errors import UserError
from yolobatch.evaluation.coco import CocoEvaluator
from yolobatch.evaluation.detections import map_class_ids
from yolobatch.exporting.sample import ExportDataset
from yolobatch.exporting.source import ExportArtifact, ExportInput
from yolobatch.imaging.input_images import InputImage, compute_padded_shape, letterbox_image
from yolobatch.inference.backends.onnx_network import to_nchw
from yolobatch.inference.backends.torch_backend import TorchBackend
from yolobatch.inference.decoding import rank_decoded_rows
from yolobatch.inference.limits import compute_max_detections
from yolobatch.inference.nms import Candidates
from yolobatch.inference.predictor import Predictor
from yolobatch.inference.thresholds import Thresholds, build_eval_thresholds
from yolobatch.structures.tables import DetectionTable
from yolobatch.structures.tensor_views import unpack_decoded_rows

_MAX_ERROR_PX, _MAX_SCORE_ERROR = 0.25, 2e-3
_TIMED_CALLS, _TIMED_SECONDS = 15, 1.0


class MapMetrics(NamedTuple):
    map50: float | None = None
    map50_95: float | None = None


class ExportValidator:
    """Validates and benchmarks all exports of one model on the same images."""

    def __init__(self, export_input: ExportInput, dataset: ExportDataset) -> None:
        self._export_input, self._dataset, self._image_size = export_input, dataset, export_input.options.img_size
        self._parity_images, self._timing_image = dataset.load_parity_images(), dataset.load_timing_image()
        self._thresholds = build_eval_thresholds(
            export_input.weights.max_det or compute_max_detections(dataset.evaluation_records)
        )

    def build_reference(self) -> ExportArtifact:
        """Return the float32 PyTorch model on the CPU, as the baseline for the exports."""
        backend = TorchBackend(self._export_input.detector, torch.device("cpu"), torch.float32)
        return ExportArtifact({}, self._run_reference, needs_square_input=False, backend=backend)

    def check_parity(self, title: str, artifact: ExportArtifact) -> None:
        """Raise `UserError` if the outputs of `artifact` differ from the trained model's by more than the tolerance."""
        stride = self._export_input.detector.stride
        for pixels in self._parity_images:
            height, width = compute_padded_shape(pixels, stride)
            if height == width:  # a non-square input exposes swapped axes
                width += stride
            shape = (self._image_size, self._image_size) if artifact.needs_square_input else (height, width)
            nchw_images = to_nchw(letterbox_image(pixels, *shape)[0][None])
            expected, actual = self._run_reference(nchw_images), artifact.run(nchw_images)
            error = np.abs(actual - expected) if actual.shape == expected.shape else np.full_like(expected, np.inf)
            errors = unpack_decoded_rows(error)
            box_error = errors.cxcywh.max()
            score_error = np.maximum(errors.objectness, errors.class_probabilities).max()
            if not (box_error <= _MAX_ERROR_PX and score_error <= _MAX_SCORE_ERROR):
                raise UserError(
                    f"The {title} model differs from the trained one by {box_error:.3g} px and {score_error:.3g} in "
                    "score, so it was not written. The weights are intact; try other versions of its converter and "
                    "runtime."
                )

    def evaluate_map(self, artifact: ExportArtifact) -> MapMetrics:
        records = self._dataset.evaluation_records
        if not records or (artifact.detect and not self._dataset.fits_single_pass):
            return MapMetrics()
        predictor, classes = self._create_predictor(artifact), self._dataset.classes
        class_ids = map_class_ids(self._export_input.weights, classes, single_cls=False)

        def detect_image(image_index: int) -> DetectionTable:
            with self._dataset.open_image(records[image_index]) as image:
                if artifact.detect:
                    detections = artifact.detect(image.decode_full_size(), self._thresholds)
                else:
                    scaled = image.decode_scaled(predictor.compute_max_side(image.width, image.height))
                    (detections,) = predictor([scaled], self._thresholds)
            return detections.to_table(image_index + 1).map_classes(class_ids)

        image_tables = predictor.backend.map_batches(detect_image, range(len(records)), self._export_input.cores)
        summary = CocoEvaluator(records, classes)(DetectionTable.concatenate(image_tables))
        return MapMetrics(summary["map50"], summary["map50_95"])

    def measure_latency_ms(self, artifact: ExportArtifact) -> float:
        """Return the median latency from one decoded image to its final detections, using all cores."""
        predictor, thresholds = (
            self._create_predictor(artifact),
            self._thresholds._replace(confidence=DEFAULT_CONF, multi_label=False),
        )
        detect = artifact.detect or (
            lambda pixels, thresholds: predictor([InputImage.from_pixels(pixels)], thresholds)[0]
        )
        detect(self._timing_image, thresholds)  # warm-up: the first call compiles
        durations: list[float] = []
        while len(durations) < _TIMED_CALLS and sum(durations) < _TIMED_SECONDS:
            start_time = perf_counter()
            detect(self._timing_image, thresholds)
            durations.append(perf_counter() - start_time)
        return round(1000 * statistics.median(durations), 2)

    def _create_predictor(self, artifact: ExportArtifact) -> Predictor:
        backend = artifact.backend or _ArtifactBackend(artifact, self._export_input)
        return Predictor.from_weights(self._export_input.weights, backend, self._image_size, self._export_input.cores)

    @torch.no_grad()
    def _run_reference(self, nchw_images: np.ndarray) -> np.ndarray:
        detector = self._export_input.detector
        return detector.head.decode(detector(torch.from_numpy(nchw_images)))[0].numpy()


class _ArtifactBackend:
    """Backend for a format that `predict` cannot load. The runtime parallelizes each image across the cores."""

    def __init__(self, artifact: ExportArtifact, export_input: ExportInput) -> None:
        self.classes, self.stride, self._run = export_input.weights.classes, export_input.detector.stride, artifact.run
        self.fixed_shape = (
            (export_input.options.img_size, export_input.options.img_size) if artifact.needs_square_input else None
        )

    def get_batch_size(self, img_size: int) -> int:
        return 1

    def compute_candidates(self, images: np.ndarray, thresholds: Thresholds) -> list[Candidates]:
        return [rank_decoded_rows(self._run(to_nchw(image[None])), thresholds) for image in images]

    def map_batches[T, R](self, function: Callable[[T], R], batches: Iterable[T], cores: int) -> Iterator[R]:
        return map(function, batches)
