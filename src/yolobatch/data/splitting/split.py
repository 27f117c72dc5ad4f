"""The split step: merge the shards, freeze class ids, assign splits, and count the kept and dropped boxes."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass

import msgspec

from yolobatch.config.options import SplitOptions
from yolobatch.data.discovery.index import resolve_source_roots
from yolobatch.data.discovery.source import PreparedFiles, build_source_prefixes, get_suffix
from yolobatch.data.formats.pairing import fold_case
from yolobatch.data.formats.unique_names import reserve_hashed_stem
from yolobatch.data.preparation.classes import freeze_classes
from yolobatch.data.preparation.dataset_validation import validate_dataset
from yolobatch.data.preparation.labels import encode_labels
from yolobatch.data.preparation.merge import drop_unlisted_samples, merge_shard_results, merge_sources
from yolobatch.data.preparation.results import read_index
from yolobatch.data.records import Finding, Sample
from yolobatch.data.splitting.assignment import assign_splits
from yolobatch.data.splitting.history import SplitHistory, read_history
from yolobatch.data.store.catalog import Provenance, find_latest_dataset, read_catalog
from yolobatch.data.store.images import get_stored_image_file
from yolobatch.data.store.manifest import ImageRecord, Manifest
from yolobatch.errors import UserError, redact_secrets
from yolobatch.storage import Location
from yolobatch.workspace.layout import Workspace

_UNSAFE_CHARACTERS = re.compile(r"[\x00-\x1f\\]")
_MAX_STEM_BYTES = 251  # a file name has at most 255, with a suffix such as .txt
_PORTABLE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")


@dataclass
class PendingDataset:
    """A dataset that is ready to be written."""

    format: str
    manifest: Manifest
    originals: list[tuple[Location, str]]  # the root directory and relative path of each record's image file
    source_paths: list[str]  # each record's image path, as the findings display it
    findings: list[Finding]
    boxes_read: int
    boxes_kept: int
    background: int  # the number of images with no training instance
    files: bytes  # the encoded PreparedFiles, against which changes to the source are detected
    provenance: Provenance
    history: SplitHistory
    fresh_classes: list[str]

    def get_original_file(self, image_index: int) -> Location:
        directory, path = self.originals[image_index]
        return directory / path


def split_dataset(options: SplitOptions, workspace: Workspace, shards: int) -> PendingDataset:
    """Return the next dataset version without writing anything, so that an error leaves the previous one intact."""
    index = read_index(workspace)
    index.tasks = []
    roots, source_indexes = resolve_source_roots(options, workspace, index), [part.inventory for part in index.parts]
    result = merge_shard_results(workspace, index, shards, build_source_prefixes(options))
    digests = msgspec.Raw(msgspec.msgpack.encode([result.digests]))
    files = msgspec.msgpack.encode(PreparedFiles(index.listing, digests, index.listing_format))
    result.digests = {}
    validate_dataset(result, options.max_bad_fraction)

    findings, sources = result.left_out + result.findings, [redact_secrets(data) for data in options.data]
    samples = merge_sources(drop_unlisted_samples(result.samples, options.resplit, findings), index, findings)
    class_counts = Counter(itertools.chain.from_iterable(sample.instances.class_names for sample in samples))
    classes = freeze_classes(class_counts, source_indexes, options, read_catalog(workspace), workspace.is_holdout)
    labels = encode_labels(samples, classes.ids, options.keep_difficult, findings)
    if not any(labels.instance_counts):
        hint = (
            f"Its classes are {', '.join(sorted(class_counts)[:20])}; check --classes."
            if class_counts
            else "Label some first."
        )
        raise UserError(f"There is no box to train on under {', '.join(sources)}. {hint}")

    source_ids = [index.parts[sample.part].source for sample in samples]
    history = read_history(workspace, options)
    if not workspace.is_holdout:
        _inherit_modified_splits(samples, [sources[source_id] for source_id in source_ids], history, workspace)
    unsplit_parts = [not part.has_split for part in index.parts]
    split_result = assign_splits(samples, labels.class_ids, options, history, unsplit_parts)
    kept_indices = [i for i, split in enumerate(split_result.splits) if split]
    names = _assign_file_names([samples[i] for i in kept_indices], [source_ids[i] for i in kept_indices], findings)
    records, originals = [], []
    for i, name in zip(kept_indices, names, strict=True):
        sample, split = samples[i], split_result.splits[i] or ""
        records.append(
            ImageRecord(name, split, sample.width, sample.height, sample.digest, labels.encoded_instances[i])
        )
        stored_file = get_stored_image_file(workspace, sample.digest) if sample.repaired else None
        originals.append(
            (stored_file.parent, stored_file.name) if stored_file else (roots[source_ids[i]], sample.image)
        )
    findings += classes.findings + split_result.findings
    for split in {record.split for record in records} - {record.split for record in records if record.packed_boxes}:
        findings.append(Finding("", "split has no boxes", f"kept {split}; label it, or split anew with --resplit"))
    has_high_bit_depth = any(samples[i].is_high_bit_depth for i in kept_indices)
    return PendingDataset(
        format=", ".join(dict.fromkeys(source_index.format for source_index in source_indexes)),
        manifest=Manifest(classes.names, records, tone_map=index.tone_map if has_high_bit_depth else msgspec.UNSET),
        originals=originals,
        source_paths=[samples[i].display_path for i in kept_indices],
        findings=sorted(findings, key=lambda finding: (finding.kind, finding.file, finding.action)),
        boxes_read=result.boxes_read,
        boxes_kept=sum([labels.instance_counts[i] for i in kept_indices]),
        background=[labels.instance_counts[i] for i in kept_indices].count(0),
        files=files,
        provenance=Provenance(
            sources=sources,
            source_numbers=[source_ids[i] for i in kept_indices],
            paths=[samples[i].image for i in kept_indices],
            groups=split_result.map_names_to_groups(kept_indices, records),
            split_supplied=split_result.is_predefined,
            split_from_history=split_result.is_from_history,
        ),
        history=split_result.history,
        fresh_classes=classes.fresh,
    )


def _inherit_modified_splits(
    samples: list[Sample], sources: list[str], history: SplitHistory, workspace: Workspace
) -> None:
    """Record in `history` that a new image at the path of a removed one is a modification, and has the same split."""
    digests = {sample.digest for sample in samples}
    if (
        digests >= history.splits.keys()
        or digests <= history.splits.keys()
        or not (latest := find_latest_dataset(workspace))
    ):
        return
    new_indices, provenance = (
        [index for index, sample in enumerate(samples) if sample.digest not in history.splits],
        latest.read_provenance(),
    )
    previous_images = zip(
        provenance.source_numbers, provenance.paths, latest.load_manifest().image_records, strict=True
    )
    removed_digests = {
        (provenance.sources[n], path): record.digest
        for n, path, record in previous_images
        if record.digest not in digests
    }
    for index in new_indices:
        if split := history.splits.get(removed_digests.get((sources[index], samples[index].image), "")):
            history.splits[samples[index].digest] = split


def _assign_file_names(samples: list[Sample], source_ids: list[int], findings: list[Finding]) -> list[str]:
    """Return a unique file name for each sample. A stem is kept unless it collides or is invalid in a list file."""
    parts = [sample.image.rpartition("/")[2].rpartition(".") for sample in samples]
    stems = [stem.strip() for stem, _, _ in parts]
    if _UNSAFE_CHARACTERS.search("".join([stem for stem, _, _ in parts])):
        stems = [_UNSAFE_CHARACTERS.sub("_", stem).strip() for stem, _, _ in parts]
    folded = fold_case("\0".join(stems)).split("\0")
    invalid_keys = {key for key, count in Counter(folded).items() if count > 1} | {""}
    invalid_keys |= {key for key, stem in zip(folded, stems, strict=True) if len(stem.encode()) > _MAX_STEM_BYTES}
    used_stems = set(folded)
    for index in [index for index, key in enumerate(folded) if key in invalid_keys]:
        sample, source = samples[index], source_ids[index]
        source_path = f"{source}:{sample.image}" if source else sample.image  # independent of the source's location
        prefix = stems[index].encode()[: _MAX_STEM_BYTES - 11].decode(errors="ignore")  # the digest adds 11 bytes
        stems[index] = reserve_hashed_stem(prefix, source_path, used_stems)
        findings.append(Finding(sample.display_path, "name used twice", f"stored as {stems[index]}"))
    suffixes = [
        get_suffix(s.repaired) if s.repaired else f".{extension.lower()}"
        for s, (_, _, extension) in zip(samples, parts, strict=True)
    ]
    return [
        stem + (suffix if suffix in _PORTABLE_SUFFIXES else ".jpg")
        for stem, suffix in zip(stems, suffixes, strict=True)
    ]
