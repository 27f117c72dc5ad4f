"""Confidence intervals, thresholds and comparisons on simulated detectors, whose true metrics are known."""

from dataclasses import replace

import numpy as np
import pytest

from tests.evaluation.test_coco_evaluator import CLASSES as SCENE_CLASSES
from tests.evaluation.test_coco_evaluator import generate_scenes
from yolobatch.data.store.manifest import ImageRecord, encode_instances
from yolobatch.evaluation import intervals
from yolobatch.evaluation.coco import CocoEvaluator
from yolobatch.evaluation.comparison import ModelComparison
from yolobatch.evaluation.intervals import Bootstrap
from yolobatch.evaluation.parts import split_into_chunks
from yolobatch.evaluation.thresholds import CONFIDENCE_LEVELS, compute_pr_by_level, select_class_levels
from yolobatch.structures.tables import DetectionTable

CLASSES = ["a", "b", "c"]


def generate_ground_truth(rng, images, classes=3, objects=4):
    """Return image records, and their boxes as rows of (image id, x, class id, image difficulty)."""
    counts = rng.poisson(objects, images)
    image_ids = np.arange(1, images + 1).repeat(counts)
    x = (np.arange(len(image_ids)) - (counts.cumsum() - counts).repeat(counts)) * 100.0
    class_ids, zero = rng.integers(0, classes, len(x)), np.zeros(len(x))
    rows = np.split(np.column_stack([class_ids, x, zero, x + 50, zero + 50, zero]), counts.cumsum()[:-1])
    records = [
        ImageRecord(f"{index}.jpg", "val", 4000, 400, "", image_rows.tobytes()) for index, image_rows in enumerate(rows)
    ]
    return records, np.column_stack([image_ids, x, class_ids, rng.uniform(0, 1, images).repeat(counts)])


def simulate_detections(rng, boxes, images, classes=3, error_px=8.0, false_per_image=3):
    """Simulate a detector with lower recall and larger localization error on difficult images."""
    image_ids, x, class_ids, difficulty = boxes[rng.uniform(size=len(boxes)) > 0.3 * boxes[:, 3]].T
    x, side = x + rng.normal(0, error_px * (0.3 + difficulty)), np.full(len(x), 50)
    true_positives = np.column_stack([image_ids, x, 0 * x, side, side, rng.beta(5 - 3 * difficulty, 2), class_ids])
    false_positives = np.tile([0.0, 0, 200, 50, 50, 0, 0], (count := images * false_per_image, 1))
    false_positives[:, 0], false_positives[:, 5] = rng.integers(1, images + 1, count), rng.beta(1.5, 4, count)
    false_positives[:, 1], false_positives[:, 6] = rng.uniform(0, 700, count), rng.integers(0, classes, count)
    return DetectionTable(np.vstack([true_positives, false_positives]).round(6))


def evaluate_with_intervals(records, classes, detections, groups=None):
    evaluator, bootstrap, chunks = (
        CocoEvaluator(records, classes),
        Bootstrap(records, len(classes), groups or {}),
        split_into_chunks(detections),
    )
    scores = evaluator.summarize_ap(evaluator.compute_ap(matches := evaluator.match_chunks(chunks)))
    bootstrap.add_map_intervals(scores, bootstrap.compute_ap_replicates(evaluator, matches, chunks))
    return scores


@pytest.mark.slow
def test_intervals_cover_the_true_map_and_equal_models_rarely_differ_significantly():
    rng, trial_count = np.random.default_rng(0), 300
    records, boxes = generate_ground_truth(rng, 30_000)
    true_metrics = CocoEvaluator(records, CLASSES)(simulate_detections(rng, boxes, 30_000))
    covered, different = np.zeros(2), 0
    for _ in range(trial_count):
        records, boxes = generate_ground_truth(rng, 100)
        comparison = ModelComparison(records, CLASSES, {})
        for name in "ab":
            row = comparison.add_model(name, [simulate_detections(rng, boxes, 100)])
            bounds = {"map50": row["map50_interval"], "map50_95": row["interval"]}
            covered += [0.5 * (low <= true_metrics[name] <= high) for name, (low, high) in bounds.items()]
        different += comparison.build_summary()["runs"][1]["worse_than_best"]
    print(f"covered {covered / trial_count}, called different {different / trial_count}")
    assert all(0.90 <= coverage <= 0.98 for coverage in covered / trial_count)
    assert different / trial_count <= 0.10


