"""Writers for COCO JSON files. They encode in chunks, since there can be millions of boxes."""

from collections.abc import Iterable, Iterator
from itertools import starmap
from typing import IO, Any

import msgspec
import numpy as np

from yolobatch.data.formats.coco_index import build_coco_categories, build_coco_images
from yolobatch.data.store.manifest import ImageRecord
from yolobatch.evaluation.matching import build_ground_truth
from yolobatch.structures.tables import BoxTable, DetectionTable, GroundTruthTable

_CHUNK_ROWS = 20_000


class _CocoResult(msgspec.Struct, gc=False):
    image_id: int
    category_id: int
    bbox: list[float]
    score: float


class _CocoAnnotation(msgspec.Struct, gc=False):
    id: int
    image_id: int
    category_id: int
    bbox: list[float]
    area: float
    iscrowd: int


def write_ground_truth(file: IO[bytes], records: list[ImageRecord], classes: list[str]) -> None:
    def build_annotations(start: int, boxes: GroundTruthTable) -> list[_CocoAnnotation]:
        ids = np.arange(len(boxes)) + start + 1
        columns = ids, boxes.image_id, boxes.class_id, boxes.xywh, boxes.area, boxes.is_crowd.astype(int)
        return list(map(_CocoAnnotation, *(column.tolist() for column in columns)))

    images = msgspec.json.encode(build_coco_images(records))
    categories = msgspec.json.encode(build_coco_categories(classes))
    file.write(b'{"info":{},"images":%s,"categories":%s,"annotations":' % (images, categories))
    _write_json_array(file, starmap(build_annotations, _split_into_chunks(build_ground_truth(records))))
    file.write(b"}")


def write_coco_results(file: IO[bytes], tables: Iterable[DetectionTable]) -> None:
    def build_results(detections: DetectionTable) -> list[_CocoResult]:
        columns = detections.image_id, detections.class_id, detections.xywh, detections.score
        return list(map(_CocoResult, *(column.tolist() for column in columns)))

    _write_json_array(file, (build_results(chunk) for table in tables for _, chunk in _split_into_chunks(table)))


def _split_into_chunks[Table: BoxTable](table: Table) -> Iterator[tuple[int, Table]]:
    return ((start, table[start : start + _CHUNK_ROWS]) for start in range(0, len(table), _CHUNK_ROWS))


def _write_json_array(file: IO[bytes], batches: Iterable[list[Any]]) -> None:
    file.write(b"[")
    for index, items in enumerate(batches):
        if index:
            file.write(b",")
        file.write(msgspec.json.encode(items)[1:-1])
    file.write(b"]")
