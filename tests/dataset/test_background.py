"""Unlabelled images, and the error messages when no annotation matches an image."""

import pytest

from tests.dataset.prepared import prepare_dataset
from tests.dataset.steps import get_prepare_error, prepare_in_process
from tests.formats import BOXES, WRITERS, format_voc_xml, make_dataset_files, make_jpeg

ROW = "0 0.375 0.375 0.5 0.5\n"


def make_unlabelled_images(*stems, folder="images"):
    return {f"{folder}/{stem}.jpg": make_jpeg(100 + index) for index, stem in enumerate(stems)}


def test_background_images_are_counted_separately_in_every_report(tmp_path):
    result = prepare_dataset(
        tmp_path, make_dataset_files("yolo") | make_unlabelled_images("a", "b", "empty") | {"labels/empty.txt": ""}
    )
    assert result.audit["background"] == 3 and result.kinds["taken as background"] == 2
    assert "Found 11 annotated images" in result.text and "2 without an annotation" in result.text
    assert "Background images among them: 3." in result.text
    assert "<b>3</b>background" in (result.folder / "audit.html").read_text()


def test_an_image_whose_classes_are_all_dropped_counts_as_background(tmp_path):
    labels = {"a": BOXES, "b": BOXES, "c": BOXES[1:]}
    assert prepare_in_process(tmp_path, make_dataset_files("voc", labels), classes=["cat"]).audit["background"] == 1


@pytest.mark.parametrize(
    ("folder", "count", "kept"),
    [("images", 10, 10), ("images", 11, 0), ("images/day 2", 3, 0), ("images/negatives", 3, 3)],
)
def test_mostly_unlabelled_directories_are_excluded_without_keep_unlabelled(tmp_path, folder, count, kept):
    files = make_dataset_files("yolo") | make_unlabelled_images(*(f"u{index}" for index in range(count)), folder=folder)
    result = prepare_in_process(tmp_path, files)
    assert (result.audit["background"], result.kinds["no annotation"]) == (kept, count - kept)
    assert prepare_in_process(tmp_path, {}, keep_unlabelled=True).audit["background"] == count


@pytest.mark.parametrize("kind", ["voc", "coco", "cvat", "labelme", "labelstudio", "csv"])
def test_an_image_that_another_format_describes_is_never_background(tmp_path, kind):
    files = make_dataset_files("yolo") | make_unlabelled_images("other") | WRITERS[kind]({"other": BOXES})
    assert "other" not in prepare_in_process(tmp_path, files, format="yolo", keep_unlabelled=True).images
    assert prepare_in_process(tmp_path, {"labels/other.txt": ""}).boxes("other") == BOXES


def test_an_unreadable_multi_image_file_excludes_unlabelled_images(tmp_path):
    result = prepare_in_process(
        tmp_path,
        make_dataset_files("yolo")
        | make_unlabelled_images("other")
        | {"more.json": '{"images": [{"file_name": "other.jpg"'},
    )
    assert result.kinds["annotations not read"] == 1 and "other" not in result.images


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("IMG_012", "img 12"),
        ("frame7", "frame7 - Copy"),
        ("frame7", "gt_frame7"),
        ("x9_jpg.rf.0a", "x9"),
        ("q1", "20240101-q1"),
    ],
)
def test_an_image_with_a_nearly_matching_annotation_is_never_background(tmp_path, image, label):
    files = make_dataset_files("yolo") | make_unlabelled_images(image, "frame70") | {f"labels/{label}.txt": ROW}
    result = prepare_in_process(tmp_path, files, keep_unlabelled=True)
    assert image not in result.images and result.boxes("frame70") == []
    assert any(f"labels/{label}.txt may describe it" in finding["action"] for finding in result.audit["findings"])


def test_labels_with_an_upload_prefix_match_their_images(tmp_path):
    files = (
        make_dataset_files("yolo")
        | make_unlabelled_images("a b", "c")
        | {"labels/0fe3a9c1__a%20b.txt": ROW, "labels/91c2e4f0-c.txt": ROW}
    )
    result = prepare_in_process(tmp_path, files)
    assert result.boxes("a b") == result.boxes("c") == BOXES[:1] and result.kinds["name has an upload's prefix"] == 2


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (
            {"labels/x1.txt": ROW, "labels/x2.txt": ROW},
            ["2 .txt files match no image", "labels/x1.txt", "images/a.jpg"],
        ),
        ({"xml/x1.xml": format_voc_xml()}, ["1 annotations match no image", "xml/x1.xml", "images/a.jpg"]),
        ({"boxes.csv": "a.jpg,1,2,30,40,cat\n"}, ["boxes.csv", "header", "xmin"]),
        ({"via.json": '{"a.jpg": {"regions": []}}'}, ["via.json", "not COCO"]),
        ({}, ["no annotation file"]),
    ],
)
def test_the_error_for_unmatched_annotations_lists_the_files_found(tmp_path, files, words):
    message = get_prepare_error(tmp_path, make_unlabelled_images("a", "b") | files)
    assert all(word in message for word in words), message


def test_unsupported_image_types_are_reported(tmp_path):
    assert "2 .dcm files, such as" in get_prepare_error(tmp_path, {"a.dcm": "", "b.dcm": "", "a.txt": ROW})


def test_the_summary_reports_the_total_and_marks_the_example(tmp_path):
    clipped = [("cat", -1, 0, 50, 50), ("dog", -1, 0, 60, 50)]
    result = prepare_dataset(tmp_path, make_dataset_files("voc", {"a": clipped, "b": clipped[:1], "c": BOXES}))
    assert "2 x out of bounds, 3 boxes in all (for example Annotations/a.xml: clipped 2 boxes)" in result.text