def test_a_worse_model_is_reported_as_worse():
    records, boxes = generate_ground_truth(rng := np.random.default_rng(1), 100)
    comparison = ModelComparison(records, CLASSES, {})
    comparison.add_model("loose", [simulate_detections(rng, boxes, 100, error_px=12)])
    comparison.add_model("tight", [simulate_detections(rng, boxes, 100)])
    best, other = comparison.build_summary()["runs"]
    assert (best["name"], best["behind_best"], other["worse_than_best"]) == ("tight", [0, 0], True)
    assert 0 < other["behind_best"][0] < best["map50_95"] - other["map50_95"] < other["behind_best"][1]


def test_two_images_prove_neither_perfection_nor_a_difference():
    records, boxes = generate_ground_truth(np.random.default_rng(0), 2, classes=1, objects=6)
    perfect = DetectionTable(np.array([[image_id, x, 0, 50, 50, 0.9, 0] for image_id, x, *_ in boxes]))
    comparison = ModelComparison(records, ["a"], {})
    assert comparison.add_model("perfect", [perfect])["interval"] == [0, 1]
    comparison.add_model("blind", [DetectionTable.concatenate([])])
    assert not comparison.build_summary()["runs"][1]["worse_than_best"]


def test_a_replicate_is_the_ap_of_the_resampled_images(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 3)
    records, by_image = generate_scenes(0, 6, 20, grid=1)
    detections = DetectionTable.concatenate(by_image)
    detections.score = (detections.score * 0.9 + np.random.default_rng(0).permutation(len(detections)) * 1e-5).round(
        6
    )  # no ties
    evaluator, bootstrap = CocoEvaluator(records, SCENE_CLASSES), Bootstrap(records, 4, {})
    replicates = bootstrap.compute_ap_replicates(evaluator, evaluator.match_chunks([detections]), [detections])
    for index, resample_weights in enumerate(bootstrap._resample_weights.astype(int)):
        sampled_indices = np.arange(6).repeat(resample_weights[bootstrap._block_ids[1:]])
        copies = [detections[detections.image_id == source_index + 1] for source_index in sampled_indices]
        for image_id, copy in enumerate(copies, 1):
            copy.image_id = image_id
        resampled_evaluator = CocoEvaluator([records[source_index] for source_index in sampled_indices], SCENE_CLASSES)
        expected = resampled_evaluator.compute_ap(
            resampled_evaluator.match_chunks([DetectionTable.concatenate(copies)])
        ).mean(1)
        assert replicates[:, 1, :, index] == pytest.approx(expected, abs=0.01, nan_ok=True)


def test_duplicates_in_one_group_do_not_narrow_an_interval():
    records, boxes = generate_ground_truth(rng := np.random.default_rng(2), 40)
    detections = simulate_detections(rng, boxes, 40)
    duplicates = [
        ImageRecord(f"{k}-{e.name}", "val", e.width, e.height, "", e.packed_boxes) for k in range(9) for e in records
    ]
    repeated = DetectionTable(np.vstack([detections.rows + np.eye(7)[0] * 40 * k for k in range(9)]))
    groups = {record.name: row % 40 for row, record in enumerate(duplicates)}
    original, grouped, ungrouped = (
        np.ptp(evaluate_with_intervals(image_records, CLASSES, rows, by_name)["map50_95_interval"])
        for image_records, rows, by_name in (
            (records, detections, {}),
            (duplicates, repeated, groups),
            (duplicates, repeated, {}),
        )
    )
    assert grouped == pytest.approx(original, rel=0.15) and ungrouped == pytest.approx(original / 3, rel=0.3)
    assert evaluate_with_intervals(records, CLASSES, detections, {e.name: 0 for e in records})["map50_95_interval"] == [
        0,
        1,
    ]


def evaluate_at_coco_scale():
    """Return the metrics for 5,000 images of 80 classes, and a function that adds the confidence intervals."""
    records, boxes = generate_ground_truth(rng := np.random.default_rng(3), 5000, classes=80, objects=7)
    detections = simulate_detections(rng, boxes, 5000, classes=80, false_per_image=200)
    detections.height *= np.array([0.3, 1, 4])[(detections.image_id - 1) % 3]
    for index, record in enumerate(records):
        xyxy = record.instances.xyxy * (1, 1, 1, (0.3, 1, 4)[index % 3])
        record.packed_boxes = encode_instances(replace(record.instances, xyxy=xyxy))
    evaluator, chunks = CocoEvaluator(records, list(map(str, range(80)))), split_into_chunks(detections)
    scores = evaluator.summarize_ap(evaluator.compute_ap(matches := evaluator.match_chunks(chunks)))

    def add_intervals():
        bootstrap = Bootstrap(records, 80, {})
        bootstrap.add_map_intervals(scores, bootstrap.compute_ap_replicates(evaluator, matches, chunks))
        return bootstrap

    return scores, add_intervals


