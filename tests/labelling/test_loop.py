"""The active-learning loop of docs/labelling.md: train, select, correct, add as a source, retrain, compare."""

import shutil

import pytest

from tests.harness import get_shared_path, hash_files, read_json, yolobatch
from yolobatch.demo import write_demo_dataset
from yolobatch.storage import Location


@pytest.mark.slow
def test_labelling_the_selected_images_gives_a_better_model(tmp_path):
    ground_truth, first, out = tmp_path / "truth", tmp_path / "first", tmp_path / "out"
    write_demo_dataset(Location.from_url(ground_truth), count=140)
    pool = shutil.copytree(ground_truth / "JPEGImages", tmp_path / "pool")  # includes already labelled images
    for index in range(40):
        (first / (split := "train" if index < 8 else "val")).mkdir(parents=True, exist_ok=True)
        for file in ground_truth.glob(f"*/{index:04d}.*"):
            shutil.copy(file, first / split)
        if split == "val":
            (pool / f"{index:04d}.jpg").unlink()
    previous_hashes = hash_files(first), hash_files(pool)
    training = [
        "--out",
        out,
        "--cores",
        1,
        "--weights",
        get_shared_path("weights/yolov5n.pt"),
        "--img-size",
        64,
        "--epochs",
        12,
    ]
    yolobatch("train", "--data", first, *training, "--name", "first").assert_succeeded()

    predict = ["predict", "--out", out, "--name", "first", "--source", pool, "--label-format", "voc", "--no-pictures"]
    yolobatch(*predict, "--pick", 70).assert_succeeded()
    second = next(out.glob("runs/first/predictions/*/picked")).rename(tmp_path / "second")
    selected = sorted(second.glob("*.xml"))
    assert len(selected) == 70 and min(int(file.stem) for file in selected) >= 40
    for file in selected:
        shutil.copy(ground_truth / "Annotations" / file.name, file)

    yolobatch("train", "--data", first, "--data", second, *training, "--name", "second").assert_succeeded()
    assert sum(read_json(out / "dataset/audit.json")["images"].values()) == 110
    assert "second is better than first" in yolobatch("compare", "--out", out).assert_succeeded()
    assert (hash_files(first), hash_files(pool)) == previous_hashes
    assert "Only 100 images could be picked" in yolobatch(*predict, "--pick", 500).assert_succeeded()
