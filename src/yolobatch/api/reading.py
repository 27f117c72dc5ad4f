"""Readers that build a command's typed result from its output files in OUT."""

from collections.abc import Callable
from dataclasses import fields

import msgspec
import numpy as np

from yolobatch.api import results
from yolobatch.cli.resolve import build_workspace
from yolobatch.config.options import Config
from yolobatch.data.store.catalog import find_latest_dataset
from yolobatch.evaluation.export_summary import read_export_summary
from yolobatch.evaluation.results import find_best_row, read_results
from yolobatch.pipeline.run_metadata import read_run_metadata
from yolobatch.structures.detections import Detections
from yolobatch.workspace.layout import read_json


class _Detection(msgspec.Struct, gc=False):
    image_id: int
    bbox: tuple[float, float, float, float]
    score: float
    category_id: int


def _read_prepared_dataset(config: Config) -> results.PreparedDataset:
    workspace = build_workspace(config)
    dataset = find_latest_dataset(workspace)
    assert dataset
    audit, classes = dataset.read_audit(), dataset.load_manifest().classes
    return results.PreparedDataset(workspace.dataset.url, dataset.label, classes, audit["images"], audit)


def _read_training(config: Config) -> results.Training:
    workspace = build_workspace(config)
    epochs = read_results(workspace.run / "results.csv")
    metadata = read_run_metadata(workspace)
    saved_epochs = epochs[-1:] if metadata and metadata.settings.get("nosave") else epochs
    best = find_best_row(saved_epochs)
    urls = workspace.run.url, workspace.best_weights.url
    return results.Training(*urls, len(epochs), float(best["map50"]), float(best["map50_95"]))


def _read_evaluation(config: Config) -> results.Evaluation:
    metrics = read_json(build_workspace(config).run / "metrics.json")
    field_values = {field.name: metrics.get(field.name) for field in fields(results.Evaluation)}
    return msgspec.convert(field_values | {"metrics": metrics}, results.Evaluation)


def _read_exports(config: Config) -> results.Exports:
    summary = read_export_summary(run := build_workspace(config).run)
    return results.Exports((run / "export").url, summary.files if summary else [])


def _read_finished_run(config: Config) -> results.FinishedRun:
    report = build_workspace(config).run / "report.html"
    return results.FinishedRun(_read_training(config), _read_evaluation(config), _read_exports(config), report.url)


def _read_predictions(config: Config) -> results.Predictions:
    directory = build_workspace(config).get_prediction_directory(config.source)
    index = read_json(directory / "images.json")
    classes = {category["id"]: category["name"] for category in index["categories"]}
    by_image: dict[int, list[_Detection]] = {image["id"]: [] for image in index["images"]}
    for detection in msgspec.json.decode((directory / "detections.json").read(), type=list[_Detection]):
        by_image[detection.image_id].append(detection)
    images = []
    for image in index["images"]:
        items = by_image[image["id"]]
        boxes = np.array([item.bbox for item in items]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        scores, class_ids = (
            np.array([item.score for item in items]),
            np.array([item.category_id for item in items], int),
        )
        names = [classes[item.category_id] for item in items]
        detections = Detections(boxes, scores, class_ids, names, image.get("capped", False))
        images.append(
            results.PredictedImage(image["file_name"], image.get("frame"), image["width"], image["height"], detections)
        )
    return results.Predictions(directory.url, images, {file["file_name"]: file["reason"] for file in index["skipped"]})


READERS: dict[str, Callable[[Config], object]] = {
    "prepare": _read_prepared_dataset,
    "train": _read_training,
    "run": _read_finished_run,
    "evaluate": _read_evaluation,
    "export": _read_exports,
    "predict": _read_predictions,
}
