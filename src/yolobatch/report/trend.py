"""Diagnosis of whether a run was still improving or overfitting, with a recommendation."""

import statistics
from collections.abc import Mapping, Sequence

_MIN_EPOCHS = 4
_MIN_CHANGE, _MIN_RELATIVE_CHANGE = 0.005, 0.03  # of mAP50-95


def describe_trend(rows: Sequence[Mapping[str, str]]) -> str | None:
    """Describe the mAP50-95 trend in the `rows` of results.csv, or return None if there are too few epochs.

    A moving average over 10% of the epochs keeps a single outlier from deciding the result.
    """
    scores = [float(row["map50_95"]) for row in rows if row["map50_95"]]
    if len(scores) < _MIN_EPOCHS:
        return None
    window_size = max(1, len(scores) // 10)
    smoothed = [statistics.mean(scores[max(0, end - window_size) : end]) for end in range(1, len(scores) + 1)]
    peak, last, quarter = max(smoothed), smoothed[-1], max(1, len(scores) // 4)
    peak_epoch, gain = smoothed.index(peak) + 1, last - max(smoothed[:-quarter])
    min_change = max(_MIN_CHANGE, _MIN_RELATIVE_CHANGE * peak)
    if peak - last > min_change and peak_epoch <= len(scores) - quarter:
        return (
            f"The run was overfitting: mAP50-95 peaked at {peak:.3f} around epoch {peak_epoch}, and fell to "
            f"{last:.3f}. The best weights are from before the fall. More images will help; more epochs will not."
        )
    if gain > min_change:
        return (
            f"The run was still improving: mAP50-95 rose by {gain:.3f} in its last {quarter} epochs. "
            f"Try --epochs {3 * len(rows)} under a new --name."
        )
    return (
        f"The run had levelled off: its last {quarter} epochs changed mAP50-95 by {gain:+.3f}. To gain more, add "
        "images, look for label errors with `yolobatch review`, or try a larger --img-size or model."
    )
