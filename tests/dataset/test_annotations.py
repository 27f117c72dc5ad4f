import json
import math
import random

import numpy as np
import pytest

from tests.dataset.prepared import prepare_dataset, run_prepare
from tests.formats import (
    BOXES,
    SIZE,
    WRITERS,
    format_voc_object,
    format_voc_xml,
    make_coco_document,
    make_dataset_files,
)
from yolobatch.data.store.manifest import read_manifest
from yolobatch.workspace.layout import Workspace

CAT, DOG = BOXES


def prepare_with_xml(tmp_path, xml, *options):
    return prepare_dataset(tmp_path, make_dataset_files() | {"Annotations/p0.xml": xml}, *options)


def read_ignored_regions(tmp_path, stem):
    records = read_manifest(Workspace(tmp_path / "out", "exp").manifest).image_records
    instances = next(record for record in records if record.name == f"{stem}.jpg").instances
    return [instance.xyxy for instance in instances if instance.ignore_flag]


@pytest.mark.parametrize(
    ("tag", "difficult"),
    [
        ("<difficult>1</difficult>", True),
        ("<Difficult> 1 </Difficult>", True),
        ("<difficult>0</difficult>", False),
        ("<difficult/>", False),
        ("<difficult>Unspecified</difficult>", False),
    ],
)
def test_difficult(tmp_path, tag, difficult):
    xml = format_voc_xml([CAT, (*DOG, tag)])
    result = prepare_with_xml(tmp_path, xml)
    assert result.boxes("p0") == BOXES[: 2 - difficult] and result.audit["boxes"]["dropped"] == difficult
    assert read_ignored_regions(tmp_path, "p0") == [list(DOG[1:])] * difficult
    assert prepare_with_xml(tmp_path, xml, "--keep-difficult").boxes("p0") == BOXES


def test_nested_voc_names_and_boxes_are_ignored(tmp_path):
    nested_elements = (
        format_voc_object("head", 1, 1, 5, 5).replace("object>", "part>")
        + "<attributes><name>x</name></attributes><!-- c -->"
    )
    result = prepare_with_xml(
        tmp_path, format_voc_xml([(*CAT, nested_elements)], extra="<owner><name>me</name></owner>")
    )
    assert result.boxes("p0") == [CAT] and result.classes == ["cat", "dog"]


@pytest.mark.parametrize("size", [(0, 0), None, (96.0, 64.0), ("", "")])
def test_a_missing_size_is_read_from_the_image(tmp_path, size):
    assert prepare_with_xml(tmp_path, format_voc_xml(size=size)).boxes("p0") == BOXES


def test_a_resized_image_scales_its_boxes_and_an_aspect_ratio_mismatch_is_excluded(tmp_path):
    doubled = [(name, *(2 * value for value in box)) for name, *box in BOXES]
    assert prepare_with_xml(tmp_path, format_voc_xml(doubled, (192, 128))).boxes("p0") == BOXES
    for size in ((64, 96), (100, 100)):
        result = prepare_with_xml(tmp_path, format_voc_xml(size=size))
        assert "p0" not in result.images and result.audit["boxes"]["dropped"] == 2


@pytest.mark.parametrize(
    ("written", "expected", "kind"),
    [
        (("12.5", " 8\n", "60,25", "4e1"), (12.5, 8, 60.25, 40), None),
        ((-5, -1, 100, 70), (0, 0, 96, 64), "out of bounds"),
        ((60, 40, 12, 8), (12, 8, 60, 40), "corners swapped"),
        ((100, 8, 120, 40), None, "outside the image"),
        ((12, 8, 12, 40), None, "no area"),
        (("NaN", 8, 60, 40), None, "no usable coordinates"),
        (("inf", 8, "", 40), None, "no usable coordinates"),
        (DOG[1:], None, "repeated box"),
    ],
)
def test_coordinates(tmp_path, written, expected, kind):
    result = prepare_with_xml(tmp_path, format_voc_xml([DOG, ("dog", *written)]))
    assert result.boxes("p0") == [DOG, *([("dog", *expected)] if expected else [])]
    assert list(result.kinds) == ([kind] if kind else []) and result.audit["boxes"]["read"] == 20


