"""The export step. Each format is converted, checked against the torch model and measured before it is written."""

import pkgutil
import warnings

import torch

from yolobatch.config.export_formats import INT8_FORMATS, ULTRALYTICS_FORMAT, ExportFormat, select_export_formats
from yolobatch.config.options import ExportOptions
from yolobatch.data.store.catalog import Dataset
from yolobatch.errors import UserError
from yolobatch.evaluation.export_summary import (
    SUMMARY_PATH,
    ExportedFile,
    ExportSummary,
    ReferenceMetrics,
    read_export_summary,
)
from yolobatch.exporting.int8 import MAX_MAP_DROP, Int8Search, compute_map_drop
from yolobatch.exporting.measure import ExportValidator, MapMetrics
from yolobatch.exporting.sample import ExportDataset
from yolobatch.exporting.source import ExportArtifact, ExportInput
from yolobatch.models.weights.files import Weights
from yolobatch.runtime.console import log
from yolobatch.storage import compute_digest
from yolobatch.tasks.task import ExportLayout
from yolobatch.workspace.layout import Workspace, write_json


def export(weights: Weights, options: ExportOptions, cores: int, workspace: Workspace, dataset: Dataset | None) -> None:
    if weights.exported:
        raise UserError("--weights is an export already. Give the .safetensors or .pt file that it came from.")
    is_ultralytics_layout = weights.spec.task.export_layout is ExportLayout.ULTRALYTICS
    if options.dynamic and is_ultralytics_layout and set(options.formats) == {"ncnn"}:
        raise UserError("--dynamic has no effect on --formats ncnn: an anchor-free ncnn model has a fixed input size.")
    export_input, formats = ExportInput(weights, options, cores), select_export_formats(options)
    if is_ultralytics_layout:
        formats.append(ULTRALYTICS_FORMAT)
    export_dataset = ExportDataset(export_input.weights, dataset, export_input.detector.stride)
    validator, search = (
        ExportValidator(export_input, export_dataset),
        Int8Search(export_input, export_dataset) if options.int8 else None,
    )
    reference = validator.build_reference()
    reference_metrics = validator.evaluate_map(reference)
    summary = ExportSummary(
        files=[],
        torch=ReferenceMetrics(*reference_metrics, validator.measure_latency_ms(reference)),
        dataset=dataset.id if dataset and export_dataset.evaluation_records else None,
        images=len(export_dataset.evaluation_records),
        val_images=export_dataset.val_count,
        is_sample=0 < len(export_dataset.evaluation_records) < export_dataset.val_count,
        cores=cores,
    )
    _log_reference_metrics(summary)

    digest_file, weights_digest = workspace.run_state / "export/made-from", compute_digest(weights.to_bytes()).encode()
    if not (digest_file.exists() and digest_file.read() == weights_digest):  # remove the exports of other weights
        (workspace.run / "export").remove()
        digest_file.write(weights_digest)
    previous_summary = read_export_summary(workspace.run)
    rewritten_paths = {export_format.path for export_format in formats}
    for file in previous_summary.files if previous_summary and previous_summary.dataset == summary.dataset else []:
        if file.path not in rewritten_paths and (workspace.run / f"export/{file.path}").exists():
            summary.files.append(file)
    for export_format in formats:
        # Tracers emit many warnings. The parity check determines whether the export is correct.
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            artifact, file = _convert_and_measure(export_format, export_input, validator, search, reference_metrics)
        for name, data in artifact.files.items():
            (workspace.run / f"export/{export_format.path}/{name}".removesuffix("/")).write(data)
        summary.files.append(file)
        write_json(workspace.run / SUMMARY_PATH, summary)
        _log_exported_file(file)


def _convert_and_measure(
    export_format: ExportFormat,
    export_input: ExportInput,
    validator: ExportValidator,
    search: Int8Search | None,
    reference_metrics: MapMetrics,
) -> tuple[ExportArtifact, ExportedFile]:
    convert, title = pkgutil.resolve_name(f"yolobatch.exporting.{export_format.converter}"), export_format.title
    if search and export_format in INT8_FORMATS.values():
        artifact, metrics, float_layers = search.find_best_trial(title, convert, validator, reference_metrics)
    else:
        validator.check_parity(title, artifact := convert(export_input))
        metrics, float_layers = validator.evaluate_map(artifact), None
    map_drop, warning = compute_map_drop(metrics, reference_metrics), None
    if map_drop is not None and map_drop > MAX_MAP_DROP:
        warning = (
            f"{export_format.path} loses {map_drop:.3f} mAP50-95 against the trained model, more than {MAX_MAP_DROP}."
        )
        if float_layers is not None:
            warning += " Leaving its most sensitive layers in float did not cure that. Prefer a model without INT8."
    elif map_drop is None and reference_metrics.map50_95 is not None:
        warning = f"{export_format.path} is not scored: it takes an image in one pass, and these are too large."
    elif map_drop is None and float_layers is not None:
        warning = f"What {export_format.path} loses is unknown: there are no validation images to score it on."
    return artifact, ExportedFile(
        path=export_format.path,
        title=title,
        bytes=sum(map(len, artifact.files.values())),
        img_size=export_input.options.img_size,
        map50=metrics.map50,
        map50_95=metrics.map50_95,
        loss=map_drop,
        milliseconds=validator.measure_latency_ms(artifact),
        float_layers=float_layers,
        warning=warning,
    )


def _log_reference_metrics(summary: ExportSummary) -> None:
    if summary.torch.map50_95 is None:
        log.info("The exports are not scored: OUT has no validation images of this model's classes.")
        return
    images = f"{summary.images} of the {summary.val_images}" if summary.is_sample else summary.images
    log.info(
        f"Exporting. On {images} val images, torch has mAP50-95 {summary.torch.map50_95:.3f}; "
        f"it takes {summary.torch.milliseconds:.1f} ms an image on the CPU."
    )


def _log_exported_file(file: ExportedFile) -> None:
    map_text = "" if file.map50_95 is None else f"mAP50-95 {file.map50_95:.3f}, "
    log.info(f"  {file.path}: {map_text}{file.milliseconds:.1f} ms, {file.bytes / 1e6:.1f} MB")
    if file.warning:
        log.warning(f"Warning: {file.warning}")
