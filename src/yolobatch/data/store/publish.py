"""Writing a dataset version, and publishing it in OUT/dataset as a standard YOLO dataset with its audit."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np

from yolobatch.config.options import SplitOptions
from yolobatch.config.yaml_file import dump_yaml
from yolobatch.data.formats.pairing import get_stem
from yolobatch.data.formats.writers import format_yolo_files
from yolobatch.data.preparation.background import run_in_subprocess
from yolobatch.data.preparation.results import discard_results, read_versioned
from yolobatch.data.records import SPLITS, Finding
from yolobatch.data.splitting.history import write_history
from yolobatch.data.splitting.split import PendingDataset
from yolobatch.data.store.catalog import Dataset, find_latest_dataset, set_latest_dataset
from yolobatch.data.store.changes import describe_changes
from yolobatch.data.store.images import get_stored_image_file, read_verified_image, store_image
from yolobatch.data.store.manifest import ImageRecord, Manifest, collect_training_instances, read_manifest
from yolobatch.errors import UserError
from yolobatch.storage import FileCopy, Location, compute_digest
from yolobatch.structures.geometry import convert_xyxy_to_cxcywh
from yolobatch.workspace.layout import STATE_DIRECTORY, Workspace, encode_json
from yolobatch.workspace.managed_directory import UNVERIFIED, DirectoryScan

AUDIT_FORMAT = LABEL_DIGESTS_FORMAT = 1

_SPLIT_LIST_FILES = [f"{split}.txt" for split in SPLITS] + [
    f"ImageSets/Main/{name}.txt" for name in (*SPLITS, "trainval")
]
_SINGLE_FILES = ["data.yaml", "audit.json", "audit.html", *_SPLIT_LIST_FILES]
_MANAGED_NAMES = [*_SINGLE_FILES, "images", "labels"]
_LABEL_BATCH_SIZE = 20_000
_LABELS_PER_BATCH = 1000
_CONFLICT_HINT = (
    "Training never reads those: the dataset is made from --data. Make the changes there, then move these files "
    "elsewhere and run the command again."
)


class _LabelDigests(msgspec.Struct):
    digests: dict[str, str]  # of label files, by a digest of an image's size and boxes
    format: int = LABEL_DIGESTS_FORMAT


@contextmanager
def scan_dataset_in_background(
    options: SplitOptions, workspace: Workspace
) -> Iterator[Callable[[], DirectoryScan | None]]:
    """Scan OUT/dataset for modified files while the next version is computed. Yield a callable for the result."""

    def scan_dataset() -> DirectoryScan | None:
        return workspace.dataset_files.scan_files(_MANAGED_NAMES) if has_dataset else None

    has_dataset = not workspace.is_holdout and workspace.catalog.exists() and workspace.dataset_files.has_checksums()
    with run_in_subprocess(scan_dataset, fork=has_dataset and _is_all_local(options, workspace)) as wait_for_scan:
        yield wait_for_scan


def write_version(
    pending: PendingDataset,
    options: SplitOptions,
    workspace: Workspace,
    audit_page: Callable[[PendingDataset], str],
    wait_for_scan: Callable[[], DirectoryScan | None] = lambda: None,
) -> tuple[Dataset, str]:
    """Store the version and, unless it is a holdout, make it the latest. Return it and a summary of its changes."""
    manifest, audit = msgspec.msgpack.encode(pending.manifest), encode_json(build_audit(pending))
    dataset = Dataset(workspace, compute_digest(manifest))
    if workspace.is_holdout:
        if not (dataset.version_number and dataset.exists()):
            dataset.write_metadata(manifest, audit, pending.provenance)
        return dataset, f"Holdout {dataset.label}, apart from {workspace.dataset}."

    previous, fork = find_latest_dataset(workspace), _is_all_local(options, workspace)
    with run_in_subprocess(lambda: audit_page(pending).encode(), fork) as wait_for_page:
        _publish_dataset(pending, workspace, wait_for_scan, fork)
        split_files = _build_split_files(pending.manifest, workspace.dataset)
        workspace.dataset_files.add_files(split_files | {"audit.json": audit, "audit.html": wait_for_page()})
    dataset.write_metadata(manifest, audit, pending.provenance)
    write_history(workspace, options, pending.history)
    set_latest_dataset(dataset, pending.manifest.classes, pending.fresh_classes)
    workspace.sources.write(pending.files)
    workspace.manifest.write(manifest)
    workspace.dataset_files.mark_verified()
    if previous is None:
        return dataset, f"This is dataset {dataset.label}."
    if previous.id == dataset.id:
        return dataset, f"This is still dataset {dataset.label}: its images, boxes and splits are the same."
    changes = describe_changes(previous.load_manifest(), pending.manifest)
    return dataset, f"This is dataset {dataset.label}. Since {previous.label}: {changes}."


def _is_all_local(options: SplitOptions, workspace: Workspace) -> bool:
    return workspace.out.is_local and not any("://" in data.removeprefix("file://") for data in options.data)


def _publish_dataset(
    pending: PendingDataset, workspace: Workspace, wait_for_scan: Callable[[], DirectoryScan | None], fork: bool
) -> None:
    """Update the images and labels in OUT/dataset to this version. Files that are up to date are not rewritten."""
    dataset, records = workspace.dataset, pending.manifest.image_records
    image_paths, label_writer = [record.path for record in records], _LabelWriter(records, workspace)
    up_to_date = _remove_stale_files(pending, image_paths, label_writer, workspace, wait_for_scan)

    def read_image(index: int) -> tuple[str, FileCopy]:
        return records[index].name, _read_checked_image(records[index], pending.get_original_file(index), workspace)

    # Writing the label files takes as long as everything else, and threads would block each other, so fork.
    missing = [index for index, path in enumerate(image_paths) if path not in up_to_date]
    with run_in_subprocess(
        lambda: label_writer.write_missing_files(up_to_date), fork and 2 * len(missing) > len(image_paths)
    ) as wait_for_labels:
        for split in SPLITS:
            indices = [index for index in missing if records[index].split == split]
            (directory := dataset / f"images/{split}").make_directory()
            if indices:
                with workspace.dataset_files.track_new_files(
                    {image_paths[index]: records[index].digest for index in indices}
                ):
                    directory.write_files(directory.map(read_image, indices))
        wait_for_labels()


def _read_checked_image(record: ImageRecord, original: Location, workspace: Workspace) -> FileCopy:
    """Read and verify the image of `record` from the store, or from `original` if only that is local.

    A corrupt stored image is repaired from `original`.
    """
    stored_file = get_stored_image_file(workspace, record.digest)
    prefers_original = original.is_local and not stored_file.is_local
    image = read_verified_image([original, stored_file] if prefers_original else [stored_file, original], record.digest)
    if image is None:
        discard_results(workspace)
        raise UserError(
            f"The image {record.name} is missing from {workspace.images}, and cannot be copied from the source. "
            "Run the command again with --data, which converts the source again."
        )
    if image.source is original and not prefers_original:
        store_image(workspace, record.digest, image)
    return image


def relocate_split_lists(workspace: Workspace) -> None:
    """Rewrite the unmodified split lists if OUT has moved. They hold absolute paths, which darknet requires."""
    dataset = workspace.dataset
    if workspace.is_holdout or not (workspace.manifest.exists() and (dataset / "train.txt").exists()):
        return
    first_line = (dataset / "train.txt").read().partition(b"\n")[0].decode(errors="replace")
    previous_root = first_line.rpartition("/images/train/")[0]
    if previous_root in ("", str(dataset)):
        return
    manifest, files = read_manifest(workspace.manifest), workspace.dataset_files
    files.initialize_checksums(lambda: _infer_legacy_checksums(workspace))
    old_lists, new_lists = _build_split_files(manifest, previous_root), _build_split_files(manifest, dataset)
    for path in files.list_files(path for path in new_lists if new_lists[path] != old_lists[path]):
        if (dataset / path).read() == old_lists[path]:
            files.write(path, new_lists[path], replaces=compute_digest(old_lists[path]))


def _remove_stale_files(
    pending: PendingDataset,
    image_paths: list[str],
    label_writer: "_LabelWriter",
    workspace: Workspace,
    wait_for_scan: Callable[[], DirectoryScan | None],
) -> dict[str, str]:
    """Delete the previous version's stale files. Return the digests, by path, of the files that are up to date."""
    dataset, files = workspace.dataset, workspace.dataset_files
    names = dataset.list_names()
    if names and STATE_DIRECTORY not in names:
        raise UserError(f"{dataset} holds files that yolobatch did not write. Move them, or choose another --out.")
    files.initialize_checksums(lambda: _infer_legacy_checksums(workspace) if names else {})
    if not names:
        (dataset / STATE_DIRECTORY).write(
            "yolobatch makes this folder from the source. Edits here do not reach training.\n"
        )
        files.remove_stale_files(_MANAGED_NAMES, {}, _CONFLICT_HINT)
        return {}
    expected_digests = (
        dict(zip(image_paths, [record.digest for record in pending.manifest.image_records], strict=True))
        | label_writer.compute_digests()
    )
    return files.remove_stale_files(_MANAGED_NAMES, expected_digests, _CONFLICT_HINT, wait_for_scan())


