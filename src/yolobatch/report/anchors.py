"""Renders anchors.svg."""

from typing import Any

import numpy as np

from yolobatch.report.charts import Axis, build_size_axes, render_chart
from yolobatch.report.page import render_template


def render_anchors_svg(sizes: np.ndarray, record: dict[str, Any]) -> str:
    dots = {"fitted": record["anchors"], "model's own": record["default"]["anchors"]}
    axes = build_size_axes(sizes, *map(np.array, dots.values()))
    curve = record["by_count"]
    metrics = {"fitness": "fitness", "mean IoU": "mean_iou", "recall": "best_possible_recall"}
    lines = {label: [(row["count"], row[key]) for row in curve] for label, key in metrics.items()}
    charts = [
        render_chart("Anchors over the training boxes", *axes, dots=dots, density=sizes),
        render_chart(
            "Fit against anchor count", Axis("anchors", 0, curve[-1]["count"]), Axis("", 0, 1), lines=dict(lines)
        ),
    ]
    return render_template("side_by_side.svg", charts=charts)
