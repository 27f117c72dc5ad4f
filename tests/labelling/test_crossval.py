import json
import random
import shutil
from collections import Counter

import numpy as np
import pytest

from tests.harness import TINY, compute_pycocotools_map, get_shared_path, hash_files, read_json, yolobatch
from tests.pipeline.killing import KILLED, run_killed
from yolobatch.data.store.manifest import ImageRecord, Manifest
from yolobatch.errors import UserError
from yolobatch.sweeps.cross_validation.folds import NO_FOLD, assign_folds


def make_image_record(index, split, class_ids):
    boxes = np.array([(class_id, 0, 0, 9, 9, 0) for class_id in class_ids], "<f8")
    return ImageRecord(f"{index}.jpg", split, 64, 64, f"{index:032x}", boxes.tobytes())


@pytest.mark.parametrize("seed", range(10))
def test_folds_are_balanced_keep_groups_intact_and_exclude_the_test_split(seed):
    rng, folds = random.Random(seed), 2 + seed % 4
    splits = rng.choices(["train", "val", "test"], [8, 1, 1], k=400)
    class_sets = [set(rng.choices(range(4), [50, 20, 5, 1], k=rng.randint(0, 3))) for _ in splits]
    records = [make_image_record(index, *pair) for index, pair in enumerate(zip(splits, class_sets, strict=True))]
    groups = {record.name: rng.randrange(30) for record in rng.sample(records, 90)}
    assigned = assign_folds(Manifest(list("abcd"), records), groups, folds, 0)

    assert [fold == NO_FOLD for fold in assigned] == [split == "test" for split in splits]
    used = [record_index for record_index, fold in enumerate(assigned) if fold != NO_FOLD]
    grouped = {
        (groups[records[record_index].name], assigned[record_index])
        for record_index in used
        if records[record_index].name in groups
    }
    assert len(grouped) == len(dict(grouped))
    for indices in [
        used,
        *([record_index for record_index in used if class_id in class_sets[record_index]] for class_id in range(4)),
    ]:
        sizes = [Counter(assigned[record_index] for record_index in indices)[fold] for fold in range(folds)]
        assert max(sizes) - min(sizes) <= max(2, 0.1 * max(sizes))
    assert assigned != assign_folds(Manifest(list("abcd"), records), groups, folds, 1)


def test_more_folds_than_groups_are_rejected():
    records = [make_image_record(index, "train", [0]) for index in range(20)]
    with pytest.raises(UserError, match=r"there are 4\. Lower --folds"):
        assign_folds(
            Manifest(["a"], records),
            {record.name: record_index % 4 for record_index, record in enumerate(records)},
            5,
            0,
        )


def read_fold_images(fold):
    return {f"JPEGImages/{line.split()[1]}.jpg" for line in (fold / "split.txt").read_text().splitlines()}


@pytest.mark.slow
def test_a_crossval_resumes_evaluates_only_held_out_images_and_shares_the_image_cache(tmp_path, shapes):
    source, out = shutil.copytree(shapes, tmp_path / "source"), tmp_path / "out"
    for path in ("JPEGImages/{}.jpg", "Annotations/{}.xml"):
        shutil.copy(source / path.format("0000"), source / path.format("twin"))
    data = ["--data", source, "--val-fraction", 0.25, "--test-fraction", 0.1, "--group-by", r"^(001)[1-3]"]
    command = [
        "crossval",
        "--out",
        out,
        *data,
        *TINY[2:],
        "--cores",
        1,
        "--weights",
        get_shared_path("weights/yolov5n.pt"),
        "--folds",
        3,
    ]
    run = out / "runs/exp"
    assert run_killed(command, "folds/1/.yolobatch/checkpoint-1", 2).status == KILLED
    assert json.loads(yolobatch("runs", "--out", out, "--json").assert_succeeded())[0]["state"] == "stopped"
    output = yolobatch("status", "--out", out).assert_succeeded()
    assert "Fold 0: done" in output and "Fold 2: epoch 0 of 2" in output
    yolobatch("prepare", "--out", out, "--data", shapes).assert_succeeded()
    yolobatch("clean", "--out", out).assert_succeeded()
    packs = set(out.glob(".yolobatch/pack/64/*.pack"))
    output = yolobatch("crossval", "--resume", run).assert_succeeded()
    assert "Fold 0, which" not in output and "resuming at step" in output
    assert set(out.glob(".yolobatch/pack/64/*.pack")) == packs and len(packs) == 2

    results = read_json(run / "crossval.json")
    held_out = [set(fold["held_out"]) for fold in results["folds"]]
    assert [fold["images"] for fold in results["folds"]] == list(map(len, held_out))
    assert sum(map(len, held_out)) == len(all_images := set.union(*held_out)) == results["images"] < 25
    for fold, fold_images in enumerate(held_out):
        # Held-out images are used neither for training nor for checkpoint selection.
        assert read_fold_images(run / f"folds/{fold}") == all_images - fold_images
        for group in (["0000", "twin"], ["0011", "0012", "0013"]):
            assert len({f"JPEGImages/{stem}.jpg" in fold_images for stem in group}) == 1
    assert results["map50"] > 0 and results["map50_95_interval"][1] > results["map50_95"]
    assert compute_pycocotools_map(run / "folds") == pytest.approx((results["map50"], results["map50_95"]), abs=1e-6)
    (row,) = json.loads(yolobatch("runs", "--out", out, "--json").assert_succeeded())
    assert (row["state"], row["dataset"], row["map50"]) == ("cross-validated", "v1", results["map50"])

    assert "Up to date" in yolobatch(*command).assert_succeeded()
    yolobatch(*command, "--folds", 2).assert_refused("another cross-validation", "--folds was 3")
    yolobatch(*command, "--group-by", "^(002)").assert_refused("another cross-validation", "--group-by was")
    leaking_weights = ["--weights", run / "folds/0/weights/best.safetensors"]
    yolobatch(*command, *leaking_weights, "--name", "b").assert_refused("no fold could hold them out")


@pytest.mark.slow
def test_overwrite_keeps_the_old_folds_until_the_new_have_finished(tmp_path, shapes):
    """The dataset has one val image, so a fold must select its own validation images."""
    command = [
        "crossval",
        "--data",
        shapes,
        "--out",
        tmp_path,
        *TINY,
        "--epochs",
        1,
        "--cores",
        1,
        "--val-fraction",
        0.01,
    ]
    run = tmp_path / "runs/exp"
    yolobatch(*command, "--folds", 3).assert_succeeded()
    previous_hashes, overwrite_command = (
        (hash_files(run / "folds"), read_json(run / "crossval.json")),
        [*command, "--folds", 2, "--overwrite"],
    )
    assert run_killed(overwrite_command, "replacement-crossval/folds/1/results.csv", 1).status == KILLED
    assert (hash_files(run / "folds"), read_json(run / "crossval.json")) == previous_hashes
    assert run_killed(overwrite_command, "runs/exp/crossval.json", 1).status == KILLED
    yolobatch(*command, "--folds", 3).assert_refused("it was being replaced")
    assert "Fold 0, which" not in yolobatch(*overwrite_command).assert_succeeded()
    assert len(read_json(run / "crossval.json")["folds"]) == 2 and not (tmp_path / "kept").exists()
    assert sorted(directory.name for directory in run.glob("folds/*/")) == ["0", "1"] and not list(
        run.glob("replacement*")
    )
    assert (run / "folds/1/weights/best.safetensors").exists() and "Up to date" in yolobatch(
        *overwrite_command
    ).assert_succeeded()
