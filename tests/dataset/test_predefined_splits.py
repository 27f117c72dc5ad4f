"""Splits and classes declared in data.yaml and list files take precedence over those inferred from names."""

import json

import pytest

from tests.dataset.steps import build_version, prepare_in_process
from tests.dataset.test_layouts import STEMS, make_layout_files, make_split_lists, make_yolo_splits
from tests.formats import BOXES, format_voc_xml, make_coco_document, make_dataset_files, make_jpeg, write_files

HOLDOUT_STEMS = set(STEMS[6:])


def test_a_single_split_list_restricts_images_classes_and_errors(tmp_path):
    files = make_dataset_files(labels=dict.fromkeys(STEMS, BOXES[1:])) | make_split_lists(train=STEMS[:4])
    files |= {f"Annotations/{stem}.xml": "<annotation" for stem in STEMS[5:]} | {"Annotations/p4.xml": format_voc_xml()}
    result = prepare_in_process(tmp_path, files)
    assert result.images.keys() == set(STEMS[:4]) and result.classes == ["dog"] and result.kinds["in no split"] == 1


def test_data_yaml_restricts_the_image_search_paths(tmp_path):
    files = make_yolo_splits() | {"data.yaml": "train: train/images\nnames: [a]"}
    files |= {f"train/JPEGImages/{stem}.jpg": make_jpeg(50) for stem in STEMS[:6]} | {
        "valid/labels/p9.txt": "5 90 90 9 9"
    }
    result = prepare_in_process(tmp_path, files, keep_unlabelled=True)
    assert result.images.keys() == set(STEMS[:6]) and result.images["p0"].read_bytes() == make_jpeg(0)


@pytest.mark.parametrize(
    "stated",
    [
        {"data.yaml": "train: train/images\nval: valid/images\ntest: valid/images\nnames: [a]"},
        make_split_lists(train=STEMS[:6], val=STEMS[6:], test=STEMS[6:]),
        make_split_lists(train=STEMS, val=STEMS[6:]),
    ],
)
def test_val_keeps_images_that_are_listed_twice(tmp_path, stated):
    result = prepare_in_process(tmp_path, make_yolo_splits() | {"classes.txt": "a"} | stated)
    assert result.named("val") == HOLDOUT_STEMS and result.kinds == {"listed in two splits": 1}


@pytest.mark.parametrize(
    "stated",
    [
        make_split_lists(
            cat_train=[f"{stem} 1" for stem in STEMS[:3]],
            dog_train=[f"{stem}.jpg -1" for stem in STEMS[:6]],
            cat_val=STEMS[6:],
        ),
        {"train_list.txt": "\n".join(STEMS[:6]), "val_list.txt": "\n".join(STEMS[6:])},
        {"splits/autosplit_train.txt": "\n".join(STEMS[:6]), "splits/autosplit_val.txt": "\n".join(STEMS[6:])},
        {"data.yaml": "train: a.txt\nval: b.txt", "a.txt": "\n".join(STEMS[:6]), "b.txt": "\n".join(STEMS[6:])},
        {"data.yaml": "train: images", "val.txt": "\n".join(STEMS[6:])},
    ],
)
@pytest.mark.parametrize("kind", ["voc", "coco"])
def test_split_lists_with_other_names_apply_to_any_format(tmp_path, stated, kind):
    result = prepare_in_process(tmp_path, make_dataset_files(kind) | stated)
    assert result.named("val") == HOLDOUT_STEMS and len(result.images) == 10 and not result.kinds


def test_lists_of_several_folds_are_ignored_and_reported(tmp_path):
    folds = {f"fold{n}_{split}.txt": "p1\n" for n in range(2) for split in ("train", "val")}
    result = prepare_in_process(tmp_path, make_dataset_files() | folds)
    assert len(result.images) == 10 and result.kinds == {"split list set aside": 4}


def test_split_lists_take_precedence_over_the_coco_file_name(tmp_path):
    files = make_dataset_files("coco") | make_split_lists(train=STEMS[:6], val=STEMS[6:])
    files["annotations/instances_train.json"] = files.pop("annotations/instances.json")
    result = prepare_in_process(tmp_path, files)
    assert result.named("val") == HOLDOUT_STEMS and result.kinds == {"split list set aside": 1}


