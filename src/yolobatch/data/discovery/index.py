"""The index step: list the sources, pair annotations with images, and determine which items need conversion."""

import posixpath
from collections.abc import Iterator

import msgspec
from msgspec import Raw

from yolobatch.config.options import SourceOptions
from yolobatch.data.discovery.format_detection import build_source_indexes
from yolobatch.data.discovery.source import (
    SOURCES_FORMAT,
    Listing,
    Source,
    is_listing_complete,
    join_listings,
    list_directory,
    list_origin,
    resolve_origins,
    split_listing,
    unpack_archive,
)
from yolobatch.data.preparation.results import (
    INDEX_FORMAT,
    NO_KEY,
    RESULTS_FORMAT,
    AnnotationSet,
    ConversionIndex,
    ConversionTask,
    ResultRecord,
    decode_result,
    read_previous_results,
    write_result_records,
)
from yolobatch.data.preparation.tone_sample import resolve_tone_map
from yolobatch.data.records import SourceIndex
from yolobatch.imaging.thumbnails import THUMBNAIL_BYTES
from yolobatch.imaging.tone_mapping import ToneMap
from yolobatch.runtime.console import log
from yolobatch.storage import Location, compute_digest
from yolobatch.workspace.layout import Workspace

_encode_msgpack = msgspec.msgpack.Encoder().encode


def resolve_source_roots(options: SourceOptions, workspace: Workspace, index: ConversionIndex) -> list[Location]:
    """Return the directory from which each source's files are read."""
    if all(index.unpacked):  # the archives themselves are no longer needed
        return [workspace.preparation / str(directory) for directory in index.unpacked]
    pairs = zip(resolve_origins(options, workspace), index.unpacked, strict=True)
    return [workspace.preparation / directory if directory else origin.root for origin, directory in pairs]


def build_index(
    options: SourceOptions, workspace: Workspace, cached_listing: Listing | None = None, tone_map: ToneMap | None = None
) -> str:
    """Write the conversion index, and return the digest of the source listing that it was built from.

    For a holdout, `tone_map` is the tone map of the weights to evaluate.
    """
    origins = resolve_origins(options, workspace)
    is_listing_reusable = cached_listing and is_listing_complete(workspace)
    listings = (
        split_listing(origins, cached_listing)
        if cached_listing and is_listing_reusable
        else [list_origin(o, workspace) for o in origins]
    )
    annotation_sets: list[AnnotationSet] = []
    sources: list[Source] = []  # one per annotation set
    unpacked: list[str | None] = []
    digests: dict[str, str] = {}
    for list_index, (origin, listing) in enumerate(zip(origins, listings, strict=True)):
        directory = _ensure_unpacked(origin.root, listing, workspace) if origin.root.get_kind() == "file" else None
        unpacked.append(directory.relative_to(workspace.preparation) if directory else None)
        source = Source(
            directory or origin.root, list_directory(directory, workspace) if directory else listing, options.encoding
        )
        for source_index in build_source_indexes(source, origin, options):
            log.info(_format_source_summary(source_index, origin.root))
            annotation_sets.append(
                AnnotationSet(list_index, source_index, any(item.split for item in source_index.items))
            )
            sources.append(source)
        if not directory:
            digests |= {origin.prefix + path: digest for path, digest in source.digests.items()}

    tone_map = tone_map or resolve_tone_map(
        sources, [annotation_set.inventory for annotation_set in annotation_sets], workspace
    )
    tasks: list[ConversionTask] = []
    for list_index, (annotation_set, source) in enumerate(zip(annotation_sets, sources, strict=True)):
        tasks += _build_tasks(list_index, annotation_set.inventory, source, options, tone_map)
        annotation_set.inventory.items = []
    reused, pending_tasks = _reuse_cached_results(tasks, tone_map, workspace)
    if reused:
        log.info(f"{len(reused)} are as they were; {len(pending_tasks)} are new or have changed.")
    listing = join_listings(origins, listings)
    write_result_records(workspace.reused, reused)
    workspace.converted.remove()
    encoded = [Raw(_encode_msgpack(task)) for task in pending_tasks]
    files = _encode_msgpack(listing)
    index = ConversionIndex(
        unpacked,
        annotation_sets,
        encoded,
        Raw(files),
        Raw(_encode_msgpack(digests)),
        INDEX_FORMAT,
        tone_map,
        SOURCES_FORMAT,
    )
    workspace.index.write(_encode_msgpack(index))
    in_use = {posixpath.basename(directory) for directory in unpacked if directory}
    for name in set(workspace.unpacked.list_names()) - in_use:
        (workspace.unpacked / name).remove()
    return compute_digest(files)  # equals `compute_listing_digest(listing)`