def test_a_large_set_has_intervals_for_each_size_and_is_not_flagged_as_too_small():
    scores, add_intervals = evaluate_at_coco_scale()
    bootstrap = add_intervals()
    assert all(row["map50_interval"] for row in scores["per_size"].values())
    assert not bootstrap.is_too_small(scores["map50_95_interval"])


@pytest.mark.parametrize(("min_recall", "min_precision"), [(0.6, None), (1.0, None), (None, 0.9)])
def test_each_class_gets_the_best_threshold_that_meets_the_target(min_recall, min_precision):
    records, boxes = generate_ground_truth(rng := np.random.default_rng(4), 60)
    detections = simulate_detections(rng, boxes, 60, error_px=0)
    detections.score = detections.score.round(2)  # so that scores fall on the thresholds
    levels = select_class_levels(compute_pr_by_level(records, [detections], 4), min_recall, min_precision)
    for class_id in range(3):
        class_detections = detections[detections.class_id == class_id]
        above = class_detections.score > CONFIDENCE_LEVELS[:, None]
        true_positives = (above & (class_detections.xywh[:, 1] == 0)).sum(1)
        precision, recall = true_positives / above.sum(1).clip(1), true_positives / (boxes[:, 2] == class_id).sum()
        target_metric, other_metric = (recall, precision) if min_recall else (precision, recall)
        meets_target = target_metric >= min(min_recall or min_precision, target_metric.max())
        assert meets_target[levels[class_id]] and other_metric[levels[class_id]] == other_metric[meets_target].max()


def make_image_records(boxes_by_image):
    """Return records from each image's (class id, side) pairs, and a detection of IoU 0.82 for each box."""
    records, detections = [], []
    for image_id, boxes in enumerate(boxes_by_image, 1):
        rows = [[class_id, 200.0 * i, 0, 200 * i + side, side, 0] for i, (class_id, side) in enumerate(boxes)]
        records.append(ImageRecord(f"{image_id}.jpg", "val", 40_000, 400, "", np.array(rows).tobytes()))
        detections += [[image_id, x0, 0, side, 0.82 * side, 0.9, class_id] for class_id, x0, _, _, side, _ in rows]
    return records, DetectionTable(np.array(detections))


@pytest.mark.parametrize("image_count", [1, 2, 5, 10])
def test_a_size_or_class_in_few_images_has_a_wide_interval(image_count):
    records, detections = make_image_records([[(0, 120)]] * 300 + [[(1, 20)] * 20] * image_count)
    scores = evaluate_with_intervals(records, ["common", "rare"], detections)
    minimum = min(1, 3 / image_count) - 1e-6
    for name in ("map50_interval", "map50_95_interval"):
        assert np.ptp(scores["per_size"]["small"][name]) >= minimum
        assert np.ptp(scores["per_class"]["rare"][name]) >= minimum
        assert np.ptp(scores[name]) >= minimum / 2
        assert np.ptp(scores["per_size"]["large"][name]) < 0.02


def test_precision_from_few_detections_has_a_wide_interval():
    records, detections = make_image_records([[(0, 50)]] * 100)
    means, row = ({"precision": 1.0, "recall": 0.04, "f1": 0.08} for _ in range(2))
    Bootstrap(records, 1, {}).add_pr_intervals(means, [row], [detections[:4]], np.array([0.5]))
    for scores in (means, row):
        assert scores["precision_interval"][0] <= 0.25 and np.ptp(scores["recall_interval"]) < 0.15


@pytest.mark.parametrize(("image_count", "expected"), [(4, False), (40, True)])
def test_a_consistent_gap_needs_enough_images(image_count, expected):
    records, detections = make_image_records([[(0, 50)]] * image_count)
    comparison = ModelComparison(records, ["a"], {})
    comparison.add_model("tight", [detections])
    detections = DetectionTable(detections.rows.copy())
    detections.height *= np.where(np.arange(image_count) % 4, 0.7, 0.75)
    comparison.add_model("loose", [detections])
    assert comparison.build_summary()["runs"][1]["worse_than_best"] == expected


def test_intervals_from_few_images_cover_the_true_map():
    records, boxes = generate_ground_truth(rng := np.random.default_rng(5), 5000, objects=2)
    true_metrics, covered = CocoEvaluator(records, CLASSES)(simulate_detections(rng, boxes, 5000)), []
    for _ in range(60):
        records, boxes = generate_ground_truth(rng, 6, objects=2)
        scores = evaluate_with_intervals(records, CLASSES, simulate_detections(rng, boxes, 6))
        for row in (scores, *scores["per_class"].values()):
            if interval := row["map50_interval"]:
                covered.append(interval[0] <= true_metrics["map50"] <= interval[1])
    assert np.mean(covered) >= 0.93