def test_lists_overridden_by_data_yaml_are_reported(tmp_path):
    files = make_yolo_splits() | make_split_lists(train=STEMS[1:], val=STEMS[:1]) | {"classes.txt": "b\na"}
    result = prepare_in_process(
        tmp_path, files | {"data.yaml": "train: train/images\nval: valid/images\nnames: [a, b]"}
    )
    assert result.named("val") == HOLDOUT_STEMS and result.classes == ["a", "b"]
    assert result.kinds["split list set aside"] == result.kinds["class list set aside"] == 1


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        ("voc", {"data.yaml": "names: [dog, cat]"}),
        ("csv", {"classes.txt": "dog\ncat"}),
        ("yolo", {"data.yaml": "train: images\nnc: 2", "obj.names": "dog\ncat"}),
    ],
)
def test_the_users_class_order_is_kept(tmp_path, kind, files):
    assert prepare_in_process(tmp_path, make_dataset_files(kind) | files).classes == ["dog", "cat"]


def test_a_missing_split_path_is_not_reported_as_replaced(tmp_path):
    text = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [a]"
    (finding,) = prepare_in_process(tmp_path, make_yolo_splits() | {"data.yaml": text}).audit["findings"]
    assert finding["action"] == "took no test from ../test/images"


def test_a_val_split_without_labels(tmp_path):
    files = {name: data for name, data in make_yolo_splits().items() if not name.startswith("valid/labels")}
    result = prepare_in_process(tmp_path, files | {"data.yaml": "train: train/images\nval: valid/images\nnames: [a]"})
    assert result.kinds["no annotation"] == 4 and all(map(result.boxes, result.named("val")))
    kept = prepare_in_process(tmp_path, {}, keep_unlabelled=True)
    assert (
        any("--resplit" in finding["action"] for finding in kept.audit["findings"])
        and kept.named("val") == HOLDOUT_STEMS
    )


@pytest.mark.parametrize(
    "paths",
    [
        "path: {}/sets/pets\ntrain: train/images\nval: valid/images",
        "path: ../sets/pets\ntrain: train/images\nval: valid/images",
        "train: {0}/sets/pets/train/images\nval: {0}/sets/pets/valid/images",
    ],
)
def test_a_data_yaml_outside_the_dataset_directory(tmp_path, paths):
    files = {f"sets/pets/{name}": data for name, data in make_yolo_splits().items()} | {
        "yolov5/data/images/bus.jpg": make_jpeg(50)
    }
    files["yolov5/data/own.yaml"] = paths.format(tmp_path / "source") + "\nnames: [a]"
    result = prepare_in_process(tmp_path, files, data="yolov5/data/own.yaml")
    assert result.named("val") == HOLDOUT_STEMS and result.classes == ["a"] and not result.kinds


def test_a_copied_data_yaml_does_not_resolve_to_the_original_dataset(tmp_path):
    text = (
        f"path: {write_files(tmp_path / 'original', make_yolo_splits())}\n"
        "train: train/images\nval: valid/images\nnames: [a]"
    )
    copy = write_files(
        tmp_path / "copy",
        make_yolo_splits()
        | {"data.yaml": text}
        | make_layout_files("train/images/{}.jpg", "train/labels/{}.txt", ["new"], 30),
    )
    assert len(build_version(tmp_path / "out", copy / "data.yaml").load_manifest().image_records) == 11


def test_two_coco_directories_of_which_one_has_an_instances_file(tmp_path):
    files = {f"{'ab'[n // 5]}/images/{stem}.jpg": make_jpeg(n) for n, stem in enumerate(STEMS)}
    files["a/annotations/instances_default.json"] = json.dumps(make_coco_document(dict.fromkeys(STEMS[:5], BOXES)))
    files["a/annotations/person_keypoints_default.json"] = json.dumps(make_coco_document({"p0": BOXES[:1]}))
    files["b/result.json"] = json.dumps(make_coco_document(dict.fromkeys(STEMS[5:], BOXES)))
    result = prepare_in_process(tmp_path, files)
    assert {stem: result.boxes(stem) for stem in result.images} == dict.fromkeys(STEMS, BOXES) and not result.kinds
