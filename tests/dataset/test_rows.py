"""Label rows other than plain boxes are either parsed correctly or rejected with a specific error."""

import json

import numpy as np
import pytest

from tests.dataset.steps import get_prepare_error, prepare_in_process
from tests.formats import BOXES, make_coco_document, make_dataset_files

STEMS = [f"p{number}" for number in range(10)]


def make_yolo_dataset(generate_row, seed=0):
    rng = np.random.default_rng(seed)
    texts = (
        "".join("0 " + " ".join(f"{value:g}" for value in generate_row(rng)) + "\n" for _ in range(3)) for _ in STEMS
    )
    return make_dataset_files("yolo") | {f"labels/{stem}.txt": text for stem, text in zip(STEMS, texts, strict=True)}


def make_keypoint_generator(count, visibility, largest=0.2):
    def generate_row(rng):
        centre, size = rng.uniform(0.3, 0.7, 2), rng.uniform(largest / 2, largest, 2)
        points = centre + rng.uniform(-0.4, 0.4, (count, 2)) * size
        return [*centre, *size, *(value for point in points for value in (*point, *visibility))]

    return generate_row


@pytest.mark.parametrize(
    ("count", "visibility", "largest"),
    [(1, [], 0.2), (2, [], 0.2), (5, [], 0.55), (4, [1], 0.2), (4, [2], 0.2), (17, [2], 0.2)],
)
def test_keypoints_are_never_parsed_as_a_polygon(tmp_path, count, visibility, largest):
    files = make_yolo_dataset(make_keypoint_generator(count, visibility, largest))
    assert "kpt_shape" in get_prepare_error(tmp_path, files)
    result = prepare_in_process(tmp_path, {"data.yaml": f"names: [cat]\nkpt_shape: [{count}, {2 + len(visibility)}]"})
    np.testing.assert_allclose(result.rows("p0")[0], np.array(files["labels/p0.txt"].split()[:5], float), atol=1e-6)


@pytest.mark.parametrize("corners", [3, 4, 7, 40, None])
def test_polygons_are_not_parsed_as_keypoints(tmp_path, corners):
    def generate_polygon(rng):
        count = corners or rng.integers(4, 30)
        angles = rng.uniform(0, 7) + np.arange(count) * 2 * np.pi / count
        radii = rng.uniform(0.02, 0.1, 2) * rng.uniform(1 if corners else 0.3, 1, (count, 1))
        return (rng.uniform(0.3, 0.8, 2) + radii * np.column_stack([np.cos(angles), np.sin(angles)])).ravel()

    assert prepare_in_process(tmp_path, make_yolo_dataset(generate_polygon)).audit["boxes"]["kept"] == 30


def test_data_yaml_can_declare_that_rows_are_polygons(tmp_path):
    assert "task: segment" in get_prepare_error(tmp_path, make_yolo_dataset(make_keypoint_generator(3, [])))
    assert prepare_in_process(tmp_path, {"data.yaml": "names: [cat]\ntask: segment"}).kinds == {"not a plain box": 10}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0 .5 .5 .2 .1 45", "Angles and track ids"),
        ("0 .5 .5 .2 .1 -0.3", "Angles and track ids"),
        ("0 .5 .5 .2 .1 0.9 17", "Track ids"),
        ("684,8,273,116,0,0,0,0,", "VisDrone"),
        ("Car 0.00 0 -1.58 587 173 614 200 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59", "KITTI"),
    ],
)
def test_unsupported_row_formats_are_rejected_with_a_specific_error(tmp_path, row, cause):
    message = get_prepare_error(tmp_path, make_dataset_files("yolo") | {"labels/p4.txt": row})
    assert cause in message and "labels/p4.txt: line 1" in message


def test_a_rotated_coco_box_is_rejected(tmp_path):
    document = make_coco_document({"p0": BOXES})
    document["annotations"][0]["bbox"].append(30)
    assert "Rotated" in get_prepare_error(
        tmp_path, make_dataset_files("coco") | {"annotations/instances.json": json.dumps(document)}
    )


def test_xyxy_values_in_an_xywh_format_are_a_fatal_error(tmp_path):
    def generate_xyxy(rng):
        start = rng.uniform(0, 0.8, 2)
        return [*start, *(start + rng.uniform(0.05, 0.2, 2))]

    rng = np.random.default_rng(0)
    boxes = (np.array(generate_xyxy(rng)) * (96, 64, 96, 64) for _ in STEMS)
    labels = {stem: [("cat", x0, y0, x0 + x1, y0 + y1)] for stem, (x0, y0, x1, y1) in zip(STEMS, boxes, strict=True)}
    assert "far out of bounds" in get_prepare_error(tmp_path, make_dataset_files("coco", labels))
    assert len(prepare_in_process(tmp_path, {}, max_bad_fraction=1).images) == 10


def test_boxes_far_out_of_bounds_are_fatal_but_truncated_boxes_are_not(tmp_path):
    outside, truncated = ("cat", 100, 70, 150, 90), ("cat", 80, 10, 120, 40)
    assert "far out" in get_prepare_error(
        tmp_path / "a", make_dataset_files("voc", dict.fromkeys(STEMS, (outside, truncated, BOXES[0])))
    )
    assert (
        len(
            prepare_in_process(
                tmp_path / "b", make_dataset_files("voc", dict.fromkeys(STEMS, (truncated, *BOXES)))
            ).images
        )
        == 10
    )


def test_grouped_shapes_are_merged_into_one_box(tmp_path):
    parts = [("cat", 1, "12,8;30,8;30,40"), ("dog", 1, "48,32;72,32;72,56"), ("cat", 1, "40,10;60,10;60,30")]
    parts += [("cat", 2, "1,1;9,1;9,9"), ("cat", None, "2,2;9,2;9,9"), ("cat", None, "3,3;9,3;9,9")]
    shapes = [
        {"label": name, "group_id": group, "points": [point.split(",") for point in points.split(";")]}
        for name, group, points in parts
    ]
    polygons = "".join(
        f'<polygon label="{n}" group_id="{group or 0}" points="{points}"/>' for n, group, points in parts
    )
    expected = [*BOXES, *(("cat", n, n, 9, 9) for n in (1, 2, 3))]
    labelme = make_dataset_files("labelme") | {"images/p0.json": json.dumps({"shapes": shapes})}
    cvat = make_dataset_files("cvat") | {
        "annotations.xml": f'<annotations><image name="p0.jpg">{polygons}</image></annotations>'
    }
    assert (
        prepare_in_process(tmp_path / "a", labelme).boxes("p0")
        == prepare_in_process(tmp_path / "b", cvat).boxes("p0")
        == expected
    )
