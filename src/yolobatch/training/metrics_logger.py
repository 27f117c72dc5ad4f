"""A run's training logs: results.csv, TensorBoard event files and a rendered batch."""

import csv
import io
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter
from torch import Tensor

from yolobatch.imaging.drawing import draw_boxes, make_names_renderable
from yolobatch.storage import Location
from yolobatch.structures.geometry import convert_cxcywh_to_xyxy
from yolobatch.structures.tensor_views import unpack_targets

_MAX_RENDERED_IMAGES = 16
_MAX_CAPTIONED_BOXES = 8  # in an image with more, the captions would hide the boxes


class MetricsLogger:
    def __init__(self, run_directory: Location, logged_epoch_count: int) -> None:
        self._run_directory = run_directory
        self.logged_epoch_count = logged_epoch_count

    def log_epochs(self, results: list[dict[str, Any]], best_epoch: int) -> None:
        """Rewrite results.csv from the rows of all epochs, and write TensorBoard events for the new ones.

        The column `is_best` marks `best_epoch`, whose weights best.safetensors holds.
        """
        text = io.StringIO()
        writer = csv.DictWriter(text, [*results[0], "is_best"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(row | {"is_best": int(row["epoch"] == best_epoch)} for row in results)
        (self._run_directory / "results.csv").write(text.getvalue())
        # One file per epoch: an object store cannot append, and a repeated epoch replaces its own file.
        for row in results[self.logged_epoch_count :]:
            (self._run_directory / f"tensorboard/events.out.tfevents.{row['epoch']:06d}").write(_encode_event(row))
        self.logged_epoch_count = len(results)

    def log_batch(self, images: Tensor, targets: Tensor, classes: list[str]) -> None:
        """Render `images` (batch, 3, height, width), in [0, 1], with their packed `Targets` as train_batch.jpg."""
        pixels = (images[:_MAX_RENDERED_IMAGES] * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
        image_count, height, width, _ = pixels.shape
        column_count = math.ceil(math.sqrt(image_count))
        names = make_names_renderable(classes)
        boxes = unpack_targets(targets.cpu().numpy())
        xyxy = convert_cxcywh_to_xyxy(np.hstack([boxes.centre, boxes.size]))
        grid_shape = (math.ceil(image_count / column_count) * (height + 4), column_count * (width + 4), 3)
        grid = np.full(grid_shape, 255, np.uint8)
        for index, image in enumerate(pixels):
            class_ids = boxes.class_id[is_in_image := boxes.image_index == index]
            captions = [
                names[int(class_id)] if len(class_ids) <= _MAX_CAPTIONED_BOXES else "" for class_id in class_ids
            ]
            draw_boxes(image, xyxy[is_in_image], class_ids, captions)
            grid[index // column_count * (height + 4) :, index % column_count * (width + 4) :][:height, :width] = image
        (self._run_directory / "train_batch.jpg").write(simplejpeg.encode_jpeg(grid, 88))


def _encode_event(row: dict[str, Any]) -> bytes:
    values = [Summary.Value(tag=name, simple_value=row[name]) for name in row if row[name] is not None][1:]
    event = Event(wall_time=time.time(), step=row["epoch"], summary=Summary(value=values))
    with tempfile.TemporaryDirectory() as temporary_directory:
        writer = RecordWriter(str(file := Path(temporary_directory, "events")))
        writer.write(event.SerializeToString())
        writer.close()
        return file.read_bytes()