def test_an_object_without_a_box_is_dropped_and_never_yields_a_background_image(tmp_path):
    object_without_box = "<object><name>cat</name></object>"
    assert prepare_with_xml(tmp_path, format_voc_xml(extra=object_without_box)).boxes("p0") == BOXES
    assert "p0" not in prepare_with_xml(tmp_path, format_voc_xml([], extra=object_without_box)).images


def test_pixel_origin(tmp_path):
    np.testing.assert_allclose(
        prepare_with_xml(tmp_path, format_voc_xml()).rows("p0")[0], [0, 36 / 96, 24 / 64, 48 / 96, 32 / 64]
    )
    assert prepare_with_xml(tmp_path, format_voc_xml(), "--one-based").boxes("p0")[0] == ("cat", 11, 7, 60, 40)


def test_xywh_values_in_xyxy_tags_are_a_fatal_error(tmp_path):
    labels = {f"p{n}": [(name, x0, y0, x1 - x0, y1 - y0) for name, x0, y0, x1, y1 in BOXES] for n in range(10)}
    run_prepare(tmp_path, make_dataset_files("voc", labels)).assert_refused("width and height", "Annotations/p0.xml")


def test_normalized_coordinates_in_a_pixel_format_are_a_fatal_error(tmp_path):
    labels = dict.fromkeys("abc", (("cat", 0.1, 0.1, 0.5, 0.6),))
    run_prepare(tmp_path, make_dataset_files("coco", labels)).assert_refused("coordinates are fractions")


def make_labelme_shape(kind, points):
    return {"images/p0.json": json.dumps({"shapes": [{"label": "cat", "shape_type": kind, "points": points}]})}


def make_cvat_shape(element):
    return {"annotations.xml": f'<annotations><image name="p0.jpg">{element}<tag label="day"/></image></annotations>'}


def make_voc_shape(element):
    return {"Annotations/p0.xml": format_voc_xml([], extra=f"<object><name>cat</name>{element}</object>")}


def make_coco_shape(**keys):
    document = make_coco_document({"p0": [CAT]})
    document["annotations"][0] |= keys
    return {"annotations/instances.json": json.dumps(document)}


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        ("labelme", make_labelme_shape("polygon", [[12, 20], [30, 8], [60, 40]])),
        ("labelme", make_labelme_shape("rectangle", [[60, 8], [12, 40]])),
        ("cvat", make_cvat_shape('<polygon label="cat" points="12,20;30,8;60,40"/>')),
        ("cvat", make_cvat_shape('<box label="cat" xtl="20" ytl="0" xbr="52" ybr="48" rotation="90"/>')),
        ("cvat", make_cvat_shape('<ellipse label="cat" cx="36" cy="24" rx="24" ry="16"/>')),
        (
            "voc",
            make_voc_shape(
                f"<robndbox><cx>36</cx><cy>24</cy><w>32</w><h>48</h><angle>{math.pi / 2}</angle></robndbox>"
            ),
        ),
        ("voc", make_voc_shape("<polygon><x1>12</x1><y1>20</y1><x2>30</x2><y2>8</y2><x3>60</x3><y3>40</y3></polygon>")),
        ("coco", make_coco_shape(bbox=[], segmentation=[[12, 20, 30, 8, 20, 20], [60, 40, 50, 30, 40, 30]])),
        ("coco", make_coco_shape(bbox=["12", "8", "48", "32"], image_id="0", category_id=1.0)),
        ("yolo", {"labels/p0.txt": "0 0.125 0.3 0.4 0.125 0.625 0.625"}),
        ("yolo", {"labels/p0.txt": "0.0\t0,375  0,375 0,5 0,5 0,97\r\n\r\n"}),
        ("yolo", {"labels/p0.txt": "0,0.375,0.375,0.5,0.5"}),
        (
            "yolo",
            {"labels/p0.txt": "0 0.375 0.375 0.5 0.5 0.9 0.9 0 0", "data.yaml": "names: [cat, dog]\nkpt_shape: [2, 2]"},
        ),
    ],
)
def test_other_shapes_are_converted_to_bounding_boxes(tmp_path, kind, files):
    assert prepare_dataset(tmp_path, make_dataset_files(kind) | files).boxes("p0") == [CAT]


def test_a_circle_and_a_point(tmp_path):
    assert prepare_dataset(
        tmp_path, make_dataset_files("labelme") | make_labelme_shape("circle", [[30, 30], [33, 34]])
    ).boxes("p0") == [("cat", 25, 25, 35, 35)]
    assert "p0" not in prepare_dataset(tmp_path, make_labelme_shape("point", [[30, 30]])).images


