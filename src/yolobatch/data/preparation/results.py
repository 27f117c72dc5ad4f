"""The outputs of the index and convert steps. A result is cached until its input files change."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from yolobatch.data.records import Finding, Sample, SourceIndex, SourceItem
from yolobatch.imaging.tone_mapping import AUTOMATIC_TONE_MAP, ToneMap
from yolobatch.storage import Location
from yolobatch.workspace.layout import Workspace, check_format_version, format_shard_name

INDEX_FORMAT = 3
RESULTS_FORMAT = 3  # also in every cache key: increment it when the same files would give a different result
NO_KEY = ""  # the cache key of a result that must not be reused


class ImageMetadata(Struct, gc=False, array_like=True):
    """The metadata obtained by decoding an image file."""

    path: str
    stamp: str  # modification token, from the file's source, path, size and time
    file_bytes: int
    file_digest: str
    width: int
    height: int
    orientation: int
    thumbnail: bytes
    digest: str  # of the file that goes into the dataset
    repair: tuple[str, str] | None  # if that is not the source file: the reason, and its suffix
    notes: list[tuple[str, str]] = field(default_factory=list)  # how bit depth, bands and pages were handled
    tone_map: ToneMap | None = None  # applied to the stored copy of a high-bit-depth image


class ConversionTask(Struct, gc=False, array_like=True):
    """A source item to convert, because it is new or has changed."""

    part: int
    key: str
    item: SourceItem
    stamp: str = ""  # the modification token of its image
    known: ImageMetadata | None = None  # cached metadata of a file that is probably the same image
    image_bytes: int = 0


class ConversionResult(Struct, gc=False, array_like=True):
    samples: list[Sample] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    left_out: list[Finding] = field(default_factory=list)  # one for each invalid sample
    boxes_read: int = 0
    boxes_swapped: int = 0
    digests: dict[str, str] = field(default_factory=dict)  # of the files read
    image: ImageMetadata | None = None
    tally: dict[str, int] = field(default_factory=dict)  # counts of the indicators that dataset validation checks


class _SamplePrefix(Struct, gc=False, array_like=True):
    file: Raw
    image: Raw
    split: Raw
    width: int
    height: int
    digest: str


class _ResultPrefix(Struct, gc=False, array_like=True):
    samples: list[_SamplePrefix]


class ResultRecord(Struct, gc=False, array_like=True):
    part: int
    key: str
    result: Raw


class AnnotationSet(Struct):
    """The annotations of one source that share a format and a class list."""

    source: int
    inventory: SourceIndex  # without its items
    has_split: bool = True


class ConversionIndex(Struct):
    """The index step's output. The large fields stay encoded, so that each reader decodes only what it needs."""

    unpacked: list[
        str | None
    ]  # for each source that is an archive, its extraction directory, relative to the preparation
    parts: list[AnnotationSet]
    tasks: list[Raw]
    listing: Raw
    digests: Raw
    format: int = INDEX_FORMAT
    tone_map: ToneMap = AUTOMATIC_TONE_MAP
    listing_format: int = 1


class _ResultFile(Struct):
    rows: list[ResultRecord]
    format: int = RESULTS_FORMAT


class _Header(Struct):
    format: int


def read_versioned[T](file: Location, struct_type: type[T], supported_format: int) -> T:
    data = file.read()
    try:
        decoded: Any = msgspec.msgpack.decode(data, type=struct_type)
    except msgspec.ValidationError:  # a newer format may not match the schema
        check_format_version(file, msgspec.msgpack.decode(data, type=_Header).format, supported_format)
        raise
    check_format_version(file, decoded.format, supported_format)
    return decoded


def read_index(workspace: Workspace) -> ConversionIndex:
    return read_versioned(workspace.index, ConversionIndex, INDEX_FORMAT)


def get_shard_file(workspace: Workspace, shard: int, shards: int) -> Location:
    return workspace.converted / f"{format_shard_name(shard, shards)}.results"


def write_result_records(file: Location, records: list[ResultRecord]) -> None:
    file.write(msgspec.msgpack.encode(_ResultFile(records)))


def read_current_results(workspace: Workspace, shards: int) -> Iterator[ResultRecord]:
    """Yield one result record for each item of the index."""
    for file in (workspace.reused, *(get_shard_file(workspace, shard, shards) for shard in range(shards))):
        yield from read_versioned(file, _ResultFile, RESULTS_FORMAT).rows


def read_previous_results(workspace: Workspace) -> Iterator[ResultRecord]:
    """Yield every readable result record of the previous preparation, even if it did not finish."""
    shards = [workspace.converted / name for name in workspace.converted.list_names() if name.endswith(".results")]
    for file in (workspace.reused, *shards):
        try:
            yield from read_versioned(file, _ResultFile, RESULTS_FORMAT).rows
        except (FileNotFoundError, msgspec.DecodeError):  # those images are checked again
            continue


def discard_results(workspace: Workspace) -> None:
    """Make the next preparation convert every item again. The index step's completion marker is removed first."""
    directory = workspace.index.parent
    markers = [directory / name for name in directory.list_names() if name.endswith(".done.json")]
    for location in (*markers, workspace.reused, workspace.converted):
        location.remove()


decode_result = msgspec.msgpack.Decoder(ConversionResult).decode
_decode_result_prefix = msgspec.msgpack.Decoder(_ResultPrefix).decode


def decode_image_digest(record: ResultRecord) -> str:
    """Return the digest of the sample in `record`, or "" if it has none, without decoding the other fields."""
    samples = _decode_result_prefix(record.result).samples
    return samples[0].digest if samples else ""
