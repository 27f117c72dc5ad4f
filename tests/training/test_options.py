"""The effect of each option on the batches and the recipe."""

import math
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.training.steps import build_trainer_and_loader
from yolobatch.config.batch_size import describe_useful_gpus, resolve_batch_size
from yolobatch.config.hyperparameters import Hyperparameters
from yolobatch.config.options import Config, Resources, TrainOptions
from yolobatch.data.store.manifest import ImageRecord
from yolobatch.imaging.decoding import compute_scaled_size
from yolobatch.models.spec import load_builtin_spec
from yolobatch.training.data.cache import ImageCache
from yolobatch.training.data.loader import BatchLoader
from yolobatch.training.data.samples import ImageSamples
from yolobatch.training.distributed import RankContext
from yolobatch.training.recipe import compute_recipe

SPEC, IMAGE_SIZE = load_builtin_spec("yolov5n"), 128


def build_test_recipe(images=32, hyp=None, box_px=10, **options):
    return compute_recipe(
        Config(out="-", **options), Hyperparameters(**hyp or {}), images, np.full((9, 2), box_px), SPEC
    )


def load_batches(steps=4, hyp=None, budget=0, **options):
    """Return `steps` batches from 32 images, half wide and half tall, and the index of each decoded image."""
    box, decoded = np.array([[0, 20, 20, 60, 60, 0.0]]).tobytes(), []
    records = [ImageRecord("", "train", *((256, 128), (128, 256))[index % 2], "", box) for index in range(32)]

    def read_pixels(index):
        decoded.append(index)
        size = compute_scaled_size(records[index].width, records[index].height, IMAGE_SIZE)
        return np.random.default_rng(index).integers(0, 256, (*size[::-1], 3), np.uint8)

    options |= {"img_size": IMAGE_SIZE, "batch_size": 8}
    cache = ImageCache(
        SimpleNamespace(image_records=records, img_size=IMAGE_SIZE, read_pixels=read_pixels), np.zeros(budget, np.uint8)
    )
    loader = BatchLoader(
        ImageSamples(cache),
        build_test_recipe(32, hyp, **options),
        TrainOptions(**options),
        Resources(),
        RankContext(0, 1, torch.device("cpu")),
        32,
    )
    return list(islice(loader.iterate_batches(0, 1), steps)), decoded


def test_rect_and_multi_scale_set_the_shapes():
    def collect_shapes(**options):
        return {tuple(images.shape[2:]) for images, _ in load_batches(40, **options)[0]}

    assert collect_shapes() == {(128, 128)} and collect_shapes(rect=True) == {(64, 128), (128, 64)}
    assert collect_shapes(multi_scale=True) == {(side, side) for side in range(96, 193, 32)}
    assert max(len(targets) for _, targets in load_batches(rect=True)[0]) == 8  # no mosaic
    counts = [len(targets) for _, targets in load_batches(8, epochs=2, close_mosaic=1)[0]]
    assert max(counts[:4]) > 8 >= max(counts[4:])


@pytest.mark.parametrize(
    "key", "hsv_h hsv_s hsv_v degrees translate scale shear perspective flipud fliplr mosaic mixup".split()
)
def test_every_augmentation_hyperparameter_changes_the_images(key):
    value = {"degrees": 10, "shear": 10, "perspective": 0.001}.get(key, 0.25)
    baseline, changed = (torch.cat([images for images, _ in load_batches(hyp=hyp)[0]]) for hyp in ({}, {key: value}))
    assert (baseline - changed).abs().mean() > 0.002


def test_mosaic_decodes_each_image_once_per_epoch_or_once_in_total_with_a_cache():
    def count_decodes(epochs, budget):
        return np.bincount(load_batches(4 * epochs, budget=budget, epochs=epochs)[1])

    assert (count_decodes(5, 0) - count_decodes(3, 0) == 2).all()
    assert (count_decodes(5, 1 << 30) == 1).all()


def test_the_classic_recipe_has_the_upstream_hyperparameters():
    upstream = build_test_recipe(1600, recipe="classic", epochs=50)
    assert (upstream.gradient_accumulation_steps, upstream.warmup_steps, upstream.mosaic_steps) == (4, 300, 5000)
    assert upstream.compute_schedule(0) == (0, 0.1, 0.8) and upstream.compute_schedule(2500)[0] == pytest.approx(
        0.00505
    )
    assert upstream.compute_ema_decay(2000) == pytest.approx(0.9999 * (1 - 1 / math.e)) and not upstream.transfer_head
    assert (
        build_test_recipe(optimizer="adam").hyp.lr0 == 0.001
        and build_test_recipe(hyp={"lr0": 0.003}, optimizer="adam").hyp.lr0 == 0.003
    )


