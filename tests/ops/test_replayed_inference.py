"""The fixed-shape inference path of GPUs, through the stand-in for CUDA graphs."""

import numpy as np
import pytest
import torch

from tests.training import stand_in
from yolobatch.inference.backends import replay
from yolobatch.inference.backends.replay import select_top_candidates, to_candidates
from yolobatch.inference.backends.torch_backend import TorchBackend, rank_candidates
from yolobatch.inference.thresholds import Thresholds
from yolobatch.models.detector import Detector
from yolobatch.models.spec import load_builtin_spec
from yolobatch.ops.cuda_graphs import EAGER_CALLS

CPU = torch.device("cpu")


def build_detector(model, seed):
    torch.manual_seed(seed)
    spec = load_builtin_spec(model)
    detector = Detector(spec.replace_head(3, spec.anchors_px), list("abc"))
    for _ in range(3):  # so that the running statistics differ between seeds
        detector(torch.rand(2, 3, 64, 64))
    return detector.eval()


def assert_same_candidates(actual, expected):
    """In any order, since rounding can swap the near-equal scores of an untrained model."""
    assert len(actual) == len(expected) and all(len(of_image.scores) for of_image in expected)
    for actual_image, expected_image in zip(actual, expected, strict=True):
        for actual_field, expected_field in zip(actual_image, expected_image, strict=True):
            np.testing.assert_allclose(np.sort(actual_field, 0), np.sort(expected_field, 0), atol=1e-4)


def test_top_candidates_are_the_first_ranked_ones_even_among_ties(monkeypatch):
    monkeypatch.setattr(replay, "DEVICE_CANDIDATES", 50)
    decoded = torch.randint(1, 9, (3, 200, 5 + 4), generator=torch.Generator().manual_seed(0)) / 8
    ranked = rank_candidates(decoded.flatten(0, 1), torch.arange(3).repeat_interleave(200), 3, Thresholds())
    for table, expected in zip(select_top_candidates(decoded).numpy(), ranked, strict=True):
        np.testing.assert_equal(tuple(to_candidates(table)), tuple(expected.take(slice(50))))


@pytest.mark.parametrize("model", ["yolov5n", "yolov5nu"])
def test_a_replayed_batch_follows_new_weights_and_is_copied_back_once(monkeypatch, model):
    stand_in.install_cuda_mocks(monkeypatch)
    images, thresholds = np.random.default_rng(0).integers(256, size=(4, 64, 96, 3), dtype=np.uint8), Thresholds(1e-6)
    backend = TorchBackend(build_detector(model, 0), CPU, torch.float32)
    backend.enable_graphs()
    for _ in range(EAGER_CALLS + 1):
        backend.compute_candidates(images[::-1].copy(), thresholds)
    backend.load_weights(updated := build_detector(model, 1))
    expected = TorchBackend(updated, CPU, torch.float32).compute_candidates(images, thresholds)

    copies, copy_to_host = [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: copies.append(tensor.shape) or copy_to_host(tensor))
    with stand_in.OperationRecorder() as watch:
        actual = backend.compute_candidates(images[:3], thresholds)
    assert len(copies) == 1 and not watch.reads and len(watch.launched) < 8, watch.launched
    assert_same_candidates(actual, expected[:3])


def test_an_image_with_more_candidates_than_a_graph_holds_loses_none(monkeypatch):
    stand_in.install_cuda_mocks(monkeypatch)
    monkeypatch.setattr(replay, "DEVICE_CANDIDATES", 20)
    images, detector = np.zeros((1, 64, 64, 3), np.uint8), build_detector("yolov5n", 0)
    backend = TorchBackend(detector, CPU, torch.float32)
    expected = backend.compute_candidates(images, Thresholds(1e-6))
    backend.enable_graphs()
    actual = backend.compute_candidates(images, Thresholds(1e-6))
    assert len(expected[0].scores) > 20
    assert_same_candidates(actual, expected)
