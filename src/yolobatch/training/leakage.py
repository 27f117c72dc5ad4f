"""Leakage prevention: the images that a run's weights were trained on, and those that remain for validation."""

import numpy as np

from yolobatch.data.store.manifest import ImageRecord, Manifest, compute_image_keys
from yolobatch.errors import UserError
from yolobatch.evaluation.selection import exclude_training_images, has_boxes


def collect_training_hashes(manifest: Manifest, *previous_hashes: np.ndarray | None) -> np.ndarray:
    """Return the sorted union of the train split's image hashes and `previous_hashes`, from previous runs."""
    return np.unique(
        np.concatenate(
            [
                compute_image_keys(manifest.select_split("train")),
                *(hashes for hashes in previous_hashes if hashes is not None),
            ]
        )
    )


def select_validation_records(
    manifest: Manifest, groups: dict[str, int], training_image_hashes: np.ndarray
) -> list[ImageRecord]:
    """Return the val records that do not duplicate a training image: the same ones that `evaluate` uses."""
    records = manifest.select_split("val")
    leakage_free_records = exclude_training_images(records, manifest, groups, training_image_hashes)
    if len(leakage_free_records) < len(records) and not has_boxes(leakage_free_records):
        raise UserError(
            f"Nothing is left to validate on: {len(records) - len(leakage_free_records)} of the {len(records)} "
            "val images, and all that have boxes, are duplicates or near-duplicates of images in the train split or "
            "in the training of --weights. "
            "Add new images, use the split that those weights were trained with, or --resplit data that came split."
        )
    return leakage_free_records
