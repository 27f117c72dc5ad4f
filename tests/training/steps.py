"""Training steps on generated images, without a dataset on disk."""

from types import SimpleNamespace

import numpy as np
import torch

from yolobatch.config.hyperparameters import Hyperparameters
from yolobatch.config.options import Config
from yolobatch.data.store.manifest import ImageRecord
from yolobatch.models.detector import Detector
from yolobatch.models.spec import load_builtin_spec
from yolobatch.training.data.cache import ImageCache
from yolobatch.training.data.loader import BatchLoader
from yolobatch.training.data.samples import ImageSamples
from yolobatch.training.defaults import compute_default_hyp
from yolobatch.training.kernel_selection import KernelSelection
from yolobatch.training.recipe import compute_recipe
from yolobatch.training.trainer import Trainer

NO_KERNELS = KernelSelection()


def build_trainer_and_loader(model, rank, hyp=None, images=24, boxes=3, kernels=NO_KERNELS, **options):
    config = Config(**{"out": "-", "img_size": 64, "batch_size": 4, "precision": "fp32", "weights": ""} | options)
    side, rng, records = config.img_size, np.random.default_rng(0), []
    for _ in range(images):
        count = rng.integers(1, 2 * boxes)
        top_left = rng.uniform(0, side / 2, (count, 2))
        rows = np.column_stack([rng.integers(3, size=count), top_left, top_left + rng.uniform(8, side / 2, (count, 2))])
        records.append(ImageRecord("", "train", side, side, "", np.pad(rows, ((0, 0), (0, 1))).tobytes()))

    def read_pixels(index):
        return np.random.default_rng(index).integers(0, 256, (side, side, 3), np.uint8)

    split = SimpleNamespace(image_records=records, img_size=side, read_pixels=read_pixels)
    cache, spec = ImageCache(split, np.zeros(images * (3 * side**2 + 1), np.uint8)), load_builtin_spec(model)
    spec = spec.replace_head(3, spec.anchors_px)
    if config.optimizer == "auto":
        config = config.model_copy(update={"chosen_hyp": compute_default_hyp(config, hyp or {}, images, spec)})
    recipe = compute_recipe(config, Hyperparameters(**hyp or {}), images, np.ones((1, 2)), spec)
    torch.manual_seed(0)
    trainer = Trainer(Detector(spec, list("abc")), recipe, config, config, rank, kernels)
    return trainer, BatchLoader(ImageSamples(cache), recipe, config, config, rank, 32)


def train_steps(trainer, stream, steps):
    """Run `steps`, and return each step's loss components."""
    losses = []
    for step in steps:
        losses.append(trainer.forward_backward_step(*next(stream)).clone())
        trainer.optimizer_step(step)
    return torch.stack(losses)
