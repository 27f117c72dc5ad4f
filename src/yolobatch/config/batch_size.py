"""The default batch size, for a run without `--batch-size`."""

import math
from collections.abc import Mapping
from typing import Any

from yolobatch.config.options import TrainOptions

IMAGES_PER_GPU = 16
_MIN_OPTIMIZER_STEPS = 2000


def compute_default_batch_size(train_images: int, epochs: int, ranks: int) -> int:
    """Return a total of 16 images per GPU, counting only as many GPUs as leave the run enough optimizer steps."""
    return IMAGES_PER_GPU * max(1, min(ranks, train_images * epochs // (_MIN_OPTIMIZER_STEPS * IMAGES_PER_GPU)))


def describe_useful_gpus(options: TrainOptions, train_images: int | None, ranks: int) -> str | None:
    """Return a message if some of the `ranks` GPUs cannot shorten the run. `train_images` is None until it is known."""
    if options.batch_size or ranks == 1:
        return None
    images_per_gpu = math.ceil(_MIN_OPTIMIZER_STEPS * IMAGES_PER_GPU / options.epochs)
    rule = f"At {options.epochs} epochs, each GPU needs {images_per_gpu} training images or tiles, or a --batch-size."
    if train_images is None:
        return f"{ranks} GPUs shorten a run only if its dataset is large enough. {rule}"
    useful_count = compute_default_batch_size(train_images, options.epochs, ranks) // IMAGES_PER_GPU
    if useful_count == ranks:
        return None
    return f"With {train_images} training samples, --gpus {useful_count} would be as fast as --gpus {ranks}. {rule}"


def resolve_batch_size(
    options: TrainOptions, stored: Mapping[str, Any] | None, train_images: int, ranks: int
) -> dict[str, int]:
    """Return the `chosen_batch_size` option, or nothing if `options.batch_size` is set.

    `stored` holds the serialized options of a run that has started. Such a run keeps its batch size.
    """
    if options.batch_size:
        return {}
    previous_size = (stored or {}).get("chosen_batch_size") or options.chosen_batch_size
    return {"chosen_batch_size": previous_size or compute_default_batch_size(train_images, options.epochs, ranks)}
