"""Conversion of the samples' packed instances to the manifest's encoded instances, vectorised over images."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from yolobatch.data.preparation.box_validation import format_box_count
from yolobatch.data.records import Finding, PackedInstances, Sample, unpack_instances
from yolobatch.data.store.manifest import INSTANCE_BYTES, encode_instances
from yolobatch.structures.instances import IgnoreFlag, Instances

_BATCH_SIZE = 1000
# Finding kinds by drop reason. The first three reasons are the values of IgnoreFlag.
_FINDING_KINDS = ("", "difficult", "crowd", "repeated box", "class not selected")
_DUPLICATE, _NOT_SELECTED = 3, 4
_HASH_MULTIPLIERS = np.random.SeedSequence(0).generate_state(INSTANCE_BYTES // 8 + 1, np.uint64) | np.uint64(1)


class EncodedLabels(NamedTuple):
    """Each list has one element per sample."""

    encoded_instances: list[bytes]
    class_ids: list[tuple[int, ...]]  # the distinct classes of the training instances
    instance_counts: list[int]  # the number of training instances


def encode_labels(
    samples: list[Sample], ids: dict[str, int], keep_difficult: bool, findings: list[Finding]
) -> EncodedLabels:
    """Assign class `ids`, drop duplicates and unselected classes, and append what was dropped to `findings`.

    Each sample's `instances` is emptied, so that a large dataset is never in memory in both forms.
    """
    labels = EncodedLabels([], [], [])
    empty = PackedInstances()
    for batch in itertools.batched(samples, _BATCH_SIZE):
        _encode_batch(batch, ids, keep_difficult, labels, findings)
        for sample in batch:
            sample.instances = empty
    return labels


def _encode_batch(
    samples: Sequence[Sample], ids: dict[str, int], keep_difficult: bool, labels: EncodedLabels, findings: list[Finding]
) -> None:
    instances = unpack_instances([sample.instances for sample in samples], ids)
    image_index = np.arange(len(samples)).repeat([len(sample.instances.class_names) for sample in samples])
    if keep_difficult:
        instances.ignore_flag[instances.ignore_flag == IgnoreFlag.DIFFICULT] = IgnoreFlag.NONE
    drop_reason = instances.ignore_flag.copy()
    drop_reason[_find_duplicates(instances, image_index)] = _DUPLICATE
    drop_reason[instances.class_id < 0] = _NOT_SELECTED

    def compute_slices(sorted_image_index: np.ndarray, item_size: int = 1) -> list[slice]:
        """Return each sample's slice of a sequence that has `item_size` elements per index."""
        stops = (np.bincount(sorted_image_index, minlength=len(samples)).cumsum() * item_size).tolist()
        return list(map(slice, [0, *stops], stops))

    is_stored = drop_reason < _DUPLICATE
    is_trained = drop_reason == IgnoreFlag.NONE
    data = encode_instances(instances[is_stored])
    labels.encoded_instances.extend(map(data.__getitem__, compute_slices(image_index[is_stored], INSTANCE_BYTES)))
    labels.instance_counts.extend(np.bincount(image_index[is_trained], minlength=len(samples)).tolist())
    pairs = np.sort(image_index[is_trained] << 32 | instances.class_id[is_trained])
    pairs = pairs[np.diff(pairs, prepend=-1) != 0]
    labels.class_ids.extend(map(tuple((pairs & 0xFFFFFFFF).tolist()).__getitem__, compute_slices(pairs >> 32)))
    dropped = Counter(zip(image_index[~is_trained].tolist(), drop_reason[~is_trained].tolist(), strict=True))
    for (index, reason), count in dropped.items():
        sample = samples[index]
        action = (
            f"dropped {format_box_count(count)}{'; evaluation ignores detections there' if reason < _DUPLICATE else ''}"
        )
        findings.append(Finding(sample.prefix + sample.file, _FINDING_KINDS[reason], action, boxes=count))


def _find_duplicates(instances: Instances, image_index: np.ndarray) -> list[int]:
    """Return the indices of instances that equal a previous one in their image. Only equal hashes are compared."""
    words = np.frombuffer(encode_instances(instances), np.uint64).reshape(-1, INSTANCE_BYTES // 8)
    hashes = (words ^ words >> np.uint64(32)) @ _HASH_MULTIPLIERS[:-1]
    hashes += image_index.astype(np.uint64) * _HASH_MULTIPLIERS[-1]
    ordered = np.sort(hashes)
    first_indices: dict[tuple[int, bytes], int] = {}
    candidates = np.flatnonzero(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]])).tolist()
    return [i for i in candidates if first_indices.setdefault((image_index[i], words[i].tobytes()), i) != i]
