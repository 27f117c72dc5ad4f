"""The `evaluate` and `compare` commands. Tests that check metrics use a mock detector with known results."""

import hashlib
import random
import shutil

import lxml.html
import numpy as np
import pytest
from PIL import Image

from tests.harness import TINY, compute_pycocotools_map, hash_files, read_json, yolobatch
from yolobatch.data.store.manifest import ImageRecord, Manifest
from yolobatch.demo import write_demo_dataset
from yolobatch.evaluation import detections
from yolobatch.evaluation.matching import build_ground_truth
from yolobatch.evaluation.selection import exclude_training_images
from yolobatch.models.weights.files import parse_weights
from yolobatch.storage import Location
from yolobatch.structures.tables import DetectionTable

pytestmark = pytest.mark.slow

QUICK = [*TINY, "--epochs", 1, "--workers", 1]


def add_images(directory, count, seed, prefix=""):
    """Add `count` generated images to the VOC dataset in `directory`."""
    write_demo_dataset(
        Location.from_url(generated := directory.with_name(f"{directory.name}-{seed}")), count=count, seed=seed
    )
    for file in generated.glob("*/*"):
        (directory / file.parent.name).mkdir(parents=True, exist_ok=True)
        file.rename(directory / file.parent.name / f"{prefix}{file.name}")
    return directory


def read_split_stems(run, split):
    return {line.split()[1] for line in (run / "split.txt").read_text().splitlines() if line.startswith(split)}


def read_evaluated_stems(run):
    return {image["file_name"].rpartition(".")[0] for image in read_json(run / "ground_truth.json")["images"]}


def run_evaluate(out, *options, name="exp"):
    text = yolobatch("evaluate", "--out", out, "--name", name, *options).assert_succeeded()
    return read_json(out / f"runs/{name}/metrics.json"), text


def install_mock_detector(monkeypatch, change=lambda rows, weights: rows):
    """Install a detector that returns each ground-truth box with score 0.9, passing each image's rows to `change`."""

    def detect_dataset(weights, dataset, records, *_, **__):
        rows = build_ground_truth(records).rows
        rows[:, 5] = 0.9
        by_image = (change(rows[rows[:, 0] == image_id], weights) for image_id in range(1, len(records) + 1))
        return ([DetectionTable(image_rows), DetectionTable(image_rows.copy())] for image_rows in by_image)

    monkeypatch.setattr(detections, "detect_dataset", detect_dataset)


def remove_training_hashes(file):
    weights = parse_weights(file.read_bytes(), "")
    weights.seen = None
    file.write_bytes(weights.to_bytes())


@pytest.mark.parametrize("weights_say", [True, False])
def test_another_split_seed_evaluates_no_training_image(finished, weights_say):
    (source, out), run = finished, finished[1] / "runs/exp"
    if not weights_say:
        remove_training_hashes(run / "weights/best.safetensors")
    metrics, text = run_evaluate(out, "--data", source, "--split-seed", 1, "--val-fraction", 0.8, "--split", "val")
    assert read_evaluated_stems(run) and not read_evaluated_stems(run) & read_split_stems(run, "train")
    assert metrics["left_out_as_seen"] > 10 and f"Left out {metrics['left_out_as_seen']} of the images" in text
    assert f"Left out {metrics['left_out_as_seen']} of the images" in (run / "report.html").read_text()


def test_each_evaluation_is_kept_and_the_report_shows_the_latest(finished, monkeypatch):
    out, run = finished[1], finished[1] / "runs/exp"
    first, training_count = read_json(run / "metrics.json"), len(read_split_stems(run, "train"))
    assert first["too_small"] and "too few to tell similar models apart" in (run / "report.html").read_text()
    install_mock_detector(monkeypatch)
    metrics, text = run_evaluate(out, "--split", "train")
    assert (metrics["images"], metrics["left_out_as_seen"], metrics["map50"]) == (training_count, 0, 1)
    assert f"trained on {training_count} of these images" in text
    page = lxml.html.parse(run / "report.html").getroot()
    assert page.xpath("//div[@class='figures']//b/text()")[0] == "1.000"
    assert f"{training_count} train images" in page.text_content()
    assert [read_json(run / f"evaluations/{split}.json") for split in ("val", "train")] == [first, metrics]
    metrics, _ = run_evaluate(out, "--split", "all")
    assert (metrics["images"], metrics["left_out_as_seen"]) == (24 - training_count, training_count)