@pytest.mark.parametrize(
    ("row", "cause"), [("0 36 24 48 32", "pixels"), ("2 .5 .5 .1 .1", "class id 2"), ("0 .5 .5", "3 columns")]
)
def test_an_invalid_yolo_row_is_reported_with_its_line_number(tmp_path, row, cause):
    files = make_dataset_files("yolo") | {"labels/p4.txt": f"0 .5 .5 .1 .1\n{row}"}
    run_prepare(tmp_path, files).assert_refused("labels/p4.txt", "line 2", cause)
    assert len(prepare_dataset(tmp_path, files, "--max-bad-fraction", 1).images) == 9


def test_coco_categories_and_crowds(tmp_path):
    document = make_coco_document(dict.fromkeys(["p0", "p1"], BOXES))
    document["categories"] = [
        {"id": 90, "name": "cat", "supercategory": "pets"},
        {"id": 0, "name": "pets", "supercategory": "none"},
        {"id": 7, "name": "dog", "supercategory": "pets"},
    ]
    for index, annotation in enumerate(document["annotations"]):
        annotation |= {"category_id": (90, 7)[index % 2], "iscrowd": int(index == 3)}
    result = prepare_dataset(
        tmp_path, make_dataset_files("coco") | {"annotations/instances.json": json.dumps(document)}
    )
    assert result.classes == ["dog", "cat"] and (result.boxes("p0"), result.boxes("p1")) == (BOXES, [CAT])
    assert read_ignored_regions(tmp_path, "p1") == [list(DOG[1:])]


def make_labels_for_classes(*names):
    return {f"p{n}": [(name, 10 + i, 10, 50, 50) for i, name in enumerate(names)] for n in range(4)}


@pytest.mark.parametrize("kind", WRITERS)
def test_class_names_remain_strings(tmp_path, kind):
    names = ["007", "1.10", "<script>", "C&A", "no", "null", "on", "猫"]
    result = prepare_dataset(tmp_path, make_dataset_files(kind, make_labels_for_classes(*names[::-1])))
    assert result.classes == result.audit["classes"] == names
    page = (result.folder / "audit.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "猫" in page


def test_one_class_spelled_in_two_ways(tmp_path):
    files = make_dataset_files("voc", make_labels_for_classes("Fire", "fire", " fire "))
    merged = prepare_dataset(tmp_path, files)
    assert merged.classes == ["fire"] and merged.kinds == {"class spelled in two ways": 1}
    assert prepare_dataset(tmp_path, files, "--classes", "fire,Fire").rows("p0")[:, 0].tolist() == [1, 0, 0]


def test_selecting_ordering_and_merging_classes(tmp_path):
    files = make_dataset_files("voc", make_labels_for_classes("zebra", "horse", "pony", "cart"))
    assert prepare_dataset(tmp_path, files).classes == ["cart", "horse", "pony", "zebra"]
    assert prepare_dataset(tmp_path, {"classes.txt": "pony\nzebra\n"}).classes == ["pony", "zebra", "cart", "horse"]
    result = prepare_dataset(tmp_path, {}, "--classes", "zebra,horse,carts", "--rename", "pony=horse")
    assert result.rows("p0")[:, 0].tolist() == [0, 1, 1] and result.audit["boxes"]["dropped"] == 4
    assert "kept carts in the list. Did you mean cart?" in result.text
    run_prepare(tmp_path, {}, "--rename", "ponny=horse").assert_refused("Did you mean pony?")
    run_prepare(tmp_path, {}, "--classes", "cow").assert_refused("no box to train on", "cart, horse")


TEXT_ENCODERS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n\n" + text.replace("\n", "  \n\n")).encode(),
}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("saved_as", TEXT_ENCODERS)
def test_encodings_line_ends_and_spacing(tmp_path, kind, saved_as):
    labels = make_labels_for_classes("猫", "é")
    files = {
        name: TEXT_ENCODERS[saved_as](content) if isinstance(content, str) else content
        for name, content in make_dataset_files(kind, labels).items()
    }
    result = prepare_dataset(tmp_path, files)
    assert {stem: result.boxes(stem) for stem in result.images} == labels


