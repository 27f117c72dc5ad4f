"""The collect step: merges the shards' predictions into files that cover the entire source."""

from typing import Any

import msgspec
import numpy as np

from yolobatch.config.options import PredictOptions
from yolobatch.data.formats.coco_index import build_coco_categories, build_coco_images
from yolobatch.data.formats.writers import encode_class_list
from yolobatch.errors import UserError
from yolobatch.evaluation.coco_files import write_coco_results
from yolobatch.inference.thresholds import resolve_class_ids
from yolobatch.prediction.counts import encode_counts_csv
from yolobatch.prediction.files import MediaFile, ShardResult, get_shard_path, open_results_directory, read_media_files
from yolobatch.prediction.prelabels import export_for_labelling
from yolobatch.runtime.console import log
from yolobatch.storage import Location
from yolobatch.structures.tables import DetectionTable
from yolobatch.workspace.layout import Workspace, encode_json


def collect_predictions(options: PredictOptions, workspace: Workspace, shard_count: int) -> None:
    directory, source = workspace.get_prediction_directory(options.source), Location.from_url(options.source)
    frames = (merged_result := _merge_shards(directory, shard_count)).frames
    for name, reason in merged_result.skipped[:10]:
        log.warning(f"Skipped {name}: {reason}.")
    if not frames:
        raise UserError(f"Nothing in {source} could be read as an image or a video.")
    detections = DetectionTable.concatenate(result.detections for result in frames)
    detections.image_id = np.arange(1, len(frames) + 1).repeat([len(result.detections) for result in frames])
    media_files = read_media_files(directory, 0, 1)
    results, index = open_results_directory(options, workspace), _build_image_index(merged_result, media_files)
    if options.prelabels_directory:
        names = export_for_labelling(
            options, merged_result, {media.name: media.get_location(source) for media in media_files}, results
        )
        for image_index, name in names.items():
            index["images"][image_index]["gathered_as"] = name
        if options.pick:
            index["picked"] = [image_index + 1 for image_index in names]
    count_rows = ((result.name, result.frame, result.detections.class_id) for result in frames)
    results.write(
        "counts.csv",
        encode_counts_csv(
            merged_result.classes, resolve_class_ids(options.only_classes, merged_result.classes), count_rows
        ),
    )
    results.write("classes.txt", encode_class_list(merged_result.classes))
    with results.open_writer("detections.json") as file:
        write_coco_results(file, [detections])
    results.write("images.json", encode_json(index))
    skipped_message = f" Skipped {len(merged_result.skipped)}; images.json lists them." if merged_result.skipped else ""
    log.info(f"Found {len(detections)} objects in {len(frames)} images.{skipped_message}")
    if capped := [len(result.detections) for result in frames if result.capped]:
        log.warning(
            f"{len(capped)} images reached the cap of {max(capped)} detections, and the lowest-scoring ones "
            "were dropped. images.json marks them as `capped`. Raise --max-det or --conf."
        )


def _merge_shards(directory: Location, shard_count: int) -> ShardResult:
    files = [get_shard_path(directory, shard, shard_count) for shard in range(shard_count)]
    merged_result, *others = (
        msgspec.msgpack.decode(data, type=ShardResult) for data in directory.map(Location.read, files)
    )
    for shard_result in others:
        merged_result.frames += shard_result.frames
        merged_result.skipped += shard_result.skipped
    return merged_result


def _build_image_index(merged_result: ShardResult, media_files: list[MediaFile]) -> dict[str, Any]:
    """Return the contents of images.json."""
    changed_stems = {media.name: media.stem for media in media_files if media.stem != media.name.rpartition(".")[0]}
    images = [
        image
        | ({} if result.frame is None else {"frame": result.frame})
        | ({"output_stem": changed_stems[result.name]} if result.name in changed_stems else {})
        | ({"capped": True} if result.capped else {})
        for image, result in zip(build_coco_images(merged_result.frames), merged_result.frames, strict=True)
    ]
    categories = build_coco_categories(merged_result.classes)
    skipped = [{"file_name": name, "reason": reason} for name, reason in merged_result.skipped]
    return {"images": images, "categories": categories, "annotations": [], "skipped": skipped}
