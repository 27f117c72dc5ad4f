import base64
import json
import shutil
import zipfile

import pytest

from tests.dataset.prepared import PreparedDataset, prepare_dataset, run_prepare
from tests.formats import (
    BOXES,
    WRITERS,
    encode_image,
    format_voc_xml,
    generate_image,
    make_coco_document,
    make_dataset_files,
    make_jpeg,
    write_files,
)
from tests.harness import hash_files, serve_directory, yolobatch

STEMS = [f"p{number}" for number in range(10)]
ROW = "0 0.375 0.375 0.5 0.5\n"
OTHER_BOXES = [("bird", 1, 2, 30, 40)]


def make_layout_files(image, annotation, stems=STEMS, first=0):
    files = {}
    for index, stem in enumerate(stems, first):
        files[image.format(stem)] = make_jpeg(index)
        files[annotation.format(stem)] = ROW if annotation.endswith(".txt") else format_voc_xml()
    return files


def make_yolo_splits(image="{1}/images/{0}.jpg", label="{1}/labels/{0}.txt", val="valid"):
    def format_paths(split):
        return image.format("{}", split), label.format("{}", split)

    return make_layout_files(*format_paths("train"), STEMS[:6]) | make_layout_files(*format_paths(val), STEMS[6:], 6)


@pytest.mark.parametrize(
    ("image", "annotation"),
    [
        ("JPEGImages/{}.jpg", "Annotations/{}.xml"),
        ("IMAGES/{}.JPG", "annotations/{}.XML"),
        ("{}.jpeg", "{}.xml"),
        ("images/day 1/{}.jpg", "annotations/day 1/{}.xml"),
        ("VOCdevkit/VOC2007/JPEGImages/{}.jpg", "VOCdevkit/VOC2007/Annotations/{}.xml"),
        ("图片/{}.jpg", "标注/{}.xml"),
        ("images/{}.jpg", "images/{}.jpg.xml"),
    ],
)
def test_layouts_are_found_without_options(tmp_path, image, annotation):
    result = prepare_dataset(tmp_path, make_layout_files(image, annotation))
    assert {stem: result.boxes(stem) for stem in result.images} == dict.fromkeys(STEMS, BOXES)
    assert result.audit["images"] == {"train": 9, "val": 1, "test": 0} and not result.kinds


def test_images_and_annotations_options_resolve_ambiguous_layouts(tmp_path):
    files = make_layout_files("raw/{}.jpg", "first/{}.xml") | make_layout_files(
        "small/{}.jpg", "second/{}.xml", first=20
    )
    run_prepare(tmp_path, files).assert_refused("ambiguous image", "--images")
    files["second/p0.xml"] = format_voc_xml(OTHER_BOXES)
    result = prepare_dataset(tmp_path, files, "--images", "raw", "--annotations", tmp_path / "source/second")
    assert result.boxes("p0") == OTHER_BOXES and result.images["p0"].read_bytes() == make_jpeg(0)
    run_prepare(tmp_path, files, "--images", "../elsewhere").assert_refused("--images ../elsewhere")


def make_split_lists(**stems_by_split):
    return {f"ImageSets/Main/{name}.txt": "\n".join(stems) for name, stems in stems_by_split.items()}


def test_image_sets_are_kept(tmp_path):
    split_lists = make_split_lists(
        train=[*STEMS[:5], "ghost"], val=STEMS[5:7], test=STEMS[7:9], trainval=STEMS[:7], cat_val=["p0 1"]
    )
    result = prepare_dataset(tmp_path, make_dataset_files() | split_lists)
    assert [result.named(split) for split in ("train", "val", "test")] == [set(STEMS[:5]), {"p5", "p6"}, {"p7", "p8"}]
    assert result.kinds == {"listed name has no labelled image": 1, "in no split": 1}
    assert (result.folder / "ImageSets/Main/trainval.txt").read_text().split() == STEMS[:7]
    assert (result.folder / "val.txt").read_text().splitlines() == [str(result.images[stem]) for stem in ("p5", "p6")]
    assert prepare_dataset(tmp_path, {}, "--resplit").audit["images"] == {"train": 9, "val": 1, "test": 0}


def test_a_missing_val_split_is_sampled_from_train(tmp_path):
    result = prepare_dataset(
        tmp_path, make_dataset_files() | make_split_lists(trainval=STEMS[:8], test=STEMS[8:]), "--val-fraction", 0.25
    )
    assert result.named("test") == {"p8", "p9"} and len(result.named("val")) == 2


