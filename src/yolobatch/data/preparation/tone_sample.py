"""Choosing a dataset's tone map from a sample of its images, before any is converted."""

import heapq

import msgspec
import xxhash
from msgspec import Struct, field

from yolobatch.data.discovery.source import Source
from yolobatch.data.preparation.results import read_versioned
from yolobatch.data.records import SourceIndex
from yolobatch.imaging.decoding import read_intensity_range
from yolobatch.imaging.tone_mapping import AUTOMATIC_TONE_MAP, IntensityRange, ToneMap, choose_tone_map
from yolobatch.runtime.console import log
from yolobatch.storage import compute_digest
from yolobatch.workspace.layout import Workspace

SAMPLE_FORMAT = 1

_MAX_IMAGES, _MAX_BYTES = 100, 2 << 30
_HIGH_BIT_DEPTH_SUFFIXES = (".png", ".tif", ".tiff", ".ppm", ".pgm", ".pnm")


class _IntensitySample(Struct):
    # Keyed by a digest of each file's path, size and time.
    tones: dict[str, IntensityRange | None] = field(default_factory=dict)
    chosen: ToneMap | None = None
    format: int = SAMPLE_FORMAT


def resolve_tone_map(sources: list[Source], source_indexes: list[SourceIndex], workspace: Workspace) -> ToneMap:
    """Return the dataset's tone map, chosen from the intensity ranges of a sample of its images.

    Images are sampled by the hash of their path, so the sample is stable as the dataset changes. Only the images that
    are new to the sample are read.
    """
    file = workspace.index.parent / "tones.msgpack"
    try:
        previous = read_versioned(file, _IntensitySample, SAMPLE_FORMAT)
    except (FileNotFoundError, msgspec.DecodeError):
        previous = _IntensitySample()
    candidates = [
        (xxhash.xxh3_64_intdigest(item.image.encode()), item.image, part_index)
        for part_index, source_index in enumerate(source_indexes)
        for item in source_index.items
        if item.image and item.image[-5:].lower().endswith(_HIGH_BIT_DEPTH_SUFFIXES) and not item.error
    ]
    sample, available_bytes = _IntensitySample(chosen=previous.chosen), _MAX_BYTES
    for _, image_path, part_index in heapq.nsmallest(_MAX_IMAGES, candidates):
        source, stat = sources[part_index], sources[part_index].files[image_path]
        if (available_bytes := available_bytes - stat.size) < 0:
            break
        modification_token = compute_digest(msgspec.msgpack.encode((str(source.root), image_path, stat)))
        sample.tones[modification_token] = (
            previous.tones[modification_token]
            if modification_token in previous.tones
            else _try_read_intensity_range(source, image_path)
        )
    if intensity_ranges := [intensity_range for intensity_range in sample.tones.values() if intensity_range]:
        sample.chosen = choose_tone_map(intensity_ranges, previous.chosen)
        change = f" Until now, {previous.chosen}; earlier runs keep that." if previous.chosen else ""
        if sample.chosen != previous.chosen:
            log.info(f"Some images have more than 8 bits. In their copies, {sample.chosen}.{change}")
    if sample != previous:
        file.write(msgspec.msgpack.encode(sample))
    return sample.chosen or AUTOMATIC_TONE_MAP


def _try_read_intensity_range(source: Source, image: str) -> IntensityRange | None:
    try:
        return read_intensity_range((source.root / image).read())
    except (FileNotFoundError, PermissionError):  # the convert step reports it
        return None
