import csv
import shutil

import numpy as np
import pytest

from tests.evaluation.test_coco_evaluator import analyse_errors
from tests.harness import compute_pycocotools_map, get_shared_path, read_json, run_pycocotools, yolobatch
from yolobatch.data.store.manifest import ImageRecord
from yolobatch.evaluation.coco import CocoEvaluator
from yolobatch.structures.tables import DetectionTable


@pytest.fixture(scope="module")
def bccd(tmp_path_factory):
    """Train the run whose metrics the README quotes, and return its output directory."""
    out = tmp_path_factory.mktemp("bccd")
    options = [
        "--weights",
        get_shared_path("weights/yolov5n.pt"),
        "--img-size",
        320,
        "--batch-size",
        16,
        "--epochs",
        10,
    ]
    yolobatch(
        "run", "--data", get_shared_path("data/bccd/BCCD"), "--out", out, *options, "--device", "cpu"
    ).assert_succeeded()
    return out


@pytest.mark.slow
def test_ten_epochs_converge_on_bccd_and_pycocotools_agrees(bccd):
    metrics = read_json(bccd / "runs/exp/metrics.json")
    assert metrics["map50"] >= 0.85
    assert (metrics["map50"], metrics["map50_95"]) == pytest.approx(
        compute_pycocotools_map(bccd / "runs/exp"), abs=1e-3
    )
    assert np.mean([row["map50"] for row in metrics["per_class"].values()]) == pytest.approx(metrics["map50"])


