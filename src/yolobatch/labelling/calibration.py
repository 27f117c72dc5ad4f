"""Estimation of the probability of a label error from its features, fitted to the current dataset and model.

Errors of each kind are simulated on the labels, and a logistic regression separates their features from those of the
observed labels. This needs no threshold, and relies on the detector only as far as it agrees with the other labels.
"""

from typing import NamedTuple

import numpy as np

from yolobatch.labelling.features import NO_INDEX, LabelFeatures, find_overlaps
from yolobatch.structures.geometry import convert_xyxy_to_xywh
from yolobatch.structures.tables import GroundTruthTable

LABEL_KINDS = ("wrong_class", "misplaced", "spurious")
KINDS = ("missing", *LABEL_KINDS)
PRIOR = 0.01  # the assumed fraction of boxes with each kind of error

_SIMULATED_ERRORS, _MAX_REPEATS = 6000, 20  # errors per kind; a small dataset's labels are reused
_SHIFTS, _LOG_SCALE = (0.15, 0.6), 0.25  # of a misplaced box, relative to its size
_ON_OBJECT_IOU = 0.3
_RIDGE, _CLASS_RIDGE, _NEWTON_STEPS = 0.3, 2.0, 15
_MAX_CLASSES = 100  # only this many of the most frequent classes get their own coefficient


class LogisticModel(NamedTuple):
    """A logistic regression with a per-class intercept."""

    mean: np.ndarray
    scale: np.ndarray
    class_ids: np.ndarray
    weights: np.ndarray

    def build_design_matrix(self, features: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
        standardised = (features - self.mean) / self.scale
        return np.column_stack([np.ones(len(features)), standardised, class_ids[:, None] == self.class_ids])

    def __call__(self, features: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
        """Return the odds of a label error for each row of `features`."""
        return PRIOR * np.exp((self.build_design_matrix(features, class_ids) @ self.weights).clip(-30, 30))


def fit_issue_models(label_features: LabelFeatures, sizes: np.ndarray) -> dict[str, LogisticModel]:
    """Fit a model for each kind of label error that the labels and detections allow to be simulated."""
    labels, detections, rng = label_features.labels, label_features.detections, np.random.default_rng(0)
    models, (unlabelled, labelled) = {}, label_features.partition_detections()
    if len(labelled):
        simulated = (
            label_features.compute_detection_features(labelled, without_label=True),
            detections.class_id[labelled],
        )
        models["missing"] = _fit_logistic_model(
            (label_features.compute_detection_features(unlabelled), detections.class_id[unlabelled]), simulated, 1
        )
    if not len(labels):
        return models
    observed = label_features.compute_label_features(labels, np.arange(len(labels))).features, labels.class_id
    repeats = int(np.clip(_SIMULATED_ERRORS // len(labels), 1, _MAX_REPEATS))
    label_indices = np.tile(np.arange(len(labels)), repeats)
    for kind in LABEL_KINDS if len(np.unique(labels.class_id)) > 1 else LABEL_KINDS[1:]:
        boxes = _simulate_label_errors(kind, labels[label_indices], sizes, rng)
        replaced_indices = label_indices
        if kind == "spurious":  # a box that lands on an object is not spurious
            pairs = find_overlaps(boxes, labels)
            boxes = boxes[np.delete(np.arange(len(boxes)), pairs.first[pairs.iou > _ON_OBJECT_IOU])]
            replaced_indices = np.full(len(boxes), NO_INDEX)
        features = label_features.compute_label_features(boxes, replaced_indices).features
        models[kind] = _fit_logistic_model(observed, (features, boxes.class_id), 1 / repeats)
    return models


def _simulate_label_errors(
    kind: str, boxes: GroundTruthTable, sizes: np.ndarray, rng: np.random.Generator
) -> GroundTruthTable:
    """Simulate a label error of this `kind` in each of `boxes`, in place."""
    top_left, box_sizes = np.hsplit(boxes.xywh, 2)
    image_sizes = sizes[boxes.image_id]
    if kind == "wrong_class":
        unique_classes, class_indices = np.unique(boxes.class_id, return_inverse=True)
        boxes.class_id = unique_classes[
            (class_indices + rng.integers(1, len(unique_classes), len(boxes))) % len(unique_classes)
        ]
        return boxes
    if kind == "spurious":
        top_left = rng.random(box_sizes.shape) * (image_sizes - box_sizes)
    else:
        angles, scaled = (
            rng.uniform(0, 2 * np.pi, len(boxes)),
            box_sizes * np.exp(rng.normal(0, _LOG_SCALE, box_sizes.shape)),
        )
        shifts = np.column_stack([np.cos(angles), np.sin(angles)]) * rng.uniform(*_SHIFTS, (len(boxes), 1))
        top_left, box_sizes = top_left + shifts * box_sizes + (box_sizes - scaled) / 2, scaled
    bottom_right, top_left = (top_left + box_sizes).clip(1, image_sizes), top_left.clip(0, image_sizes - 1)
    boxes.xywh = convert_xyxy_to_xywh(np.hstack([top_left, bottom_right]))
    return boxes


def _fit_logistic_model(
    observed: tuple[np.ndarray, np.ndarray], simulated: tuple[np.ndarray, np.ndarray], weight: float
) -> LogisticModel:
    """Fit a classifier of `simulated` against `observed`, each a tuple of features and class ids.

    `weight` scales the simulated samples so that they count as one error per label.
    """
    features, class_ids = (np.concatenate(columns) for columns in zip(observed, simulated, strict=True))
    unique_classes, counts = np.unique(class_ids, return_counts=True)
    frequent_classes = unique_classes[np.argsort(-counts, kind="stable")[:_MAX_CLASSES]]
    model = LogisticModel(
        features.mean(0),
        features.std(0) + 1e-3,
        frequent_classes,
        np.zeros(1 + features.shape[1] + len(frequent_classes)),
    )
    design, is_error = model.build_design_matrix(features, class_ids), np.arange(len(features)) >= len(observed[0])
    ridge = np.repeat([_RIDGE, _CLASS_RIDGE], [1 + features.shape[1], len(frequent_classes)])
    sample_weights, weights = np.where(is_error, weight, 1.0), model.weights
    for _ in range(2):
        for _ in range(_NEWTON_STEPS):
            probabilities = 1 / (1 + np.exp(-(design @ weights).clip(-30, 30)))
            gradient = design.T @ (sample_weights * (probabilities - is_error)) + ridge * weights
            step = np.linalg.solve(
                (design.T * (sample_weights * probabilities * (1 - probabilities))) @ design + np.diag(ridge), gradient
            )
            weights -= step / max(1, np.abs(step).max())  # a full Newton step may overshoot on separable data
        # The observed labels contain errors too. Likely errors are down-weighted in the second fit.
        sample_weights[~is_error] = 1 / (1 + model(*observed))
    return model
