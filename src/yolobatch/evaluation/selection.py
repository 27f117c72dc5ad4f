"""Selection of evaluation images without leakage from the training data."""

from typing import NamedTuple

import numpy as np

from yolobatch.data.splitting.signatures import match_signatures, read_thumbnails, recover_signatures
from yolobatch.data.store.catalog import Dataset
from yolobatch.data.store.manifest import ImageRecord, Manifest, compute_image_keys
from yolobatch.models.weights.files import Weights
from yolobatch.workspace.layout import Workspace


class TrainingImageHashes(NamedTuple):
    """The hashes of the images that a model was trained on."""

    keys: np.ndarray
    signatures: np.ndarray


def get_signatures(weights: Weights, workspace: Workspace) -> np.ndarray:
    """Return the signatures of the training images of `weights`.

    Exports and weights from earlier releases store only keys, so their images are looked up in `workspace`.
    """
    if weights.seen_signatures is not None:
        return weights.seen_signatures
    return recover_signatures(np.empty(0, np.uint64) if weights.seen is None else weights.seen, workspace)


def find_training_hashes(weights: Weights, dataset: Dataset, *splits: str) -> np.ndarray | None:
    """Return `weights.seen`, plus the keys of those images' duplicates in `splits` (or "all") or in their groups.

    Training images that are in the dataset are not searched for: `split` already grouped them with their duplicates.
    """
    if weights.seen is None:
        return None
    records, groups = dataset.load_manifest().image_records, dataset.read_groups()
    if not len(absent_keys := np.setdiff1d(weights.seen, keys := compute_image_keys(records))):
        return weights.seen
    if not len(signatures := get_signatures(weights, dataset.workspace)):
        return weights.seen
    split_groups = {
        groups.get(record.name, record.name) for record in records if record.split in splits or "all" in splits
    }
    records = [records[index] for index in np.flatnonzero(~np.isin(keys, weights.seen))]
    records = [record for record in records if groups.get(record.name, record.name) in split_groups]
    matches, absent = (
        match_signatures(records, read_thumbnails(dataset, records), signatures),
        set(absent_keys.tolist()),
    )
    duplicates = [records[index] for index, originals in matches.items() if originals & absent]
    return np.union1d(weights.seen, compute_image_keys(duplicates))


def exclude_training_images(
    records: list[ImageRecord], manifest: Manifest, groups: dict[str, int], training_image_hashes: np.ndarray | None
) -> list[ImageRecord]:
    """Return the `records` that are not training images and share no group with a training image in `manifest`."""
    if training_image_hashes is None:
        return records
    training_names = {
        manifest.image_records[index].name
        for index in np.flatnonzero(np.isin(compute_image_keys(manifest.image_records), training_image_hashes))
    }
    training_groups = {groups[name] for name in training_names if name in groups}
    return [
        record
        for record in records
        if record.name not in training_names and groups.get(record.name) not in training_groups
    ]


def has_boxes(records: list[ImageRecord]) -> bool:
    return any(len(record.instances.drop_ignored()) for record in records)
