import json

import pytest

from tests.dataset.steps import get_prepare_error, prepare_in_process
from tests.formats import BOXES, make_jpeg, make_label_studio_tasks

SIZE = {"original_width": 96, "original_height": 64}
BOX = {"x": 12.5, "y": 12.5, "width": 50, "height": 50, "rotation": 0}
CAT = {"value": BOX | {"rectanglelabels": ["cat"]}, **SIZE}
DOG = {"value": BOX | {"rectanglelabels": ["dog"]}, **SIZE}


def make_source_files(*tasks, name="a"):
    document = [*make_label_studio_tasks({"b": BOXES}), *tasks]
    return {f"images/{name}.jpg": make_jpeg(0), "images/b.jpg": make_jpeg(1), "export.json": json.dumps(document)}


def make_task(*results, image="a.jpg"):
    return {"data": {"image": image}, "annotations": [{"result": list(results)}]}


def make_shape_task(**value):
    return make_task({"value": value, **SIZE})


@pytest.mark.parametrize(
    "given",
    [
        make_shape_task(x=62.5, y=12.5, width=100 / 3, height=75, rotation=90, rectanglelabels=["cat"]),
        make_shape_task(points=[[12.5, 30], [40, 12.5], [62.5, 62.5]], polygonlabels=["cat"]),
        make_shape_task(x=37.5, y=37.5, radiusX=25, radiusY=25, ellipselabels=["cat"]),
        make_task(
            {"id": "r", "value": BOX},
            {"id": "r", "value": {"labels": ["cat"]}},
            {"id": "s", "value": {"choices": ["day"]}},
        ),
        {"image": "/data/upload/3/0fe3a9c1-a.jpg", "annotation_id": 7, "label": [CAT["value"] | SIZE]},
        {"task": {"data": {"photo": "s3://bucket/set/a.jpg", "note": "x"}}, "result": [CAT]},
        make_task(CAT, image="/data/local-files/?d=set%5Cimages%5Ca.jpg"),
        make_task(CAT) | {"predictions": [{"result": [DOG]}]},
        make_task()
        | {"annotations": [{"result": [DOG], "updated_at": "2024"}, {"result": [CAT], "ground_truth": True}]},
        make_task()
        | {"annotations": [{"result": [CAT], "updated_at": "2025"}, {"result": [DOG], "updated_at": "2024"}]},
    ],
    ids=range(10),
)
def test_shapes_and_export_variants(tmp_path, given):
    assert prepare_in_process(tmp_path, make_source_files(given)).boxes("a") == BOXES[:1]


def test_an_image_renamed_on_upload_is_matched(tmp_path):
    files = make_source_files(make_task(CAT, image="/data/upload/3/0fe3a9c1-my_cat_1.jpg"), name="my cat (1)")
    assert prepare_in_process(tmp_path, files).boxes("my cat (1)") == BOXES[:1]


@pytest.mark.parametrize(
    "given",
    [
        make_task() | {"annotations": [], "predictions": [{"result": [CAT]}]},
        make_task() | {"annotations": [{"result": [], "was_cancelled": True}]},
        make_shape_task(format="rle", rle=[0, 1], brushlabels=["cat"]),
    ],
)
def test_a_skipped_task_or_one_without_boxes_is_not_background(tmp_path, given):
    assert "a" not in prepare_in_process(tmp_path, make_source_files(given)).images


def test_url_credentials_do_not_appear_in_findings(tmp_path):
    result = prepare_in_process(
        tmp_path, make_source_files(make_task(CAT, image="https://me:hunter2@host/lost.jpg?key=hunter2"))
    )
    assert result.kinds["image not found"] == 1 and "hunter2" not in json.dumps(result.audit)


def test_video_tracks_are_rejected(tmp_path):
    assert "video tracks" in get_prepare_error(
        tmp_path, make_source_files(make_shape_task(sequence=[BOX], labels=["cat"]))
    )


def test_a_task_with_an_empty_image_path_is_rejected(tmp_path):
    assert "does not name exactly one image" in get_prepare_error(tmp_path, make_source_files(make_task(CAT, image="")))