@pytest.mark.parametrize("encoding", ["GBK", "GB2312", "UTF-16"])
def test_xml_that_declares_its_encoding(tmp_path, encoding):
    xml = f'<?xml version="1.0" encoding="{encoding}"?>' + format_voc_xml([("猫", *CAT[1:])])
    assert prepare_with_xml(tmp_path, xml.encode(encoding)).boxes("p0")[0][0] == "猫"


@pytest.mark.parametrize(
    ("kind", "file"),
    [
        ("voc", "Annotations/p1.xml"),
        ("labelme", "images/p1.json"),
        ("coco", "annotations/instances.json"),
        ("cvat", "annotations.xml"),
        ("yolo", "data.yaml"),
    ],
)
def test_an_undeclared_encoding_is_never_guessed(tmp_path, kind, file):
    files = make_dataset_files(kind, make_labels_for_classes("安全帽"))
    files[file] = files[file].encode("gbk")
    run_prepare(tmp_path, files).assert_refused(file, "--encoding")
    assert prepare_dataset(tmp_path, files, "--encoding", "gbk").classes == ["安全帽"]


LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
NESTED_XML_ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (format_voc_xml()[:150], "line"),
        (LFS_POINTER, "git lfs pull"),
        ("<html/>", "<html>"),
        (f'<!DOCTYPE a [<!ENTITY e0 "ha">{NESTED_XML_ENTITIES}]>' + format_voc_xml().replace("cat", "&e12;"), "ntit"),
        ('<!DOCTYPE a [<!ENTITY x SYSTEM "../../private.txt">]>' + format_voc_xml().replace("cat", "&x;"), "entities"),
    ],
)
def test_an_invalid_annotation_is_excluded_and_the_rest_are_kept(tmp_path, content, cause):
    (tmp_path / "private.txt").write_text("secret")
    result = prepare_with_xml(tmp_path, content, "--keep-unlabelled")
    (finding,) = result.audit["findings"]
    assert len(result.images) == 9 and finding["file"] == "Annotations/p0.xml" and cause in finding["action"]
    assert result.classes == ["cat", "dog"]


def test_many_invalid_files_fail_with_the_most_common_error(tmp_path):
    files = make_dataset_files() | {f"images/p{n}.jpg": LFS_POINTER for n in range(3)} | {"Annotations/p9.xml": ""}
    run_prepare(tmp_path, files).assert_refused("4 of 10", "3 because of: unreadable image", "git lfs pull")


def test_an_image_name_cannot_resolve_outside_the_source(tmp_path):
    (tmp_path / "outside.jpg").write_bytes(make_dataset_files()["images/p0.jpg"])
    result = prepare_dataset(
        tmp_path,
        make_dataset_files() | {"Annotations/x.xml": format_voc_xml(extra="<filename>../../outside.jpg</filename>")},
    )
    assert len(result.images) == 10 and result.kinds == {"image not found": 1}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("seed", range(3))
def test_boxes_round_trip_through_every_format_and_the_published_dataset(tmp_path, kind, seed):
    rng = random.Random(seed)

    def generate_box():
        (x0, x1), (y0, y1) = (sorted(value / 4 for value in rng.sample(range(4 * side + 1), 2)) for side in SIZE)
        return rng.choice("abcd"), x0, y0, x1, y1

    labels = {f"p{index}": [generate_box() for _ in range(rng.randrange(6))] for index in range(12)}
    first = prepare_dataset(tmp_path / "first", make_dataset_files(kind, labels))
    second = prepare_dataset(tmp_path / "second", {}, data=first.folder)
    for result in (first, second):
        assert {stem: result.boxes(stem) for stem in result.images} == labels
    assert second.splits == first.splits


def test_class_names_are_unicode_and_whitespace_normalized(tmp_path):
    result = prepare_dataset(
        tmp_path, make_dataset_files("coco", make_labels_for_classes("a é", "a\xa0e\u0301\0", "\ufeffa  é\n"))
    )
    assert result.classes == ["a é"] and result.audit["boxes"]["kept"] == 12


@pytest.mark.parametrize(("kind", "file"), [("coco", "annotations/instances.json"), ("cvat", "annotations.xml")])
def test_an_lfs_pointer_as_the_only_annotation_file_is_reported(tmp_path, kind, file):
    run_prepare(tmp_path, make_dataset_files(kind) | {file: LFS_POINTER}).assert_refused(file, "git lfs pull")
