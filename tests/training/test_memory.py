"""The memory usage of a training run across epochs."""

from pathlib import Path

import psutil
import pytest

from tests.classic import call_in_subprocess
from tests.harness import TINY, yolobatch
from yolobatch.demo import write_demo_dataset
from yolobatch.storage import Location
from yolobatch.training.trainer import Trainer


def measure_memory_per_epoch(*command):
    """Return the allocated and the resident MiB after each epoch. SLURM enforces its limit on the latter.

    Call in a subprocess, because it patches `Trainer`.
    """
    measurements, end_epoch = [], Trainer._end_epoch

    def measure_and_end_epoch(trainer, epoch, metrics, writer):
        writer.wait_for_save()
        heap = psutil.heap_info()
        psutil.heap_trim()  # the free memory that the allocator retains varies by 30 MB
        status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
        anonymous, shared = (int(status[name].split()[0]) / 2**10 for name in ("RssAnon", "RssShmem"))
        measurements.append([(heap.heap_used + heap.mmap_used) / 2**20 + shared, anonymous + shared])
        end_epoch(trainer, epoch, metrics, writer)

    Trainer._end_epoch, Trainer._validate_model = measure_and_end_epoch, lambda *_: {"map50": 0, "map50_95": 0}
    yolobatch(*command).assert_succeeded()
    return measurements


@pytest.mark.slow
def test_memory_usage_stays_constant_and_within_its_budget(tmp_path, monkeypatch):
    """With two tiny layers and small batches, images dominate the memory: 320 MB decoded, for a 32 MB cache."""
    write_demo_dataset(Location.from_url(tmp_path / "source"), count=1000)
    layers = "backbone: [[-1, 1, Conv, [8, 16, 16, 0]]]\nhead: [[[0], 1, Detect, [nc, anchors]]]"
    (tmp_path / "m.yaml").write_text(f"depth_multiple: 1\nwidth_multiple: 1\nanchors: [[80, 80]]\n{layers}")
    train = ["train", *TINY, "--data", tmp_path / "source", "--out", tmp_path / "o", "--cfg", tmp_path / "m.yaml"]
    train += ["--img-size", 384, "--batch-size", 4, "--recipe", "classic"]

    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")  # trimming does not reach the free ends of other threads' arenas
    measurements = call_in_subprocess(
        measure_memory_per_epoch, *train, "--name", "bare", "--cache", "none", "--epochs", 1
    )
    measurements += call_in_subprocess(
        measure_memory_per_epoch, *train, "--name", "cached", "--memory-mb", 128, "--epochs", 4
    )
    for uncached, *cached in zip(*measurements, strict=True):
        assert max(cached) - cached[0] < 8 and 16 < max(cached) - uncached < 32 + 8
