"""`CocoEvaluator` on synthetic detections, compared with pycocotools."""

import tracemalloc

import numpy as np
import pytest

from tests.harness import read_json, run_pycocotools
from yolobatch.data.store.manifest import ImageRecord
from yolobatch.evaluation import error_analysis as mistakes
from yolobatch.evaluation import evaluate, parts
from yolobatch.evaluation.coco import CocoEvaluator
from yolobatch.evaluation.coco_files import write_coco_results, write_ground_truth
from yolobatch.evaluation.thresholds import compute_pr_by_level
from yolobatch.structures.tables import DetectionTable

CLASSES = ["a", "b", "c", "absent"]


def analyse_errors(records, chunks, class_count):
    return mistakes.analyze_errors(records, chunks, compute_pr_by_level(records, chunks, class_count))


def generate_scenes(seed, images, false_per_image, grid=8):
    """Return records and per-image detections. A coarse `grid` gives tied scores and IoUs, and boundary areas."""
    rng = np.random.default_rng(seed)

    def generate_boxes(count):
        return (
            np.column_stack([rng.integers(0, 80 // grid, (count, 2)), rng.integers(1, 128 // grid, (count, 2))]) * grid
        )

    records, by_image = [], []
    for image_id in range(1, images + 1):
        ground_truth = generate_boxes(count := rng.integers(0, 12))
        class_ids, ignore_flags = rng.integers(0, 3, count), rng.choice(3, count, p=[0.9, 0.05, 0.05])
        rows = np.column_stack(
            [class_ids, ground_truth[:, :2], ground_truth[:, :2] + ground_truth[:, 2:], ignore_flags]
        )
        records.append(ImageRecord(f"{image_id}.jpg", "val", 256, 256, "", rows.astype(float).tobytes()))
        near_boxes = ground_truth.repeat(3, axis=0) + rng.choice([0, 0, 0, grid], (3 * count, 4))
        scores = np.append(rng.integers(5, 40, 3 * count) / 40, rng.integers(1, 200, false_per_image) / 1000)
        predicted_classes = np.append(class_ids.repeat(3), rng.choice(4, false_per_image, p=[0.7, 0.1, 0.1, 0.1]))
        detection_rows = np.column_stack(
            [
                np.full(len(predicted_classes), image_id),
                np.vstack([near_boxes, generate_boxes(false_per_image)]),
                scores,
                predicted_classes,
            ]
        )
        by_image.append(DetectionTable(detection_rows[: 0 if image_id % 7 == 0 else None]))
    return records, [by_image[index] for index in rng.permutation(images)]


def assert_pycocotools_agrees(scores, records, stored_detections, directory):
    with (
        (directory / "ground_truth.json").open("wb") as ground_truth_file,
        (directory / "detections.json").open("wb") as results,
    ):
        write_ground_truth(ground_truth_file, records, CLASSES)
        write_coco_results(results, stored_detections)
    evaluation = run_pycocotools(directory, max_det=scores["max_det"])
    actual = [scores["map50_95"], scores["map50"], *(row["map50_95"] for row in scores["per_size"].values())]
    assert [-1 if score is None else score for score in actual] == pytest.approx(
        evaluation.stats[[0, 1, 3, 4, 5]], abs=1e-12
    )
    by_class = evaluation.eval["precision"][:, :, :3, 0, -1].mean((0, 1))
    assert [row["map50_95"] for row in scores["per_class"].values()] == pytest.approx([*by_class, None], abs=1e-12)


@pytest.mark.parametrize(("seed", "grid", "part_rows"), [(0, 8, 10**6), (1, 16, 700), (2, 1, 100), (3, 32, 10**6)])
def test_metrics_match_pycocotools(tmp_path, monkeypatch, seed, grid, part_rows):
    monkeypatch.setattr(parts, "CHUNK_ROWS", part_rows)
    records, by_image = generate_scenes(seed, 30, 170, grid)
    detections = DetectionTable(np.random.default_rng(seed).permutation(DetectionTable.concatenate(by_image).rows))
    assert_pycocotools_agrees(CocoEvaluator(records, CLASSES)(detections), records, [detections], tmp_path)


@pytest.mark.parametrize("max_det", [20, 400])
def test_metrics_match_pycocotools_at_any_max_det(tmp_path, max_det):
    records, by_image = generate_scenes(4, 12, 250)
    scores = CocoEvaluator(records, CLASSES, max_det=max_det)(DetectionTable.concatenate(by_image))
    assert scores["max_det"] == max_det
    assert_pycocotools_agrees(scores, records, by_image, tmp_path)


@pytest.mark.parametrize(("objects", "cap"), [(30, 100), (150, 300), (500, 1000), (2000, 4000)])
def test_a_perfect_detector_scores_1_however_dense_the_images(objects, cap):
    top_left = np.column_stack(np.divmod(np.arange(objects), 45)) * 20.0
    rows = np.column_stack([np.zeros(objects), top_left, top_left + 16, np.zeros(objects)])
    records = [ImageRecord(f"{index}.jpg", "val", 900, 900, "", rows.tobytes()) for index in range(4)]
    scores = np.random.default_rng(0).uniform(0.5, 1, objects).round(6)
    detections = [
        [image, x, y, 16, 16, score, 0] for image in range(1, 5) for (x, y), score in zip(top_left, scores, strict=True)
    ]
    result = CocoEvaluator(records, ["cell"])(DetectionTable(np.array(detections)))
    assert (result["map50"], result["map50_95"], result["max_det"]) == (1, 1, cap)


def test_error_analysis_does_not_depend_on_chunking():
    records, by_image = generate_scenes(0, 30, 50)
    assert analyse_errors(records, by_image, 4) == analyse_errors(records, [DetectionTable.concatenate(by_image)], 4)


@pytest.mark.parametrize(("limit", "least", "most"), [(10**6, 1, 1), (5000, 0.1, 0.5), (10, 0.02, 0.5)])
def test_low_confidence_detections_are_trimmed_only_while_map_is_preserved(tmp_path, monkeypatch, limit, least, most):
    monkeypatch.setattr(parts, "CHUNK_ROWS", 2000)
    monkeypatch.setattr(evaluate, "MAX_STORED_DETECTIONS", limit)
    records, by_image = generate_scenes(0, 50, 260, grid=1)
    for detections in by_image:  # most false positives overlap no box
        detections.left[detections.score < 0.19] += 300
    evaluator, on_disk = CocoEvaluator(records, CLASSES), parts.OnDiskChunks(by_image, tmp_path)
    scores, stored_detections = evaluate.evaluate_and_trim(evaluator, on_disk, evaluator.match_chunks(on_disk))
    assert_pycocotools_agrees(scores, records, stored_detections, tmp_path)
    written = read_json(tmp_path / "detections.json")
    assert least <= len(written) / on_disk.row_count <= most
    assert min(row["score"] for row in written) == scores["min_confidence"]
    assert scores["map50"] == pytest.approx(
        evaluator(DetectionTable.concatenate(by_image))["map50"], abs=evaluate.MAX_MAP_DROP
    )


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_detections(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "CHUNK_ROWS", 5000)
    records, by_image = generate_scenes(0, 1200, 280, grid=1)
    tracemalloc.start()
    try:
        on_disk = parts.OnDiskChunks(by_image, tmp_path)
        analyse_errors(records, on_disk, len(CLASSES))
        evaluator = CocoEvaluator(records, CLASSES)
        _, stored_detections = evaluate.evaluate_and_trim(evaluator, on_disk, evaluator.match_chunks(on_disk))
        with (tmp_path / "detections.json").open("wb") as file:
            write_coco_results(file, stored_detections)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < sum(detections.rows.nbytes for detections in by_image) / 2
