"""Migrating an OUT of the first format, which held one dataset, to the versioned format.

Each file that identifies the first format is removed or superseded last, so an interrupted migration runs again.
"""

import re
from collections import Counter
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from yolobatch.config.options import SplitOptions
from yolobatch.data.preparation.results import (
    NO_KEY,
    AnnotationSet,
    ConversionIndex,
    ConversionResult,
    ConversionTask,
    ResultRecord,
    get_shard_file,
    write_result_records,
)
from yolobatch.data.records import SPLITS, Sample, SourceIndex, SourceItem
from yolobatch.data.splitting.assignment import assign_splits
from yolobatch.data.splitting.history import SplitHistory, write_history
from yolobatch.data.store.catalog import Dataset, Provenance, set_latest_dataset
from yolobatch.data.store.images import get_stored_image_file, read_verified_image, store_image
from yolobatch.data.store.manifest import ImageRecord, Manifest, collect_training_instances, read_manifest
from yolobatch.data.store.pack import make_cache_key, write_keys
from yolobatch.runtime.console import log
from yolobatch.storage import Location, compute_digest
from yolobatch.workspace.layout import Workspace, encode_json, read_json

_encode_msgpack = msgspec.msgpack.encode


class _LegacyIndex(Struct):
    unpacked: bool
    inventory: SourceIndex
    items: list[SourceItem]
    listing: Raw
    digests: Raw


class _LegacyShard(ConversionResult, array_like=False):
    pass


def migrate_workspace(workspace: Workspace, dry_run: bool = False) -> None:
    workspace = workspace.get_main_workspace()
    is_legacy_format = workspace.manifest.exists() and not workspace.catalog.exists()
    if dry_run:
        if is_legacy_format:
            log.info(f"The dataset in {workspace.out} would first be kept as version v1, with its packs.")
        return
    if is_legacy_format:
        _migrate_dataset(workspace)
    if (index := workspace.state / "index/index.msgpack").exists():
        _migrate_preparation(workspace, index)


def _read_legacy_shards(workspace: Workspace) -> dict[tuple[int, int], _LegacyShard]:
    matches = (re.fullmatch(r"(\d+)-of-(\d+)\.msgpack", name) for name in workspace.converted.list_names())
    return {
        (int(match[1]), int(match[2])): msgspec.msgpack.decode(
            (workspace.converted / match[0]).read(), type=_LegacyShard
        )
        for match in filter(None, matches)
    }


def _migrate_preparation(workspace: Workspace, file: Location) -> None:
    """Convert the legacy index `file` and shard results to the current format, so completed steps stay complete."""
    shards = _read_legacy_shards(workspace)
    for (shard, shard_count), result in shards.items():
        for sample in result.samples:
            if sample.repaired:
                _move_to_store(workspace, workspace.converted / f"repaired/{sample.repaired}", sample.digest)
        write_result_records(
            get_shard_file(workspace, shard, shard_count),
            [ResultRecord(0, NO_KEY, Raw(_encode_msgpack(msgspec.structs.astuple(result))))],
        )
    legacy_index = msgspec.msgpack.decode(file.read(), type=_LegacyIndex)
    tasks = [Raw(_encode_msgpack(ConversionTask(0, NO_KEY, item))) for item in legacy_index.items]
    unpacked = workspace.unpacked.name if legacy_index.unpacked else None
    write_result_records(workspace.reused, [])
    workspace.index.write(
        _encode_msgpack(
            ConversionIndex(
                [unpacked],
                [AnnotationSet(0, legacy_index.inventory)],
                tasks,
                legacy_index.listing,
                legacy_index.digests,
            )
        )
    )
    file.remove()


