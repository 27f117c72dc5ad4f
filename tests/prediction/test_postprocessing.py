"""Each object yields one detection, and no limit drops a high-confidence detection."""

import csv
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import yolobatch as api
from tests.harness import get_shared_path, read_json, run_pycocotools, yolobatch
from tests.tiling.test_tiles import find_bright_regions
from yolobatch.config.options import DetectionOptions
from yolobatch.data.store.manifest import ImageRecord
from yolobatch.data.store.tiling import Tiling
from yolobatch.evaluation import evaluate
from yolobatch.evaluation.coco import CocoEvaluator
from yolobatch.evaluation.parts import OnDiskChunks
from yolobatch.imaging.input_images import InputImage
from yolobatch.inference import nms
from yolobatch.inference.backends.torch_backend import rank_candidates
from yolobatch.inference.decoding import rank_decoded_rows
from yolobatch.inference.predictor import Predictor
from yolobatch.inference.thresholds import resolve_thresholds
from yolobatch.models.weights.files import parse_weights
from yolobatch.structures.tables import DetectionTable

CLASSES = ["cat", "dog", "collar"]


def build_test_thresholds(only=(), **options):
    return resolve_thresholds(DetectionOptions(**options), CLASSES, None, only)


def build_rows(xyxy, class_scores):
    """Return a head's decoded output: cxcywh, objectness 1 and class scores."""
    xyxy = np.asarray(xyxy, float)
    columns = [(xyxy[:, :2] + xyxy[:, 2:]) / 2, xyxy[:, 2:] - xyxy[:, :2], np.ones(len(xyxy)), class_scores]
    return np.column_stack(columns).astype(np.float32)


def rank_with_torch(rows, thresholds):
    return rank_candidates(torch.from_numpy(rows), torch.zeros(len(rows), dtype=torch.long), 1, thresholds)[0]


def build_backend(decode_image, rank=rank_decoded_rows):
    return SimpleNamespace(
        compute_candidates=lambda images, thresholds: [rank(decode_image(image), thresholds) for image in images],
        map_batches=lambda work, batches, _: map(work, batches),
        get_batch_size=lambda _: 1,
        classes=CLASSES,
        stride=32,
        fixed_shape=None,
    )


def detect_rows(rows, thresholds, size=320, rank=rank_decoded_rows, tiling=None):
    predictor = Predictor(build_backend(lambda _: rows, rank), size, tiling, size)
    return predictor([InputImage.from_pixels(np.zeros((size, size, 3), np.uint8))], thresholds)[0]


def compute_iou(boxes, box):
    intersections = (np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])).clip(0).prod(1)
    return intersections / ((boxes[:, 2:] - boxes[:, :2]).prod(1) + (box[2:] - box[:2]).prod() - intersections)


def compute_expected(xyxy, class_scores, min_scores, iou, size):
    """Return the expected box indices, by applying the documented rules to one box at a time."""
    scores, class_ids, clipped = class_scores.max(1), class_scores.argmax(1), xyxy.clip(0, size)
    class_keep_indices, keep_indices = [], []
    for index in np.argsort(-scores):
        same_class = [other for other in class_keep_indices if class_ids[other] == class_ids[index]]
        if (compute_iou(xyxy[same_class], xyxy[index]) <= iou).all():
            class_keep_indices.append(index)
            is_visible = (clipped[index, 2:] > clipped[index, :2]).all()
            if is_visible and (compute_iou(clipped[keep_indices], clipped[index]) <= max(iou, 0.7)).all():
                keep_indices.append(index)
    return [index for index in keep_indices if scores[index] > min_scores[class_ids[index]]]


@pytest.mark.parametrize("max_opencv_boxes", [0, 10**6])
@pytest.mark.parametrize("tiling", [None, Tiling(1, 1, 320)])
@pytest.mark.parametrize(
    ("options", "min_scores"),
    [
        ({}, [0.25] * 3),
        ({"iou": 0}, [0.25] * 3),
        ({"iou": 0.85}, [0.25] * 3),
        ({"max_det": 7, "only": ["dog"]}, [1, 0.25, 1]),
        ({"conf": {"cat": 0.9, "dog": 0.1}}, [0.9, 0.1, 0.25]),
    ],
)
def test_detections_match_the_oracle(monkeypatch, max_opencv_boxes, tiling, options, min_scores):
    monkeypatch.setattr(nms, "_MAX_OPENCV_BOXES", max_opencv_boxes)
    rng = np.random.default_rng(0)
    centres, half_sizes = rng.uniform(-20, 340, (60, 2)), rng.uniform(5, 60, (60, 2))
    xyxy = np.hstack([centres - half_sizes, centres + half_sizes]).repeat(8, axis=0)
    xyxy += rng.uniform(-0.3, 0.3, xyxy.shape) * np.tile(half_sizes.repeat(8, axis=0), 2)
    class_scores = rng.random((len(xyxy), 3)) ** 3
    expected = compute_expected(xyxy, class_scores, min_scores, options.get("iou", 0.45), 320)[: options.get("max_det")]
    actual = detect_rows(build_rows(xyxy, class_scores), build_test_thresholds(**options), tiling=tiling)
    assert len(expected) >= 7 and actual.class_ids.tolist() == class_scores[expected].argmax(1).tolist()
    np.testing.assert_allclose(actual.boxes, xyxy[expected].clip(0, 320), atol=1e-3)


