"""`yolobatch compare`: evaluates runs on the held-out images that none of them was trained on."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Any

from yolobatch.cli.resolve import build_pipeline, build_workspace, resolve_config
from yolobatch.cli.runs import list_runs, require_state
from yolobatch.config.arguments import format_flag, format_option_value
from yolobatch.config.options import Config, Resources, get_option_default
from yolobatch.data.migrations.single_dataset import migrate_workspace
from yolobatch.data.store.catalog import Dataset
from yolobatch.data.store.manifest import ImageRecord, Manifest
from yolobatch.errors import UserError, format_suggestion
from yolobatch.evaluation.comparison import ModelComparison
from yolobatch.evaluation.formatting import format_conclusion, format_interval, list_comparison_warnings
from yolobatch.evaluation.selection import exclude_training_images, find_training_hashes, has_boxes
from yolobatch.models.weights.files import Weights
from yolobatch.models.weights.inputs import ModelReference
from yolobatch.pipeline.completion import CompletionIndex, read_last_marker
from yolobatch.pipeline.executors.local import run_step_locally
from yolobatch.pipeline.graph import DATASET, MODEL, list_fingerprint_options
from yolobatch.pipeline.lease import Lease
from yolobatch.pipeline.run_metadata import RunMetadata, read_run_metadata
from yolobatch.pipeline.training_images import read_weights_with_hashes
from yolobatch.runtime.console import log
from yolobatch.workspace.layout import Workspace, encode_json
from yolobatch.workspace.managed_directory import ManagedDirectory, make_conflict_error

_JSON, _PAGE = "compare.json", "compare.html"
_MAX_PRINTED_CLASSES = 20  # in the terminal


def compare_runs(user_options: dict[str, Any], names: list[str], single_cls: bool) -> None:
    if not importlib.util.find_spec("ultralytics"):
        raise UserError("This environment holds the launcher alone. `compare` runs here, and needs all of yolobatch.")
    from yolobatch.report.compare import render_compare_page

    # Imported by name because it loads torch, which the rest of the CLI does not need.
    detections = importlib.import_module("yolobatch.evaluation.detections")
    config = resolve_config(user_options)
    require_state(workspace := build_workspace(config))
    migrate_workspace(workspace)
    run_metadata, dataset = _select_finished_runs(workspace, names), _require_latest_dataset(workspace)
    results = ManagedDirectory(workspace.out, workspace.state / "compare/receipts", workspace.out)
    if unmanaged_files := results.find_unmanaged_files([_JSON, _PAGE]):
        raise make_conflict_error(workspace.out, unmanaged_files, "Move them elsewhere.")

    single_cls = single_cls or any(metadata.settings.get("single_cls") for metadata in run_metadata.values())
    manifest, groups = dataset.load_manifest(single_cls), dataset.read_groups()
    records, excluded_count = _select_evaluation_images(manifest, groups, dataset, list(run_metadata))
    comparison, resources = ModelComparison(records, manifest.classes, groups), Resources.from_options(config)
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, metadata in run_metadata.items():
            log.info(f"Evaluating {name} on {len(records)} images.")
            weights, img_size = _read_best_weights(workspace, name), metadata.settings["img_size"]
            class_ids = detections.map_class_ids(weights, manifest.classes, single_cls)
            if not weights.tiling:
                _pack_images(dataset, img_size, config)
            directory = Path(tempfile.mkdtemp(dir=temporary_directory))
            result = detections.run_inference(
                weights, class_ids, dataset, records, img_size, resources, False, directory
            )
            row = comparison.add_model(name, result.multi_label_chunks, result.predictions)
            row |= result.summarize_truncation(comparison.evaluator, row["confidence"])
            row["seen_is_known"] = weights.seen is not None
            row["unknown_classes"] = [class_name for i, class_name in enumerate(manifest.classes) if i not in class_ids]
        summary = comparison.build_summary()
        summary |= {"dataset": dataset.id, "left_out_as_seen": excluded_count, "single_cls": single_cls}
        summary["settings"] = _find_differing_options(
            workspace, {run["name"]: run_metadata[run["name"]] for run in summary["runs"]}
        )
        page = render_compare_page(
            summary, comparison.get_pr_curves(), comparison.find_disagreements(), dataset, manifest
        )
    results.write(_JSON, encode_json(summary))
    results.write(_PAGE, page.encode())
    _log_summary(summary)
    log.info(f"\nPage: {workspace.out / _PAGE}")


def _select_finished_runs(workspace: Workspace, names: list[str]) -> dict[str, RunMetadata]:
    finished = {
        run.name: metadata
        for run in list_runs(workspace)
        if (metadata := read_run_metadata(run)) and read_last_marker(MODEL, run) and run.best_weights.exists()
    }
    for name in names:
        if name not in finished:
            raise UserError(
                f"{workspace.out} has no finished run {name}.{format_suggestion(name, finished)} "
                "`yolobatch runs` lists them."
            )
    if not finished:
        raise UserError(f"{workspace.out} has no finished run. Train one with `yolobatch run`.")
    return {name: finished[name] for name in names or finished}


def _require_latest_dataset(workspace: Workspace) -> Dataset:
    if (marker := read_last_marker(DATASET, workspace)) and (
        dataset := Dataset(workspace, marker.fingerprint)
    ).exists():
        return dataset
    raise UserError(f"{workspace.out} has no prepared dataset to compare on. Make one with `yolobatch prepare`.")


def _read_best_weights(workspace: Workspace, name: str) -> Weights:
    run = Workspace(workspace.out.url, name)
    return read_weights_with_hashes(ModelReference(run.best_weights, is_file=False), run)


def _select_evaluation_images(
    manifest: Manifest, groups: dict[str, int], dataset: Dataset, names: list[str]
) -> tuple[list[ImageRecord], int]:
    """Return the images to evaluate and the number excluded as training duplicates."""
    records = held_out = [record for record in manifest.image_records if record.split != "train"]
    for name in names:
        training_image_hashes = find_training_hashes(
            _read_best_weights(dataset.workspace, name), dataset, "val", "test"
        )
        records = exclude_training_images(records, manifest, groups, training_image_hashes)
    if not has_boxes(records):
        raise UserError(
            f"Nothing is left to compare on: these runs were trained on {len(held_out) - len(records)} of the "
            f"{len(held_out)} val and test images, and no other has boxes. Name fewer runs, or add new images."
        )
    return records, len(held_out) - len(records)


def _pack_images(dataset: Dataset, img_size: int, config: Config) -> None:
    untiled_options = {"img_size": img_size, "tile": "off", "tile_scale": None, "tile_size": None}
    pipeline = build_pipeline("pack", config.model_copy(update=untiled_options | {"pinned": {DATASET: dataset.id}}))
    if steps := CompletionIndex(pipeline).list_pending_steps():
        with Lease(steps, pipeline, can_reuse_jobs=False):
            run_step_locally(pipeline, Resources.from_options(config), None)


def _find_differing_options(workspace: Workspace, run_metadata: dict[str, RunMetadata]) -> dict[str, dict[str, str]]:
    """Return the options that differ between runs, as `{option: {run name: formatted value}}`.

    Input files with the same name are distinguished by their digests.
    """
    values_by_option = {
        "dataset": {name: Dataset(workspace, metadata.dataset).label for name, metadata in run_metadata.items()}
    }
    for option in list_fingerprint_options(MODEL):
        texts = {
            name: format_option_value(metadata.settings.get(option, get_option_default(option)))
            for name, metadata in run_metadata.items()
        }
        staged_names = {name: metadata.settings["staged"].get(option, "") for name, metadata in run_metadata.items()}
        if len(set(zip(texts.values(), staged_names.values(), strict=True))) > len(set(texts.values())):
            texts = {
                name: f"{text} ({staged_names[name][:8]})" if staged_names[name] else text
                for name, text in texts.items()
            }
        values_by_option[format_flag(option)] = texts
    return {option: texts for option, texts in values_by_option.items() if len(set(texts.values())) > 1}


def _log_summary(summary: dict[str, Any]) -> None:
    runs = summary["runs"]
    rows = [["Run", "mAP50", "mAP50-95", "95% interval", "Behind the best"]]
    for run in runs:
        gap_interval = "" if run is runs[0] else format_interval(run["behind_best"])
        rows.append(
            [
                run["name"],
                f"{run['map50']:.3f}",
                f"{run['map50_95']:.3f}",
                format_interval(run["interval"]),
                gap_interval,
            ]
        )
    tables, names = [rows], [run["name"] for run in runs]
    classes = [name for name, row in runs[0]["per_class"].items() if row["boxes"]]
    if 1 < len(classes) <= _MAX_PRINTED_CLASSES:
        by_class = ([name, *(f"{run['per_class'][name]['map50_95']:.3f}" for run in runs)] for name in classes)
        tables.append([["mAP50-95 of", *names], *by_class])
    if differing_options := summary["settings"]:
        tables.append(
            [["Differences", *names], *([option, *texts.values()] for option, texts in differing_options.items())]
        )
    for table in tables:
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        log.info("".join("\n" + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table))
    log.info(f"\n{format_conclusion(summary)}")
    for warning in list_comparison_warnings(summary):
        log.warning(warning)