def _infer_legacy_checksums(workspace: Workspace) -> dict[str, str]:
    """Return the checksums of an OUT/dataset that predates checksum manifests, mostly from the dataset manifest."""
    if not workspace.manifest.exists():
        return dict.fromkeys(workspace.dataset_files.list_files(_MANAGED_NAMES), UNVERIFIED)
    manifest = read_manifest(workspace.manifest)
    lists = {
        path: f"{compute_digest(data)} {UNVERIFIED}"
        for path, data in _build_split_files(manifest, workspace.dataset).items()
    }
    images = {record.path: record.digest for record in manifest.image_records}
    return (
        dict.fromkeys(_SINGLE_FILES, UNVERIFIED)
        | lists
        | images
        | _LabelWriter(manifest.image_records, workspace).compute_digests()
    )


class _LabelWriter:
    """Writes a version's label files and caches their digests.

    Formatting each file again only for its digest would cost as much as reading them all.
    """

    def __init__(self, records: list[ImageRecord], workspace: Workspace) -> None:
        self._image_records, self._workspace = records, workspace
        self._paths = [f"labels/{record.split}/{record.name.rpartition('.')[0]}.txt" for record in records]
        self._keys = [
            compute_digest(b"%d %d %b" % (record.width, record.height, record.packed_boxes)) for record in records
        ]

    def compute_digests(self) -> dict[str, str]:
        try:
            cached = read_versioned(self._workspace.label_digests, _LabelDigests, LABEL_DIGESTS_FORMAT).digests
        except (FileNotFoundError, msgspec.DecodeError):
            cached = {}
        missing = {
            key: record for key, record in zip(self._keys, self._image_records, strict=True) if key not in cached
        }
        cached |= zip(missing, map(compute_digest, _format_label_files(missing.values())), strict=True)
        return dict(zip(self._paths, map(cached.__getitem__, self._keys), strict=True))

    def write_missing_files(self, up_to_date: dict[str, str]) -> None:
        """Write the label files that are not in `up_to_date`, and add their digests to it."""
        files = self._workspace.dataset_files
        stale_labels = [
            (path, record)
            for path, record in zip(self._paths, self._image_records, strict=True)
            if path not in up_to_date
        ]
        for split in SPLITS:
            (directory := files.root / f"labels/{split}").make_directory()
            missing = {path: record for path, record in stale_labels if record.split == split}
            path_texts = zip(missing, _format_label_files(missing.values()), strict=True)
            for texts in map(dict, itertools.batched(path_texts, _LABEL_BATCH_SIZE)):
                digests = {path: compute_digest(text) for path, text in texts.items()}
                with files.track_new_files(digests):
                    directory.write_files((path.rpartition("/")[2], text) for path, text in texts.items())
                up_to_date |= digests
        by_key = dict(zip(self._keys, map(up_to_date.__getitem__, self._paths), strict=True))
        self._workspace.label_digests.write(msgspec.msgpack.encode(_LabelDigests(by_key)))


