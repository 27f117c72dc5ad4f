"""Assignment of images to folds, and the training dataset of each fold."""

from collections import Counter, defaultdict

import msgspec
import numpy as np
from msgspec.structs import replace

from yolobatch.data.store.catalog import Dataset
from yolobatch.data.store.manifest import ImageRecord, Manifest, compute_image_keys
from yolobatch.errors import UserError
from yolobatch.evaluation.selection import exclude_training_images, has_boxes
from yolobatch.storage import compute_digest
from yolobatch.workspace.layout import encode_json

NO_FOLD = -1  # the fold of images in the test split


def assign_folds(manifest: Manifest, groups: dict[str, int], folds: int, seed: int) -> list[int]:
    """Return the fold of each image record, or `NO_FOLD` for the test split.

    Groups are never divided. The folds are stratified by image count, by class and by membership of the val split.
    """
    records, image_groups = manifest.image_records, _group_image_indices(manifest.image_records, groups)
    any_image, any_box, in_val = range(len(manifest.classes), len(manifest.classes) + 3)

    def list_strata(record: ImageRecord) -> list[int]:
        stratum_ids = [any_image, *set(record.instances.drop_ignored().class_id.tolist())]
        if len(stratum_ids) > 1:
            stratum_ids += [any_box, in_val] if record.split == "val" else [any_box]
        return stratum_ids

    counts = [
        Counter(stratum for image_index in image_indices for stratum in list_strata(records[image_index]))
        for image_indices in image_groups
    ]
    totals: Counter[int] = Counter()
    for count in counts:
        totals.update(count)
    if (labelled_count := sum(any_box in count for count in counts)) < max(folds, 4):
        raise UserError(
            f"{folds} folds need {max(folds, 4)} images with boxes that share no group, and outside the test split "
            f"there are {labelled_count}. Lower --folds, label more images, or check --group-by."
        )

    def compute_sort_key(group_index: int) -> tuple[int, int, str]:
        """Order large groups first, because small ones can restore the balance; then groups with rare classes."""
        tie_breaker = compute_digest(f"{seed}:{records[image_groups[group_index][0]].digest}".encode())
        return -len(image_groups[group_index]), min(totals[stratum] for stratum in counts[group_index]), tie_breaker

    fold_counts, assigned = np.zeros((in_val + 1, folds)), [NO_FOLD] * len(records)
    for group_index in sorted(range(len(image_groups)), key=compute_sort_key):
        group_strata, sizes = list(counts[group_index]), np.array(list(counts[group_index].values()))
        # Greedily minimize the squared deviations from equal fractions. A fold without boxes has priority.
        costs = sizes / [totals[stratum] for stratum in group_strata] @ fold_counts[group_strata]
        if any_box in group_strata and not fold_counts[any_box].all():
            costs[fold_counts[any_box] > 0] = np.inf
        fold_counts[group_strata, fold := int(costs.argmin())] += sizes
        for image_index in image_groups[group_index]:
            assigned[image_index] = fold
    return assigned


def build_fold_dataset(dataset: Dataset, assigned: list[int], fold: int) -> Dataset:
    """Return `dataset` without the images of `fold` and without the test split.

    The remaining images keep their splits, and therefore their image cache shards. Training selects its best epoch on
    the remaining val images.
    """
    manifest, provenance = dataset.load_manifest(), dataset.read_provenance()
    indices = [index for index, subset in enumerate(assigned) if subset not in (fold, NO_FOLD)]
    manifest = replace(manifest, image_records=[manifest.image_records[index] for index in indices])
    _ensure_both_splits(manifest, provenance.groups, fold)
    encoded = msgspec.msgpack.encode(manifest)
    if not (subset := Dataset(dataset.workspace, compute_digest(encoded))).exists():
        audit = {"images": {split: len(manifest.select_split(split)) for split in ("train", "val")}}
        source_indices, paths = (
            [provenance.source_numbers[index] for index in indices],
            [provenance.paths[index] for index in indices],
        )
        subset.write_metadata(
            encoded, encode_json(audit), replace(provenance, source_numbers=source_indices, paths=paths)
        )
    return subset


def _ensure_both_splits(manifest: Manifest, groups: dict[str, int], fold: int) -> None:
    """If removing `fold` leaves train or val without boxes, make the smallest group with boxes the val split."""
    train = manifest.select_split("train")
    if has_boxes(train) and has_boxes(
        exclude_training_images(manifest.select_split("val"), manifest, groups, compute_image_keys(train))
    ):
        return
    image_groups = (
        [manifest.image_records[index] for index in indices]
        for indices in _group_image_indices(manifest.image_records, groups)
    )
    if len(labelled := list(filter(has_boxes, image_groups))) < 2:
        raise UserError(f"Without fold {fold}, too few images have boxes to train and validate on. Raise --folds.")
    names = {record.name for record in min(labelled, key=len)}
    for record in manifest.image_records:
        record.split = "val" if record.name in names else "train"


def _group_image_indices(records: list[ImageRecord], groups: dict[str, int]) -> list[list[int]]:
    """Return the indices into `records` of each group and of each ungrouped image, excluding the test split."""
    members = defaultdict(list)
    for index, record in enumerate(records):
        if record.split != "test":
            members[groups.get(record.name, record.name)].append(index)
    return list(members.values())