def _migrate_dataset(workspace: Workspace) -> None:
    log.info(f"Keeping the dataset in {workspace.out} as version v1.")
    encoded, manifest = workspace.manifest.read(), read_manifest(workspace.manifest)
    dataset, records = Dataset(workspace, compute_digest(encoded)), manifest.image_records
    if not workspace.out.is_local:  # on disk the copies need free space, so `migrate_links` makes them
        list(
            workspace.out.map(
                lambda record: _move_to_store(workspace, workspace.dataset / record.path, record.digest), records
            )
        )

    marker = workspace.state / "split/0-of-1.done.json"
    stored_options = read_json(marker)["settings"] if marker.exists() else {}
    options = SplitOptions.model_construct(
        **{k: v for k, v in stored_options.items() if k in SplitOptions.model_fields}
    )
    samples = {(s.digest, s.image): s for result in _read_legacy_shards(workspace).values() for s in result.samples}
    history = SplitHistory({record.digest: record.split for record in records})
    provenance = _recover_provenance(records, [samples[key] for key in sorted(samples)], options, history)
    provenance.sources = [str(stored_options.get("data", ""))]
    dataset.write_metadata(encoded, _recover_audit(workspace, manifest), provenance)
    write_history(workspace, options, history)
    for img_size in filter(str.isdecimal, workspace.packs.list_names()):
        _migrate_packs(dataset, records, int(img_size))
    set_latest_dataset(dataset, manifest.classes, manifest.classes)


def _move_to_store(workspace: Workspace, file: Location, image_digest: str) -> None:
    """Put `file` in the image store if it has `image_digest`. A local file is moved, which needs no free space."""
    if image := read_verified_image([file], image_digest):
        if file.is_local:
            (stored_file := get_stored_image_file(workspace, image_digest)).parent.make_directory()
            Path(file.path).replace(stored_file.path)
        else:
            store_image(workspace, image_digest, image)


def _recover_provenance(
    records: list[ImageRecord], samples: list[Sample], options: SplitOptions, history: SplitHistory
) -> Provenance:
    """Return the provenance rebuilt from `samples`, or a minimal one if a later preparation began to replace them."""
    provenance = Provenance([], [0] * len(records), [record.name for record in records], {}, split_supplied=False)
    if not samples or not {sample.digest for sample in samples} >= history.splits.keys():
        return provenance
    split_result = assign_splits(samples, [()] * len(samples), options, SplitHistory(dict(history.splits)), [False])
    kept_indices = [index for index, split in enumerate(split_result.splits) if split]
    if [samples[index].digest for index in kept_indices] == [record.digest for record in records]:
        provenance.paths, provenance.split_supplied = (
            [samples[index].image for index in kept_indices],
            split_result.is_predefined,
        )
        provenance.groups = split_result.map_names_to_groups(kept_indices, records)
        history.drawn_from_train = split_result.history.drawn_from_train
    return provenance


def _recover_audit(workspace: Workspace, manifest: Manifest) -> bytes:
    """Return the encoded audit, with defaults for missing keys: the user may have edited or deleted audit.json."""
    try:
        audit = msgspec.json.decode((workspace.dataset / "audit.json").read(), type=dict)
    except (FileNotFoundError, msgspec.DecodeError):
        audit = {}
    instances, _, instance_counts = collect_training_instances(manifest.image_records)
    image_counts, box_count = Counter(record.split for record in manifest.image_records), len(instances)
    defaults = {
        "format": 1,
        "source_format": "",
        "boxes": {"read": box_count, "kept": box_count, "dropped": 0},
        "findings": [],
    }
    background = {"background": instance_counts.tolist().count(0)}
    return encode_json(
        defaults
        | background
        | audit
        | {"classes": manifest.classes, "images": {name: image_counts[name] for name in SPLITS}}
    )


def _migrate_packs(dataset: Dataset, records: list[ImageRecord], img_size: int) -> None:
    """Write a key list for each legacy cache shard, and copy its completion marker. The shards are not moved."""
    directory = dataset.workspace.get_pack_directory(img_size)
    for match in filter(None, (re.fullmatch(r"((\d+)-of-(\d+))\.done\.json", name) for name in directory.list_names())):
        if read_json(marker := directory / match[0])["inputs"].get("split") == dataset.id:
            keys = [make_cache_key(record, img_size) for record in records[int(match[2]) :: int(match[3])]]
            write_keys(directory / f"{match[1]}.pack", keys)
            (dataset.workspace.get_pack_marker_directory(img_size, dataset.id) / match[0]).write(marker.read())
