"""Merging the conversion results of all shards and sources into one set of samples."""

import itertools
import sys
from collections import defaultdict
from operator import attrgetter

import msgspec

from yolobatch.data.formats.pairing import fold_case
from yolobatch.data.preparation.results import (
    ConversionIndex,
    ConversionResult,
    decode_image_digest,
    decode_result,
    read_current_results,
)
from yolobatch.data.records import IN_NO_SPLIT, UNLISTED, Finding, RawInstance, Sample
from yolobatch.workspace.layout import Workspace

_TOLERANCE_PX = 0.5  # formats round coordinates differently


def merge_shard_results(
    workspace: Workspace, index: ConversionIndex, shards: int, prefixes: list[str]
) -> ConversionResult:
    """Return the merged results of all shards, with the samples sorted by digest.

    File paths in its findings and digests start with their source's element of `prefixes`.
    """
    merged_result = ConversionResult(digests=msgspec.msgpack.decode(index.digests))
    for part in index.parts:
        merged_result.findings += _prefix_findings(part.inventory.findings, prefixes[part.source])
    # Decoding in the final order gives every later pass over the samples sequential memory access.
    for record in sorted(read_current_results(workspace, shards), key=decode_image_digest):
        result, source = decode_result(record.result), index.parts[record.part].source
        prefix = prefixes[source]
        for sample in result.samples:  # intern, or every instance holds a separate copy of its class name
            sample.instances.class_names[:] = map(sys.intern, sample.instances.class_names)
            sample.part, sample.prefix = record.part, prefix
            if image := result.image:
                sample.thumbnail, sample.is_high_bit_depth = image.thumbnail, image.tone_map is not None
        merged_result.samples += result.samples
        if result.findings or result.left_out:
            merged_result.findings += _prefix_findings(result.findings, prefix)
            merged_result.left_out += _prefix_findings(result.left_out, prefix)
        merged_result.boxes_read += result.boxes_read
        merged_result.boxes_swapped += result.boxes_swapped
        for indicator, count in result.tally.items():
            merged_result.tally[indicator] = merged_result.tally.get(indicator, 0) + count
        if not index.unpacked[source]:
            merged_result.digests |= (
                {prefix + path: digest for path, digest in result.digests.items()} if prefix else result.digests
            )
    merged_result.samples.sort(key=attrgetter("digest", "image", "part"))
    merged_result.left_out.sort(key=attrgetter("file"))
    return merged_result


def drop_unlisted_samples(samples: list[Sample], resplit: bool, findings: list[Finding]) -> list[Sample]:
    """Return `samples` without the UNLISTED ones, which contribute neither images nor classes. `resplit` keeps all."""
    if resplit:
        return samples
    findings += (Finding(sample.display_path, *IN_NO_SPLIT) for sample in samples if sample.split == UNLISTED)
    return [sample for sample in samples if sample.split != UNLISTED]


def merge_sources(samples: list[Sample], index: ConversionIndex, findings: list[Finding]) -> list[Sample]:
    """Return `samples` deduplicated across annotation sets.

    An image that is in several sets is taken from the last source and, within that source, from its main format.
    """
    if len(index.parts) == 1:
        return samples
    _clear_trivial_splits(samples, index)
    merged: list[Sample] = []
    for _, group in itertools.groupby(samples, attrgetter("digest")):
        duplicates = list(group)
        selected = max(duplicates, key=lambda sample: (index.parts[sample.part].source, -sample.part))
        for sample in duplicates:
            if sample.part == selected.part:
                merged.append(sample)
                continue
            selected.split = selected.split or sample.split  # relabelling an image preserves its split
            kind = (
                "image in two sources" if _has_same_boxes(sample, selected) else "labelled differently in two sources"
            )
            findings.append(
                Finding(sample.display_path, kind, f"used the labels of {selected.display_path}", selected.display_path)
            )
    return merged


def _clear_trivial_splits(samples: list[Sample], index: ConversionIndex) -> None:
    """Clear the predefined split of each source whose images are all in one split, regardless of the other sources."""
    splits = defaultdict(set)
    for sample in samples:
        splits[index.parts[sample.part].source].add(sample.split)
    single_split_sources = {source for source, source_splits in splits.items() if len(source_splits) == 1}
    for part in index.parts:
        part.has_split &= part.source not in single_split_sources
    for sample in samples:
        if not index.parts[sample.part].has_split:
            sample.split = None


def _has_same_boxes(sample_a: Sample, sample_b: Sample) -> bool:
    def get_sort_key(instance: RawInstance) -> tuple[str | int, ...]:
        return fold_case(instance.class_name), *map(round, instance.xyxy), instance.ignore_flag

    return len(sample_a.instances) == len(sample_b.instances) and all(
        (fold_case(first.class_name), first.ignore_flag) == (fold_case(second.class_name), second.ignore_flag)
        and all(abs(a - b) <= _TOLERANCE_PX for a, b in zip(first.xyxy, second.xyxy, strict=True))
        for first, second in zip(
            *(sorted(sample.instances, key=get_sort_key) for sample in (sample_a, sample_b)), strict=True
        )
    )


def _prefix_findings(findings: list[Finding], prefix: str) -> list[Finding]:
    for finding in findings if prefix else ():
        finding.file = prefix + finding.file
    return findings