def test_a_holdout_is_evaluated_in_full_except_for_training_images(finished, tmp_path):
    (source, out), run = finished, finished[1] / "runs/exp"
    holdout, weights = add_images(tmp_path / "holdout", 20, seed=1, prefix="new"), run / "weights/best.safetensors"
    training_stem = min(read_split_stems(run, "train"))
    shutil.copy(source / f"JPEGImages/{training_stem}.jpg", holdout / "JPEGImages/copy.jpg")
    Image.open(source / f"JPEGImages/{training_stem}.jpg").save(holdout / "JPEGImages/near.jpg", quality=70)
    for name in ("copy", "near"):
        shutil.copy(source / f"Annotations/{training_stem}.xml", holdout / f"Annotations/{name}.xml")
    metrics, _ = run_evaluate(out, "--data", holdout, "--weights", weights, name="file")
    assert (metrics["split"], metrics["images"], metrics["left_out_as_seen"]) == ("all", 20, 2)
    assert (metrics["map50"], metrics["map50_95"]) == pytest.approx(compute_pycocotools_map(out / "runs/file"))
    assert [read_json(file) for file in (out / "runs/file/evaluations").glob("holdout-*-all.json")] == [metrics]

    (list_directory := holdout / "ImageSets/Main").mkdir(parents=True)
    (list_directory / "train.txt").write_text("\n".join(["copy", "near", *(f"new{index:04d}" for index in range(13))]))
    (list_directory / "val.txt").write_text("\n".join(f"new{index:04d}" for index in range(13, 20)))
    metrics, _ = run_evaluate(out, "--data", holdout)
    assert (metrics["split"], metrics["images"]) == ("val", 7)


def test_an_image_grouped_with_a_training_image_is_excluded():
    records = [ImageRecord(name, "val", 9, 9, f"{index:016x}", b"") for index, name in enumerate("abcde")]
    remaining = exclude_training_images(
        records[1:], Manifest([], records), {"a": 0, "b": 0, "c": 1, "d": 1}, np.array([0], np.uint64)
    )
    assert [record.name for record in remaining] == ["c", "d", "e"]


def test_single_cls_counts_an_object_detected_as_two_classes_once(finished, monkeypatch):
    install_mock_detector(monkeypatch, lambda rows, _: np.vstack([rows, rows + np.array([0, 1, 0, 0, 0, -1e-6, 1])]))
    metrics, _ = run_evaluate(finished[1], "--single-cls", "--split", "train")
    assert (metrics["map50"], metrics["precision"], metrics["recall"]) == (1, 1, 1)


def test_reaching_max_det_is_reported(finished, monkeypatch):
    install_mock_detector(
        monkeypatch, lambda rows, weights: np.resize(rows, (weights.max_det, 7)) if rows[0, 0] == 1 else rows
    )
    metrics, text = run_evaluate(finished[1], "--split", "train", "--max-det", 300)
    assert metrics["images_at_cap"] == 1 and "In 1 images a cap on detections" in text


def test_thresholds_are_written_for_each_class_and_an_unmet_target_is_reported(finished, monkeypatch):
    def change(rows, _):
        rows[:, 5] = np.where(rows[:, 6] == 0, 0.2, 0.9)
        return rows[(rows[:, 6] < 2) | (rows[:, 0] % 2 == 0)]

    install_mock_detector(monkeypatch, change)
    metrics, text = run_evaluate(finished[1], "--split", "train", "--min-recall", 0.95)
    assert list(metrics["thresholds"]) == ["disc", "square", "triangle"] and metrics["thresholds"]["disc"] < 0.2
    assert [row["reached"] for row in metrics["at_thresholds"]["per_class"].values()] == [True, True, False]
    assert "No threshold meets the demand for triangle" in text
    assert "Thresholds for a recall of 0.95" in (finished[1] / "runs/exp/report.html").read_text()
    conflicting_options = ["--min-recall", 0.9, "--min-precision", 0.9]
    yolobatch("evaluate", "--out", finished[1], *conflicting_options).assert_refused("--min-recall", "--min-precision")


