"""The confidence thresholds, IoU threshold and limits that select detections from a network's boxes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from yolobatch.config.options import DEFAULT_CONF, DEFAULT_IOU, DetectionOptions
from yolobatch.errors import UserError, format_suggestion
from yolobatch.inference.limits import DEFAULT_MAX_DET
from yolobatch.models.class_names import match_classes
from yolobatch.storage import Location
from yolobatch.structures.detections import SCORE_DECIMALS

_MIN_CANDIDATES, _CANDIDATES_PER_DETECTION = 30_000, 16
_MAX_METRICS_BYTES = 256 << 20
_UNREACHABLE_SCORE = 1.0  # no score exceeds it


class Thresholds(NamedTuple):
    """The defaults are for mAP evaluation. Prediction has a higher `confidence` and, by default, no `multi_label`."""

    confidence: float = 0.001  # the minimum over all classes
    iou: float = DEFAULT_IOU
    max_det: int = DEFAULT_MAX_DET
    class_confidences: tuple[float, ...] = ()  # by class id, if they differ
    scale_max_det: bool = False  # scale `max_det` with the area of a tiled image, if the user did not set it
    unlimited_above: float = _UNREACHABLE_SCORE  # detections with a higher score are exempt from `max_det`
    multi_label: bool = True  # a box counts for each class above `confidence`, and classes never suppress each other

    @property
    def max_candidates(self) -> int:
        """The candidate limit per image or tile, before NMS. Candidates above DEFAULT_CONF are exempt from it."""
        return max(_MIN_CANDIDATES, _CANDIDATES_PER_DETECTION * self.max_det)

    def may_truncate(self, candidate_count: int) -> bool:
        """Whether a backend that returned `candidate_count` candidates may have excluded some above `confidence`."""
        return candidate_count >= self.max_candidates and self.confidence < DEFAULT_CONF

    def get_max_detections(self, scores: np.ndarray) -> int:
        """Return the maximum number of detections for an image with these `scores`."""
        return max(self.max_det, int(np.count_nonzero(scores > self.unlimited_above)))

    def compute_keep_mask(self, scores: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
        """Return a mask of the `scores` above their class's threshold.

        Scores are first rounded as in the output files, since those are the values that `evaluate` counts.
        """
        threshold = np.take(self.class_confidences, class_ids) if self.class_confidences else self.confidence
        return scores.round(SCORE_DECIMALS) > threshold

    def lower_confidence(self, confidence: float) -> "Thresholds":
        """Return a copy with each threshold lowered to at most `confidence`, except for the excluded classes."""
        by_class = tuple(
            min(threshold, confidence) if threshold < _UNREACHABLE_SCORE else threshold
            for threshold in self.class_confidences
        )
        return self._replace(confidence=min(self.confidence, confidence), class_confidences=by_class)


def build_eval_thresholds(model_max_det: int, user_max_det: int | None = None) -> Thresholds:
    """Return the thresholds for evaluation.

    Without `user_max_det`, the limit applies only to low-confidence detections, so a denser image loses no object.
    """
    if user_max_det:
        return Thresholds(max_det=user_max_det)
    return Thresholds(max_det=model_max_det, unlimited_above=DEFAULT_CONF)


def resolve_thresholds(
    options: DetectionOptions, classes: list[str], model_max_det: int | None, only: Sequence[str] = ()
) -> Thresholds:
    """Return the thresholds that `options` specify for a model with `classes`.

    `model_max_det` is the limit stored in its weights, if any. A non-empty `only` excludes all other classes.
    """
    eval_thresholds = build_eval_thresholds(model_max_det or DEFAULT_MAX_DET, options.max_det)
    thresholds = eval_thresholds._replace(
        iou=options.iou, scale_max_det=not options.max_det, multi_label=options.multi_label
    )
    conf = read_class_confidences(options.conf) if isinstance(options.conf, str) else options.conf
    if not isinstance(conf, dict) and not only:
        return thresholds._replace(confidence=conf)
    selected_ids, confidences = set(resolve_class_ids(only, classes)), _resolve_class_confidences(conf, classes)
    by_class = tuple(
        threshold if class_id in selected_ids else _UNREACHABLE_SCORE for class_id, threshold in enumerate(confidences)
    )
    return thresholds._replace(confidence=min(by_class), class_confidences=by_class)


def resolve_class_ids(only: Sequence[str], classes: list[str]) -> list[int]:
    """Return the sorted ids of the classes in `only`, given by name or, as in detect.py, by id. Empty selects all."""
    class_ids = match_classes(list(only), classes)
    for index, name in enumerate(only):
        if index not in class_ids:
            if name not in map(str, range(len(classes))):
                raise _make_unknown_class_error("--classes", name, classes)
            class_ids[index] = int(name)
    return sorted(set(class_ids.values())) or list(range(len(classes)))


class _StoredThresholds(msgspec.Struct):
    thresholds: dict[str, float] = {}


def read_class_confidences(url: str) -> dict[str, float]:
    """Return the per-class `thresholds` of the metrics.json at `url`."""
    file = Location.from_url(url)
    if file.get_kind() != "file":
        raise UserError(f"--conf: there is no file {file}. Give a number, cat=0.3,dog=0.5, or a metrics.json.")
    try:
        confidences = msgspec.json.decode(file.read_with_limit(_MAX_METRICS_BYTES), type=_StoredThresholds).thresholds
    except msgspec.DecodeError as error:
        raise UserError(f"--conf: {file} cannot be read as a metrics.json ({error}).") from None
    if not confidences or not all(0 <= value <= 1 for value in confidences.values()):
        raise UserError(
            f"--conf: {file} has no `thresholds` from 0 to 1. "
            "`yolobatch evaluate` with --min-recall or --min-precision writes them."
        )
    return confidences


def _resolve_class_confidences(confidences: float | Mapping[str, float], classes: list[str]) -> tuple[float, ...]:
    if not isinstance(confidences, Mapping):
        return (confidences,) * len(classes)
    by_name, class_ids = {}, match_classes(list(confidences), classes)
    for index, (class_name, confidence) in enumerate(confidences.items()):
        if index not in class_ids:
            raise _make_unknown_class_error("--conf", class_name, classes)
        by_name[classes[class_ids[index]]] = confidence
    return tuple(by_name.get(name, DEFAULT_CONF) for name in classes)


def _make_unknown_class_error(option: str, name: str, classes: list[str]) -> UserError:
    known_names = ", ".join(classes[:20]) + (", ..." if len(classes) > 20 else "")
    return UserError(
        f"{option}: the model has no class {name!r}, only {known_names}.{format_suggestion(name, classes)}"
    )
