"""Renders compare.html: several runs evaluated on the same images, with the conclusion first."""

from typing import Any

from yolobatch.data.store.catalog import Dataset
from yolobatch.data.store.manifest import Manifest
from yolobatch.evaluation.formatting import format_conclusion, list_comparison_warnings
from yolobatch.report.charts import Axis, Points, render_chart
from yolobatch.report.page import render_template
from yolobatch.report.rendered_images import LEGEND, build_match_figure

_MAX_CLASSES, _MAX_RUNS = 7, 8  # in the charts: the classes with most boxes, and the best runs


def render_compare_page(
    summary: dict[str, Any],
    curves: dict[str, dict[str | None, Any]],
    disagreements: dict[str, list[dict[str, Any]]],
    dataset: Dataset,
    manifest: Manifest,
) -> str:
    box_counts = {name: row["boxes"] for name, row in summary["runs"][0]["per_class"].items() if row["boxes"]}
    plotted = sorted(box_counts, key=lambda name: -box_counts[name])[:_MAX_CLASSES] if len(box_counts) > 1 else []

    def get_curves(class_name: str | None) -> dict[str, Points]:
        return {run: by_class[class_name] for run, by_class in list(curves.items())[:_MAX_RUNS]}

    axes = Axis("recall", 0, 1), Axis("precision", 0, 1)
    records, images = {record.name: record for record in manifest.image_records}, {}
    for match_results in zip(*disagreements.values(), strict=True):
        if data := dataset.try_read_image(record := records[match_results[0]["name"]]):
            figures = (
                build_match_figure(match_result, record, data, manifest.classes) for match_result in match_results
            )
            images[record.name] = dict(zip(disagreements, figures, strict=True))
    return render_template(
        "compare.html",
        summary=summary,
        verdict=format_conclusion(summary),
        caveats=list_comparison_warnings(summary),
        dataset=dataset.label,
        boxes=box_counts,
        charts=[render_chart(name or "All classes", *axes, get_curves(name)) for name in (None, *plotted)],
        images=images,
        key=LEGEND,
    )
