"""Multi-rank runs in which a rank or the parent process fails."""

import atexit
import functools
import os
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from tests.harness import ROOT
from tests.servers import has_ended, wait_until
from tests.timeouts import fail_after
from tests.training.steps import build_trainer_and_loader, train_steps
from yolobatch.config.options import JobContext, Resources
from yolobatch.data.store.manifest import ImageRecord
from yolobatch.errors import UserError
from yolobatch.runtime.console import capture_messages, log
from yolobatch.training.data.cache import ImageCache, SharedMemory
from yolobatch.training.distributed import PeerLostError, _translate_peer_errors, find_route_interface
from yolobatch.training.launch import run_on_ranks

pytestmark = pytest.mark.slow
LONG_FAILURE_REASON = "The first words. " + "Many more. " * 100 + "The last words."


def run(rank_function, directory):
    log.setLevel("INFO")
    with capture_messages() as lines:
        run_on_ranks(rank_function, [torch.device("cpu")] * 2, Resources(), JobContext(), directory)
    return lines


def block_forever():
    threading.Event().wait()


def fail_with_blocking_teardown(failure_mode, directory, rank, _stop):
    torch.distributed.destroy_process_group = block_forever
    atexit.register(block_forever)
    (directory / f"{os.getpid()}.pid").touch()
    rank.all_reduce_any(False)
    if rank.rank == 1 and failure_mode == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if rank.rank == 1:
        raise RuntimeError(LONG_FAILURE_REASON)
    block_forever() if failure_mode == "kill" else rank.all_reduce_any(False)  # NCCL would not notice a dead peer


@pytest.mark.parametrize(
    ("fault", "kind", "cause"),
    [("kill", UserError, "Rank 1, on cpu, was killed by SIGKILL"), ("raise", RuntimeError, LONG_FAILURE_REASON)],
    ids=["killed", "raising"],
)
def test_a_failed_rank_stops_all_ranks_and_reports_its_error_when_teardown_blocks(tmp_path, fault, kind, cause):
    with fail_after(240), pytest.raises(kind) as failure:
        run(functools.partial(fail_with_blocking_teardown, fault, tmp_path), tmp_path)
    assert cause in str(failure.value)
    pid_files = list(tmp_path.glob("*.pid"))
    assert len(pid_files) == 2 and not any(psutil.pid_exists(int(file.stem)) for file in pid_files)


def idle(rank, _stop):
    log.info(os.getpid())
    block_forever()


def test_no_rank_outlives_a_killed_command(tmp_path):
    script = "import pathlib, yolobatch.runtime.console as c, tests.training.test_launch as t; c.configure_logging()"
    script += f"; t.run(t.idle, pathlib.Path({str(tmp_path)!r}))"
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE, text=True) as command:
        ranks = [psutil.Process(int(command.stdout.readline())) for _ in range(2)]
        command.kill()
    wait_until(lambda: all(map(has_ended, ranks)))


def share_images_and_statistics(memory, rank, _stop):
    decoded = []

    def read_pixels(index):
        decoded.append(index)
        return np.full((8, 8, 3), index, np.uint8)

    split = SimpleNamespace(
        image_records=[ImageRecord("", "train", 8, 8, "", b"")] * 6, img_size=8, read_pixels=read_pixels
    )
    cache = ImageCache(split, memory.map_array())
    for index in range(rank.rank, 6, 2):
        cache.read_pixels(index)
    rank.all_reduce_any(False)
    assert [cache.read_pixels(index).max() for index in range(6)] == list(range(6))
    log.info(f"{rank.rank} decoded {decoded}")

    trainer, batches = build_trainer_and_loader("yolov5n", rank)
    trainer.forward_backward_step(*next(stream := batches.iterate_batches(0, 1)))
    running_means = rank.all_gather(trainer.detector.model[0].bn.running_mean.numpy().copy())
    trainer.optimizer_step(0)
    assert not np.allclose(*running_means)
    np.testing.assert_allclose(trainer.detector.model[0].bn.running_mean, np.mean(running_means, 0), rtol=1e-5)
    train_steps(trainer, stream, range(1, 3))
    np.testing.assert_equal(*rank.all_gather(trainer.state_dict()[0]))


def test_ranks_share_one_image_cache_and_their_normalisation_statistics(tmp_path):
    with SharedMemory(5 * 200) as memory:  # capacity for five of the six images
        lines = run(functools.partial(share_images_and_statistics, memory), tmp_path)
    assert sorted(lines) == ["0 decoded [0, 2, 4, 5]", "1 decoded [1, 3, 5, 5]"]


def test_only_a_lost_peer_is_reported_as_one():
    with pytest.raises(PeerLostError, match="The last words"), _translate_peer_errors():
        raise RuntimeError(f"Connection closed by peer. {LONG_FAILURE_REASON}")
    with pytest.raises(RuntimeError, match="illegal memory access"), _translate_peer_errors():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")


def test_gloo_uses_the_interface_that_routes_to_the_main_node():
    assert find_route_interface("127.0.1.1") == "lo"
    if os.geteuid() == 0:  # in a separate network namespace
        links = "ip link add near type veth peer name far; ip link set near up; ip link set far up"
        addresses = "ip address add 192.0.2.1/25 dev near; ip address add 192.0.2.129/25 dev far"
        script = (
            "from yolobatch.training.distributed import *; "
            "print(*map(find_route_interface, ['192.0.2.9', '192.0.2.200']))"
        )
        command = ["unshare", "--net", "sh", "-ec", f'{links}; {addresses}; "$0" -c "$1"', sys.executable, script]
        assert subprocess.check_output(command, text=True).split() == ["near", "far"]
