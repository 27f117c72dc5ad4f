"""Summarizing the differences between two dataset versions."""

from collections import defaultdict

from yolobatch.data.store.manifest import ImageRecord, Manifest


def describe_changes(previous: Manifest, current: Manifest) -> str:
    """Return a one-line summary of the changes from `previous` to `current`.

    Images are identified by digest, so a modified image counts as removed and added.
    """
    same_ids = previous.classes == current.classes[: len(previous.classes)]
    # Most records are equal in both versions, and need no further comparison.
    by_name = {record.name: record for record in previous.image_records} if same_ids else {}
    unchanged = {record.name for record in current.image_records if by_name.get(record.name) == record}
    old_by_digest, new_by_digest = _group_by_digest(previous, unchanged), _group_by_digest(current, unchanged)
    kept, relabelled, moved = len(unchanged), 0, 0
    for digest in old_by_digest.keys() & new_by_digest.keys():
        for old_record, new_record in zip(old_by_digest[digest], new_by_digest[digest], strict=False):
            kept += 1
            moved += old_record.split != new_record.split
            if not (same_ids and old_record.packed_boxes == new_record.packed_boxes):
                relabelled += _sort_instances(old_record, previous) != _sort_instances(new_record, current)
    added, removed = len(current.image_records) - kept, len(previous.image_records) - kept
    text = f"{added} images added, {removed} removed, {relabelled} relabelled"
    if moved:
        text += f", {moved} in another split"
    if new_classes := [name for name in current.classes if name not in previous.classes]:
        text += f"; new classes: {', '.join(new_classes[:12])}{', ...' if len(new_classes) > 12 else ''}"
    return text if same_ids else f"{text}; class ids have changed"


def _group_by_digest(manifest: Manifest, excluded_names: set[str]) -> dict[str, list[ImageRecord]]:
    records_by_digest = defaultdict(list)
    for record in manifest.image_records:
        if record.name not in excluded_names:
            records_by_digest[record.digest].append(record)
    return records_by_digest


def _sort_instances(record: ImageRecord, manifest: Manifest) -> list[tuple[str, list[float], int]]:
    """Return the instances in a form that depends neither on their order nor on class ids."""
    return sorted((manifest.classes[item.class_id], item.xyxy, item.ignore_flag) for item in record.instances)