def build_audit(pending: PendingDataset) -> dict[str, Any]:
    image_counts = Counter(record.split for record in pending.manifest.image_records)
    read_count, kept_count = pending.boxes_read, pending.boxes_kept
    return {
        "format": AUDIT_FORMAT,
        "source_format": pending.format,
        "classes": pending.manifest.classes,
        "images": {split: image_counts[split] for split in SPLITS},
        "background": pending.background,
        "tone_map": pending.manifest.tone_map or None,
        "boxes": {"read": read_count, "kept": kept_count, "dropped": read_count - kept_count},
        "findings": pending.findings,
    }


def format_dataset_summary(pending: PendingDataset) -> str:
    audit = build_audit(pending)
    classes, boxes = audit["classes"], audit["boxes"]
    lines = [
        f"Images: {', '.join(f'{count} {split}' for split, count in audit['images'].items())}.",
        f"Background images among them: {audit['background']}.",
        f"Boxes: {boxes['read']} read, {boxes['kept']} kept, {boxes['dropped']} dropped.",
        f"Classes ({len(classes)}): {', '.join(classes[:12])}{', ...' if len(classes) > 12 else ''}",
    ]
    lines += (
        f"  {len(findings):>6} x {kind}{summarize_findings(findings)}"
        for kind, findings in group_findings_by_kind(pending.findings).items()
    )
    return "\n".join(lines)


