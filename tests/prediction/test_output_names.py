"""No two outputs share a path, even on a file system that ignores case and Unicode normalization."""

import random
import unicodedata
from pathlib import PurePosixPath

import pytest
from PIL import Image

from tests.harness import get_shared_path, hash_files, read_json, yolobatch
from yolobatch.data.formats.writers import make_unique_stems
from yolobatch.prediction.files import MediaFile, assign_output_stems


def assert_distinct(paths):
    normalized = [PurePosixPath(unicodedata.normalize("NFD", path).upper()) for path in paths]
    assert len(set(normalized)) == len(paths), paths
    assert not set(normalized) & {parent for path in normalized for parent in path.parents}, paths


def generate_path(rng):
    def generate_name(min_suffix_count):
        suffixes = rng.choices(
            [".jpg", ".JPG", ".png", ".txt", ".mp4", ".MP4", ".mkv"], k=rng.randint(min_suffix_count, 2)
        )
        return rng.choice(["a", "A", "\xe9", "e\u0301", "000000"]) + "".join(suffixes)

    return "/".join([*(generate_name(0) for _ in range(rng.randrange(2))), generate_name(1)])


def test_random_sources_give_distinct_outputs():
    rng = random.Random(0)
    for _ in range(200):
        paths = {generate_path(rng) for _ in range(40)}
        # Outputs of a previous run may be among the sources.
        paths |= {f"{stem}.png" for stem in assign_output_stems(sorted(paths)).values() if rng.random() < 0.3}
        items = [MediaFile(path, path, stem) for path, stem in assign_output_stems(sorted(paths)).items()]
        assert len(items) == len(paths)
        assert_distinct(
            [item.get_label_path(0 if item.is_video else None) for item in items]
            + [item.rendered_path for item in items]
        )


def test_names_change_only_where_they_collide():
    stems = assign_output_stems(["b.jpg", "c.jpg", "c.png", "d/b.jpg", "v.mkv"])
    assert list(stems.values()) == ["b", "c.jpg", "c.png", "d/b", "v"]
    assert {MediaFile("", "v.mkv", stem).get_label_path(3) for stem in ("v", "v.mkv")} == {"labels/v.mkv/000003.txt"}


def test_a_flat_name_does_not_collide_with_an_earlier_hashed_name():
    paths = ["x/a", "y/A", "classes"]
    assert_distinct([*make_unique_stems([*paths, *make_unique_stems(paths)]), "classes"])


def test_a_dataset_name_does_not_collide_with_an_earlier_hashed_name(tmp_path):
    def add_image(path):
        (file := tmp_path / "source" / path).parent.mkdir(parents=True, exist_ok=True)
        Image.frombytes("L", (32, 32), random.Random(path).randbytes(1024)).save(file)
        file.with_suffix(".txt").write_text("0 0.5 0.5 0.4 0.4\n")

    def prepare(out):
        yolobatch("prepare", "--data", tmp_path / "source", "--out", out).assert_succeeded()
        return sorted(file.name for file in out.glob("dataset/images/*/*"))

    for path in ("x/a.png", "y/a.png", "x/b.png"):
        add_image(path)
    (tmp_path / "source/classes.txt").write_text("cat\n")
    add_image(f"x/{prepare(tmp_path / 'first')[0]}")
    assert len(set(prepare(tmp_path / "second"))) == 4


@pytest.mark.slow
def test_every_image_has_its_own_label_file_rendered_image_and_prelabel(tmp_path):
    names = ["a.jpg", "a.png", "a.jpg.png", "b.png", "b.txt/c.png", "b.jpg/c.png"]
    for index, name in enumerate(names):
        (file := tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40 + index, 40)).save(file)
    options = ["--weights", get_shared_path("weights/yolov5n.pt"), "--img-size", 64, "--pick", len(names)]
    yolobatch("predict", "--source", tmp_path / "source", "--out", tmp_path / "out", *options).assert_succeeded()
    (results,) = tmp_path.glob("out/runs/exp/predictions/*")
    images = read_json(results / "images.json")["images"]
    assert sorted(image["file_name"] for image in images) == sorted(names)
    assert len(hash_files(results / "labels")) == len(names)
    for image in images:
        stem = image.get("output_stem", image["file_name"].rpartition(".")[0])
        assert (results / f"labels/{stem}.txt").exists()
        for path in (f"pictures/{stem}.jpg", f"picked/{image['gathered_as']}"):
            assert Image.open(results / path).width == image["width"]
