"""The convert step: read a shard's annotations, then validate and store its images. Class ids are assigned later."""

import base64
import itertools
from collections import Counter
from collections.abc import Iterator
from time import perf_counter

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from yolobatch.config.options import SourceOptions
from yolobatch.data.discovery.format_detection import READERS
from yolobatch.data.discovery.index import resolve_source_roots
from yolobatch.data.discovery.source import Source
from yolobatch.data.formats.pairing import UPLOAD_PREFIX, get_stem
from yolobatch.data.preparation.box_validation import (
    FAR_OUT_OF_BOUNDS,
    SWAPPED,
    check_annotation_size,
    check_boxes,
    format_box_action,
)
from yolobatch.data.preparation.results import (
    NO_KEY,
    ConversionIndex,
    ConversionResult,
    ConversionTask,
    ImageMetadata,
    ResultRecord,
    decode_image_digest,
    get_shard_file,
    read_index,
    write_result_records,
)
from yolobatch.data.records import UNLISTED, Annotation, Finding, Sample, SourceItem
from yolobatch.data.store.images import store_image
from yolobatch.errors import InvalidSampleError
from yolobatch.imaging.conversion import CONTRAST_LOST, HIGH_BIT_DEPTH, UNDECODABLE
from yolobatch.imaging.decoding import (
    BYTES_PER_PIXEL,
    MAX_PIXELS,
    UNUSUAL_ENCODING,
    CheckedImage,
    check_image,
    detect_image_suffix,
)
from yolobatch.imaging.tone_mapping import ToneMap
from yolobatch.runtime.shared_memory_budget import SharedMemoryBudget
from yolobatch.storage import FileCopy, Location, compute_digest
from yolobatch.workspace.layout import Workspace

_CACHE_MISS_SECONDS, _READ_AHEAD = 3e-4, 64
_BATCH_IMAGES, _BATCH_BYTES = 32, 2 << 20
_LARGE_FILE_BYTES = 32 << 20  # a larger file is read only after memory to decode it is reserved
_NOT_OPENED = "file cannot be opened"
_EMPTY_ANNOTATION = Annotation()

FileContents = dict[str, bytes | OSError]
PendingImage = tuple[str, bytes | FileCopy]


class _ConversionState(Struct, gc=False):
    task: ConversionTask
    files: FileContents
    result: ConversionResult
    annotation: Annotation
    data: bytes | None = None  # the encoded image to store; None if it is already stored
    error: tuple[str, str] | None = None  # kind and detail


