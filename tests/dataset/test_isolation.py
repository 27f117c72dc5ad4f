"""The source, the image store and OUT/dataset share no file, so a write to one changes neither of the others."""

import os
import shutil

import pytest

from tests.dataset.prepared import find_links, read_version_images
from tests.dataset.steps import build_version, prepare_in_process
from tests.formats import format_voc_xml, make_jpeg, write_files
from tests.harness import hash_files, yolobatch
from yolobatch.config.options import PredictOptions
from yolobatch.data.discovery.media import list_media
from yolobatch.data.store.catalog import find_latest_dataset
from yolobatch.storage import compute_digest
from yolobatch.workspace.layout import Workspace

IMAGES = {f"p{index}.jpg": make_jpeg(index) for index in range(6)}


def make_source_files(images):
    return images | {f"{name.rpartition('.')[0]}.xml": format_voc_xml() for name in images}


def overwrite_preserving_mtime(file, data):
    status = file.stat()
    file.write_bytes(data.ljust(status.st_size, b"\0"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert file.stat().st_size == status.st_size


@pytest.fixture
def source(tmp_path):
    return write_files(tmp_path / "source", make_source_files(IMAGES))


@pytest.mark.parametrize("source_kind", ["directory", "symbolic links", "archive"])
@pytest.mark.parametrize("is_holdout", [False, True])
def test_out_has_no_link_and_the_source_inodes_are_unchanged(source, tmp_path, source_kind, is_holdout):
    data = source
    if source_kind == "symbolic links":
        data = shutil.copytree(source, tmp_path / "links", copy_function=os.symlink)
    elif source_kind == "archive":
        data = shutil.make_archive(tmp_path / "source", "zip", source)
    change_times = {file: file.stat().st_ctime_ns for file in source.iterdir()}  # chmod and link change these
    assert read_version_images(build_version(tmp_path / "out", data, holdout=is_holdout)) == IMAGES
    assert not find_links(tmp_path / "out")
    assert {file: file.stat().st_ctime_ns for file in source.iterdir()} == change_times


def test_writes_to_the_dataset_change_neither_the_source_nor_the_version(source, tmp_path):
    dataset, source_digests = build_version(tmp_path / "out", source), hash_files(source)
    for file in tmp_path.glob("out/dataset/images/*/*"):
        file.write_bytes(make_jpeg(50))
    assert hash_files(source) == source_digests and read_version_images(dataset) == IMAGES


def test_writes_to_the_source_change_neither_the_dataset_nor_the_version(source, tmp_path):
    dataset, dataset_digests = build_version(tmp_path / "out", source), hash_files(tmp_path / "out/dataset")
    for file in source.glob("*.jpg"):
        file.write_bytes(make_jpeg(50))
    assert hash_files(tmp_path / "out/dataset") == dataset_digests and read_version_images(dataset) == IMAGES


def test_an_image_edit_that_preserves_size_and_mtime_makes_a_new_version(source, tmp_path):
    (file := source / "p0.jpg").write_bytes(make_jpeg(0).ljust(20_000, b"\0"))
    command = ["prepare", "--data", source, "--out", tmp_path / "out", "--shards", 1]
    yolobatch(*command).assert_succeeded()
    overwrite_preserving_mtime(file, make_jpeg(50))
    assert "1 images added, 1 removed" in yolobatch(*command).assert_succeeded()


@pytest.mark.parametrize("path", ["", "p0.jpg"])
def test_an_image_edit_that_preserves_size_and_mtime_is_predicted_again(source, tmp_path, path):
    options, workspace = PredictOptions(source=str(source / path)), Workspace(str(tmp_path / "out"), "exp")
    previous_listing = list_media(options, workspace)
    overwrite_preserving_mtime(source / "p0.jpg", b"other contents")
    assert list_media(options, workspace)["p0.jpg"] != previous_listing["p0.jpg"]


@pytest.mark.parametrize("needs_repair", [False, True])
def test_a_deleted_store_is_restored_from_the_source(source, tmp_path, needs_repair):
    if needs_repair:
        (source / "p0.jpg").write_bytes(make_jpeg(0)[:-2])
    command = ["prepare", "--data", source, "--out", out := tmp_path / "out", "--shards", 1]
    yolobatch(*command).assert_succeeded()
    expected_images = read_version_images(dataset := find_latest_dataset(Workspace(str(out), "exp")))
    shutil.rmtree(out / ".yolobatch/images"), shutil.rmtree(out / "dataset")
    if needs_repair:
        yolobatch(*command).assert_refused("p0.jpg is missing", "again")
    yolobatch(*command).assert_succeeded()
    shutil.rmtree(out / "dataset")
    assert read_version_images(dataset) == expected_images


def test_no_two_images_share_a_stem_in_the_dataset(tmp_path):
    long_stem = "é" * 125
    # The last name has the hashed stem that a/p.jpg would get.
    names = [
        "a/p.jpg",
        "b/p.jpg",
        "c/P.jpg",
        f"a/p-{compute_digest(b'a/p.jpg')[:10]}.jpg",
    ]
    names += [f"a/{long_stem}.jpg", f"b/{long_stem}.jpg"]
    images = {name: make_jpeg(index) for index, name in enumerate(names)}
    dataset = prepare_in_process(tmp_path, make_source_files(images))
    assert len({stem.lower() for stem in dataset.images}) == len(names)
    assert {file.read_bytes() for file in dataset.images.values()} == set(images.values())