def test_a_nested_object_is_kept_and_a_second_class_needs_multi_label():
    xyxy = [[10, 10, 110, 110], [12, 12, 112, 112], [20, 20, 100, 100]]
    rows = build_rows(xyxy, [[0.9, 0.6, 0], [0, 0.7, 0], [0.3, 0, 0.5]])
    assert detect_rows(rows, build_test_thresholds()).names == ["cat", "collar"]
    assert detect_rows(rows, build_test_thresholds(only=["dog"])).names == []
    assert detect_rows(rows, build_test_thresholds(multi_label=True)).names == ["cat", "dog", "collar"]


def test_tiles_and_levels_that_disagree_on_the_class_give_one_detection():
    def decode_tile(pixels):
        xyxy, class_scores = find_bright_regions(pixels, 255), np.zeros(3)
        class_scores[len(tile_shapes) % 3] = 0.9 - len(tile_shapes) / 100
        tile_shapes.append(pixels.shape)
        return build_rows(xyxy, np.tile(class_scores, (len(xyxy), 1)))

    # The first squares cross the tile boundary at x = 480. The last has a size that both levels detect.
    squares = [(440 + 8 * index, 40 * index, 24) for index in range(8)] + [(100, 400, 160)]
    pixels, tile_shapes = np.zeros((640, 960, 3), np.uint8), []
    for x, y, size in squares:
        pixels[y : y + size, x : x + size] = 255
    predictor = Predictor(build_backend(decode_tile), 640, Tiling(1, 2, 320), 640)
    ((multi_label, default),) = predictor.detect_variants(
        [InputImage.from_pixels(pixels)], build_test_thresholds(), [True, False]
    )
    assert len(tile_shapes) == 3 and len(multi_label) >= len(squares) + 2
    assert sorted(default.boxes.tolist()) == sorted([x, y, x + size, y + size] for x, y, size in squares)


@pytest.mark.parametrize("rank", [rank_decoded_rows, rank_with_torch])
@pytest.mark.parametrize(("options", "tiling"), [({}, None), ({}, Tiling(1, 1, 320)), ({"max_det": 2600}, None)])
def test_no_confident_candidate_is_dropped_before_nms(rank, options, tiling):
    top_left = 12.0 * np.mgrid[:50, :50].reshape(2, -1).T
    objects = np.hstack([top_left, top_left + 10])
    xyxy = (objects[:, None] + np.linspace(0, 1, 27)[:, None]).reshape(-1, 4)  # 67,500 candidates
    rows = build_rows(xyxy, np.outer(np.linspace(0.95, 0.26, len(xyxy)), [1, 0, 0]))
    detections = detect_rows(rows, build_test_thresholds(**options), 640, rank, tiling)
    np.testing.assert_allclose(detections.boxes, objects, atol=1e-3)
    assert not detections.capped


def test_trimming_an_evaluation_keeps_confident_detections(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate, "MAX_STORED_DETECTIONS", 10)
    evaluator = CocoEvaluator(
        [ImageRecord("a.jpg", "val", 99, 99, "", np.array([0.0, 0, 0, 9, 9, 0]).tobytes())], ["cat"]
    )
    rows = np.array([[1, 10 * index, 0, 9, 9, score, 0] for index, score in enumerate(np.linspace(0.9, 0.1, 400))])
    chunks = OnDiskChunks([DetectionTable(rows)], tmp_path)
    _, kept = evaluate.evaluate_and_trim(evaluator, chunks, evaluator.match_chunks(chunks))
    np.testing.assert_array_equal(DetectionTable.concatenate(kept).rows, rows[rows[:, 5] > 0.25])


@pytest.fixture(scope="module")
def raccoons(tmp_path_factory):
    """A YOLO dataset of an animal that the COCO weights confuse with several classes, labelled as cats."""
    directory = tmp_path_factory.mktemp("raccoons")
    weights = parse_weights(get_shared_path("weights/yolov5n.pt").read_bytes(), "")
    (directory / "weights").write_bytes(replace(weights, img_size=128).to_bytes())
    for name in ("images", "labels"):
        (directory / "source" / name).mkdir(parents=True)
    for file in sorted(get_shared_path("data/raccoon/images").iterdir())[:24]:
        Image.open(file).convert("RGB").resize((128, 128)).save(directory / f"source/images/{file.stem}.png")
        (directory / f"source/labels/{file.stem}.txt").write_text(f"{weights.classes.index('cat')} 0.5 0.5 0.8 0.8\n")
    (directory / "source/classes.txt").write_text("\n".join(weights.classes))
    return directory