def test_compare_ranks_runs_on_leakage_free_images_and_changes_nothing(finished, monkeypatch):
    source, out = finished
    add_images(source, 16, seed=2, prefix="new")
    options = ["--name", "<b>", "--data", source, "--val-fraction", 0.6, "--split-seed", 3, "--img-size", 96]
    yolobatch("train", "--out", out, *QUICK, *options).assert_succeeded()
    previous_hashes = [hash_files(out / directory) for directory in ("runs", "dataset")]
    expected_stems = read_split_stems(out / "runs/<b>", "val") - read_split_stems(out / "runs/exp", "train")
    yolobatch("compare", "--out", out, "exp").assert_succeeded()  # real detector; must build the image cache
    assert read_json(out / "compare.json")["images"] == len(expected_stems)

    install_mock_detector(monkeypatch, lambda rows, weights: rows if weights.img_size == 96 else rows[:1])
    text = yolobatch("compare", "--out", out).assert_succeeded()
    result = read_json(out / "compare.json")
    best, other = result["runs"]
    assert result["images"] == len(expected_stems) and result["left_out_as_seen"] > 0
    assert (best["name"], best["map50_95"], best["behind_best"]) == ("<b>", 1, [0, 0])
    assert other["interval"][0] < other["map50_95"] < other["interval"][1]
    assert 0 < other["behind_best"][0] < 1 - other["map50_95"] < other["behind_best"][1]
    assert result["settings"]["--img-size"] == {"<b>": "96", "exp": "64"} and "--seed" not in result["settings"]
    page = lxml.html.parse(out / "compare.html").getroot()
    assert "<b> is better than exp." in text and "<b> is better than exp." in page.text_content()
    assert len(page.xpath("//figure")) == 12 and not page.xpath("//td/b | //script")
    assert [hash_files(out / directory) for directory in ("runs", "dataset")] == previous_hashes

    yolobatch("compare", "--out", out, "epx").assert_refused("no finished run epx")
    (out / "compare.html").write_text("mine")
    yolobatch("compare", "--out", out).assert_refused("compare.html")
    assert (out / "compare.html").read_text() == "mine" and read_json(out / "compare.json") == result


@pytest.mark.parametrize("seed", [0, 1])
def test_no_sequence_of_runs_evaluates_a_training_image(tmp_path, seed):
    rng, source, out = random.Random(seed), add_images(tmp_path / "source", 16, seed=10 + seed), tmp_path / "out"
    training_digests, excluded_count = {}, 0  # by run, the digests of all its training images

    def compute_digests(names):
        return {hashlib.sha256((source / f"JPEGImages/{name}.jpg").read_bytes()).digest() for name in names}

    for run_name in "abc":
        add_images(source, rng.randint(4, 8), seed=ord(run_name), prefix=f"turn{run_name}-")
        for file in rng.sample(sorted(source.glob("Annotations/*")), 4):
            file.write_text(file.read_text().replace(*rng.sample([">disc<", ">square<", ">triangle<"], 2), 1))
        split = ["--data", source, "--val-fraction", 0.6, "--split-seed", rng.randrange(3)]
        parent = rng.choice(list(training_digests)) if training_digests else None
        weights_options = ["--weights", out / f"runs/{parent}"] if parent else []
        yolobatch("train", "--out", out, "--name", run_name, *QUICK, *split, *weights_options).assert_succeeded()
        training_digests[run_name] = training_digests.get(parent, set()) | compute_digests(
            read_split_stems(out / f"runs/{run_name}", "train")
        )
        for name, options in (
            (run_name, []),
            (rng.choice(list(training_digests)), ["--data", source, "--split", "all"]),
        ):
            metrics, _ = run_evaluate(out, *options, name=name)
            assert not compute_digests(read_evaluated_stems(out / f"runs/{name}")) & training_digests[name]
            excluded_count += metrics["left_out_as_seen"]
    assert excluded_count
