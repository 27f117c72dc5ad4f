"""One fold: a standard training run without the fold's images, followed by inference on those images."""

import tempfile
from pathlib import Path

import numpy as np

from yolobatch.config.options import CrossvalOptions, JobContext, Resources
from yolobatch.data.store.catalog import Dataset
from yolobatch.errors import UserError
from yolobatch.evaluation.coco import CocoEvaluator
from yolobatch.evaluation.detections import map_class_ids, run_inference
from yolobatch.evaluation.evaluate import evaluate_and_trim
from yolobatch.models.weights.inputs import ModelReference
from yolobatch.pipeline.child_runs import train_child
from yolobatch.pipeline.pipeline import Pipeline
from yolobatch.runtime.console import log
from yolobatch.structures.tables import DetectionTable
from yolobatch.sweeps.cross_validation.folds import build_fold_dataset
from yolobatch.sweeps.cross_validation.state import get_fold_workspace, read_crossval_plan, write_fold_result


def run_fold(crossval: Pipeline, resources: Resources, context: JobContext, fold: int) -> None:
    options: CrossvalOptions = crossval.options[crossval.target]
    workspace, plan = crossval.workspace, read_crossval_plan(crossval.workspace)
    if not plan or fold not in plan.folds:
        raise UserError(f"Fold {fold} has not been planned. Run this step with --select first.")
    dataset, fold_workspace = Dataset(workspace, plan.dataset), get_fold_workspace(workspace, fold)
    image_ids = plan.list_image_ids(fold)
    log.info(f"Fold {fold}, which holds out {len(image_ids)} images.")
    train_child(crossval, fold_workspace, build_fold_dataset(dataset, plan.assigned, fold).id, {}, resources, context)

    weights, manifest = (
        ModelReference(fold_workspace.best_weights, is_file=False).read_weights(),
        dataset.load_manifest(options.single_cls),
    )
    records = [
        record
        for record, assigned_fold in zip(manifest.image_records, plan.assigned, strict=True)
        if assigned_fold == fold
    ]
    class_ids, evaluator = (
        map_class_ids(weights, manifest.classes, options.single_cls),
        CocoEvaluator(records, manifest.classes),
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        chunks = run_inference(
            weights,
            class_ids,
            dataset,
            records,
            options.img_size,
            resources,
            context.on_cluster,
            Path(temporary_directory),
        ).multi_label_chunks
        metrics, kept_chunks = evaluate_and_trim(evaluator, chunks, evaluator.match_chunks(chunks))
        result = {"map50": metrics["map50"], "map50_95": metrics["map50_95"], "images": len(records)}
        pooled_ids = np.array([0, *image_ids])
        write_fold_result(workspace, fold, result, (_map_image_ids(chunk, pooled_ids) for chunk in kept_chunks))
    for file in fold_workspace.checkpoints:
        file.remove()


def _map_image_ids(detections: DetectionTable, new_ids: np.ndarray) -> DetectionTable:
    """Replace image id `i` with `new_ids[i]`, in place."""
    detections.image_id = new_ids[detections.image_id]
    return detections
