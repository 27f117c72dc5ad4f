"""Public datasets, and the fixtures of other converters."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from globox import AnnotationSet
from PIL import Image

from tests.dataset.prepared import PreparedDataset
from tests.formats import write_files
from tests.harness import get_shared_path, hash_files, yolobatch

# Expected (image count, box count), from each dataset's documentation.
SETS = {
    "bccd": (364, 4888),
    "raccoon": (200, 217),
    "radar": (100, 521),
    "fire-8": (979, 1077),
    "chess": (29, 376),
    "nuts": (18, 165),
}


def prepare_source(source, out):
    return PreparedDataset(out / "dataset", yolobatch("prepare", "--data", source, "--out", out).assert_succeeded())


def read_with_globox(name, source, temporary_directory):
    """Return each image's annotation as parsed by globox."""
    if name == "chess":
        return AnnotationSet.from_coco(next(source.glob("test/*.json")))
    if name == "nuts":
        return AnnotationSet.from_labelme(source / "images", include_poly=True)
    if name == "fire-8":
        parts = [AnnotationSet.from_yolo_v5(f, image_folder=f.parent / "images") for f in source.glob("*/labels")]
        return [annotation for part in parts for annotation in part]
    # globox rejects a declared size of 0. The declared size does not affect the comparison.
    write_files(
        temporary_directory,
        {file.name: re.sub(rb"(width|height)>0<", rb"\1>1<", file.read_bytes()) for file in source.rglob("*.xml")},
    )
    return AnnotationSet.from_pascal_voc(temporary_directory)


@pytest.mark.parametrize("name", SETS)
def test_a_public_set_prepares_without_options(tmp_path, name):
    source = get_shared_path(f"data/{name}")
    source_digests = hash_files(source)
    result = prepare_source(source, tmp_path)
    assert (len(result.images), result.audit["boxes"]["read"]) == SETS[name]
    assert hash_files(source) == source_digests

    compared_count = 0
    for annotation in read_with_globox(name, source, tmp_path / "copies"):
        stem = annotation.image_id.rpartition(".")[0] or annotation.image_id
        size = np.array(Image.open(result.images[stem]).size * 2)
        boxes = list({(box.label, box.ltrb): box for box in annotation.boxes if box.area > 0}.values())
        xyxy = np.array([box.ltrb for box in boxes]).reshape(-1, 4).clip(0, size) / size
        expected = np.hstack([(xyxy[:, :2] + xyxy[:, 2:]) / 2, xyxy[:, 2:] - xyxy[:, :2]])
        rows = result.rows(stem)
        np.testing.assert_allclose(rows[:, 1:], expected, atol=1e-6, rtol=0)
        names = [str(int(i)) if name == "fire-8" else result.classes[int(i)] for i in rows[:, 0]]
        assert names == [box.label for box in boxes]
        compared_count += len(rows)
    assert compared_count == result.audit["boxes"]["kept"]


@pytest.mark.parametrize(
    ("fixture", "images", "read", "kept"),
    [
        ("datumaro/coco_dataset/coco", 2, 3, 2),
        ("datumaro/coco_dataset/coco_instances", 2, 3, 2),
        ("datumaro/coco_dataset/coco_person_keypoints", 2, 3, 2),
        ("datumaro/coco_dataset/coco_roboflow", 2, 3, 2),
        ("datumaro/coco_dataset/mmdet_coco", 2, 3, 2),
        ("datumaro/cvat_dataset/for_images/export_project", 6, 12, 6),
        ("datumaro/cvat_dataset/for_images/export_task", 1, 4, 1),
        ("datumaro/roboflow_dataset/coco", 3, 4, 3),
        ("datumaro/roboflow_dataset/voc", 3, 4, 4),
        ("datumaro/roboflow_dataset/yolo", 3, 4, 4),
        ("datumaro/voc_dataset/voc_dataset1", 1, 2, 2),
        ("datumaro/voc_dataset/voc_dataset3", 1, 1, 1),
        ("datumaro/yolo_dataset/annotations", 1, 2, 2),
        ("datumaro/yolo_dataset/labels", 2, 4, 4),
        ("datumaro/yolo_dataset/strict", 1, 2, 2),
        ("labelformat/COCO", 2, 16, 16),
        ("labelformat/YOLOv8", 2, 16, 16),
    ],
)
def test_other_converters_fixtures(tmp_path, fixture, images, read, kept):
    result = prepare_source(get_shared_path(f"data/format-fixtures/{fixture}"), tmp_path)
    assert (len(result.images), result.audit["boxes"]["read"], result.audit["boxes"]["kept"]) == (images, read, kept)


@pytest.mark.parametrize(
    ("fixture", "cause"),
    [
        ("datumaro/cvat_dataset/for_video", "video tracks"),
        ("datumaro/roboflow_dataset/yolo_obb", "rotated boxes"),
        ("datumaro/voc_dataset/voc_dataset2", "no images"),
        ("labelformat/PascalVOC", "no images"),
    ],
)
def test_unsupported_tasks_are_reported(tmp_path, fixture, cause):
    yolobatch(
        "prepare", "--data", get_shared_path(f"data/format-fixtures/{fixture}"), "--out", tmp_path
    ).assert_refused(cause)


ULTRALYTICS_SCAN = """
import sys
from ultralytics.data.dataset import YOLODataset
from ultralytics.data.utils import check_det_dataset
data = check_det_dataset(sys.argv[1], autodownload=False)
labels = [YOLODataset(data[split], data=data).labels for split in ("train", "val", "test") if data.get(split)]
print("counted", *map(len, labels), sum(len(label["cls"]) for part in labels for label in part))
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bccd", "radar"])
def test_ultralytics_reads_the_same_image_and_box_counts(tmp_path, name):
    source = get_shared_path(f"data/{name}")
    source_digests = hash_files(source)
    audit = prepare_source(source, tmp_path).audit
    (tmp_path / "Ultralytics").mkdir()
    (tmp_path / "Ultralytics/Arial.ttf").touch()  # prevents a font download
    command = [sys.executable, "-c", ULTRALYTICS_SCAN, tmp_path / "dataset/data.yaml"]
    output = subprocess.check_output(command, env=os.environ | {"YOLO_CONFIG_DIR": str(tmp_path)}, text=True)
    counts = [int(word) for word in output.rpartition("counted")[2].split()]
    assert counts == [*filter(None, audit["images"].values()), audit["boxes"]["kept"]]
    assert hash_files(source) == source_digests