def run_predict(raccoons, out, *options):
    model = ["--weights", raccoons / "weights", "--precision", "fp32", "--no-pictures"]
    yolobatch("predict", "--out", out, "--source", raccoons / "source/images", *model, *options).assert_succeeded()
    return next(out.glob("runs/exp/predictions/*"))


def run_evaluate(raccoons, out, *options):
    model = ["--weights", raccoons / "weights", "--precision", "fp32"]
    text = yolobatch("evaluate", "--out", out, "--data", raccoons / "source", *model, *options).assert_succeeded()
    return read_json(out / "runs/exp/metrics.json"), text


@pytest.mark.slow
@pytest.mark.parametrize("multi_label", [False, True])
def test_counts_prelabels_load_and_the_nms_export_agree(raccoons, tmp_path, multi_label):
    results = run_predict(raccoons, tmp_path, "--conf", 0.1, "--label-format", "coco", *["--multi-label"] * multi_label)
    annotations = read_json(results / "prelabelled/annotations.json")["annotations"]
    assert (len({(row["image_id"], *row["bbox"]) for row in annotations}) < len(annotations)) == multi_label
    _, *count_rows = csv.reader((results / "counts.csv").read_text().splitlines())
    assert sum(int(cell) for row in count_rows for cell in row[2:]) == len(annotations)

    yolobatch("export", "--weights", raccoons / "weights", "--out", tmp_path, "--nms").assert_succeeded()
    session = onnxruntime.InferenceSession(tmp_path / "runs/exp/export/model.nms.onnx")
    inputs = {"conf": np.float32([0.1])} | ({"multi_label": np.array([True])} if multi_label else {})
    model = api.load(raccoons / "weights", precision="fp32")
    for name, _, *counts in count_rows:
        pixels = np.asarray(Image.open(raccoons / "source/images" / name))
        expected = model(pixels, conf=0.1, multi_label=multi_label)
        assert np.bincount(expected.class_ids, minlength=80).tolist() == list(map(int, counts))
        boxes, _, class_ids = session.run(None, {"image": pixels, **inputs})
        assert class_ids.tolist() == expected.class_ids.tolist()
        np.testing.assert_allclose(boxes, expected.boxes, atol=0.05)
        limited = session.run(["class_ids"], {"image": pixels, "max_det": np.int64([2]), **inputs})[0]
        assert limited.tolist() == class_ids[:2].tolist()


@pytest.mark.slow
def test_a_tiled_nms_export_suppresses_across_levels_as_load_does(raccoons, tmp_path):
    weights = parse_weights((raccoons / "weights").read_bytes(), "")
    (file := tmp_path / "tiled").write_bytes(replace(weights, tiling=Tiling(1, 2, 128)).to_bytes())
    yolobatch("export", "--weights", file, "--out", tmp_path, "--nms").assert_succeeded()
    session = onnxruntime.InferenceSession(tmp_path / "runs/exp/export/model.nms.onnx")
    images = [np.asarray(Image.open(path)) for path in sorted((raccoons / "source/images").iterdir())]
    mosaic = np.vstack([np.hstack(images[start : start + 4]) for start in range(0, 16, 4)])
    model, counts = api.load(file, precision="fp32"), []
    for multi_label in (False, True):
        expected = model(mosaic, conf=0.05, multi_label=multi_label)
        inputs = {"image": mosaic, "conf": np.float32([0.05]), "multi_label": np.array([multi_label])}
        boxes, _, class_ids = session.run(None, inputs)
        assert class_ids.tolist() == expected.class_ids.tolist()
        np.testing.assert_allclose(boxes, expected.boxes, atol=0.05)
        counts.append(len(boxes))
    assert 0 < counts[0] < counts[1]


@pytest.mark.slow
def test_precision_and_recall_describe_predict_and_map_is_multi_label(raccoons, tmp_path):
    run = tmp_path / "runs/exp"
    metrics, _ = run_evaluate(raccoons, tmp_path, "--min-recall", 0.95)
    assert metrics["map50"] == pytest.approx(run_pycocotools(run).stats[1])
    image_ids = {image["file_name"]: image["id"] for image in read_json(run / "ground_truth.json")["images"]}

    def compute_precision_and_recall(*options):
        results = run_predict(raccoons, tmp_path / "predicted", *options)
        names = {image["id"]: image["file_name"] for image in read_json(results / "images.json")["images"]}
        rows = [row | {"image_id": image_ids[names[row["image_id"]]]} for row in read_json(results / "detections.json")]
        matches = run_pycocotools(run, rows).evalImgs
        cats = [image for image in matches if image and image["gtIds"] and image["aRng"] == [0, 1e10]]
        is_true_positive = np.concatenate([image["dtMatches"][0] > 0 for image in cats])
        return pytest.approx((is_true_positive.mean(), is_true_positive.sum() / len(cats)))

    for reported, conf in ((metrics, metrics["confidence"]), (metrics["at_thresholds"], run / "metrics.json")):
        assert (reported["precision"], reported["recall"]) == compute_precision_and_recall("--conf", conf)
    assert (reported["precision"], reported["recall"]) != compute_precision_and_recall("--conf", conf, "--multi-label")