def _format_source_summary(source_index: SourceIndex, root: Location) -> str:
    unlabelled_count = sum(item.is_unlabelled for item in source_index.items if item.annotation)
    annotated_count = len([item for item in source_index.items if item.image]) - unlabelled_count
    note = f", and {unlabelled_count} without an annotation, as background" if unlabelled_count else ""
    return f"Found {annotated_count} annotated images in {source_index.format.upper()} format under {root}{note}."


def _ensure_unpacked(archive: Location, listing: Listing, workspace: Workspace) -> Location:
    directory = workspace.unpacked / compute_digest(_encode_msgpack([str(archive), listing]))[:16]
    if not (completion_marker := directory / ".complete").exists():
        unpack_archive(archive, directory)
        completion_marker.write("")
    return directory


def _build_tasks(
    set_index: int, source_index: SourceIndex, source: Source, options: SourceOptions, tone_map: ToneMap
) -> Iterator[ConversionTask]:
    """Yield one task per item. Its cache key covers every input that the result depends on."""
    root, files = str(source.root), source.files
    reader_options = (
        source_index.format,
        source_index.classes,
        source_index.keypoint_values,
        source_index.has_polygons,
        options.encoding,
        options.one_based,
    )
    context = compute_digest(_encode_msgpack([RESULTS_FORMAT, root, reader_options, tone_map]))
    for item in source_index.items:
        image_stat = files.get(item.image or "")
        modification_token = compute_digest(_encode_msgpack((root, item.image, image_stat)))
        key = compute_digest(
            _encode_msgpack((context, item, modification_token, files[item.file] if item.annotation is None else None))
        )
        yield ConversionTask(set_index, key, item, modification_token, None, image_stat.size if image_stat else 0)


def _reuse_cached_results(
    tasks: list[ConversionTask], tone_map: ToneMap, workspace: Workspace
) -> tuple[list[ResultRecord], list[ConversionTask]]:
    """Return the cached results that are still valid, in their stored order, and the remaining tasks."""
    previous_records = {record.key: record for record in read_previous_results(workspace) if record.key != NO_KEY}
    reused, duplicate_records, pending_tasks = set(), [], []
    for task in tasks:
        if (record := previous_records.get(task.key)) is None:
            pending_tasks.append(task)
        elif task.key in reused:  # the same source was passed twice
            duplicate_records.append(ResultRecord(task.part, task.key, record.result))
        else:
            record.part = task.part
            reused.add(task.key)
    # An image that was relabelled, touched or moved need not be decoded again.
    outdated = [previous_records.pop(key) for key in sorted(previous_records.keys() - reused)]
    images = [image for record in outdated if pending_tasks and (image := decode_result(record.result).image)]
    images = [i for i in images if i.tone_map in (None, tone_map) and len(i.thumbnail) == THUMBNAIL_BYTES]
    by_modification_token = {image.stamp: image for image in images}
    by_name = {(posixpath.basename(image.path), image.file_bytes): image for image in images}
    for task in pending_tasks if images else ():
        name = posixpath.basename(task.item.image or "")
        task.known = by_modification_token.get(task.stamp) or by_name.get((name, task.image_bytes))
    return [*previous_records.values(), *duplicate_records], pending_tasks
