"""Storage that fails. Each fault must cost nothing but time."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.harness import COMMAND, TINY, hash_files, require_dependency, yolobatch
from tests.servers import build_s3_environment, create_minio_server
from yolobatch.storage import Location
from yolobatch.training.trainer import Trainer

pytestmark = pytest.mark.slow

# The command line, with a line of output for each failed attempt at a request.
LOG_ATTEMPTS = """
import os, tenacity, yolobatch.cli
get_delay = tenacity.wait_random_exponential.__call__

def log_attempt(self, retry_state):
    os.write(1, b"Failed attempt %d\\n" % retry_state.attempt_number)
    return get_delay(self, retry_state)

tenacity.wait_random_exponential.__call__ = log_attempt
yolobatch.cli.main()
"""


@pytest.fixture
def expected(finished):
    return hash_files(finished[1] / "runs/exp/weights")


def test_the_s3_server_restarts_during_conversion_and_training(shapes, expected, tmp_path):
    with create_minio_server(tmp_path) as server:
        command = [sys.executable, "-c", LOG_ATTEMPTS, "train", "--data", shapes, "--out", "s3://bucket/out", *TINY]
        environment = os.environ | build_s3_environment(server) | {"AWS_MAX_ATTEMPTS": "1"}  # the client's own retries
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as run:
            for moment in ("Found 24", "Training on"):
                assert any(line.startswith(moment) for line in run.stdout)
                server.stop()
                # The minimum number of attempts is spent by then, so only the tolerance of an outage retries.
                assert any("Failed attempt 3" in line for line in run.stdout)
                server.start()
            run.communicate()
        assert run.returncode == 0
        keys = {"endpoint_url": f"http://{server.address}", "key": environment["AWS_ACCESS_KEY_ID"]}
        s3 = pytest.importorskip("s3fs").S3FileSystem(**keys, secret=environment["AWS_SECRET_ACCESS_KEY"])
        s3.get("bucket/out/runs/exp/weights", str(tmp_path / "weights"), recursive=True)
    assert hash_files(tmp_path / "weights") == expected


def test_a_full_disk(shapes, expected, tmp_path):
    require_dependency(os.geteuid() == 0, "mounting a small disk needs root")
    (disk := tmp_path / "disk").mkdir()
    # 40 MB hold the first epoch's weights and checkpoint, and not the second's.
    script = """
        mount -t tmpfs -o size=45m none "$0"
        if "$@"; then exit 1; fi
        find "$0" -name '*.partial'
        mount -o remount,size=200m "$0"
        "$@"
        cp -r "$0/runs/exp/weights" "$0/.."
    """
    command = [
        "unshare",
        "--mount",
        "sh",
        "-ec",
        script,
        disk,
        *COMMAND,
        "train",
        "--data",
        shapes,
        "--out",
        disk,
        *TINY,
    ]
    printed = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    assert f"No space left on device: '{disk}/runs/exp/" in printed and "resuming at step 3" in printed
    assert "Traceback" not in printed and ".partial" not in printed
    assert hash_files(tmp_path / "weights") == expected


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-99] + b"x" + data[-98:]])
def test_a_damaged_checkpoint_and_pack(finished, expected, damage):
    source, out = finished
    train, state = ["train", "--data", source, "--out", out, *TINY], out / "runs/exp/.yolobatch"
    shutil.rmtree(state / "train"), (out / "runs/exp/weights/last.safetensors").unlink()
    packs = hash_files(out / ".yolobatch/pack")
    for file in (state / "checkpoint-0", min(out.glob(".yolobatch/pack/64/*.pack"))):
        file.write_bytes(damage(file.read_bytes()))
    printed = yolobatch(*train).assert_succeeded()
    assert "checkpoint-0 is damaged" in printed and "resuming at step 3" in printed and "packing it again" in printed
    assert hash_files(out / "runs/exp/weights") == expected and hash_files(out / ".yolobatch/pack") == packs

    shutil.rmtree(state / "train")
    for file in state.glob("checkpoint-*"):
        file.write_bytes(b"")
    yolobatch(*train).assert_refused("Both checkpoints are damaged", "last.safetensors")
    assert hash_files(out / "runs/exp/weights") == expected


def test_a_pack_damaged_on_its_way_is_fetched_again(shapes, expected, s3, tmp_path, monkeypatch):
    fetch, spoiled = Location.fetch_local_file, []

    def spoil_once(self, scratch):
        path = fetch(self, scratch)
        if self.name.endswith(".pack") and not spoiled:
            spoiled.append(path.write_bytes(b"x" * 100 + path.read_bytes()[100:]))
        return path

    monkeypatch.setattr(Location, "fetch_local_file", spoil_once)
    printed = yolobatch("train", "--data", shapes, "--bucket", f"{s3}/spoiled", *TINY).assert_succeeded()
    assert spoiled and "packing it again" not in printed
    (tmp_path / "last.safetensors").write_bytes(
        Location.from_url(f"{s3}/spoiled/runs/exp/weights/last.safetensors").read()
    )
    assert hash_files(tmp_path).items() <= expected.items()


def test_running_out_of_memory_gives_advice_and_keeps_the_checkpoint(shapes, expected, tmp_path, monkeypatch):
    import torch

    original_step = Trainer.forward_backward_step

    def step_or_fail(self, *batch):
        if self.optimizer_step_count > 2:
            raise torch.OutOfMemoryError
        return original_step(self, *batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "forward_backward_step", step_or_fail)
        yolobatch("train", "--data", shapes, "--out", tmp_path, *TINY).assert_refused("out of memory", "--batch-size")
    assert "train     failed: cpu ran out of memory" in yolobatch("status", "--out", tmp_path).assert_succeeded()
    assert "resuming at step 3" in yolobatch("train", "--data", shapes, "--out", tmp_path, *TINY).assert_succeeded()
    assert hash_files(tmp_path / "runs/exp/weights") == expected
