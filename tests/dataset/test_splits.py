import random
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from tests.dataset.prepared import prepare_dataset, run_prepare
from tests.formats import BOXES, encode_image, format_voc_xml, generate_image, make_dataset_files, make_jpeg
from tests.harness import hash_files
from yolobatch.data.splitting.duplicates import DisjointSet, find_near_duplicates
from yolobatch.storage import Location

FIFTY_IMAGE_LABELS = dict.fromkeys((f"p{number}" for number in range(50)), BOXES)


def make_source_files(images_by_stem):
    files = {
        f"{stem}.jpg": data if isinstance(data, bytes) else encode_image(data) for stem, data in images_by_stem.items()
    }
    return files | {f"{stem}.xml": format_voc_xml(size=None) for stem in images_by_stem}


def test_fractions_and_seeds(tmp_path):
    first = prepare_dataset(
        tmp_path, make_dataset_files("voc", FIFTY_IMAGE_LABELS), "--val-fraction", 0.2, "--test-fraction", 0.1
    )
    assert first.audit["images"] == {"train": 35, "val": 10, "test": 5}
    (config := tmp_path / "config.yaml").write_text("{val_fraction: 0.2, test_fraction: 0.1, seed: 5}")
    assert (
        prepare_dataset(tmp_path / "again", make_dataset_files("voc", FIFTY_IMAGE_LABELS), "--config", config).splits
        == first.splits
    )
    # `PreparedDataset` also checks that no stale file of the first split remains.
    assert prepare_dataset(tmp_path, {}, "--val-fraction", 0.2, "--split-seed", 1).named("val") != first.named("val")


@pytest.mark.parametrize("seed", range(4))
def test_the_result_ignores_shard_count_and_listing_order(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    labels = {f"p{n}": [(rng.choice("abc"), 1, 1, 9 + i, 70) for i in range(rng.randrange(4))] for n in range(30)}
    files = make_dataset_files(rng.choice(["voc", "coco", "yolo"]), labels) | {
        "images/p1.jpg": make_jpeg(0),
        "images/p2.jpg": b"",
    }
    first = prepare_dataset(tmp_path / "a", files)
    walk = Location.walk
    monkeypatch.setattr(Location, "walk", lambda *arguments: iter(sorted(walk(*arguments), key=lambda _: rng.random())))
    second = prepare_dataset(tmp_path / "b", files, "--shards", (2, 3, 7, 40)[seed])
    assert second.audit == first.audit
    assert hash_files(second.folder / "labels") == hash_files(first.folder / "labels")


@pytest.mark.parametrize("seed", range(4))
def test_a_rare_class_appears_in_train_and_val(tmp_path, seed):
    labels = FIFTY_IMAGE_LABELS | {
        stem: [(name, 1, 1, 9, 9)] for stem, name in [("p1", "rare"), ("p2", "rare"), ("p3", "lone")]
    }
    result = prepare_dataset(tmp_path, make_dataset_files("voc", labels), "--split-seed", seed)
    assert {result.splits["p1"], result.splits["p2"]} == {"train", "val"} and result.splits["p3"] == "train"
    assert result.audit["images"]["val"] == 5


@pytest.mark.parametrize("seed", range(3))
def test_duplicates_and_adjacent_frames_share_a_split(tmp_path, seed):
    images_by_stem = {}
    for scene in range(20):
        original, wide = generate_image(scene, (320, 240)), generate_image(scene, (328, 240))
        images_by_stem |= {
            f"s{scene}-a": original,
            f"s{scene}-copy": original,
            f"s{scene}-small": original.resize((160, 120)),
        }
        images_by_stem |= {
            f"s{scene}-resaved": encode_image(original, quality=30),
            f"s{scene}-next": wide.crop((6, 0, 326, 240)),
        }
    result = prepare_dataset(
        tmp_path, make_source_files(images_by_stem), "--val-fraction", 0.3, "--test-fraction", 0.2, "--split-seed", seed
    )
    assert len({(stem.split("-")[0], split) for stem, split in result.splits.items()}) == 20
    assert result.audit["images"] == {"train": 50, "val": 30, "test": 20}
    assert (result.folder / "audit.html").read_text().count("<image ") == 12 + 2 * 12


def test_group_by(tmp_path):
    files = make_source_files({f"video{index % 5}_{index}": generate_image(index) for index in range(50)})
    result = prepare_dataset(tmp_path, files, "--group-by", r"^(video\d+)_")
    assert len({stem.split("_")[0] for stem in result.named("val")}) == 1 and len(result.named("val")) == 10
    run_prepare(tmp_path, {}, "--group-by", "clip").assert_refused("matches no image")
    for pattern in ("(", "a{99999999999}", r"\UFFFFFFFF", "(" * 2000):
        run_prepare(tmp_path, {}, "--group-by", pattern).assert_refused("--group-by", "not a regular expression")


def test_a_predefined_split_drops_duplicates_and_reports_near_duplicates(tmp_path):
    images_by_stem = {f"train/t{n}": generate_image(n) for n in range(6)} | {
        "val/same": generate_image(0),
        "val/alike": encode_image(generate_image(1), quality=40),
    }
    result = prepare_dataset(tmp_path, make_source_files(images_by_stem))
    assert result.named("train") == {"t1", "t2", "t3", "t4", "t5"} and result.named("val") == {"same", "alike"}
    assert result.kinds == {"identical images": 1, "near-identical images": 1, "size not stated": 8}


def test_a_fixed_camera_still_gets_a_val_split(tmp_path):
    images_by_stem = {}
    for index in range(60):
        images_by_stem[f"f{index}"] = generate_image(0, (320, 240))
        images_by_stem[f"f{index}"].paste("white", (5 * index, 100, 5 * index + 12, 112))
    result = prepare_dataset(tmp_path, make_source_files(images_by_stem))
    assert 5 <= result.audit["images"]["val"] <= 7 and "most images look alike" in result.kinds


def test_near_duplicate_search_matches_brute_force():
    rng = np.random.default_rng(0)
    scenes = np.stack([np.asarray(generate_image(n, (16, 16)).convert("L")).ravel() for n in range(3000)])
    copies = (scenes[:600] * 0.9 + rng.normal(8, 4, (600, 256))).clip(0, 255).astype(np.uint8)
    thumbnails = np.concatenate([scenes, copies])
    expected = {tuple(pair) for pair in np.argwhere(np.triu(np.corrcoef(thumbnails), 1) > 0.97).tolist()}
    assert len(expected) == 600 and set(find_near_duplicates(thumbnails)) == expected


def test_a_long_recording_is_one_group():
    strip = generate_image(0, (1500, 64)).convert("L")
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 90), np.uint8)).resize((1500, 64), 3)
    frames = [Image.blend(strip, noise, 0.7).crop((x, 0, x + 96, 64)).resize((16, 16), 2) for x in range(1000)]
    groups = DisjointSet(1000)
    for pair in find_near_duplicates(np.stack([np.asarray(frame).ravel() for frame in frames])):
        groups.merge_sets(*pair)
    assert len(Counter(map(groups.find_root, range(1000)))) == 1
