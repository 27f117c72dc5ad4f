"""Search for an INT8 model whose mAP is within `MAX_MAP_DROP` of the trained model's."""

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from yolobatch.errors import UserError
from yolobatch.exporting.measure import ExportValidator, MapMetrics
from yolobatch.exporting.quantization import OPSET, Quantizer
from yolobatch.exporting.sample import ExportDataset
from yolobatch.exporting.source import ExportArtifact, ExportInput
from yolobatch.runtime.console import log

MAX_MAP_DROP = 0.01  # absolute, in mAP50-95
_ERROR_FRACTIONS = (0.5, 0.8, 0.95)  # fraction of the quantization error that each retry removes
_SENSITIVITY_IMAGES = 8

Converter = Callable[[ExportInput, Quantizer, Collection[str]], ExportArtifact]


class QuantizationTrial(NamedTuple):
    artifact: ExportArtifact
    metrics: MapMetrics
    float_layers: list[str]


class Int8Search:
    """Mixed-precision INT8 search. All export formats share one calibration."""

    def __init__(self, export_input: ExportInput, dataset: ExportDataset) -> None:
        if next(dataset.load_calibration_images(1), None) is None:
            raise UserError(
                "--int8 is calibrated on training images, and OUT has none of this model's classes. Run "
                "`yolobatch prepare --data SOURCE` with this --out, then export with --weights."
            )
        self._export_input, self._dataset = export_input, dataset

    def find_best_trial(
        self, title: str, convert: Converter, validator: ExportValidator, reference_metrics: MapMetrics
    ) -> QuantizationTrial:
        """Return the first trial within `MAX_MAP_DROP` of `reference_metrics`, or else the one with the highest mAP.

        Each retry keeps more layers in float.
        """

        def run_trial(float_layers: list[str]) -> QuantizationTrial:
            artifact = convert(self._export_input, self._quantizer, float_layers)
            return QuantizationTrial(artifact, validator.evaluate_map(artifact), float_layers)

        best_trial = last_trial = run_trial([])
        for error_fraction in _ERROR_FRACTIONS:
            if (
                map_drop := compute_map_drop(last_trial.metrics, reference_metrics)
            ) is None or map_drop <= MAX_MAP_DROP:
                break
            if (layers := self._select_sensitive_layers(error_fraction)) != last_trial.float_layers:
                log.info(f"{title} loses {map_drop:.3f} mAP50-95. Trying again with {len(layers)} layers in float.")
                last_trial = run_trial(layers)
                best_trial = max(best_trial, last_trial, key=lambda trial: trial.metrics.map50_95 or 0)
        return best_trial

    @functools.cached_property
    def _quantizer(self) -> Quantizer:
        graph = self._export_input.trace_onnx(OPSET, dynamic=True)
        return Quantizer(
            graph,
            self._export_input.find_graph_layout(graph).outputs,
            self._dataset.load_calibration_images(),
            self._export_input.cores,
        )

    @functools.cached_property
    def _layer_errors(self) -> dict[str, float]:
        return self._quantizer.measure_layer_errors(list(self._dataset.load_calibration_images(_SENSITIVITY_IMAGES)))

    def _select_sensitive_layers(self, error_fraction: float) -> list[str]:
        """Return the fewest layers that account for `error_fraction` of the error. At least one layer stays INT8."""
        ranked_layers = sorted(self._layer_errors, key=self._layer_errors.__getitem__, reverse=True)
        cumulative_errors = np.cumsum([self._layer_errors[layer] for layer in ranked_layers])
        return ranked_layers[
            : min(
                len(ranked_layers) - 1, int(cumulative_errors.searchsorted(error_fraction * cumulative_errors[-1])) + 1
            )
        ]


def compute_map_drop(metrics: MapMetrics, reference_metrics: MapMetrics) -> float | None:
    return (
        None
        if metrics.map50_95 is None or reference_metrics.map50_95 is None
        else reference_metrics.map50_95 - metrics.map50_95
    )