def test_the_default_recipe_converges_to_upstream_for_long_runs():
    small, large, upstream = (
        build_test_recipe(200, epochs=20),
        build_test_recipe(118_000, epochs=300),
        build_test_recipe(118_000, epochs=300, recipe="classic"),
    )
    assert (small.gradient_accumulation_steps, small.warmup_steps) == (1, 20)
    assert small.compute_ema_decay(300) == pytest.approx(0.9, abs=1e-3) and large.compute_ema_decay(
        20_000
    ) == upstream.compute_ema_decay(20_000)
    assert (large.gradient_accumulation_steps, large.warmup_steps) == (
        upstream.gradient_accumulation_steps,
        upstream.warmup_steps,
    )


def test_progressive_resizing_applies_only_when_the_boxes_are_large():
    def compute_image_sizes(box_px, **options):
        return [build_test_recipe(1600, box_px=box_px, epochs=8, **options).get_image_size(epoch) for epoch in range(8)]

    assert compute_image_sizes(100) == [384] * 4 + [512] * 2 + [640] * 2 and compute_image_sizes(20)[0] == 512
    assert compute_image_sizes(15) == compute_image_sizes(100, recipe="classic") == [640] * 8
    # Too few optimizer steps would remain to adapt to the full size.
    assert build_test_recipe(160, box_px=100, epochs=20).get_image_size(0) == 640


@pytest.mark.parametrize(
    ("images", "gpus", "expected"),
    [(200, 1, 16), (10**6, 1, 16), (200, 4, 16), (800, 4, 32), (5000, 4, 64), (5000, 32, 240)],
)
def test_the_default_batch_size_grows_with_the_gpu_count_while_enough_optimizer_steps_remain(images, gpus, expected):
    default_recipe = build_test_recipe(images, **resolve_batch_size(TrainOptions(), None, images, gpus))
    explicit_recipe = build_test_recipe(images, batch_size=3 * gpus)
    assert default_recipe.global_batch_size == expected
    rank_indices = np.stack([default_recipe.get_rank_indices(rank, gpus) for rank in range(gpus)])
    assert rank_indices.shape == (gpus, 16) and set(rank_indices.flat) == set(range(expected))
    assert default_recipe.compute_image_weight(gpus) * rank_indices.size == expected
    assert np.concatenate([explicit_recipe.get_rank_indices(rank, gpus) for rank in range(gpus)]).tolist() == list(
        range(3 * gpus)
    )


def test_a_batch_for_two_gpus_runs_on_one_as_two_micro_batches():
    rank = RankContext(0, 1, torch.device("cpu"))
    (full_batch_trainer, loader), (half_batch_trainer, _) = (
        build_trainer_and_loader("yolov5n", rank, batch_size=None, chosen_batch_size=size) for size in (32, 16)
    )
    images, targets = next(loader.iterate_batches(0, 1))
    first, second = targets[targets[:, 0] < 16], targets[targets[:, 0] >= 16] - torch.tensor([16, 0, 0, 0, 0, 0])
    expected = half_batch_trainer.forward_backward_step(images[:16], first) + half_batch_trainer.forward_backward_step(
        images[16:], second
    )
    torch.testing.assert_close(full_batch_trainer.forward_backward_step(images, targets), expected)
    torch.testing.assert_close(
        full_batch_trainer.optimizer.flat_buffer, half_batch_trainer.optimizer.flat_buffer, atol=1e-4, rtol=1e-3
    )


def test_the_useful_number_of_gpus_is_that_which_the_default_batch_fills():
    assert "--gpus 1 would be as fast as --gpus 4" in describe_useful_gpus(TrainOptions(), 639, 4)
    assert "--gpus 3 would be as fast as --gpus 4" in describe_useful_gpus(TrainOptions(), 1279, 4)
    assert "each GPU needs 320 training images" in describe_useful_gpus(TrainOptions(), None, 4)
    assert describe_useful_gpus(TrainOptions(), 1280, 4) is None
    assert describe_useful_gpus(TrainOptions(batch_size=64), 100, 4) is None