def convert_shard(
    options: SourceOptions, workspace: Workspace, shard: int, shards: int, memory_mb: int | None = None
) -> None:
    index, budget = read_index(workspace), SharedMemoryBudget(memory_mb)
    decoder, task_count = msgspec.msgpack.Decoder(ConversionTask), len(index.tasks)
    tasks = [
        decoder.decode(raw) for raw in index.tasks[task_count * shard // shards : task_count * (shard + 1) // shards]
    ]
    converter = _Converter(
        options, index, resolve_source_roots(options, workspace, index), budget, workspace.out.is_local
    )

    def convert_and_store(tasks: list[ConversionTask]) -> None:
        images = itertools.chain.from_iterable(map(converter.convert_batch, converter.read_batches(tasks)))
        for _ in workspace.images.map(lambda image: store_image(workspace, *image), images):
            pass

    convert_and_store([task for task in tasks if task.image_bytes <= _LARGE_FILE_BYTES])
    for task in tasks:
        if task.image_bytes > _LARGE_FILE_BYTES:
            with budget.reserve_bytes(task.image_bytes + MAX_PIXELS * BYTES_PER_PIXEL):
                convert_and_store([task])
    # Sorted in the order in which the split step reads them.
    write_result_records(get_shard_file(workspace, shard, shards), sorted(converter.rows, key=decode_image_digest))


class _Converter:
    """Converts small batches stage by stage, so that each stage's code stays in the CPU cache."""

    def __init__(
        self,
        options: SourceOptions,
        index: ConversionIndex,
        roots: list[Location],
        budget: SharedMemoryBudget,
        is_store_local: bool,
    ) -> None:
        self.rows: list[ResultRecord] = []
        self._is_store_local = is_store_local
        self._sources = [Source(roots[part.source], {}, options.encoding) for part in index.parts]
        self._source_indexes = [part.inventory for part in index.parts]
        self._slowest = min(roots, key=lambda root: root.is_local)
        self._one_based, self._tone_map, self._budget = options.one_based, index.tone_map, budget

    def read_batches(self, tasks: list[ConversionTask]) -> Iterator[list[_ConversionState]]:
        prefetch_end, batch, available_bytes = 0, [], _BATCH_BYTES

        def read_task_files(task_index: int) -> _ConversionState:
            nonlocal prefetch_end
            start_time, task = perf_counter(), tasks[task_index]
            source = self._sources[task.part]
            files = {path: _try_read_file(source, path) for path in _list_input_paths(task)}
            if perf_counter() - start_time > _CACHE_MISS_SECONDS and task_index >= prefetch_end:
                # Page cache miss: prefetch the next files, so that disk reads overlap with decoding.
                prefetch_end = task_index + _READ_AHEAD
                for next_task in tasks[task_index + 1 : prefetch_end]:
                    for path in _list_input_paths(next_task):
                        (self._sources[next_task.part].root / path).prefetch_file()
            digests = {path: source.digests[path] for path, data in files.items() if isinstance(data, bytes)}
            return _ConversionState(
                task, files, ConversionResult(digests=digests), task.item.annotation or _EMPTY_ANNOTATION
            )

        for state in self._slowest.map(read_task_files, range(len(tasks))):
            batch.append(state)
            available_bytes -= sum([len(data) for data in state.files.values() if isinstance(data, bytes)])
            if len(batch) == _BATCH_IMAGES or available_bytes <= 0:
                yield batch
                batch, available_bytes = [], _BATCH_BYTES
        yield batch

    def convert_batch(self, batch: list[_ConversionState]) -> list[PendingImage]:
        for stage in (self._read_annotation, self._check_image, self._check_boxes):
            for state in batch:
                try:
                    if not state.error:
                        stage(state)
                except InvalidSampleError as error:
                    state.error = error.kind, str(error)
        return [image for state in batch if (image := self._record_result(state))]

    def _read_annotation(self, state: _ConversionState) -> None:
        item, part = state.task.item, state.task.part
        if item.annotation is None:
            source_index, data = self._source_indexes[part], _require_contents(state.files, item.file)
            state.annotation = READERS[source_index.format].parse(data, self._sources[part], source_index)
        state.result.boxes_read, state.error = len(state.annotation.instances), item.error

    def _check_image(self, state: _ConversionState) -> None:
        result = state.result
        metadata, state.data = _inspect_image(
            state.task, state.annotation, state.files, result.digests, self._tone_map, self._budget
        )
        result.image = metadata
        result.digests.setdefault(metadata.path, metadata.file_digest)

    def _check_boxes(self, state: _ConversionState) -> None:
        assert state.result.image
        _add_sample(state.task.item, state.annotation, state.result.image, self._one_based, state.result)

    def _record_result(self, state: _ConversionState) -> PendingImage | None:
        task, item, result = state.task, state.task.item, state.result
        key = task.key
        if state.error:
            kind, detail = state.error
            file = item.image if item.image and (kind in (UNDECODABLE, CONTRAST_LOST) or item.annotation) else item.file
            # An image that is in no split list does not count towards --max-bad-fraction.
            findings = result.findings if item.split == UNLISTED else result.left_out
            findings.append(Finding(file, kind, f"left out: {detail}"))
            key = NO_KEY if kind == _NOT_OPENED else key  # permissions can change while the file does not
        self.rows.append(ResultRecord(task.part, key, Raw(msgspec.msgpack.encode(result))))
        if not ((image := result.image) and state.data):
            return None
        if image.repair:
            return image.digest, state.data
        if task.known and task.known.digest == image.digest and not self._is_store_local:
            return None  # the contents are unchanged, and verifying the remote copy would cost a request
        return image.digest, FileCopy(state.data, self._sources[task.part].root / image.path)


def _list_input_paths(task: ConversionTask) -> list[str]:
    """Return the paths of the files that converting `task` reads."""
    item, is_unchanged = task.item, task.known and task.known.stamp == task.stamp
    paths = item.file if item.annotation is None else None, None if item.error or is_unchanged else item.image
    return [path for path in paths if path]


def _try_read_file(source: Source, path: str) -> bytes | OSError:
    try:
        return source.read_file(path)
    except (FileNotFoundError, PermissionError) as error:  # any other error is a storage failure and fails the shard
        return error


def _require_contents(files: FileContents, path: str) -> bytes:
    if isinstance(data := files[path], OSError):
        raise InvalidSampleError(_NOT_OPENED, f"{path}: {data.strerror or data}")
    return data


def _inspect_image(
    task: ConversionTask,
    annotation: Annotation,
    files: FileContents,
    digests: dict[str, str],
    tone_map: ToneMap,
    budget: SharedMemoryBudget,
) -> tuple[ImageMetadata, bytes | None]:
    item, cached_metadata = task.item, task.known
    assert item.image is not None
    if cached_metadata and cached_metadata.stamp == task.stamp:
        return cached_metadata, None
    data = _require_contents(files, item.image)
    file_fields = item.image, task.stamp, len(data), digests[item.image]
    if cached_metadata and cached_metadata.file_digest == digests[item.image]:
        return replace(cached_metadata, path=item.image, stamp=task.stamp), None if cached_metadata.repair else data
    if is_embedded := item.image == item.file and item.annotation is None:
        try:
            data = base64.b64decode(annotation.image_base64)
        except ValueError:
            raise InvalidSampleError(UNDECODABLE, "its imageData is not base64") from None
    image = check_image(data, tone_map, budget)
    image_fields = image.width, image.height, image.orientation, image.thumbnail
    if repair := image.repair or (is_embedded and ("image only inside the annotation", data)):
        reason, data = repair
        applied_tone_map = tone_map if any(kind == HIGH_BIT_DEPTH for kind, _ in image.notes) else None
        return ImageMetadata(
            *file_fields,
            *image_fields,
            compute_digest(data),
            (reason, detect_image_suffix(data)),
            list(image.notes),
            applied_tone_map,
        ), data
    return ImageMetadata(*file_fields, *image_fields, digests[item.image], None), data


def _add_sample(
    item: SourceItem, annotation: Annotation, metadata: ImageMetadata, one_based: bool, result: ConversionResult
) -> None:
    image = CheckedImage(metadata.width, metadata.height, metadata.orientation, metadata.thumbnail, None)
    instances, error_counts = check_boxes(annotation, image, one_based)

    file = item.file if item.annotation is None else metadata.path
    if error_counts:
        far_out_of_bounds_count = error_counts.pop(FAR_OUT_OF_BOUNDS, 0)
        result.findings += [
            Finding(file, kind, format_box_action(kind, count), boxes=count) for kind, count in error_counts.items()
        ]
        if item.split != UNLISTED:
            result.boxes_swapped += error_counts.get(SWAPPED, 0)
            result.tally = +Counter([*annotation.hints, *[FAR_OUT_OF_BOUNDS] * far_out_of_bounds_count])
    if UPLOAD_PREFIX.match(get_stem(file)) and not UPLOAD_PREFIX.match(get_stem(metadata.path)):
        result.findings.append(Finding(file, "name has an upload's prefix", f"paired it with {metadata.path}"))
    if size_finding := check_annotation_size(annotation, image):
        result.findings.append(Finding(file, *size_finding))
    if annotation.instances and not instances:
        result.findings.append(Finding(file, "no box left", "left out, because its objects would count as background"))
        return
    reason, suffix = metadata.repair or (None, None)
    for kind, action in metadata.notes:
        result.findings.append(Finding(metadata.path, kind, action))
    if reason and not (reason == UNUSUAL_ENCODING and metadata.notes):
        result.findings.append(Finding(metadata.path, reason, "wrote a plain, upright copy"))
    # The thumbnail is stored once, with the image.
    result.samples.append(
        Sample(file, metadata.path, item.split, image.width, image.height, metadata.digest, b"", suffix, instances)
    )
