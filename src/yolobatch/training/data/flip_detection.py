"""Detection of classes that a horizontal flip confuses, such as letters, digits and arrows."""

from itertools import islice

import numpy as np
from PIL import Image

from yolobatch.data.store.catalog import Dataset
from yolobatch.data.store.manifest import ImageRecord
from yolobatch.imaging.decoding import decode_rgb
from yolobatch.structures.geometry import compute_box_sizes

_MAX_IMAGES, _BOXES_PER_IMAGE, _DECODED_PX, _MIN_BOX_PX = 200, 12, 1024, 10
_CELLS, _CELL_PX, _ORIENTATION_BINS = 4, 6, 6
_MIN_CROPS = 12
# Thresholds for the per-class and mean recall drop. Photographs of fish, cells, fire and chess pieces stay below both.
_MAX_CLASS_RECALL_DROP, _MAX_MEAN_RECALL_DROP = 0.85, 0.4


def is_flip_sensitive(dataset: Dataset, records: list[ImageRecord]) -> bool:
    """Return whether a nearest-centroid classifier misclassifies the box crops after a horizontal flip."""
    by_digest = sorted(records, key=lambda record: record.digest)
    labelled = list(islice((record for record in by_digest if len(record.instances.drop_ignored())), _MAX_IMAGES))
    if len({class_id for record in labelled for class_id in record.instances.drop_ignored().class_id}) < 2:
        return False
    rows = [(index % 2, *row) for index, record in enumerate(labelled) for row in _extract_crops(dataset, record)]
    if not rows:
        return False
    fold_ids, class_ids, crops = map(np.array, zip(*rows, strict=True))
    recall_drop = _compute_recall_drop(crops, class_ids, fold_ids)[np.bincount(class_ids) >= _MIN_CROPS]
    return bool(
        len(recall_drop)
        and (recall_drop.max() >= _MAX_CLASS_RECALL_DROP or recall_drop.mean() >= _MAX_MEAN_RECALL_DROP)
    )


def _compute_recall_drop(crops: np.ndarray, class_ids: np.ndarray, fold_ids: np.ndarray) -> np.ndarray:
    """Return each class's recall drop after a flip. Each of two folds is classified by the other's centroids."""
    features, flipped_features = _compute_edge_histograms(crops), _compute_edge_histograms(crops[:, :, ::-1])
    accuracy_drop = np.zeros(len(crops))
    for in_fold in (fold_ids == 0, fold_ids == 1):
        if len(reference_classes := np.unique(class_ids[~in_fold])):
            centroids = np.stack(
                [features[~in_fold & (class_ids == class_id)].mean(0) for class_id in reference_classes]
            )
            predicted, predicted_flipped = (
                reference_classes[(histograms[in_fold] @ centroids.T - (centroids**2).sum(1) / 2).argmax(1)]
                for histograms in (features, flipped_features)
            )
            accuracy_drop[in_fold] = (predicted == class_ids[in_fold]).astype(float) - (
                predicted_flipped == class_ids[in_fold]
            )
    return np.bincount(class_ids, accuracy_drop) / np.bincount(class_ids).clip(1)


def _extract_crops(dataset: Dataset, record: ImageRecord) -> list[tuple[int, np.ndarray]]:
    if not (data := dataset.try_read_image(record)):
        return []
    image = Image.fromarray(decode_rgb(data, min(_DECODED_PX, max(record.width, record.height)))).convert("L")
    instances = record.instances.drop_ignored()
    xyxy = (instances.xyxy * image.width / record.width).clip(0, image.size * 2)
    usable = np.flatnonzero(compute_box_sizes(xyxy).min(1) >= _MIN_BOX_PX)[:_BOXES_PER_IMAGE]
    size = (_CELLS * _CELL_PX,) * 2
    return [
        (int(instances.class_id[index]), np.asarray(image.resize(size, Image.Resampling.BILINEAR, tuple(xyxy[index]))))
        for index in usable
    ]


def _compute_edge_histograms(crops: np.ndarray) -> np.ndarray:
    """Return each crop's per-cell histograms of gradient orientation, which are invariant to colour and contrast."""
    gradient_y, gradient_x = np.gradient(crops.astype(np.float32), axis=(1, 2))
    angles = np.pi * np.arange(_ORIENTATION_BINS, dtype=np.float32) / _ORIENTATION_BINS
    alignment = np.cos(np.arctan2(gradient_y, gradient_x)[..., None] - angles)
    magnitudes = (
        np.hypot(gradient_y, gradient_x)[..., None] * ((alignment**2) ** 2) ** 2
    )  # `** 8` takes ten times as long
    cells = (
        magnitudes.reshape(-1, _CELLS, _CELL_PX, _CELLS, _CELL_PX, _ORIENTATION_BINS)
        .sum((2, 4))
        .reshape(len(crops), -1)
    )
    return cells / np.linalg.norm(cells, axis=1, keepdims=True).clip(1e-6)
