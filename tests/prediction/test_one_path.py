"""`evaluate`, `predict` and `load` return the same detections, with a global or a per-class threshold."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import yolobatch as api
from tests.harness import get_shared_path, read_json, yolobatch
from yolobatch.errors import UserError
from yolobatch.inference.nms import Candidates, apply_nms
from yolobatch.inference.thresholds import Thresholds
from yolobatch.models.vendor import ASSETS
from yolobatch.models.weights.files import parse_weights

SIZE = 160
# Smaller than the input, equal to it, larger, and so large that a JPEG is decoded at reduced scale.
MAX_SIDES = (100, SIZE, 333, 4 * SIZE - 1, 4 * SIZE, 1500)
CLASS_THRESHOLDS = {"person": 0.02, "bus": 0.6}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A YOLO dataset of photographs, and pretrained weights with a stored `max_det`."""
    directory = tmp_path_factory.mktemp("photographs")
    weights = parse_weights(get_shared_path("weights/yolov5n.pt").read_bytes(), "")
    (directory / "weights").write_bytes(replace(weights, img_size=SIZE, max_det=40).to_bytes())
    for index, side in enumerate(MAX_SIDES * 2):
        image = Image.open(ASSETS / ("bus.jpg", "zidane.jpg")[index % 2]).rotate(2 * index)
        image = image.resize([round(length * side / max(image.size)) for length in image.size])
        split, suffix = ("val", "train")[index // len(MAX_SIDES)], "png" if index in (2, 11) else "jpg"
        for kind in ("images", "labels"):
            (directory / f"source/{kind}/{split}").mkdir(parents=True, exist_ok=True)
        image.save(directory / f"source/images/{split}/{index}.{suffix}")
        (directory / f"source/labels/{split}/{index}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    (directory / "source/classes.txt").write_text("\n".join(weights.classes))
    return directory


def run_predict(directory, out, *options):
    arguments = ["--weights", directory / "weights", "--precision", "fp32", "--source", directory / "source/images"]
    result = yolobatch("predict", "--out", out, *arguments, *options)
    return result, next(out.glob("runs/exp/predictions/*"), None)


def read_detections_by_image(images_file, detections_file):
    """Return rows of xywh, score and class id, sorted by descending score, keyed by file name."""
    detections = sorted(read_json(detections_file), key=lambda row: -row["score"])
    return {
        image["file_name"].rpartition("/")[2]: np.reshape(
            [[*row["bbox"], row["score"], row["category_id"]] for row in detections if row["image_id"] == image["id"]],
            (-1, 6),
        )
        for image in read_json(images_file)["images"]
    }


def read_predictions(results):
    return read_detections_by_image(results / "images.json", results / "detections.json")


@pytest.mark.slow
def test_evaluate_predict_and_load_return_the_same_detections(folder, tmp_path):
    evaluated = {}
    for split in ("val", "train"):
        arguments = [
            "--data",
            folder / "source",
            "--weights",
            folder / "weights",
            "--precision",
            "fp32",
            "--split",
            split,
        ]
        yolobatch("evaluate", "--out", tmp_path / "scored", *arguments).assert_succeeded()
        run = tmp_path / "scored/runs/exp"
        evaluated |= read_detections_by_image(run / "ground_truth.json", run / "detections.json")
    assert len(evaluated) == 2 * len(MAX_SIDES) and max(map(len, evaluated.values())) == 40

    model = api.load(folder / "weights", precision="fp32")
    for conf, render_option in ((0.001, "--pictures"), (0.1, "--no-pictures")):
        result, results = run_predict(folder, tmp_path, "--conf", conf, render_option, "--multi-label")
        assert ("reached the cap of 40" in result.assert_succeeded()) == (conf == 0.001)
        predictions = read_predictions(results)
        for file in folder.glob("source/images/*/*"):
            expected = evaluated[file.name][evaluated[file.name][:, 4] > conf]
            assert len(expected)
            for rows in (predictions[file.name], model(file, conf=conf, multi_label=True).to_table(0).rows[:, 1:]):
                np.testing.assert_allclose(rows[:, :4], expected[:, :4], atol=0.01)
                np.testing.assert_allclose(rows[:, 4:], expected[:, 4:], atol=1e-5)


@pytest.mark.slow
def test_each_class_can_have_its_own_threshold(folder, tmp_path):
    model, file = api.load(folder / "weights", precision="fp32"), folder / "source/images/val/4.jpg"
    all_detections = model(file, conf=0.01, max_det=300)
    expected_mask = all_detections.scores > [CLASS_THRESHOLDS.get(name, 0.25) for name in all_detections.names]
    assert 0 < expected_mask.sum() < len(all_detections) and all_detections.scores[expected_mask].min() < 0.25
    (metrics := tmp_path / "metrics.json").write_text(json.dumps({"thresholds": CLASS_THRESHOLDS}))
    for conf in (CLASS_THRESHOLDS, "Person=0.02, bus=0.6", metrics, str(metrics)):
        np.testing.assert_array_equal(model(file, conf=conf).boxes, all_detections.boxes[expected_mask])
    for conf in ("person=0.02,bus=0.6", metrics):
        result, results = run_predict(folder, tmp_path, "--conf", conf)
        result.assert_succeeded()
        np.testing.assert_allclose(
            read_predictions(results)[file.name][:, 4], all_detections.scores[expected_mask], atol=1e-5
        )

    assert "Up to date" in run_predict(folder, tmp_path, "--conf", metrics)[0].assert_succeeded()
    metrics.write_text(json.dumps({"thresholds": {"person": 1}}))
    run_predict(folder, tmp_path, "--conf", metrics)[0].assert_succeeded()
    assert not any((rows[:, 5] == 0).any() for rows in read_predictions(results).values())

    metrics.write_text("{}")
    errors = {"persn=0.3": "no class 'persn'", "bus=2": "from 0 to 1", "high": "from 0 to 1"}
    for conf, message in (errors | {metrics: "no `thresholds`", tmp_path / "no.json": "no file"}).items():
        run_predict(folder, tmp_path, "--conf", conf)[0].assert_refused(message)
        with pytest.raises(UserError, match=message):
            model(file, conf=conf)
    assert (results / "detections.json").exists()


@pytest.mark.slow
def test_the_max_det_of_the_weights_applies_unless_overridden(folder, tmp_path):
    model, file = api.load(folder / "weights", precision="fp32"), folder / "source/images/val/4.jpg"
    capped, unlimited = model(file, conf=0.001), model(file, conf=0.001, max_det=10_000)
    assert (len(capped), capped.capped, unlimited.capped) == (40, True, False)
    np.testing.assert_array_equal(unlimited.boxes[:40], capped.boxes)
    assert not model(file, conf=0.001, max_det=len(unlimited)).capped
    result, results = run_predict(folder, tmp_path, "--conf", 0.001, "--max-det", 2)
    assert "12 images reached the cap of 2 " in result.assert_succeeded()
    assert all(image["capped"] for image in read_json(results / "images.json")["images"])


@pytest.mark.slow
def test_an_image_denser_than_the_weights_expect_loses_no_object(folder, tmp_path):
    weights = parse_weights((folder / "weights").read_bytes(), "")
    (sparse := tmp_path / "sparse").write_bytes(replace(weights, max_det=1).to_bytes())
    model, file = api.load(sparse, precision="fp32"), folder / "source/images/val/4.jpg"
    detections, unlimited = model(file), model(file, max_det=10_000)
    assert len(unlimited) > 2 and not detections.capped and len(model(file, conf=0.001)) == len(unlimited)
    np.testing.assert_array_equal(detections.boxes, unlimited.boxes)
    arguments = ["--data", folder / "source", "--weights", sparse, "--precision", "fp32", "--out", tmp_path]
    for options, count in (([], len(unlimited)), (["--max-det", 2], 2)):
        yolobatch("evaluate", *arguments, *options).assert_succeeded()
        run = tmp_path / "runs/exp"
        assert len(read_detections_by_image(run / "ground_truth.json", run / "detections.json")[file.name]) == count


def test_nms_keeps_thousands_of_objects():
    top_left = 10.0 * np.mgrid[:50, :40].reshape(2, -1).T
    boxes = np.hstack([top_left, top_left + 8])
    with_duplicates = np.stack([boxes + shift for shift in np.linspace(0, 1, 20)], axis=1).reshape(-1, 4)
    count = len(with_duplicates)
    candidates = Candidates(with_duplicates, np.linspace(0.9, 0.5, count), np.zeros(count, int))
    for thresholds in (Thresholds(max_det=4000), Thresholds(max_det=3000, unlimited_above=0.25)):
        kept, capped = apply_nms(candidates, thresholds)
        assert not capped
        np.testing.assert_array_equal(kept.boxes, boxes)
    kept, capped = apply_nms(candidates, Thresholds(max_det=10, unlimited_above=0.7))
    assert capped
    np.testing.assert_array_equal(kept.boxes, boxes[:1000])


def test_a_box_with_a_negative_size_is_dropped():
    boxes = np.array([[9.0, 0, 5, 5], [0, 9, 5, 5], [0, 0, 5, 5]])
    kept, _ = apply_nms(Candidates(boxes, np.array([0.9, 0.8, 0.7]), np.zeros(3, int)), Thresholds())
    assert kept.boxes.tolist() == [[0, 0, 5, 5]]
