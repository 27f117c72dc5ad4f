"""A model's detections on a dataset, mapped to the dataset's class ids."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from yolobatch.config.options import DeviceResources
from yolobatch.data.store.catalog import Dataset
from yolobatch.data.store.manifest import ImageRecord
from yolobatch.errors import UserError
from yolobatch.evaluation.coco import CocoEvaluator
from yolobatch.evaluation.inference import detect_dataset
from yolobatch.evaluation.parts import OnDiskChunks
from yolobatch.inference.limits import compute_max_detections
from yolobatch.inference.nms import Candidates, apply_nms
from yolobatch.inference.thresholds import Thresholds, build_eval_thresholds
from yolobatch.models.class_names import match_classes
from yolobatch.models.weights.files import Weights
from yolobatch.structures.geometry import convert_xyxy_to_xywh
from yolobatch.structures.tables import DetectionTable


class DatasetDetections(NamedTuple):
    multi_label_chunks: OnDiskChunks  # multi-label, for mAP and for review
    predictions: OnDiskChunks  # as `predict` returns them, for precision, recall, thresholds and error analysis
    max_det: int  # the maximum number of detections per image
    truncation_scores: np.ndarray  # by image id: the score below which max_det may have dropped detections, or 0

    def summarize_truncation(self, evaluator: CocoEvaluator, confidence: float) -> dict[str, int]:
        """Return the detection limit and the number of images in which it dropped scores above `confidence`.

        Low-confidence detections reach any limit, which is harmless, so they are not considered.
        """
        truncated_by_evaluator = (
            evaluator.find_truncated_images(chunk[chunk.score > confidence]) for chunk in self.multi_label_chunks
        )
        image_ids = np.unique(
            np.concatenate([np.flatnonzero(self.truncation_scores > confidence), *truncated_by_evaluator])
        )
        return {"max_det_per_image": self.max_det, "images_at_cap": len(image_ids)}


def map_class_ids(weights: Weights, classes: list[str], single_cls: bool) -> np.ndarray:
    """Return the dataset's class id for each of the model's classes, matched by name; -1 if there is no match."""
    if single_cls:
        return np.zeros(len(weights.classes), int)
    if not (matched := match_classes(weights.classes, classes)):
        raise UserError(
            f"The model knows {', '.join(weights.classes[:5])}..., but the dataset has {', '.join(classes[:5])}. "
            "Score boxes alone with --single-cls, or match the names by giving --data and --rename."
        )
    return np.array([matched.get(class_id, -1) for class_id in range(len(weights.classes))])


def run_inference(
    weights: Weights,
    class_ids: np.ndarray,
    dataset: Dataset,
    records: list[ImageRecord],
    img_size: int,
    resources: DeviceResources,
    on_cluster: bool,
    temporary_directory: Path,
    user_max_det: int | None = None,
) -> DatasetDetections:
    dataset.load_manifest().require_tone_map(weights.tone_map)
    thresholds = build_eval_thresholds(weights.max_det or compute_max_detections(records), user_max_det)
    max_det, truncation_scores = thresholds.max_det, np.zeros(len(records) + 1)
    merges_classes = np.bincount(class_ids[class_ids >= 0]).max() > 1

    def map_to_dataset_classes(detections: DetectionTable) -> DetectionTable:
        if len(detections) >= max_det:
            image_id = detections.image_id[0]
            truncation_scores[image_id] = max(
                truncation_scores[image_id], min(detections.score.min(), thresholds.unlimited_above)
            )
        detections = detections.map_classes(class_ids)
        return remove_duplicates(detections) if merges_classes and len(detections) else detections

    by_image = detect_dataset(
        weights, dataset, records, img_size, resources, on_cluster, temporary_directory, thresholds
    )
    chunks, predictions = OnDiskChunks([], temporary_directory), OnDiskChunks([], temporary_directory)
    for multi_label_rows, predicted_rows in by_image:
        chunks.append(map_to_dataset_classes(multi_label_rows))
        predictions.append(map_to_dataset_classes(predicted_rows))
    return DatasetDetections(chunks, predictions, max_det, truncation_scores)


def remove_duplicates(detections: DetectionTable) -> DetectionTable:
    """Apply NMS again to one image's detections, so that an object detected under two merged classes counts once."""
    detections = detections[np.argsort(-detections.score, kind="stable")]
    candidates = Candidates(detections.xyxy, detections.score, detections.class_id)
    kept, _ = apply_nms(candidates, Thresholds(max_det=len(detections)))
    xywh = convert_xyxy_to_xywh(kept.boxes).round(3)
    return DetectionTable.from_fields(detections.image_id[0], xywh, kept.scores, kept.class_ids)