def test_each_year_of_voc_has_its_own_lists(tmp_path):
    files = {}
    for first, year, val in ((0, "VOC2007", "p0"), (10, "VOC2012", "p1")):
        year_files = make_layout_files("JPEGImages/{}.jpg", "Annotations/{}.xml", first=first) | make_split_lists(
            trainval=STEMS, val=[val]
        )
        files |= {f"{year}/{name}": content for name, content in year_files.items()}
    result = prepare_dataset(tmp_path, files)
    assert {result.images[stem].read_bytes() for stem in result.named("val")} == {make_jpeg(0), make_jpeg(11)}


def test_split_directories_are_kept_and_a_single_one_is_not_a_split(tmp_path):
    files = make_layout_files("train/{}.jpg", "train/{}.xml", STEMS[:6]) | make_layout_files(
        "valid/{}.jpg", "valid/{}.xml", STEMS[6:], 6
    )
    assert prepare_dataset(tmp_path / "a", files).named("val") == set(STEMS[6:])
    single_directory_result = prepare_dataset(tmp_path / "b", make_layout_files("test/{}.jpg", "test/{}.xml"))
    assert single_directory_result.audit["images"] == {
        "train": 9,
        "val": 1,
        "test": 0,
    } and single_directory_result.kinds == {"no usable split supplied": 1}


@pytest.mark.parametrize(
    "val",
    [
        "\ufeffa b\r\n\r\nc.d\r\n".encode(),
        "a b.jpg \nc.d.JPG".encode("utf-16"),
        b"E:\\old\\images\\a b.jpg\n./images/c.d.jpg\n",
        b'# held out\n"a b"\nc.d.xml',
        b"images/a b.jpg Annotations/a b.xml\nc.d",
    ],
)
def test_split_list_encodings_and_path_styles(tmp_path, val):
    files = make_dataset_files(labels=dict.fromkeys(["a b", "c.d", "c", "a"], BOXES)) | make_split_lists(
        train=["c", "a"]
    )
    result = prepare_dataset(tmp_path, files | {"ImageSets/Main/val.txt": val})
    assert result.named("val") == {"a b", "c.d"} and not result.kinds


def test_the_annotation_stem_takes_precedence_over_the_filename_tag(tmp_path):
    files = make_dataset_files() | {
        "Annotations/p0.xml": format_voc_xml(OTHER_BOXES, extra="<filename>p1.jpg</filename>"),
        "Annotations/renamed.xml": format_voc_xml(OTHER_BOXES, extra="<filename>photo</filename>"),
        "images/photo.jpg": make_jpeg(20),
        "Annotations/p2 - Copy.xml": format_voc_xml(OTHER_BOXES, extra="<filename>p2.jpg</filename>"),
    }
    result = prepare_dataset(tmp_path, files)
    assert [result.boxes(stem) for stem in ("p0", "p1", "p2", "photo")] == [OTHER_BOXES, BOXES, BOXES, OTHER_BOXES]
    assert result.kinds == {"annotated twice": 1} and result.audit["boxes"]["dropped"] == 1


def test_an_annotation_never_matches_a_same_named_image_in_another_directory(tmp_path):
    files = make_layout_files("a/{}.jpg", "a/{}.xml") | make_layout_files("b/{}.jpg", "b/{}.xml", ["q"], 20)
    files |= {
        "b/lost.xml": format_voc_xml(OTHER_BOXES, extra="<filename>lost.jpg</filename>"),
        "a/lost.jpg": make_jpeg(30),
    }
    result = prepare_dataset(tmp_path, files)
    assert "lost" not in result.images and result.kinds == {"image not found": 1, "no annotation": 1}


@pytest.mark.parametrize("kind", WRITERS)
def test_names_with_special_characters_are_kept(tmp_path, kind):
    labels = {
        stem: [("cat", n, n, 50, 50)] for n, stem in enumerate(["a b", "a.b", "100%", "img[1]", "img1", "猫", "кот"])
    }
    result = prepare_dataset(tmp_path, make_dataset_files(kind, labels))
    assert {stem: result.boxes(stem) for stem in result.images} == labels


def test_one_stem_in_two_directories(tmp_path):
    files = make_layout_files("images/a/{}.jpg", "xml/a/{}.xml") | {
        "images/b/p0.jpg": make_jpeg(20),
        "xml/b/p0.xml": format_voc_xml(OTHER_BOXES),
    }
    result = prepare_dataset(tmp_path, files)
    boxes_by_image = {
        result.images[stem].read_bytes(): result.boxes(stem) for stem in result.images if stem.startswith("p0")
    }
    assert boxes_by_image == {make_jpeg(0): BOXES, make_jpeg(20): OTHER_BOXES}


