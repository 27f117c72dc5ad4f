"""Keeping the thresholds in metrics.json, which `predict --conf` reads, across evaluations that select none."""

from typing import Any

import msgspec

from yolobatch.runtime.console import log
from yolobatch.storage import Location
from yolobatch.workspace.layout import read_json


def describe_origin(metrics: dict[str, Any], model_fingerprint: str) -> dict[str, Any]:
    """Return `thresholds_origin` for `metrics` that have `at_thresholds`."""
    target = {key: value for key, value in metrics.get("at_thresholds", {}).items() if key.startswith("min_")}
    return {"model": model_fingerprint, **{key: metrics.get(key) for key in ("split", "source", "dataset")}, **target}


def read_previous_thresholds(metrics_file: Location, model_fingerprint: str) -> dict[str, Any]:
    """Return the keys `thresholds` and `thresholds_origin` of `metrics_file`, if they belong to this model."""
    try:
        previous = read_json(metrics_file)
    except (FileNotFoundError, msgspec.DecodeError):  # a killed process may have left it truncated
        return {}
    if "thresholds" not in previous:
        return {}
    origin = previous.get("thresholds_origin") or describe_origin(previous, model_fingerprint)
    if origin["model"] != model_fingerprint:
        log.warning(
            f"The thresholds in {metrics_file} were selected for other weights, so they are removed. "
            "Select new ones with --min-recall or --min-precision."
        )
        return {}
    log.info(f"Keeping the thresholds that were selected on the {origin['split']} split, for `predict --conf`.")
    return {"thresholds": previous["thresholds"], "thresholds_origin": origin}
