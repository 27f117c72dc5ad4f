"""The predict step: writes YOLO labels and rendered images for one shard of images and videos."""

import itertools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import simplejpeg

from yolobatch.config.options import DeviceResources, PredictOptions
from yolobatch.data.formats.writers import encode_yolo_labels
from yolobatch.data.store.tiling import resolve_inference_tiling
from yolobatch.errors import InvalidSampleError
from yolobatch.imaging.decoding import estimate_decoding_bytes
from yolobatch.imaging.drawing import draw_boxes, make_names_renderable
from yolobatch.imaging.input_images import EncodedImage, InputImage
from yolobatch.imaging.video import open_video, read_frames
from yolobatch.inference.backends.selection import load_tuned_backend
from yolobatch.inference.predictor import MAX_THREADS, Predictor
from yolobatch.inference.thresholds import Thresholds, resolve_thresholds
from yolobatch.models.weights.files import Weights
from yolobatch.prediction.active_learning import MIN_SELECTION_SCORE, SelectionFeatures, compute_selection_features
from yolobatch.prediction.files import FrameResult, MediaFile, ShardResult, open_results_directory
from yolobatch.runtime.console import log, show_progress_bar
from yolobatch.runtime.resource_limits import count_usable_cores
from yolobatch.runtime.thread_memory_budget import MemoryBudget
from yolobatch.storage import Location
from yolobatch.structures.detections import Detections
from yolobatch.workspace.buffered_files import BufferedFiles
from yolobatch.workspace.layout import Workspace

_DOWNSCALE_WARNING_RATIO = 2.5


