"""The evaluate step."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from yolobatch.config.options import DEFAULT_CONF, DeviceResources, EvaluateOptions
from yolobatch.data.store.catalog import Dataset
from yolobatch.data.store.manifest import ImageRecord, Manifest
from yolobatch.errors import UserError, redact_secrets
from yolobatch.evaluation.coco import CocoEvaluator, Matches
from yolobatch.evaluation.coco_files import write_coco_results, write_ground_truth
from yolobatch.evaluation.detections import map_class_ids, run_inference
from yolobatch.evaluation.error_analysis import analyze_errors, summarize_pr_at_levels
from yolobatch.evaluation.formatting import format_image_count, format_metric, list_warnings
from yolobatch.evaluation.intervals import Bootstrap
from yolobatch.evaluation.matching import SCORE_SCALE, quantize_scores
from yolobatch.evaluation.parts import OnDiskChunks
from yolobatch.evaluation.selection import exclude_training_images, find_training_hashes, has_boxes
from yolobatch.evaluation.stored_thresholds import describe_origin, read_previous_thresholds
from yolobatch.evaluation.thresholds import CONFIDENCE_LEVELS, PrecisionRecall, compute_pr_by_level, select_class_levels
from yolobatch.inference.thresholds import Thresholds
from yolobatch.models.weights.files import Weights
from yolobatch.runtime.console import log
from yolobatch.storage import Location, compute_digest
from yolobatch.structures.tables import DetectionTable
from yolobatch.workspace.layout import write_json

MAX_STORED_DETECTIONS = 1_000_000  # about 85 MB of detections.json
MAX_MAP_DROP = 0.0005


def evaluate(
    weights: Weights,
    model_fingerprint: str,
    options: EvaluateOptions,
    resources: DeviceResources,
    dataset: Dataset,
    holdout: list[str],
    on_cluster: bool,
    before_writing: Callable[[], None],
) -> None:
    """Evaluate `weights`, and write the metrics with the detections and ground truth they were computed from.

    `holdout` lists the sources of a dataset that was prepared only for evaluation.
    """
    workspace, manifest, groups = dataset.workspace, dataset.load_manifest(options.single_cls), dataset.read_groups()
    split = options.split or ("all" if holdout and not dataset.has_predefined_split() else "val")
    records, leakage_summary = _select_evaluation_images(
        manifest, split, groups, find_training_hashes(weights, dataset, split)
    )
    class_ids = map_class_ids(weights, manifest.classes, options.single_cls)
    evaluator, bootstrap = CocoEvaluator(records, manifest.classes), Bootstrap(records, len(manifest.classes), groups)
    with tempfile.TemporaryDirectory() as temporary_directory:
        img_size, directory = options.img_size, Path(temporary_directory)
        detections = run_inference(
            weights, class_ids, dataset, records, img_size, resources, on_cluster, directory, options.max_det
        )
        chunks, predictions = detections.multi_label_chunks, detections.predictions
        precision_recall, matches = (
            compute_pr_by_level(records, predictions, len(manifest.classes)),
            evaluator.match_chunks(chunks),
        )
        error_analysis = analyze_errors(records, predictions, precision_recall)
        scores, stored_detections = evaluate_and_trim(evaluator, chunks, matches)
        bootstrap.add_map_intervals(scores, bootstrap.compute_ap_replicates(evaluator, matches, chunks))

        scores |= {name: error_analysis[name] for name in ("confidence", *PrecisionRecall._fields)}
        rows = list(scores["per_class"].values())
        for row, class_metrics in zip(rows, error_analysis["per_class"], strict=True):
            row |= class_metrics
        bootstrap.add_pr_intervals(scores, rows, predictions, np.full(len(rows), scores["confidence"]))
        if options.min_recall or options.min_precision:
            scores["at_thresholds"] = threshold_metrics = _evaluate_thresholds(
                options, precision_recall, manifest.classes, bootstrap, predictions
            )
            # Keyed by the model's class names, the only ones available to `predict`.
            # The last value is for classes that the dataset lacks.
            values = [*(row["confidence"] for row in threshold_metrics["per_class"].values()), scores["confidence"]]
            scores["thresholds"] = {
                name: values[class_id] for name, class_id in zip(weights.classes, class_ids, strict=True)
            }
        scores |= detections.summarize_truncation(
            evaluator, min([scores["confidence"], *scores.get("thresholds", {}).values()])
        )
        before_writing()
        with (workspace.run / "detections.json").open_writer() as file:
            write_coco_results(file, stored_detections)

    sources = [Location.from_url(url) for url in holdout]
    metrics = {
        "split": split,
        "source": redact_secrets(", ".join(map(str, sources))) or None,
        "dataset": dataset.id,
        "images": len(records),
        "groups": bootstrap.group_count,
        **leakage_summary,
        "too_small": bootstrap.is_too_small(scores["map50_95_interval"]),
        **scores,
    }
    if "thresholds" in metrics:
        metrics["thresholds_origin"] = describe_origin(metrics, model_fingerprint)
    else:
        metrics |= read_previous_thresholds(workspace.run / "metrics.json", model_fingerprint)
    with (workspace.run / "ground_truth.json").open_writer() as file:
        write_ground_truth(file, records, manifest.classes)
    workspace.error_analysis.write(msgspec.json.encode(error_analysis))
    name = f"{sources[0].name[:100]}-{compute_digest(metrics['source'].encode())[:6]}-{split}" if sources else split
    write_json(workspace.run / f"evaluations/{name}.json", metrics)
    write_json(workspace.run / "metrics.json", metrics)
    _log_summary(metrics)


def _select_evaluation_images(
    manifest: Manifest, split: str, groups: dict[str, int], training_image_hashes: np.ndarray | None
) -> tuple[list[ImageRecord], dict[str, Any]]:
    """Return the images to evaluate, and the metrics.json fields that report overlap with the training images."""
    if split != "all":
        manifest.require_boxes(split)
    all_records = manifest.image_records if split == "all" else manifest.select_split(split)
    leakage_free = exclude_training_images(all_records, manifest, groups, training_image_hashes)
    records = all_records if split == "train" else leakage_free
    if not has_boxes(records):
        raise UserError(
            f"Nothing is left to score: the weights were trained on {len(all_records) - len(leakage_free)} "
            f"of these {len(all_records)} images, or on near-duplicates, and no other has boxes. Give new images as "
            "--data. --split train evaluates the training images."
        )
    counts = {
        "left_out_as_seen": len(all_records) - len(records),
        "scored_though_seen": len(records) - len(leakage_free),
    }
    return records, counts | {"seen_is_known": training_image_hashes is not None}


def _evaluate_thresholds(
    options: EvaluateOptions,
    precision_recall: PrecisionRecall,
    classes: list[str],
    bootstrap: Bootstrap,
    chunks: OnDiskChunks,
) -> dict[str, Any]:
    levels = select_class_levels(precision_recall, options.min_recall, options.min_precision)
    means, rows = summarize_pr_at_levels(precision_recall, levels)
    bootstrap.add_pr_intervals(means, rows, chunks, CONFIDENCE_LEVELS[levels])
    metric_name, minimum = (
        ("recall", options.min_recall) if options.min_recall else ("precision", options.min_precision)
    )
    for row, confidence in zip(rows, CONFIDENCE_LEVELS[levels].tolist(), strict=True):
        row |= {"confidence": confidence, "reached": None if row[metric_name] is None else row[metric_name] >= minimum}
    return {f"min_{metric_name}": minimum, **means, "per_class": dict(zip(classes, rows, strict=True))}


def _log_summary(metrics: dict[str, Any]) -> None:
    log.info(
        f"On {format_image_count(metrics)}: mAP50 {format_metric(metrics, 'map50')}, "
        f"mAP50-95 {format_metric(metrics, 'map50_95')}; "
        f"precision {metrics['precision']:.3f} and recall {metrics['recall']:.3f} at --conf {metrics['confidence']}."
    )
    for name, row in metrics.get("at_thresholds", {}).get("per_class", {}).items():
        if row["recall"] is not None:
            description = f"precision {format_metric(row, 'precision')}, recall {format_metric(row, 'recall')}"
            log.info(f"  {name}: above {row['confidence']}, {description}")
    for warning in list_warnings(metrics):
        log.warning(warning)


def evaluate_and_trim(
    evaluator: CocoEvaluator, chunks: OnDiskChunks, matches: Matches
) -> tuple[dict[str, Any], Iterable[DetectionTable]]:
    """Return the metrics, and the detections that reproduce them exactly.

    Nearly all detections on a large split are low-confidence false positives. The detection count is halved while it
    exceeds MAX_STORED_DETECTIONS and no mAP (overall, per class or per size) drops by more than MAX_MAP_DROP.
    Detections above DEFAULT_CONF are always kept.
    """
    untrimmed_ap = average_precision = evaluator.compute_ap(matches)
    if chunks.row_count <= MAX_STORED_DETECTIONS:
        return evaluator.summarize_ap(untrimmed_ap) | {"min_confidence": Thresholds().confidence}, chunks

    counts = sum(
        np.bincount(quantize_scores(evaluator.limit_detections(chunk)), minlength=SCORE_SCALE + 1) for chunk in chunks
    )
    at_or_above = np.cumsum(np.flip(counts))[::-1]
    min_score, target_count = round(Thresholds().confidence * SCORE_SCALE), at_or_above[0]
    while target_count > MAX_STORED_DETECTIONS:
        target_count = max(target_count // 2, MAX_STORED_DETECTIONS)
        candidate_score = min(int(np.flatnonzero(at_or_above >= target_count)[-1]), round(DEFAULT_CONF * SCORE_SCALE))
        trimmed_ap = evaluator.compute_ap(matches, candidate_score)
        map_drop = evaluator.summarize_ap(untrimmed_ap - trimmed_ap)
        rows = [*map_drop["per_class"].values(), *map_drop["per_size"].values()]
        if max(row[name] or 0 for row in rows for name in ("map50", "map50_95")) > MAX_MAP_DROP:
            break
        min_score, average_precision = candidate_score, trimmed_ap

    def trim_chunk(chunk: DetectionTable) -> DetectionTable:
        counted = evaluator.limit_detections(chunk)
        low_confidence = counted[(quantize_scores(counted) >= min_score) & (counted.score <= DEFAULT_CONF)]
        return DetectionTable.concatenate([chunk[chunk.score > DEFAULT_CONF], low_confidence])

    return evaluator.summarize_ap(average_precision) | {"min_confidence": min_score / SCORE_SCALE}, map(
        trim_chunk, chunks
    )