def test_symlinks_ignored_files_and_a_read_only_source(tmp_path):
    ignored_files = [
        "Annotations/._p0.xml",
        "images/._p0.jpg",
        ".DS_Store",
        "images/Thumbs.db",
        "__MACOSX/images/p0.jpg",
    ]
    files = make_dataset_files() | dict.fromkeys(
        [*ignored_files, "Annotations/.ipynb_checkpoints/p0-checkpoint.xml"], "\0\5"
    )
    source = write_files(tmp_path / "source", files)
    (source / "images").rename(tmp_path / "elsewhere")
    (source / "images").symlink_to(tmp_path / "elsewhere")
    for path in (source, *source.rglob("*")):
        path.chmod(0o555)
    result = prepare_dataset(tmp_path, {})
    assert len(result.images) == 10 and not result.kinds
    assert result.images["p0"].read_bytes() == (tmp_path / "elsewhere/p0.jpg").read_bytes()


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_on_disk_or_behind_a_url(tmp_path, kind):
    reference = prepare_dataset(tmp_path, make_dataset_files())
    archive = shutil.make_archive(tmp_path / "packed", kind, tmp_path, "source")
    with serve_directory(tmp_path) as (url, _):
        for index, data in enumerate([archive, f"{url}/{archive.rpartition('/')[2]}?key=sesame"]):
            out = tmp_path / str(index)
            text = yolobatch("prepare", "--data", data, "--out", out).assert_succeeded()
            assert hash_files(out / "dataset/labels") == hash_files(reference.folder / "labels")
            assert "nothing to do" in yolobatch("prepare", "--data", data, "--out", out).assert_succeeded()
            assert "sesame" not in text
            assert not any(b"sesame" in file.read_bytes() for file in out.rglob("*") if file.is_file())


def test_an_invalid_archive_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "up.zip", "w") as archive:
        archive.writestr("../../../escaped.jpg", make_jpeg(0))
    (tmp_path / "cut.zip").write_bytes((tmp_path / "up.zip").read_bytes()[:-30])
    yolobatch("prepare", "--data", tmp_path / "up.zip", "--out", tmp_path / "o").assert_refused("points outside")
    yolobatch("prepare", "--data", tmp_path / "cut.zip", "--out", tmp_path / "o").assert_refused("cut.zip", "whole zip")
    assert not list(tmp_path.rglob("escaped.jpg"))


@pytest.mark.parametrize(
    "text",
    [
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 1\nnames: ['no']",
        "path: E:\\work\\set\ntrain: train\\images\nval: Valid\\Images\nnames:\n  0: no",
        "train: /home/me/set/train/images/\nval: [/home/me/set/valid/images]\nnames: [no]\ndownload: touch ran",
        "train: a.txt\nval: lists/b.txt\nnames: [no]",
    ],
)
@pytest.mark.parametrize("data", ["", "data.yaml"])
def test_data_yaml_from_another_machine(tmp_path, monkeypatch, text, data):
    monkeypatch.chdir(tmp_path)
    split_lists = {
        "a.txt": "".join(f"./train/images/{stem}.jpg\n" for stem in STEMS[:6]),
        "lists/b.txt": "".join(f"D:\\set\\valid\\images\\{stem}.jpg\r\n" for stem in STEMS[6:]),
    }
    result = prepare_dataset(tmp_path, make_yolo_splits() | split_lists | {"data.yaml": text}, data=data)
    assert result.named("val") == set(STEMS[6:]) and result.boxes("p0") == [("no", *BOXES[0][1:])]
    assert not list(tmp_path.rglob("ran"))


def test_data_yaml_takes_precedence_over_directory_names(tmp_path):
    files = make_yolo_splits("images/{1}/{0}.jpg", "labels/{1}/{0}.txt", "test")
    result = prepare_dataset(tmp_path, files | {"data.yaml": "train: images/test\nval: images/train\nnames: [a]"})
    assert result.named("val") == set(STEMS[:6])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("train: train/images\nval: valid/images\nnc: 2\nnames: [a]", ["nc is 2", "1 names"]),
        ("train: train/images\nval: holdout/images\nnames: [a]", ["`val: holdout/images`"]),
        ("train: train/images\nnames: {0: a, 2: b}", ["ids in `names`"]),
    ],
)
def test_an_invalid_data_yaml_is_reported(tmp_path, text, words):
    run_prepare(tmp_path, make_yolo_splits(val="other") | {"data.yaml": text}).assert_refused("data.yaml", *words)


def test_yolo_without_a_yaml(tmp_path):
    files = make_layout_files("{}.jpg", "{}.txt") | {"p0.txt": "10 0.5 0.5 0.2 0.2", "README.txt": "Our pictures"}
    result = prepare_dataset(tmp_path, files)
    assert result.classes == [str(index) for index in range(11)] and result.rows("p0")[0, 0] == 10
    assert prepare_dataset(tmp_path, {"classes.txt": "\r\n".join("kjihgfedcba")}).boxes("p0")[0][0] == "a"


