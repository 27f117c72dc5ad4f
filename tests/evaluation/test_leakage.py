"""Duplicates of training images are detected by content, and new images are not reported as duplicates."""

import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.benchmarks.leakage import measure_recognition, prepare_dataset
from tests.evaluation.test_leakage_free_metrics import (
    QUICK,
    add_images,
    read_evaluated_stems,
    read_split_stems,
    run_evaluate,
)
from tests.formats import encode_image
from tests.harness import get_shared_path, read_json, yolobatch
from yolobatch.data.splitting.signatures import compute_signatures, match_signatures, read_thumbnails
from yolobatch.data.store.manifest import ImageRecord
from yolobatch.imaging.decoding import check_image
from yolobatch.models.weights.files import parse_weights


def reexport_dataset(output_directory, destination):
    """Re-export OUT/dataset renamed, at half resolution and as PNG, with 20 new images and no split."""
    yolobatch(
        "prepare", "--data", add_images(destination.with_name("new"), 20, seed=7), "--out", f"{destination}-out"
    ).assert_succeeded()
    destination.mkdir()
    (destination / "classes.txt").write_text("disc\nsquare\ntriangle\n")
    for prefix, directory in (("copy", output_directory), ("new", destination.with_name(f"{destination.name}-out"))):
        for file in directory.glob("dataset/images/*/*"):
            Image.open(file).reduce(2).save(destination / f"{prefix}{file.stem}.png")
            labels = directory / f"dataset/labels/{file.parent.name}/{file.stem}.txt"
            shutil.copy(labels, destination / f"{prefix}{file.stem}.txt")
    return destination


@pytest.mark.slow
def test_reexported_training_images_are_never_evaluated(finished, tmp_path):
    out, other_out = finished[1], tmp_path / "other"
    source, run = reexport_dataset(out, tmp_path / "export"), out / "runs/exp"
    duplicates = {f"copy{stem}" for stem in read_split_stems(run, "train")}
    expected = {file.stem for file in source.glob("*.png")} - duplicates
    weights = shutil.copy(run / "weights/best.safetensors", tmp_path / "best.safetensors")

    metrics, _ = run_evaluate(other_out, "--weights", weights, "--data", source, name="file")
    assert read_evaluated_stems(other_out / "runs/file") == expected and metrics["left_out_as_seen"] == len(duplicates)

    yolobatch("prepare", "--data", source, "--out", out, "--val-fraction", 0.6).assert_succeeded()
    text = yolobatch("train", "--out", out, "--name", "b", *QUICK, "--weights", weights).assert_succeeded()
    val = read_split_stems(out / "runs/b", "val")
    assert (
        val & duplicates
        and f"Validating on {len(val - duplicates)} images: {len(val & duplicates)} are left out" in text
    )
    yolobatch("compare", "--out", out, "exp").assert_succeeded()
    assert read_json(out / "compare.json")["images"] == len(val - duplicates)
    yolobatch("export", "--out", out, "--name", "file", "--weights", weights).assert_succeeded()
    assert read_json(out / "runs/file/export/export.json")["val_images"] == len(val - duplicates)
    yolobatch("crossval", "--out", out, "--name", "folds", "--weights", weights).assert_refused(
        f"on {len(duplicates)} of these"
    )

    # Fine-tuned weights also record the training images of their initial weights.
    run_evaluate(other_out, "--weights", out / "runs/b", "--data", source, name="b")
    assert read_evaluated_stems(other_out / "runs/b") == val - duplicates

    # Weights from an earlier release have no signatures.
    weights.write_bytes(replace(parse_weights(weights.read_bytes(), ""), seen_signatures=None).to_bytes())
    run_evaluate(out, "--weights", weights, "--split", "all", name="earlier")
    assert read_evaluated_stems(out / "runs/earlier") == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bccd", "seeds"])
def test_real_duplicates_match_and_real_new_images_do_not(name, tmp_path):
    dataset = prepare_dataset(get_shared_path(f"data/{name}"), tmp_path)
    duplicates, unlabelled_duplicates, new_images = measure_recognition(dataset, random.Random(1))
    assert duplicates >= 0.99 and unlabelled_duplicates >= 0.9 and new_images <= 0.01


def test_decoded_thumbnails_equal_cached_ones(shapes, tmp_path):
    dataset = prepare_dataset(shapes, tmp_path)
    cached = read_thumbnails(dataset, records := dataset.load_manifest().image_records)
    dataset.workspace.converted.remove()
    assert cached.any(1).all() and np.array_equal(read_thumbnails(dataset, records), cached)


def render_frames(positions, transpose=None):
    """Return the records and thumbnails of a fixed camera's frames, each with one small object."""
    background = Image.fromarray(np.random.default_rng(0).integers(0, 255, (20, 20, 3), np.uint8))
    records, thumbnails = [], []
    for x, y in positions:
        image, mask = background.resize((320, 320), Image.Resampling.BICUBIC), Image.new("1", (320, 320))
        ImageDraw.Draw(mask).rectangle([x, y, x + 4, y + 9], fill=1)
        image.paste("red", mask=mask)
        if transpose is not None:
            image, mask = image.transpose(transpose), mask.transpose(transpose)
        boxes = np.array([0.0, *mask.getbbox(), 0])
        records.append(ImageRecord(f"{x}-{y}", "val", 320, 320, f"{x * 1000 + y:016x}", boxes.tobytes()))
        thumbnails.append(check_image(encode_image(image)).thumbnail)
    return records, np.frombuffer(b"".join(thumbnails), np.uint8).reshape(len(records), -1)


@pytest.mark.parametrize("trained_count", [1, 10])
def test_a_fixed_cameras_new_frames_do_not_match_and_its_duplicates_do_in_any_orientation(trained_count):
    training_positions = [(25 * index + 10, 40) for index in range(trained_count)]
    signatures = compute_signatures(*render_frames(training_positions))
    assert not match_signatures(*render_frames([(25 * index, 200) for index in range(10)]), signatures)
    expected = {index: {key} for index, key in enumerate(signatures["key"].tolist())}
    for transpose in (None, *Image.Transpose):
        assert match_signatures(*render_frames(training_positions, transpose), signatures) == expected