class ShardPredictor:
    def __init__(
        self, weights: Weights, options: PredictOptions, resources: DeviceResources, workspace: Workspace
    ) -> None:
        self._backend = load_tuned_backend(weights, resources.device, options.precision)
        self._cores = count_usable_cores(resources.cores)
        weights = replace(weights, tiling=resolve_inference_tiling(weights.tiling, weights.img_size, options))
        self._predictor = Predictor.from_weights(
            weights, self._backend, options.img_size, self._cores, resources.memory_mb
        )
        self._training_max_side = max(weights.image_side or 0, options.img_size)
        self._options, self._names = options, make_names_renderable(weights.classes)
        self._tone_map = weights.tone_map
        self._source, self._results = Location.from_url(options.source), open_results_directory(options, workspace)
        self._files = BufferedFiles(self._results)
        self._training_image_hashes = (
            weights.seen.astype("<u8").tobytes() if options.pick and weights.seen is not None else b""
        )
        self._budget = MemoryBudget(resources.memory_mb)
        # Bytes that one thread may hold outside the budget: an encoded file, or a batch at full resolution.
        self._thread_bytes = self._budget.total_bytes // (2 * MAX_THREADS)
        self._thresholds = resolve_thresholds(options, weights.classes, weights.max_det, options.only_classes)

    def run(self, media_files: list[MediaFile]) -> ShardResult:
        shard = ShardResult(self._backend.classes, [], [], self._training_image_hashes, self._tone_map)
        self._discard_previous_outputs(media_files)
        batches = list(
            itertools.batched((media for media in media_files if not media.is_video), self._predictor.batch_size)
        )
        videos = [media for media in media_files if media.is_video]
        with show_progress_bar("Predict", len(batches) + len(videos)) as advance:
            batch_results = self._backend.map_batches(
                self._predict_tiled_image if self._predictor.tiling else self._predict_images, batches, self._cores
            )
            for batch_result in itertools.chain(batch_results, map(self._predict_video, videos)):
                shard.frames += batch_result.frames
                shard.skipped += batch_result.skipped
                advance()
        self._files.flush()
        shard.frames.sort(key=lambda result: result.name)
        self._warn_if_downscaled(shard.frames)
        return shard

    def _warn_if_downscaled(self, frames: list[FrameResult]) -> None:
        sides = [
            side
            for result in frames
            if (side := max(result.width, result.height)) > _DOWNSCALE_WARNING_RATIO * self._training_max_side
        ]
        if sides and not self._predictor.tiling and self._options.tile != "off":
            log.warning(
                f"{len(sides)} images of up to {max(sides)} px were shrunk to {self._options.img_size} px, far more "
                "than in training, so their small objects may be missed. --tile on splits them into tiles."
            )

    def _discard_previous_outputs(self, media_files: list[MediaFile]) -> None:
        output_paths = {media.get_label_path() for media in media_files if not media.is_video}
        output_paths |= {media.rendered_path for media in media_files if self._options.pictures}
        frame_directories = {media.get_label_path(0).rpartition("/")[0] for media in media_files if media.is_video}
        existing_paths = self._results.list_files(["labels", "pictures"])
        self._results.discard_files(
            [path for path in existing_paths if path in output_paths or path.rpartition("/")[0] in frame_directories],
            include_unmanaged=True,
        )

    def _predict_images(self, media_files: Sequence[MediaFile]) -> ShardResult:
        """Predict on a batch. Full-resolution pixels are kept if they fit in memory, else decoded again to render."""
        batch_result, should_render, img_size = ShardResult([], [], []), self._options.pictures, self._options.img_size
        readable, images, full_size_pixels, available_bytes = [], [], {}, self._thread_bytes
        for media in media_files:
            try:
                with self._open_image(media) as encoded:
                    size_bytes = 3 * encoded.width * encoded.height
                    if should_render and size_bytes <= available_bytes:
                        full_size_pixels[media.name], available_bytes = (
                            encoded.decode_full_size(),
                            available_bytes - size_bytes,
                        )
                    images.append(encoded.decode_scaled(img_size, full_size_pixels.get(media.name)))
                    del encoded
                readable.append(media)
            except (InvalidSampleError, FileNotFoundError, PermissionError) as error:
                batch_result.skipped.append((media.name, str(error)))
        for media, image, (detections, features) in zip(readable, images, self._run_inference(images), strict=True):
            batch_result.frames.append(self._record_frame(media, None, image, detections, features))
            if media.name in full_size_pixels:
                self._write_rendered_image(media, full_size_pixels.pop(media.name), detections)
            elif should_render:
                with self._open_image(media) as encoded:
                    self._write_rendered_image(media, encoded.decode_full_size(), detections)
                    del encoded
        return batch_result

    def _predict_tiled_image(self, media_files: Sequence[MediaFile]) -> ShardResult:
        """Predict on one image in tiles. It counts against the memory budget until it is finished."""
        batch_result, (media,) = ShardResult([], [], []), media_files
        try:
            with self._open_image(media) as encoded:
                image = encoded.decode_scaled(self._predictor.compute_max_side(encoded.width, encoded.height))
                ((detections, features),) = self._run_inference([image])
                batch_result.frames.append(self._record_frame(media, None, image, detections, features))
                pixels = image.pixels if image.pixels.shape[:2] == (image.height, image.width) else None
                del image
                if self._options.pictures:
                    self._write_rendered_image(
                        media, encoded.decode_full_size() if pixels is None else pixels, detections
                    )
        except (InvalidSampleError, FileNotFoundError, PermissionError) as error:
            batch_result.skipped.append((media.name, str(error)))
        return batch_result

    @contextmanager
    def _open_image(self, media: MediaFile) -> Iterator[EncodedImage]:
        """Yield the encoded image, reserving memory for its full-resolution pixels until the context exits."""
        file = media.get_location(self._source)
        data = file.read() if media.size_bytes <= self._thread_bytes else None
        with self._budget.reserve(self._budget.total_bytes if data is None else estimate_decoding_bytes(data)):
            yield EncodedImage(file.read() if data is None else data, self._tone_map)

    def _write_rendered_image(self, media: MediaFile, pixels: np.ndarray, detections: Detections) -> None:
        rendered = self._draw_detections(pixels, detections)
        self._files.add_file(
            media.rendered_path, simplejpeg.encode_jpeg(rendered, 90, colorsubsampling="420", fastdct=True)
        )

    def _predict_video(self, media: MediaFile) -> ShardResult:
        def detect_batch(batch: Sequence[tuple[int, np.ndarray]]) -> list[tuple[FrameResult, np.ndarray]]:
            images = [InputImage.from_pixels(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)) for _, frame in batch]
            results = zip(batch, images, self._run_inference(images), strict=True)
            return [
                (
                    self._record_frame(media, frame_index, image, detections, features),
                    self._draw_detections(image.pixels, detections),
                )
                for (frame_index, _), image, (detections, features) in results
            ]

        video_result, writer = ShardResult([], [], []), None
        with (
            open_video(media.get_location(self._source)) as video,
            tempfile.TemporaryDirectory() as temporary_directory,
        ):
            rendered_file = Path(temporary_directory, "v.mp4")
            fps, expected_frame_count = video.get(cv2.CAP_PROP_FPS), video.get(cv2.CAP_PROP_FRAME_COUNT)
            frames = enumerate(read_frames(video))
            # Each thread has about two batches in flight, and each frame is held as both BGR and RGB.
            frame_bytes = max(1, 12 * int(video.get(cv2.CAP_PROP_FRAME_WIDTH) * video.get(cv2.CAP_PROP_FRAME_HEIGHT)))
            max_frames = max(1, self._budget.total_bytes // frame_bytes)
            cores = min(self._cores, max_frames)
            batch_size = max(1, min(self._predictor.batch_size, max_frames // min(cores, MAX_THREADS)))
            batches = itertools.batched(frames, batch_size)
            for result, frame in itertools.chain.from_iterable(self._backend.map_batches(detect_batch, batches, cores)):
                video_result.frames.append(result)
                if self._options.pictures:
                    codec = cv2.VideoWriter.fourcc(*"mp4v")
                    writer = writer or cv2.VideoWriter(
                        str(rendered_file), codec, fps or 30, (result.width, result.height)
                    )
                    writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
            if writer:
                writer.release()
                with rendered_file.open("rb") as encoded, self._results.open_writer(media.rendered_path) as file:
                    shutil.copyfileobj(encoded, file)
        if not video_result.frames:
            video_result.skipped.append((media.name, "it cannot be read as a video"))
        elif len(video_result.frames) < 0.95 * expected_frame_count - 1:  # some containers only estimate the count
            video_result.skipped.append(
                (
                    media.name,
                    f"only the first {len(video_result.frames)} of {expected_frame_count:.0f} frames can be read",
                )
            )
        return video_result

    def _run_inference(self, images: list[InputImage]) -> list[tuple[Detections, SelectionFeatures | None]]:
        """Return each image's detections and, with --pick, its selection features.

        --pick lowers the confidence threshold, which never changes the higher-scoring detections.
        """
        if not self._options.pick:
            return [(detections, None) for detections in self._predictor(images, self._thresholds)]
        candidates = self._predictor(images, self._thresholds.lower_confidence(MIN_SELECTION_SCORE))
        return [
            (
                _filter_detections(detections, self._thresholds),
                compute_selection_features(image.pixels, detections.scores, detections.class_ids),
            )
            for image, detections in zip(images, candidates, strict=True)
        ]

    def _record_frame(
        self,
        media: MediaFile,
        frame: int | None,
        image: InputImage,
        detections: Detections,
        features: SelectionFeatures | None,
    ) -> FrameResult:
        size, scores = (image.width, image.height), [detections.scores] if self._options.save_conf else []
        if not self._options.label_format:
            self._files.add_file(
                media.get_label_path(frame), encode_yolo_labels(detections.class_ids, detections.boxes, size, *scores)
            )
        return FrameResult(media.name, frame, *size, detections.to_table(0).to_bytes(), detections.capped, features)

    def _draw_detections(self, pixels: np.ndarray, detections: Detections) -> np.ndarray:
        if self._options.pictures:
            pixels = np.require(pixels, requirements=["C", "W"])
            labelled = zip(detections.class_ids.tolist(), detections.scores.tolist(), strict=True)
            captions = [f"{self._names[class_id]} {score:.2f}" for class_id, score in labelled]
            draw_boxes(pixels, detections.boxes, detections.class_ids, captions)
        return pixels


def _filter_detections(detections: Detections, thresholds: Thresholds) -> Detections:
    indices = np.flatnonzero(thresholds.compute_keep_mask(detections.scores, detections.class_ids))
    capped = detections.capped and bool(
        min(detections.scores.min(initial=1), thresholds.unlimited_above) > thresholds.confidence
    )
    names = [detections.names[index] for index in indices]
    return Detections(
        detections.boxes[indices], detections.scores[indices], detections.class_ids[indices], names, capped
    )