@pytest.mark.parametrize(("kind", "background"), [("yolo", True), ("voc", False), ("labelme", False), ("coco", False)])
def test_an_image_without_an_annotation(tmp_path, kind, background):
    files = make_dataset_files(kind) | {"images/bare.jpg": make_jpeg(20)}
    assert ("bare" in prepare_dataset(tmp_path, files).images) == background
    assert prepare_dataset(tmp_path, files, "--keep-unlabelled").boxes("bare") == []


@pytest.mark.parametrize("kind", WRITERS)
def test_an_annotation_without_objects_is_background(tmp_path, kind):
    assert (
        prepare_dataset(tmp_path, make_dataset_files(kind, {"a": BOXES, "b": BOXES, "empty": []})).boxes("empty") == []
    )


def test_one_of_several_formats_is_selected_and_logged(tmp_path):
    files = make_dataset_files("voc") | WRITERS["yolo"](dict.fromkeys(STEMS, OTHER_BOXES))
    result = prepare_dataset(tmp_path, files)
    assert result.boxes("p0") == BOXES and "--format yolo" in result.text
    assert prepare_dataset(tmp_path, files, "--format", "yolo").boxes("p0") == OTHER_BOXES


def test_splits_are_read_from_coco_file_names(tmp_path):
    files = {
        f"{split}2017/{stem}.jpg": make_jpeg(n)
        for n, (split, stem) in enumerate([("train", "a"), ("train", "b"), ("val", "a")])
    }
    files["annotations/instances_train2017.json"] = json.dumps(make_coco_document({"a": BOXES, "b": BOXES}))
    files["annotations/instances_val2017.json"] = json.dumps(make_coco_document({"a": OTHER_BOXES}))
    result = prepare_dataset(tmp_path, files)
    (stem,) = result.named("val")
    assert result.boxes(stem) == OTHER_BOXES and result.images[stem].read_bytes() == make_jpeg(2)


def test_labelme_with_only_its_embedded_image(tmp_path):
    files = {}
    for index, (name, text) in enumerate(WRITERS["labelme"](dict.fromkeys(STEMS, BOXES)).items()):
        files[name] = json.dumps(
            json.loads(text) | {"imageData": base64.b64encode(encode_image(generate_image(index), "PNG")).decode()}
        )
    result = prepare_dataset(tmp_path, files)
    assert result.boxes("p3") == BOXES and result.images["p3"].read_bytes() == encode_image(generate_image(3), "PNG")


def test_out_never_overwrites_the_source_or_other_files(tmp_path):
    source = write_files(tmp_path / "dataset", make_dataset_files())
    source_digests = hash_files(source)
    yolobatch("prepare", "--data", source, "--out", tmp_path).assert_refused("Choose another --out")
    yolobatch("prepare", "--data", source, "--out", source).assert_refused("Choose another --out")
    other = write_files(tmp_path / "other", make_dataset_files())
    yolobatch("prepare", "--data", other, "--out", tmp_path).assert_refused("did not write")
    assert hash_files(source) == source_digests


def test_an_out_inside_the_source_is_not_read_back(tmp_path):
    source = write_files(tmp_path, make_dataset_files())
    for out in ("first", "second"):
        yolobatch("prepare", "--data", source, "--out", source / out).assert_succeeded()
        assert len((result := PreparedDataset(source / out / "dataset")).images) == 10 and not result.kinds
    assert "nothing to do" in yolobatch("prepare", "--data", source, "--out", source / "first").assert_succeeded()


def test_boxes_of_a_missing_image_are_never_assigned_to_a_same_named_image(tmp_path):
    labels = {"north/p0": OTHER_BOXES} | {f"south/{stem}": BOXES for stem in STEMS}
    files = {f"south/{stem}.jpg": make_jpeg(index) for index, stem in enumerate(STEMS)}
    assert prepare_dataset(tmp_path / "a", files | WRITERS["coco"](labels)).boxes("p0") == BOXES
    flattened = {name.replace("south", "images"): data for name, data in files.items()}
    assert "p0" not in prepare_dataset(tmp_path / "b", flattened | WRITERS["coco"](labels), "--keep-unlabelled").images


def test_two_annotation_directories_for_one_image_are_rejected_as_ambiguous(tmp_path):
    files = make_layout_files("images/{}.jpg", "annotations/{}.xml") | make_layout_files(
        "images/{}.jpg", "labels/{}.xml"
    )
    run_prepare(tmp_path, files).assert_refused("annotations/p0.xml and labels/p0.xml", "--annotations")