@pytest.mark.slow
def test_map_by_size_matches_pycocotools(bccd):
    metrics, evaluation = read_json(bccd / "runs/exp/metrics.json"), run_pycocotools(bccd / "runs/exp")
    assert [row["map50_95"] for row in metrics["per_size"].values()] == pytest.approx(evaluation.stats[3:6], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_validation_on_any_number_of_ranks_matches_pycocotools(bccd, ranks):
    training_options = ["--weights", bccd / "runs/exp/weights/best.safetensors", "--img-size", 96, "--epochs", 1]
    yolobatch(
        "train", "--out", bccd, "--name", ranks, *training_options, "--device", "cpu", "--gpus", ranks
    ).assert_succeeded()
    yolobatch("evaluate", "--out", bccd, "--name", ranks).assert_succeeded()
    (row,) = csv.DictReader((bccd / f"runs/{ranks}/results.csv").read_text().splitlines())
    scores = pytest.approx(compute_pycocotools_map(bccd / f"runs/{ranks}"), abs=1e-3)
    metrics = read_json(bccd / f"runs/{ranks}/metrics.json")
    assert (float(row["map50"]), float(row["map50_95"])) == scores == (metrics["map50"], metrics["map50_95"])
    assert metrics["map50"] > 0.1


@pytest.mark.slow
def test_a_weights_file_is_evaluated_by_class_name_without_training(bccd, tmp_path):
    best = bccd / "runs/exp/weights/best.safetensors"
    command = ["evaluate", "--data", get_shared_path("data/bccd/BCCD"), "--weights", best, "--img-size", 320]
    yolobatch(*command, "--out", tmp_path, "--classes", "WBC,Platelets").assert_succeeded()
    actual, expected = (read_json(out / "runs/exp/metrics.json")["per_class"] for out in (tmp_path, bccd))
    assert actual.keys() == {"WBC", "Platelets"}
    for key in ("boxes", "map50", "map50_95"):  # the other metrics depend on a threshold shared by all classes
        assert [row[key] for row in actual.values()] == pytest.approx(
            [expected[name][key] for name in actual], abs=1e-3
        )
    assert not (tmp_path / "runs/exp/weights").exists()
    yolobatch(*command, "--out", bccd).assert_refused("--name")


@pytest.mark.slow
@pytest.mark.parametrize("demand", [[], ["--min-recall", 0.9]])
def test_predict_gives_the_precision_and_recall_that_evaluate_reports(bccd, tmp_path, demand):
    run, best = bccd / "runs/stated", ["--weights", bccd / "runs/exp/weights/best.safetensors"]
    yolobatch("evaluate", "--out", bccd, "--name", "stated", *best, *demand).assert_succeeded()
    metrics, ground_truth = read_json(run / "metrics.json"), read_json(run / "ground_truth.json")
    (images := tmp_path / "scored").mkdir()
    for image in ground_truth["images"]:
        shutil.copy(bccd / "dataset/images/val" / image["file_name"], images)
    conf = run / "metrics.json" if demand else metrics["confidence"]
    yolobatch(
        "predict", "--out", tmp_path / "o", *best, "--source", images, "--conf", conf, "--no-pictures"
    ).assert_succeeded()
    (directory,) = (tmp_path / "o/runs/exp/predictions").iterdir()
    ids = {image["file_name"]: image["id"] for image in ground_truth["images"]}
    ids = {image["id"]: ids[image["file_name"]] for image in read_json(directory / "images.json")["images"]}
    detections = [row | {"image_id": ids[row["image_id"]]} for row in read_json(directory / "detections.json")]
    evaluation = run_pycocotools(run, detections, metrics["max_det_per_image"])
    stored_scores = np.array([(row["image_id"], row["score"]) for row in read_json(run / "detections.json")])
    capped = np.flatnonzero(np.bincount(stored_scores[:, 0].astype(int)) == metrics["max_det_per_image"])
    truncation_score = max((stored_scores[stored_scores[:, 0] == image_id, 1].min() for image_id in capped), default=0)
    for class_id, (name, row) in enumerate(metrics.get("at_thresholds", metrics)["per_class"].items()):
        if (
            row.get("confidence", metrics["confidence"]) < truncation_score
        ):  # the rare class may need low-confidence detections
            assert name == "Platelets" and metrics["images_at_cap"]
            continue
        image_evaluations = [
            i for i in evaluation.evalImgs if i and i["category_id"] == class_id and i["aRng"] == [0, 1e10]
        ]
        is_true_positive = np.concatenate([i["dtMatches"][0] > 0 for i in image_evaluations])
        expected = is_true_positive.sum() / np.array(
            [max(1, len(is_true_positive)), metrics["per_class"][name]["boxes"]]
        )
        assert (row["precision"], row["recall"]) == pytest.approx(expected)
        assert not demand or row["reached"] == (expected[1] >= 0.9)


def make_detections(rows):
    return DetectionTable(np.array(rows, float).reshape(-1, 7))


def test_difficult_boxes_are_ignored():
    boxes = np.array([[0, 10, 10, 30, 30, 0], [0, 50, 50, 70, 70, 1]], float)
    evaluator = CocoEvaluator([ImageRecord("a.jpg", "val", 100, 100, "", boxes.tobytes())], ["seen", "absent"])
    true_positive, on_difficult, false_positive = (
        [1, 10, 10, 20, 20, 0.5, 0],
        [1, 50, 50, 20, 20, 0.9, 0],
        [1, 0, 70, 9, 9, 0.9, 0],
    )
    assert (
        evaluator(make_detections([true_positive]))["map50_95"]
        == evaluator(make_detections([true_positive, on_difficult]))["map50_95"]
        == pytest.approx(1)
    )
    assert evaluator(make_detections([true_positive, false_positive]))["map50"] == pytest.approx(0.5)
    empty_metrics = evaluator(make_detections([]))
    assert empty_metrics["map50"] == 0 and empty_metrics["per_class"]["absent"]["map50"] is None


def test_errors_are_counted_at_the_best_confidence():
    boxes = np.array([[0, 0, 0, 20, 20, 0], [0, 30, 0, 50, 20, 0], [1, 60, 0, 80, 20, 0], [0, 0, 50, 90, 90, 2]], float)
    true_positive, duplicate, other_class = (
        [1, 0, 0, 20, 20, 0.9, 0],
        [1, 1, 0, 20, 20, 0.85, 0],
        [1, 30, 0, 20, 20, 0.8, 1],
    )
    second_true_positive, in_crowd, low_confidence = (
        [1, 60, 0, 20, 20, 0.7, 1],
        [1, 5, 55, 9, 9, 0.95, 0],
        [1, 80, 25, 9, 9, 0.3, 0],
    )
    records = [ImageRecord("a.jpg", "val", 100, 100, "", boxes.tobytes()), ImageRecord("b.jpg", "val", 9, 9, "", b"")]
    analysis = analyse_errors(
        records,
        [make_detections([low_confidence, true_positive, duplicate, other_class, second_true_positive, in_crowd])],
        3,
    )
    assert analysis["confidence"] == pytest.approx(0.5, abs=0.002)
    assert (analysis["precision"], analysis["recall"]) == (0.5, 0.75) and analysis["per_class"][2]["recall"] is None
    assert analysis["confusion"] == [[-1, 0, 1], [0, 0, 1], [0, 1, 1], [1, 1, 1]]
    assert [image["missed"] for image in analysis["most_missed"]] == [[[0, 30, 0, 50, 20]]]
    assert analyse_errors(records, [make_detections([])], 3)["confusion"] == [[0, -1, 2], [1, -1, 1]]
