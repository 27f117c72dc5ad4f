"""The dataset metadata in weights: the training image hashes and the maximum detection count."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from tests.harness import TINY, read_json, yolobatch
from tests.training.test_training import stop_at_step
from yolobatch.data.store.catalog import Dataset
from yolobatch.data.store.manifest import ImageRecord, Manifest, compute_image_keys
from yolobatch.errors import UserError
from yolobatch.inference.limits import compute_max_detections
from yolobatch.models.weights.files import parse_weights
from yolobatch.storage import compute_digest
from yolobatch.training.leakage import collect_training_hashes, select_validation_records
from yolobatch.workspace.layout import Workspace


def make_image_record(index, split="val", boxes=1):
    rows = np.tile([0.0, 1, 1, 9, 9, 0], (boxes, 1))
    return ImageRecord(f"{index}.jpg", split, 64, 64, f"{2**64 - 1 - index:016x}" * 2, rows.tobytes())


def read_image_hashes(out, name, split):
    run = Workspace(str(out), name)
    return set(
        compute_image_keys(
            Dataset(run, read_json(str(run.run_metadata))["dataset"]).load_manifest().select_split(split)
        ).tolist()
    )


def read_best_weights(out, name):
    return parse_weights((out / f"runs/{name}/weights/best.safetensors").read_bytes(), name)


def test_max_detections_depends_on_the_densest_image():
    assert [
        compute_max_detections([make_image_record(0), make_image_record(1, boxes=count)])
        for count in (0, 150, 151, 2000)
    ] == [300, 300, 400, 4000]


def test_validation_requires_a_leakage_free_image_with_boxes():
    manifest = Manifest(
        ["a"],
        [make_image_record(0, "train"), make_image_record(1), make_image_record(2), make_image_record(3, boxes=0)],
    )
    training_image_hashes = collect_training_hashes(manifest, None, compute_image_keys([make_image_record(1)]))
    assert [record.name for record in select_validation_records(manifest, {}, training_image_hashes)] == [
        "2.jpg",
        "3.jpg",
    ]
    assert [
        record.name for record in select_validation_records(manifest, {"0.jpg": 7, "3.jpg": 7}, training_image_hashes)
    ] == ["2.jpg"]
    with pytest.raises(UserError, match="Nothing is left to validate on: 2 of the 3"):
        select_validation_records(
            manifest,
            {},
            collect_training_hashes(manifest, training_image_hashes, compute_image_keys([make_image_record(2)])),
        )


@pytest.mark.slow
@pytest.mark.parametrize("of_first_release", [False, True])
def test_fine_tuning_inherits_the_training_image_hashes(finished, monkeypatch, of_first_release):
    source, out = finished
    first, train_hashes = read_best_weights(out, "exp"), read_image_hashes(out, "exp", "train")
    assert (set(first.seen.tolist()), first.max_det) == (train_hashes, 300)
    if of_first_release:
        file, marker = out / "runs/exp/weights/best.safetensors", out / "runs/exp/.yolobatch/train/0-of-1.done.json"
        released = replace(first, seen=None, max_det=None).to_bytes()
        marker.write_text(marker.read_text().replace(compute_digest(file.read_bytes()), compute_digest(released)))
        file.write_bytes(released)
        assert read_best_weights(out, "exp").seen is None
    options = [*TINY, "--epochs", 1, "--weights", out / "runs/exp", "--val-fraction", 0.7, "--split-seed", 1]
    stop_at_step(monkeypatch, 0)
    assert yolobatch("train", "--data", source, "--out", out, "--name", "b", *options).status == 75
    monkeypatch.undo()
    shutil.rmtree(out / "runs/exp")
    text = yolobatch("train", "--resume", out / "runs/b").assert_succeeded()
    val = read_image_hashes(out, "b", "val")
    assert f"Validating on {len(val - train_hashes)} images: {len(val & train_hashes)} are left out" in text
    assert set(read_best_weights(out, "b").seen.tolist()) == train_hashes | read_image_hashes(out, "b", "train")
