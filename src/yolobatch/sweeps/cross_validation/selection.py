"""Planning of the folds, and pooling of their results."""

import statistics
from collections.abc import Sequence

import numpy as np

from yolobatch.config.options import CrossvalOptions
from yolobatch.data.store.catalog import Dataset
from yolobatch.data.store.manifest import compute_image_keys
from yolobatch.errors import UserError
from yolobatch.evaluation.coco import CocoEvaluator
from yolobatch.evaluation.coco_files import write_coco_results, write_ground_truth
from yolobatch.evaluation.formatting import format_metric
from yolobatch.evaluation.intervals import Bootstrap
from yolobatch.evaluation.selection import find_training_hashes
from yolobatch.pipeline.completion import CompletionIndex
from yolobatch.pipeline.run_metadata import get_source_signature
from yolobatch.pipeline.sweep_state import write_plan
from yolobatch.pipeline.training_images import read_starting_weights
from yolobatch.runtime.console import log
from yolobatch.sweeps.cross_validation.folds import assign_folds
from yolobatch.sweeps.cross_validation.state import (
    CROSSVAL,
    CrossvalPlan,
    read_crossval_plan,
    read_detections,
    read_fold_metrics,
)
from yolobatch.workspace.layout import write_json


def select_folds(options: CrossvalOptions, completion_index: CompletionIndex, ended_folds: Sequence[int]) -> list[int]:
    """Return the folds that remain to be run. If none remain, write the pooled results."""
    workspace, dataset = completion_index.workspace, completion_index.get_dataset()
    assert dataset
    plan = read_crossval_plan(workspace) or _create_plan(options, completion_index, dataset)
    pending = [fold for fold in plan.folds if read_fold_metrics(workspace, fold) is None]
    if failed := [str(fold) for fold in pending if fold in ended_folds]:
        raise UserError(f"Fold {', '.join(failed)} did not finish; `yolobatch logs` shows why. The others are kept.")
    if not pending:
        _write_pooled_results(options, plan, dataset)
    return pending


def _create_plan(options: CrossvalOptions, completion_index: CompletionIndex, dataset: Dataset) -> CrossvalPlan:
    manifest = dataset.load_manifest()
    plan = CrossvalPlan(
        settings=completion_index.pipeline.to_serialized_options(),
        dataset=dataset.id,
        source=get_source_signature(completion_index),
        assigned=assign_folds(manifest, dataset.read_groups(), options.folds, options.split_seed),
    )
    weights = read_starting_weights(options, completion_index.workspace)
    training_hashes = find_training_hashes(weights, dataset, "train", "val") if weights else None
    if training_hashes is not None and (
        count := np.isin(compute_image_keys(plan.select_image_records(manifest)), training_hashes).sum()
    ):
        raise UserError(
            f"--weights {options.weights} were trained on {count} of these images, so no fold could hold them out. "
            "Start from weights that have not seen them, such as the official ones."
        )
    write_plan(CROSSVAL, completion_index.workspace, plan)
    return plan


def _write_pooled_results(options: CrossvalOptions, plan: CrossvalPlan, dataset: Dataset) -> None:
    workspace, manifest, provenance = (
        dataset.workspace,
        dataset.load_manifest(options.single_cls),
        dataset.read_provenance(),
    )
    records, fold_detections = (
        plan.select_image_records(manifest),
        [read_detections(workspace, fold) for fold in plan.folds],
    )
    evaluator, bootstrap = (
        CocoEvaluator(records, manifest.classes),
        Bootstrap(records, len(manifest.classes), provenance.groups),
    )
    matches = evaluator.match_chunks(fold_detections)
    pooled = evaluator.summarize_ap(evaluator.compute_ap(matches))
    bootstrap.add_map_intervals(pooled, bootstrap.compute_ap_replicates(evaluator, matches, fold_detections))
    folds = [{**(read_fold_metrics(workspace, fold) or {}), "held_out": []} for fold in plan.folds]
    for image_index in plan.image_indices:
        folds[plan.assigned[image_index]]["held_out"].append(provenance.paths[image_index])

    with (workspace.run / "folds/detections.json").open_writer() as file:
        write_coco_results(file, fold_detections)
    with (workspace.run / "folds/ground_truth.json").open_writer() as file:
        write_ground_truth(file, records, manifest.classes)
    stdev = statistics.stdev(metrics["map50_95"] for metrics in folds)
    metadata = {"dataset": dataset.id, "images": len(records), "groups": bootstrap.group_count, "map50_95_stdev": stdev}
    write_json(workspace.run / "crossval.json", metadata | pooled | {"folds": folds})
    for name, metrics in [
        *((f"Fold {fold}", metrics) for fold, metrics in enumerate(folds)),
        ("Pooled", metadata | pooled),
    ]:
        metrics_text = f"mAP50 {format_metric(metrics, 'map50')}, mAP50-95 {format_metric(metrics, 'map50_95')}"
        log.info(f"{name}: {metrics_text} on {metrics['images']} images.")
