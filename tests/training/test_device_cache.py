"""The device cache of training images, tested with the CPU as the device."""

import itertools

import pytest
import torch

from tests.training.steps import build_trainer_and_loader
from yolobatch.training.data import device_cache
from yolobatch.training.data.device_cache import DeviceImageCache, create_device_cache
from yolobatch.training.distributed import RankContext

CPU = torch.device("cpu")


def test_cached_batches_equal_uploaded_ones_and_no_image_is_read_again(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    cached, uploaded = (
        build_trainer_and_loader("yolov5n", RankContext(0, 1, CPU), optimizer="sgd")[1] for _ in range(2)
    )
    monkeypatch.setattr(
        cached, "_start_device_cache", lambda _: setattr(cached, "_device_cache", DeviceImageCache(24, 64, CPU))
    )
    streams = zip(cached.iterate_batches(0, 2), uploaded.iterate_batches(0, 2), strict=True)
    for actual, expected in itertools.islice(streams, 20):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    monkeypatch.setattr(cached._samples, "read_pixels", None)
    for actual, expected in itertools.islice(streams, 8):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("image_count", "step_bytes", "growth", "fits"),
    [(10, 100, 1, True), (20, 100, 1, False), (10, 100, 3, False), (10, 300, 1, False)],
)
def test_the_cache_leaves_memory_for_larger_steps(monkeypatch, image_count, step_bytes, growth, fits):
    """An image takes 48 of the 1,000 bytes that are free or reserved."""
    monkeypatch.setattr(device_cache.torch.cuda, "mem_get_info", lambda _: (600, 2000))
    monkeypatch.setattr(device_cache.torch.cuda, "memory_reserved", lambda _: 400)
    monkeypatch.setattr(device_cache.torch.cuda, "max_memory_allocated", lambda _: step_bytes)
    assert (create_device_cache(image_count, 4, CPU, growth) is not None) == fits
