import os
import shutil

import pytest
import submitit  # noqa: F401  its import closes all logging handlers, and a later one would close what pytest captures

pytest.register_assert_rewrite("tests.harness", "tests.dataset.prepared")

from tests.harness import TINY, yolobatch
from tests.servers import build_s3_environment, create_minio_server
from yolobatch.demo import write_demo_dataset
from yolobatch.storage import Location

os.environ.update(
    YOLO_OFFLINE="1",
    ORT_DISABLE_TELEMETRY="1",
    OPENVINO_TELEMETRY_OPTOUT="1",
    AWS_EC2_METADATA_DISABLED="true",
    YOLOBATCH_WEIGHTS_URL="file:///no-downloads-in-tests",
    GLOO_SOCKET_IFNAME="lo",
)


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A VOC dataset of 24 small pictures. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("shapes")
    write_demo_dataset(Location.from_url(folder), count=24)
    return folder


@pytest.fixture(scope="session")
def _finished(tmp_path_factory, shapes):
    folder = tmp_path_factory.mktemp("finished")
    shutil.copytree(shapes, folder / "source")
    yolobatch("run", "--data", folder / "source", "--out", folder / "out", *TINY).assert_succeeded()
    shutil.copytree(folder, kept := tmp_path_factory.mktemp("kept") / "copy")
    return folder, kept


@pytest.fixture
def finished(_finished):
    """The source and OUT of a finished run of the TINY options, as fresh for every test."""
    folder, kept = _finished
    shutil.rmtree(folder)
    shutil.copytree(kept, folder)
    return folder / "source", folder / "out"


@pytest.fixture
def up_to_date(finished):
    """`finished` is a copy, and the annotations of a copy are read once more, in case they were corrected."""
    source, out = finished
    assert "still dataset v1" in yolobatch("run", "--data", source, "--out", out, *TINY).assert_succeeded()
    return finished


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """A real S3 server on loopback, with the environment set up to reach it. Yields a bucket's URL."""
    with create_minio_server(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in build_s3_environment(server).items():
            patch.setenv(name, value)
        yield "s3://bucket"