def group_findings_by_kind(findings: list[Finding]) -> dict[str, list[Finding]]:
    """Return `findings` grouped by kind, the most frequent kind first."""
    kinds = defaultdict(list)
    for finding in findings:
        kinds[finding.kind].append(finding)
    return dict(sorted(kinds.items(), key=lambda kind: -len(kind[1])))


def summarize_findings(findings: list[Finding]) -> str:
    """Return the text that follows the count of one kind of finding: the total box count, and one example."""
    example = ": ".join(filter(None, [findings[0].file, findings[0].action]))
    if len(findings) == 1:
        return f" ({example})"
    box_count = sum(finding.boxes for finding in findings)
    return f"{f', {box_count} boxes in all' if box_count else ''} (for example {example})"


def _format_label_files(records: Iterable[ImageRecord]) -> Iterator[bytes]:
    """Yield each image's YOLO label file. Normalising before the conversion would change some last digits."""
    for batch in itertools.batched(records, _LABELS_PER_BATCH):
        instances, image_sizes, instance_counts = collect_training_instances(batch)
        table = np.column_stack([instances.class_id, convert_xyxy_to_cxcywh(instances.xyxy) / np.tile(image_sizes, 2)])
        yield from format_yolo_files(table, instance_counts.tolist(), decimals=7)


def _build_split_files(manifest: Manifest, dataset: Location | str) -> dict[str, bytes]:
    names = {split: sorted(record.name for record in manifest.select_split(split)) for split in SPLITS}
    root = str(dataset)
    texts = {f"{split}.txt": "".join(f"{root}/images/{split}/{name}\n" for name in names[split]) for split in SPLITS}
    for split, listed in {**names, "trainval": sorted(names["train"] + names["val"])}.items():
        texts[f"ImageSets/Main/{split}.txt"] = "".join(f"{get_stem(name)}\n" for name in listed)
    # Without a `path` key, Ultralytics resolves paths relative to the file, so the directory can be moved.
    directories = {split: f"images/{split}" for split in SPLITS if names[split] or split != "test"}
    texts["data.yaml"] = dump_yaml({**directories, "nc": len(manifest.classes), "names": manifest.classes})
    return {path: text.encode() for path, text in texts.items()}
