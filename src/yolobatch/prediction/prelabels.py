"""Export of images with the model's detections as pre-labels, for a labelling tool."""

import itertools
from collections.abc import Iterator

import numpy as np
import simplejpeg

from yolobatch.config.options import PredictOptions
from yolobatch.data.discovery.source import IMAGE_SUFFIXES, get_suffix
from yolobatch.data.formats.pairing import get_stem
from yolobatch.data.formats.writers import LabelledImage, encode_label_files, make_unique_stems
from yolobatch.data.store.manifest import ImageRecord, compute_image_keys
from yolobatch.errors import InvalidSampleError, UserError
from yolobatch.imaging.decoding import check_image, detect_image_suffix
from yolobatch.imaging.tone_mapping import ToneMap
from yolobatch.imaging.video import open_video, read_frames
from yolobatch.prediction.active_learning import select_for_labelling
from yolobatch.prediction.files import CONFLICT_HINT, FrameResult, ShardResult
from yolobatch.runtime.console import log
from yolobatch.storage import Location, compute_digest
from yolobatch.structures.instances import IgnoreFlag, Instances
from yolobatch.workspace.buffered_files import BufferedFiles
from yolobatch.workspace.managed_directory import ManagedDirectory, make_conflict_error


def export_for_labelling(
    options: PredictOptions, merged_result: ShardResult, files: dict[str, Location], results: ManagedDirectory
) -> dict[int, str]:
    """Write the pre-label directory, and return each image's file name by its index in `merged_result.frames`.

    `files` maps source names to locations. Images are copied, never linked, so that no tool can modify the source.
    """
    directory = options.prelabels_directory
    assert directory
    if edited := results.find_unmanaged_files([directory]):
        raise make_conflict_error(results.root, edited, CONFLICT_HINT)
    results.discard_files(results.list_files([directory]), include_unmanaged=True)
    indices = _select_frames(merged_result, files, options.pick) if options.pick else range(len(merged_result.frames))
    selected = {index: merged_result.frames[index] for index in sorted(indices)}
    stems = dict(zip(selected, make_unique_stems(_make_unique_paths(list(selected.values()))), strict=True))

    output_files, images = BufferedFiles(results), {}
    for name, file_indices in itertools.groupby(selected, lambda index: selected[index].name):
        frames = {index: selected[index] for index in file_indices}
        for index, suffix, data in _read_image_contents(files[name], frames, merged_result.tone_map):
            images[index] = _build_labelled_image(stems[index] + suffix, frames[index])
            output_files.add_file(f"{directory}/{images[index].name}", data)
    for name, data in encode_label_files(options.label_format or "yolo", list(images.values()), merged_result.classes):
        output_files.add_file(f"{directory}/{name}", data)
    output_files.flush()
    return {index: images[index].name for index in indices}


def _select_frames(merged_result: ShardResult, files: dict[str, Location], count: int) -> list[int]:
    training_image_hashes = set(np.frombuffer(merged_result.seen, "<u8").tolist())

    def was_trained_on(index: int) -> bool:
        if not training_image_hashes or (result := merged_result.frames[index]).frame is not None:
            return False
        repair = check_image(data := files[result.name].read(), merged_result.tone_map).repair
        record = ImageRecord(
            result.name, "", result.width, result.height, compute_digest(repair[1] if repair else data), b""
        )
        return int(compute_image_keys([record])[0]) in training_image_hashes

    selected = select_for_labelling(
        [result.traits for result in merged_result.frames if result.traits], count, was_trained_on
    )
    if len(selected) < count:
        log.warning(
            f"Only {len(selected)} images could be picked: there are no more that the model has not trained on."
        )
    return selected


def _make_unique_paths(results: list[FrameResult]) -> list[str]:
    """Return a unique path for each result, whose last component is its preferred stem."""
    stems = (get_stem(result.name) + ("" if result.frame is None else f"-{result.frame:06d}") for result in results)
    return [f"{result.name}/{stem}" for result, stem in zip(results, stems, strict=True)]


def _read_image_contents(
    file: Location, results: dict[int, FrameResult], tone_map: ToneMap | None
) -> Iterator[tuple[int, str, bytes]]:
    """Yield (index, suffix, encoded bytes) for the image `file`, or for each video frame in `results`."""
    if requested_frames := {result.frame: index for index, result in results.items() if result.frame is not None}:
        with open_video(file) as video:
            for frame_index, frame in enumerate(itertools.islice(read_frames(video), max(requested_frames) + 1)):
                if frame_index in requested_frames:
                    yield requested_frames.pop(frame_index), ".jpg", simplejpeg.encode_jpeg(frame, 95, "BGR")
        if requested_frames:
            raise _make_changed_file_error(file)
        return
    ((index, result),) = results.items()
    try:
        checked = check_image(data := file.read(), tone_map)
    except InvalidSampleError:
        raise _make_changed_file_error(file) from None
    if (checked.width, checked.height) != (result.width, result.height):
        raise _make_changed_file_error(file)
    if checked.repair and checked.orientation != 1:  # tools disagree on EXIF orientation, so it is applied
        yield index, detect_image_suffix(checked.repair[1]), checked.repair[1]
    else:
        suffix = result.name[result.name.rfind(".") :]
        yield index, suffix if get_suffix(suffix) in IMAGE_SUFFIXES else detect_image_suffix(data), data


def _make_changed_file_error(file: Location) -> UserError:
    return UserError(f"{file} has changed since it was predicted on. Run the command again.")


def _build_labelled_image(name: str, result: FrameResult) -> LabelledImage:
    detections = result.detections
    # A detection in the padding is clipped to zero width or height.
    detections = detections[(detections.width > 0) & (detections.height > 0)]
    xyxy = np.minimum(detections.xyxy, (np.inf, np.inf, result.width, result.height))
    instances = Instances(xyxy, detections.class_id, np.full(len(detections), IgnoreFlag.NONE))
    return LabelledImage(name, result.width, result.height, instances)
