"""Migration of output directories from previous releases, whose images are links to the source."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.dataset.prepared import find_links, read_version_images
from tests.formats import make_jpeg
from tests.harness import hash_files, read_json, yolobatch
from tests.release import RELEASE, check_out
from yolobatch.data.migrations import image_links as link_migration
from yolobatch.data.store.catalog import Dataset, read_catalog
from yolobatch.workspace.layout import Workspace

pytestmark = pytest.mark.slow

LAST_RELEASE = "fa33799"
PREPARE_AND_PACK = """
import runpy, sys
from yolobatch.cli import main

options = ["--data", sys.argv[1], "--out", sys.argv[2], "--shards", "1"]
main(["prepare", *options])
sys.argv[1:] = [*options, "--img-size", "64"]
runpy.run_module("yolobatch.jobs.pack", run_name="__main__")
"""
KILL_BEFORE_RENAME = """
import itertools, os, sys
from yolobatch.cli import main

rename_count = itertools.count(1)
def kill_before_rename(event, arguments):
    if event == "os.rename" and sys.argv[1] in str(arguments[1]) and next(rename_count) == 5:
        os._exit(9)
sys.addaudithook(kill_before_rename)
main(sys.argv[2:])
"""


@pytest.fixture(scope="module")
def prepare_with_release(tmp_path_factory):
    releases = {commit: check_out(commit, tmp_path_factory.mktemp(commit)) for commit in (RELEASE, LAST_RELEASE)}

    def prepare(commit, source, out):
        environment = os.environ | {"PYTHONPATH": str(releases[commit] / "src")}
        subprocess.run([sys.executable, "-c", PREPARE_AND_PACK, source, out], env=environment, check=True, cwd="/")
        assert find_links(out)
        return out

    return prepare


@pytest.fixture
def source(shapes, tmp_path):
    return shutil.copytree(shapes, tmp_path / "source")


def read_source_images(source):
    return {file.name: file.read_bytes() for file in source.glob("JPEGImages/*")}


def get_first_version(out):
    workspace = Workspace(str(out), "exp")
    return Dataset(workspace, read_catalog(workspace).ids[0])


def run_prepare(source, out, *options):
    return yolobatch("prepare", "--data", source, "--out", out, "--shards", 1, *options)


@pytest.mark.parametrize("commit", [RELEASE, LAST_RELEASE])
@pytest.mark.parametrize("link_kind", ["hard", "symbolic"])
def test_prepare_replaces_every_link(prepare_with_release, source, tmp_path, commit, link_kind):
    # Across two file systems the releases made symbolic links.
    with tempfile.TemporaryDirectory(dir=tmp_path if link_kind == "hard" else "/dev/shm") as directory:
        out = prepare_with_release(commit, source, Path(directory, "out"))
        images, source_digests, out_digests = read_source_images(source), hash_files(source), hash_files(out)
        run_prepare(source, out, "--dry-run").assert_succeeded()
        assert hash_files(out) == out_digests and find_links(out)

        assert "still dataset v1" in run_prepare(source, out).assert_succeeded()
        assert not find_links(out) and hash_files(source) == source_digests
        assert not list(out.glob("kept/*/dataset/images"))
        assert "nothing to do" in run_prepare(source, out).assert_succeeded()
        for file in (*source.glob("JPEGImages/*"), *out.glob("dataset/images/*/*")):
            file.write_bytes(b"overwritten")
        assert read_version_images(get_first_version(out)) == images


@pytest.mark.parametrize("commit", [RELEASE, LAST_RELEASE])
def test_a_killed_migration_resumes(prepare_with_release, source, tmp_path, commit):
    out = prepare_with_release(commit, source, tmp_path / "out")
    dataset_digests = hash_files(out / "dataset/images")
    for directory in (".yolobatch/images/", "dataset/images/"):
        command = [sys.executable, "-c", KILL_BEFORE_RENAME, directory, "prepare", "--data", source, "--out", out]
        assert subprocess.run(command).returncode == 9
        assert find_links(out) and read_version_images(get_first_version(out)) == read_source_images(source)
    run_prepare(source, out).assert_succeeded()
    assert not find_links(out) and not list(out.rglob("*.partial"))
    assert hash_files(out / "dataset/images") == dataset_digests


@pytest.mark.parametrize("commit", [RELEASE, LAST_RELEASE])
def test_a_lost_image_is_reported_and_clean_keeps_its_cache_shards(prepare_with_release, source, tmp_path, commit):
    out = prepare_with_release(commit, source, tmp_path / "out")
    images, cache_shards = read_source_images(source), list(out.rglob("*.pack"))
    (source / "JPEGImages/0003.jpg").write_bytes(make_jpeg(3))
    for file in source.glob("*/00[12]*"):
        file.unlink()
    assert "v1 has lost 1 images" in (text := run_prepare(source, out).assert_succeeded()) and ": 0003.jpg." in text
    dataset = get_first_version(out)
    assert read_json(out / ".yolobatch/lost-images.json")["versions"] == {dataset.id: ["0003.jpg"]}
    yolobatch("clean", "--out", out).assert_succeeded()
    assert read_version_images(dataset) == images | {"0003.jpg": None}
    assert cache_shards and all(map(Path.exists, cache_shards)) and not find_links(out)


def test_clean_keeps_the_cache_shards_of_a_lost_image_before_the_migration(prepare_with_release, source, tmp_path):
    out = prepare_with_release(LAST_RELEASE, source, tmp_path / "out")
    cache_shards = list(out.rglob("*.pack"))
    for file in source.glob("JPEGImages/*"):
        file.write_bytes(file.read_bytes().replace(b"JFIF\0\1\1", b"JFIF\0\1\2"))
    prepare_with_release(LAST_RELEASE, source, out)
    yolobatch("clean", "--out", out).assert_succeeded()
    assert (
        len(read_catalog(Workspace(str(out), "exp")).ids) == 2 and cache_shards and all(map(Path.exists, cache_shards))
    )


def test_an_edit_that_exists_only_in_the_dataset_is_preserved(prepare_with_release, source, tmp_path):
    out = prepare_with_release(LAST_RELEASE, source, tmp_path / "out")
    (source / "JPEGImages/0005.jpg").unlink()
    (image,) = out.glob("dataset/images/*/0005.jpg")
    image.write_text("retouched")
    run_prepare(source, out).assert_refused("0005.jpg", "move these files")
    assert image.read_text() == "retouched" and not find_links(out)


@pytest.mark.parametrize("limit", ["free space", "quota"])
def test_an_out_without_space_to_migrate_still_evaluates_and_cleans(finished, monkeypatch, limit):
    source, out = finished
    (out / ".yolobatch/store.json").unlink()
    originals = {file.read_bytes(): file for file in source.glob("JPEGImages/*")}
    for file in (*out.glob(".yolobatch/images/*/*"), *out.glob("dataset/images/*/*")):
        original = originals[file.read_bytes()]
        file.unlink(), file.hardlink_to(original)

    def exceed_quota(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    with monkeypatch.context() as patch:
        patch.setattr(link_migration, "try_reflink", exceed_quota if limit == "quota" else lambda *_: False)
        if limit == "free space":
            patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        run_prepare(source, out).assert_refused("MB of free space", "yolobatch clean")
        assert len(find_links(out)) == 48 and not list(out.rglob("*.partial"))
        for command in (["runs"], ["evaluate", "--split", "train"], ["clean"]):
            yolobatch(*command, "--out", out).assert_succeeded()
    run_prepare(source, out).assert_succeeded()
    assert not find_links(out)
