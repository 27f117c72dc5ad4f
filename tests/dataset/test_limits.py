"""Input that exceeds a documented limit, passed to a process with too little memory to load it."""

import http.server
import os
import resource
import tarfile

import pytest

from tests.cluster.site import run_process
from tests.dataset.prepared import PreparedDataset
from tests.formats import BOXES, format_voc_xml, make_dataset_files, write_files
from tests.harness import COMMAND, serve_directory

MEMORY_LIMIT, CPU_SECONDS = 500 << 20, 20


def run_with_limits(*arguments):
    def set_resource_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))

    return run_process(
        *COMMAND, *arguments, "--cores", 1, preexec_fn=set_resource_limits, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )


def prepare_with_limits(source, out):
    return run_with_limits("prepare", "--data", source, "--out", out, "--max-bad-fraction", 0.5)


def extend_file(file, size=64 << 30):
    os.truncate(file, size)  # sparse


def test_an_oversized_image_or_annotation_is_excluded(tmp_path):
    source = write_files(
        tmp_path / "source", make_dataset_files() | {"Annotations/p0.xml": format_voc_xml(BOXES * 10_001)}
    )
    extend_file(source / "Annotations/p1.xml")
    extend_file(source / "images/p2.jpg")
    prepare_with_limits(source, tmp_path / "out").assert_succeeded()
    result = PreparedDataset(tmp_path / "out/dataset")
    assert result.kinds == {"over a limit": 3} and len(result.images) == 7


@pytest.mark.parametrize(
    ("kind", "file", "size"),
    [
        ("coco", "annotations/instances.json", 3 << 30),
        ("cvat", "annotations.xml", 3 << 30),
        ("yolo", "data.yaml", 1 << 30),
    ],
)
def test_an_oversized_dataset_level_file_is_rejected(tmp_path, kind, file, size):
    extend_file(write_files(tmp_path / "source", make_dataset_files(kind)) / file, size)
    prepare_with_limits(tmp_path / "source", tmp_path / "out").assert_refused(file, "limit")


@pytest.mark.parametrize("option", ["--config", "--cluster", "--hyp", "--cfg", "--anchors", "--weights"])
def test_an_oversized_file_passed_as_an_option_is_rejected(tmp_path, shapes, option):
    extend_file(write_files(tmp_path, {"large": ""}) / "large", (3 if option == "--weights" else 1) << 30)
    run_with_limits("train", "--data", shapes, "--out", tmp_path / "out", option, tmp_path / "large").assert_refused(
        "large", "limit"
    )


def test_an_oversized_config_without_content_length_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(http.server.BaseHTTPRequestHandler, "send_header", lambda *_: None)
    with serve_directory(write_files(tmp_path, {"large.yaml": "#" * (5 << 20)})) as (url, _):
        run_with_limits("prepare", "--config", f"{url}/large.yaml").assert_refused("large.yaml", "limit")


def test_an_archive_over_the_unpacked_size_limit_is_rejected(tmp_path):
    member = tarfile.TarInfo("images/a.jpg")
    member.size = (1 << 30) + 1
    (tmp_path / "set.tar").write_bytes(member.tobuf() + bytes(1024))
    prepare_with_limits(tmp_path / "set.tar", tmp_path / "out").assert_refused("set.tar", "limit", "images/a.jpg")
