"""Formatting of metrics for the terminal and HTML reports. Metrics from an earlier release may lack some keys."""

from typing import Any


def format_metric(row: dict[str, Any], name: str) -> str:
    return (
        f"{row[name]:.3f} ({format_interval(interval)})"
        if (interval := row.get(f"{name}_interval"))
        else f"{row[name]:.3f}"
    )


def format_interval(interval: list[float]) -> str:
    return f"{interval[0]:.3f} to {interval[1]:.3f}"


def format_image_count(metrics: dict[str, Any]) -> str:
    split = "" if metrics["split"] == "all" else f"{metrics['split']} "
    return f"{metrics['images']} {split}images" + (f" of {metrics['source']}" if metrics.get("source") else "")


def list_warnings(metrics: dict[str, Any]) -> list[str]:
    """Return the warnings that affect the interpretation of `metrics`."""
    messages = []
    if count := metrics.get("left_out_as_seen"):
        messages.append(
            f"Left out {count} of the images: those that the weights were trained on, their copies and their groups."
        )
    if count := metrics.get("scored_though_seen"):
        messages.append(f"The weights were trained on {count} of these images, so new images will score lower.")
    if metrics.get("seen_is_known") is False:
        messages.append("These weights do not record what they were trained on, so no image could be left out as seen.")
    if metrics.get("too_small"):
        messages.append(
            f"These {metrics['images']} images are too few to tell similar models apart: mAP50-95 may be anywhere "
            f"from {format_interval(metrics['map50_95_interval'])}. Hold out more images, or pair the runs with "
            "`yolobatch compare`."
        )
    if count := metrics.get("images_at_cap"):
        messages.append(
            f"In {count} images a cap on detections ({metrics['max_det_per_image']} an image, {metrics['max_det']} a "
            "class) was reached above a threshold given here. Objects may have been cut off, and `predict` may differ."
        )
    rows = metrics.get("at_thresholds", {}).get("per_class", {})
    if unmet_classes := [name for name, row in rows.items() if row["reached"] is False]:
        messages.append(
            f"No threshold meets the demand for {', '.join(unmet_classes)}; each has the one that comes closest."
        )
    return messages


def format_conclusion(comparison: dict[str, Any]) -> str:
    best, *others = comparison["runs"]
    if not others:
        return f"{best['name']} is the only run; there is nothing to compare it with."
    worse, indistinguishable = (
        [run["name"] for run in others if run["worse_than_best"] is flag] for flag in (True, False)
    )
    sentences = [f"{best['name']} is better than {', '.join(worse)}."] if worse else []
    if indistinguishable:
        sentences.append(
            f"These {comparison['images']} images cannot tell {best['name']} from {', '.join(indistinguishable)}."
        )
    return " ".join(sentences)


def list_comparison_warnings(comparison: dict[str, Any]) -> list[str]:
    messages = []
    if count := comparison["left_out_as_seen"]:
        messages.append(
            f"Left out {count} of the images: those that a run was trained on, their copies and their groups."
        )
    if comparison["single_cls"]:
        messages.append("All classes count as one, since a run was trained with --single-cls or that was asked for.")
    for run in comparison["runs"]:
        if run["unknown_classes"]:
            messages.append(f"{run['name']} does not know {', '.join(run['unknown_classes'])}, and scores 0 there.")
        messages += (f"{run['name']}: {warning}" for warning in list_warnings(run))
    return messages
