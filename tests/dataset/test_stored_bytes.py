"""Encodings that existing workspaces depend on. A different version id would make every stored run stale."""

import json
import struct

import msgspec
import numpy as np
from PIL import Image

from tests.dataset.steps import build_version
from tests.formats import encode_image, format_voc_xml, write_files
from yolobatch.data.records import Annotation
from yolobatch.storage import compute_digest
from yolobatch.structures.instances import IgnoreFlag


def encode_bitmap(index):
    """Return a 96x64 BMP file, whose bytes depend on no compression library or random generator."""
    pixels = np.arange(64 * 96 * 3).reshape(64, 96, 3) ** 2 * (2 * index + 1) % 251
    return encode_image(Image.fromarray(pixels.astype(np.uint8)), "BMP")


def test_version_id_and_label_files_are_stable(tmp_path):
    """Covers fractional, clipped, repeated, difficult and crowd boxes, and a background image."""
    difficult = (
        "<object><name>dog</name><difficult>1</difficult>"
        "<bndbox><xmin>3</xmin><ymin>4</ymin><xmax>30</xmax><ymax>40</ymax></bndbox></object>"
    )
    voc = {f"images/p{index}.bmp": encode_bitmap(index) for index in range(10)}
    for index in range(10):
        boxes = [("cat", 1.25, index, 50.1, 33), ("dog", 60, 20, 97, 60), ("dog", 60, 20, 97, 60)][: index % 4]
        voc[f"Annotations/p{index}.xml"] = format_voc_xml(boxes, extra=difficult * (index % 3 == 1))
    document = {
        "categories": [{"id": 1, "name": "bird"}],
        "images": [{"id": 1, "file_name": "q.bmp", "width": 96, "height": 64}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [i, 2.5, 20, 30], "iscrowd": i} for i in (0, 1)],
    }
    coco = {"q.bmp": encode_bitmap(10), "annotations.json": json.dumps(document)}
    dataset = build_version(tmp_path / "out", write_files(tmp_path / "voc", voc), write_files(tmp_path / "coco", coco))
    assert {flag for entry in dataset.load_manifest().image_records for flag in entry.instances.ignore_flag} == {
        0,
        1,
        2,
    }
    label_text = b"\0".join(path.read_bytes() for path in sorted(tmp_path.glob("out/dataset/labels/*/*.txt")))
    assert dataset.id == "6509ee2d6c402c50ab37462765cf160d"
    assert compute_digest(label_text) == "64297dfca110fe961deb66c7e61cacae"


def test_cached_annotation_encoding_is_stable():
    stored = msgspec.msgpack.encode([[["cat"], struct.pack("<5d", 1, 2, 3.5, 4, 2)], None, False, "", "", 0, []])
    annotation = Annotation()
    annotation.instances.add("cat", (1, 2, 3.5, 4), IgnoreFlag.CROWD)
    assert msgspec.msgpack.encode(annotation) == stored
    assert msgspec.msgpack.decode(stored, type=Annotation) == annotation
