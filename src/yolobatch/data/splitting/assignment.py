"""Assigning each image to the train, val or test split."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import xxhash

from yolobatch.config.options import SplitOptions
from yolobatch.data.records import IN_NO_SPLIT, SPLITS, Finding, Sample
from yolobatch.data.splitting.duplicates import DisjointSet, find_near_duplicates
from yolobatch.data.splitting.history import SplitHistory
from yolobatch.data.store.manifest import ImageRecord
from yolobatch.errors import UserError
from yolobatch.imaging.thumbnails import THUMBNAIL_BYTES

IDENTICAL, SIMILAR = "identical images", "near-identical images"

_UNASSIGNED = "free"  # no predefined split: the image may be assigned to any
_AUGMENTED = re.compile(r"(.+)\.rf\.[0-9a-f]{32}\.\w+")  # as Roboflow names each copy of an upload
_MAX_AUGMENTED = 50

IndexPairs = list[tuple[int, int]]


class SplitResult(NamedTuple):
    splits: list[str | None]  # None excludes a sample
    findings: list[Finding]
    groups: DisjointSet
    history: SplitHistory  # updated with these samples
    is_predefined: bool
    is_from_history: bool  # more than half of the samples took their split from the history

    def map_names_to_groups(self, sample_indices: list[int], records: list[ImageRecord]) -> dict[str, int]:
        """Return the group id by record name, for the groups with two or more members among `sample_indices`."""
        roots = list(map(self.groups.find_root, sample_indices))
        group_ids = {
            root: group_id for group_id, root in enumerate(root for root, size in Counter(roots).items() if size > 1)
        }
        return {record.name: group_ids[root] for record, root in zip(records, roots, strict=True) if root in group_ids}


def assign_splits(
    samples: list[Sample],
    class_ids: list[tuple[int, ...]],
    options: SplitOptions,
    history: SplitHistory,
    unsplit_parts: list[bool],
) -> SplitResult:
    """Assign each of `samples` to a split, and update `history`.

    An image keeps its predefined or previous split. A new image takes the split of its group, or else is sampled to
    reach the fractions in `options`. `samples` must be sorted by digest, so that the result depends on neither file
    names nor listing order.
    """
    identical = [
        (index - 1, index) for index in range(1, len(samples)) if samples[index - 1].digest == samples[index].digest
    ]
    thumbnails = np.frombuffer(
        b"".join([sample.thumbnail.ljust(THUMBNAIL_BYTES, b"\0") for sample in samples]), np.uint8
    )
    similar = find_near_duplicates(thumbnails.reshape(-1, THUMBNAIL_BYTES))
    similar = [(first, second) for first, second in similar if samples[first].digest != samples[second].digest]
    group_by_pairs = _find_group_by_pairs(samples, options.group_by)

    predefined, findings = _resolve_predefined_splits(samples, options.resplit, unsplit_parts)
    predefined_names = {split for split in predefined if split and split != _UNASSIGNED}
    fractions = {"val": options.val_fraction, "test": options.test_fraction}
    fractions = {split: fraction for split, fraction in fractions.items() if fraction}
    needs_sampling = _UNASSIGNED in predefined or not predefined_names >= fractions.keys()
    likely_duplicates = similar + _find_augmented_pairs(samples, predefined)
    groups = _build_groups(
        len(samples),
        identical + group_by_pairs,
        likely_duplicates,
        options.val_fraction,
        findings if needs_sampling else [],
    )

    def is_split_allowed(index: int, split: str) -> bool:
        """Return whether a sample may be in `split`. Splits that are not predefined may take train images."""
        return predefined[index] in (_UNASSIGNED, split) or (
            predefined[index] == "train" and split not in predefined_names
        )

    splits = [split if split in ("val", "test") else None for split in predefined]
    restored_count = 0
    for index, sample in enumerate(samples):
        if predefined[index] and (previous_split := history.splits.get(sample.digest)):
            if is_split_allowed(index, previous_split) or (
                predefined[index] == "train" and sample.digest in history.drawn_from_train
            ):
                splits[index] = previous_split
                restored_count += 1
            else:
                action = f"moved from {previous_split} to {predefined[index]}, as the data now says"
                findings.append(Finding(sample.display_path, "supplied split has changed", action))
    new_indices = [index for index, split in enumerate(splits) if predefined[index] and not split]
    _inherit_group_splits(new_indices, splits, groups, is_split_allowed, identical)

    for split, fraction in fractions.items():
        pool = [
            index
            for index, predefined_split in enumerate(predefined)
            if predefined_split in (_UNASSIGNED, "train") and is_split_allowed(index, split)
        ]
        members = defaultdict(list)
        for index in pool:
            if not splits[index]:
                members[groups.find_root(index)].append(index)
        if members:
            shuffled = sorted(
                members.values(), key=lambda indices: _compute_sort_key(samples[indices[0]].digest, options.split_seed)
            )
            split_indices, train_indices = (
                [index for index in pool if splits[index] == name] for name in (split, "train")
            )
            target_count = max(1, round(fraction * len(pool)))
            for group in _sample_stratified_groups(shuffled, class_ids, target_count, split_indices, train_indices):
                for index in shuffled[group]:
                    splits[index] = split
        if split not in splits:
            findings.append(Finding("", f"no {split} images", "there are too few distinct images to spare one"))
    for index in new_indices:
        splits[index] = splits[index] or "train"

    for sample, predefined_split, final_split in zip(samples, predefined, splits, strict=True):
        if final_split:
            history.splits[sample.digest] = final_split
            if predefined_split == "train" and final_split != "train":
                history.drawn_from_train.add(sample.digest)
            elif predefined_split != _UNASSIGNED:
                history.drawn_from_train.discard(sample.digest)
    for kind, pairs in ((IDENTICAL, identical), (SIMILAR, similar), ("group in two splits", group_by_pairs)):
        for first, second in pairs:
            first_split, second_split = splits[first], splits[second]
            if first_split and second_split and (first_split != second_split or pairs is not group_by_pairs):
                action = (
                    f"both in {first_split}"
                    if first_split == second_split
                    else f"left in {first_split} and {second_split}"
                )
                findings.append(Finding(samples[first].display_path, kind, action, samples[second].display_path))
    return SplitResult(splits, findings, groups, history, bool(predefined_names), 2 * restored_count > len(samples))


def _inherit_group_splits(
    new_indices: list[int],
    splits: list[str | None],
    groups: DisjointSet,
    is_split_allowed: Callable[[int, str], bool],
    identical: IndexPairs,
) -> None:
    """Give each new image the split of its exact duplicate, else of its group. Train wins if a group has several."""
    for first, second in [*identical, *((second, first) for first, second in reversed(identical))]:
        if not splits[second] and (split := splits[first]) and is_split_allowed(second, split):
            splits[second] = split
    splits_by_group = defaultdict(set)
    for index, split in enumerate(splits):
        if split and groups.count_members(index) > 1:
            splits_by_group[groups.find_root(index)].add(split)
    for index in new_indices if splits_by_group else ():
        candidates = (
            split
            for split in SPLITS
            if split in splits_by_group.get(groups.find_root(index), ()) and is_split_allowed(index, split)
        )
        splits[index] = splits[index] or next(candidates, None)


def _resolve_predefined_splits(
    samples: list[Sample], resplit: bool, unsplit_parts: list[bool]
) -> tuple[list[str | None], list[Finding]]:
    """Return each sample's predefined split, and the findings. Train duplicates of held-out images get None.

    Without a usable predefined split, or with `resplit`, every sample is _UNASSIGNED.
    """
    unsplit: list[str | None] = [_UNASSIGNED] * len(samples)
    splits = [sample.split for sample in samples]
    predefined_names = set(splits)
    if predefined_names == {None}:
        return unsplit, []
    if resplit:
        return unsplit, [Finding("", "supplied split set aside", "split all images anew, as --resplit asks")]
    for index, sample in enumerate(samples):
        if not sample.split and unsplit_parts[sample.part]:
            splits[index] = _UNASSIGNED
        elif not sample.split and "train" not in predefined_names:
            splits[index] = "train"

    findings = []
    held_out = {sample.digest: sample for sample in samples if sample.split in ("val", "test")}
    for index, sample in enumerate(samples):
        if splits[index] is None:
            findings.append(Finding(sample.display_path, *IN_NO_SPLIT))
        elif splits[index] == "train" and (duplicate := held_out.get(sample.digest)):
            splits[index] = None
            findings.append(
                Finding(
                    sample.display_path,
                    IDENTICAL,
                    f"taken out of train: it is in {duplicate.split}",
                    duplicate.display_path,
                )
            )
    if not held_out or not ("train" in splits or _UNASSIGNED in splits):
        return unsplit, [Finding("", "no usable split supplied", "split all images anew")]
    return splits, findings


def _find_group_by_pairs(samples: list[Sample], pattern: str | None) -> IndexPairs:
    if not pattern:
        return []
    first_indices: dict[tuple[str, ...], int] = {}
    pairs = []
    for index, sample in enumerate(samples):
        # Match the file name before the full path, so that ^ anchors at the start of the name.
        if match := re.search(pattern, sample.image.rpartition("/")[2]) or re.search(pattern, sample.image):
            first_index = first_indices.setdefault(match.groups() or (match.group(),), index)
            if first_index != index:
                pairs.append((first_index, index))
    if not first_indices:
        raise UserError(f"--group-by {pattern} matches no image path, such as {samples[0].image}.")
    return pairs


def _find_augmented_pairs(samples: list[Sample], predefined: list[str | None]) -> IndexPairs:
    """Return index pairs of augmented copies of one image, such as crops, identified by their Roboflow names.

    Different uploads may share a name, so no pair spans two predefined splits.
    """
    copies = defaultdict(list)
    for index, sample in enumerate(samples):
        if ".rf." in sample.image and (match := _AUGMENTED.fullmatch(sample.image.rpartition("/")[2])):
            copies[match[1], sample.part, predefined[index]].append(index)
    return [
        (indices[0], index) for indices in copies.values() if len(indices) <= _MAX_AUGMENTED for index in indices[1:]
    ]


def _build_groups(
    sample_count: int,
    required_pairs: IndexPairs,
    similar_pairs: IndexPairs,
    val_fraction: float,
    findings: list[Finding],
) -> DisjointSet:
    """Return the groups of images that must share a split. Every one of `required_pairs` is merged."""
    components, groups = DisjointSet(sample_count), DisjointSet(sample_count)
    for pair in required_pairs + similar_pairs:
        components.merge_sets(*pair)
    for pair in required_pairs:
        groups.merge_sets(*pair)
    # With a fixed camera, most images form one connected component. Then only the most similar pairs are merged.
    max_group_size, cut_count = max(2, round(sample_count * val_fraction / 2)), 0
    for first, second in similar_pairs:
        in_giant_component = components.count_members(first) > max(2, sample_count * 0.6)
        if not in_giant_component or groups.count_members(first) + groups.count_members(second) <= max_group_size:
            groups.merge_sets(first, second)
        else:
            cut_count += groups.find_root(first) != groups.find_root(second)
    if cut_count:
        action = "kept only the closest together, so scores may flatter; name the recordings with --group-by"
        findings.append(Finding("", "most images look alike", action))
    return groups


def _compute_sort_key(digest: str, seed: int) -> int:
    return xxhash.xxh3_64_intdigest(f"{seed}:{digest}".encode())


def _sample_stratified_groups(
    groups: list[list[int]],
    class_ids: list[tuple[int, ...]],
    target_count: int,
    split_indices: list[int],
    train_indices: list[int],
) -> set[int]:
    """Return the indices of `groups` that bring a split to about `target_count` images, stratified by class.

    Classes are sampled rarest first. `split_indices` are the images that are already in the split, and `train_indices`
    those that stay in train.
    """
    groups_by_class: dict[int, list[int]] = defaultdict(list)
    classes_by_group = [
        class_ids[indices[0]] if len(indices) == 1 else set().union(*(class_ids[index] for index in indices))
        for indices in groups
    ]
    for group, classes in enumerate(classes_by_group):
        for class_id in classes:
            groups_by_class[class_id].append(group)
    train_counts = Counter(class_id for index in train_indices for class_id in class_ids[index])
    remaining_counts = {
        class_id: len(class_groups) + train_counts[class_id] for class_id, class_groups in groups_by_class.items()
    }
    sizes = list(map(len, groups))
    fraction = target_count / (sum(sizes) + len(split_indices) + len(train_indices))
    selected: set[int] = set()
    class_counts, split_size = (
        Counter(class_id for index in split_indices for class_id in class_ids[index]),
        len(split_indices),
    )
    max_selected = len(groups) if train_indices else len(groups) - 1

    def can_select(group: int) -> bool:
        """Return whether `group` can be selected and still leave train at least one group of every class."""
        return (
            group not in selected
            and len(selected) < max_selected
            and all(remaining_counts[c] > 1 for c in classes_by_group[group])
        )

    def select_group(group: int) -> None:
        nonlocal split_size
        selected.add(group)
        split_size += sizes[group]
        for class_id in classes_by_group[group]:
            remaining_counts[class_id] -= 1
        for index in groups[group]:
            class_counts.update(class_ids[index])

    totals = (
        Counter(class_id for indices in groups for index in indices for class_id in class_ids[index])
        + class_counts
        + train_counts
    )
    rarest_first = sorted(totals, key=lambda class_id: (totals[class_id], class_id))
    for class_id in rarest_first:  # every class is represented, even if that overshoots a little
        if not class_counts[class_id]:
            smallest = next(filter(can_select, sorted(groups_by_class[class_id], key=sizes.__getitem__)), None)
            if smallest is not None and split_size + sizes[smallest] <= 2 * target_count + 2:
                select_group(smallest)
    for class_id in rarest_first:
        class_target = round(fraction * totals[class_id])
        for group in groups_by_class[class_id]:
            if class_counts[class_id] >= class_target or split_size >= target_count:
                break
            if sizes[group] <= min(
                target_count - split_size, 1.5 * (class_target - class_counts[class_id])
            ) and can_select(group):
                select_group(group)
    for group, size in enumerate(sizes):
        if size <= target_count - split_size and can_select(group):
            select_group(group)
    # Only large groups are left. Select one more if that is closer to `target_count`, or the split is empty.
    if split_size < target_count and len(selected) < max_selected:
        unselected = (group for group in range(len(groups)) if group not in selected)
        smallest = min(unselected, key=lambda group: (not can_select(group), sizes[group]))
        if not split_size or (can_select(smallest) and sizes[smallest] < 2 * (target_count - split_size)):
            select_group(smallest)
    return selected
