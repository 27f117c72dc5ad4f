"""Selection of the anchors that a run trains with."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from yolobatch.config.options import AnchorOptions
from yolobatch.errors import UserError
from yolobatch.models.anchors.iou import fit_anchors_by_iou
from yolobatch.models.anchors.metrics import compute_anchor_metrics, sort_by_area
from yolobatch.models.anchors.ratio import fit_anchors

TINY_PX = 3
_MIN_RECALL, _MIN_FITNESS = 0.98, 0.6


@dataclass
class AnchorSelection:
    anchors: np.ndarray  # the selected anchors (levels, anchors per level, 2), in pixels
    record: dict[str, Any]  # the contents of anchors.json


def compute_anchors(wh: np.ndarray, count: int, options: AnchorOptions) -> np.ndarray:
    if options.method == "iou":
        anchors = fit_anchors_by_iou(wh, count, generations=options.anchor_generations)
    else:
        anchors = fit_anchors(wh, count, options.anchor_threshold, generations=options.anchor_generations)
    return sort_by_area(anchors.round(2).clip(0.01))


def choose_anchors(
    wh: np.ndarray, default_anchors: np.ndarray, user_anchors: np.ndarray | None, options: AnchorOptions
) -> AnchorSelection:
    """Choose between the model's `default_anchors` and fitted anchors.

    `wh` holds the training box sizes at the network's input scale. `user_anchors`, from a file, replace the fitted
    ones.
    """
    level_count, threshold, default_anchors = (
        len(default_anchors),
        options.anchor_threshold,
        default_anchors.reshape(-1, 2),
    )
    count = len(user_anchors) if user_anchors is not None else options.anchor_count or len(default_anchors)
    if count % level_count:
        raise UserError(f"{count} anchors cannot be divided among the model's {level_count} levels. Use a multiple.")
    fitted = compute_anchors(wh, count, options) if user_anchors is None else sort_by_area(user_anchors)
    default_scores, fitted_scores = (
        compute_anchor_metrics(wh, default_anchors, threshold),
        compute_anchor_metrics(wh, fitted, threshold),
    )

    if options.anchors != "auto":
        use_default, reason = options.anchors == "default", f"--anchors {options.anchors} asks for them"
    elif count != len(default_anchors):
        use_default, reason = False, f"the model has {len(default_anchors)} of its own, and {count} were asked for"
    else:
        use_default, reason = _compare_anchor_scores(default_scores, fitted_scores)
    record = {
        "anchors": fitted.tolist(),
        **fitted_scores,
        "default": {"anchors": default_anchors.tolist(), **default_scores},
        "used": "default" if use_default else "fitted",
        "reason": reason,
        "by_count": [
            {"count": n, **compute_anchor_metrics(wh, compute_anchors(wh, n, options), threshold)}
            for n in (3, 6, 9, 12, 15)
        ],
        "boxes": len(wh),
        "tiny_boxes": int((wh < TINY_PX).any(1).sum()),
    }
    return AnchorSelection((default_anchors if use_default else fitted).reshape(level_count, -1, 2), record)


def build_anchor_free_record(options: AnchorOptions) -> dict[str, Any]:
    """Return the contents of anchors.json for an anchor-free model."""
    if options.anchors not in ("auto", "default") or options.anchor_count:
        raise UserError(
            "This model is anchor-free. Leave out --anchors and --anchor-count, or use an anchor-based yolov5."
        )
    return {"anchors": [], "used": "none", "reason": "the model is anchor-free"}


def _compare_anchor_scores(default: dict[str, float], fitted: dict[str, float]) -> tuple[bool, str]:
    """Return whether to keep the model's default anchors, and the reason.

    Where the default anchors fit adequately, anchors with a higher fitness have not trained a better model.
    """
    recall, fitness = default["best_possible_recall"], default["fitness"]
    summary = f"the model's own can match {recall:.1%} of the boxes, with a fitness of {fitness:.2f}"
    if recall >= _MIN_RECALL and fitness >= _MIN_FITNESS:
        return True, f"{summary}, which is enough"
    if fitted["fitness"] <= fitness:
        return True, f"{summary}, and fitting finds none better"
    return False, f"{summary}; {_MIN_RECALL:.0%} and {_MIN_FITNESS} would be enough"


def format_anchor_summary(record: dict[str, Any]) -> str:
    lines = [
        f"Anchors, {name}: fitness {scores['fitness']:.3f}, best possible recall {scores['best_possible_recall']:.3f}, "
        f"mean IoU {scores['mean_iou']:.3f}, {scores['anchors_per_box']:.2f} anchors per box."
        for name, scores in (("the model's own", record["default"]), ("fitted", record))
    ]
    lines.append(f"Using the {record['used']} anchors: {record['reason']}.")
    if record["tiny_boxes"]:
        lines.append(
            f"Warning: {record['tiny_boxes']} of {record['boxes']} boxes have a side under {TINY_PX} px at this "
            "--img-size, and will rarely be detected. Raise it, or give --tile on."
        )
    return "\n".join(lines)
