"""Renders report.html: the report of one run, with the metrics first."""

import importlib.metadata
import itertools
import platform
from typing import Any, NamedTuple

from markupsafe import Markup

from yolobatch import __version__
from yolobatch.data.store.catalog import Dataset
from yolobatch.evaluation.export_summary import read_export_summary
from yolobatch.evaluation.formatting import format_image_count, list_warnings
from yolobatch.evaluation.results import find_best_row, read_results
from yolobatch.report.charts import Axis, render_chart
from yolobatch.report.page import render_template, to_data_url
from yolobatch.report.rendered_images import LEGEND, build_match_figure
from yolobatch.report.trend import describe_trend
from yolobatch.workspace.layout import read_json

_CURVES_PER_CHART, _MAX_CLASSES = 4, 16  # the charts and confusion matrix show the classes with the most boxes


class StepDuration(NamedTuple):
    """A step's queue time and run time, in seconds."""

    queued: float
    running: float


def render_report_page(
    evaluation_dataset: Dataset, training_dataset: Dataset, durations: dict[str, StepDuration]
) -> str:
    workspace = evaluation_dataset.workspace
    run, error_analysis = workspace.run, read_json(workspace.error_analysis)
    rows = read_results(run / "results.csv")
    metrics, anchors = read_json(run / "metrics.json"), read_json(run / "anchors.json")
    classes = list(metrics["per_class"])
    counts = [row["boxes"] for row in metrics["per_class"].values()]
    shown_class_ids = sorted(sorted(range(len(classes)), key=lambda class_id: -counts[class_id])[:_MAX_CLASSES])

    def sum_column(column: str) -> float:
        return sum(float(row[column]) for row in rows)

    # The per-epoch sums cover all attempts of a run that was interrupted and resumed.
    training = {"staging": sum_column("staging_seconds"), "waiting for data": sum_column("data_wait_seconds")}
    training["computing"] = sum_column("seconds") - training["waiting for data"]
    durations = durations | {
        "train": durations["train"]._replace(running=max(durations["train"].running, sum(training.values())))
    }
    versions = {name: importlib.metadata.version(name) for name in ("torch", "ultralytics-opencv-headless", "onnx")}
    batch = run / "train_batch.jpg"
    return render_template(
        "report.html",
        name=run.name,
        metrics=metrics,
        images=format_image_count(metrics),
        caveats=list_warnings(metrics),
        by_confidence=_render_confidence_chart(error_analysis),
        audit=training_dataset.read_audit() if training_dataset.exists() else None,
        anchors=anchors,
        anchors_picture=Markup(anchors_file.read().decode()) if (anchors_file := run / "anchors.svg").exists() else "",
        charts=_render_training_charts(rows),
        curves=_render_pr_charts(
            {
                classes[class_index]: error_analysis["curves"][class_index]
                for class_index in shown_class_ids
                if counts[class_index]
            }
        ),
        confusion=_build_confusion_matrix(error_analysis["confusion"], classes, shown_class_ids),
        worst=_build_error_figures(error_analysis, evaluation_dataset, metrics["split"], classes),
        key=LEGEND,
        batch=to_data_url(batch.read(), 880) if batch.exists() else "",
        epochs=len(rows),
        best_epoch=find_best_row(rows).get("epoch"),
        not_learning=len(rows) >= 10 and max(float(row["map50"] or 0) for row in rows) < 0.05,
        exports=read_export_summary(run),
        trend=describe_trend(rows),
        spent=durations,
        training=training,
        config=(run / "config.yaml").read().decode(),
        versions={"yolobatch": __version__, "Python": platform.python_version(), **versions},
        fingerprint=training_dataset.id,
    )


def _render_training_charts(rows: list[dict[str, str]]) -> list[Markup]:
    def build_curves(columns: dict[str, str]) -> dict[str, Any]:
        return {
            label: [(float(row["epoch"]), float(row[column])) for row in rows if row[column]]
            for label, column in columns.items()
        }

    epochs = Axis("epoch", 0, len(rows))
    losses = build_curves({column.removesuffix("_loss"): column for column in rows[0] if column.endswith("_loss")})
    max_loss = max(value for points in losses.values() for _, value in points)
    return [
        render_chart(
            "Validation score", epochs, Axis("", 0, 1), build_curves({"mAP50": "map50", "mAP50-95": "map50_95"})
        ),
        render_chart("Training loss", epochs, Axis("", 0, max_loss * 1.05), losses),
    ]


def _render_pr_charts(curves: dict[str, Any]) -> list[Markup]:
    groups = map(dict, itertools.batched(curves.items(), _CURVES_PER_CHART))
    return [
        render_chart("Precision and recall", Axis("recall", 0, 1), Axis("precision", 0, 1), group) for group in groups
    ]


def _render_confidence_chart(error_analysis: dict[str, Any]) -> Markup | None:
    if not (means := error_analysis.get("by_confidence")):  # evaluated by an earlier release
        return None
    # Precision is undefined at thresholds where recall is 0.
    precision = [point for point, (_, recall) in zip(means["precision"], means["recall"], strict=True) if recall]
    lines = {"precision": precision, "recall": means["recall"], "F1": means["f1"]}
    return render_chart("Precision and recall against confidence", Axis("confidence", 0, 1), Axis("", 0, 1), lines)


def _build_error_figures(
    error_analysis: dict[str, Any], dataset: Dataset, split: str, classes: list[str]
) -> dict[str, list[Any]]:
    manifest = dataset.load_manifest()
    by_name = {record.name: record for record in manifest.image_records}
    figures_by_kind: dict[str, list[Any]] = {"most_missed": [], "most_false": []}
    for kind, figures in figures_by_kind.items():
        for match_result in error_analysis[kind]:
            # An earlier release stored the image's index in the split.
            record = (
                by_name[match_result["name"]]
                if "name" in match_result
                else manifest.select_split(split)[match_result["position"]]
            )
            if data := dataset.try_read_image(record):
                figures.append(build_match_figure(match_result, record, data, classes))
    return figures_by_kind


def _build_confusion_matrix(counts: list[list[int]], classes: list[str], shown_class_ids: list[int]) -> dict[str, Any]:
    """Return the confusion matrix: rows are true classes, columns are predicted classes.

    Classes outside `shown_class_ids` are merged into one entry, which is followed by the background.
    """
    names = (
        [classes[class_id] for class_id in shown_class_ids]
        + ["(others)"] * (len(shown_class_ids) < len(classes))
        + ["(background)"]
    )
    index_by_class = {class_id: index for index, class_id in enumerate(shown_class_ids)} | {-1: len(names) - 1}
    cells = [[0] * len(names) for _ in names]
    for true_class, predicted_class, count in counts:
        cells[index_by_class.get(true_class, -2)][index_by_class.get(predicted_class, -2)] += count
    return {"names": names, "cells": cells}
