"""The hyperparameters of the default recipe, derived from the dataset and the run length."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from yolobatch.config.batch_size import IMAGES_PER_GPU, resolve_batch_size
from yolobatch.config.hyperparameters import Hyperparameters
from yolobatch.config.options import TrainOptions
from yolobatch.data.store.catalog import Dataset
from yolobatch.data.store.tiling import Tiling, count_samples_per_epoch
from yolobatch.models.spec import ModelSpec
from yolobatch.models.weights.inputs import load_user_hyperparameters
from yolobatch.training.data.flip_detection import is_flip_sensitive
from yolobatch.training.recipe import choose_accumulation_steps

_UPSTREAM_HYP = Hyperparameters()
_SHORT_RUN_STEPS = 200  # in a longer run, Muon's learning rate scales with 1 / sqrt(optimizer steps)
# Over these ranges, each hyperparameter is interpolated from its short-run value to its long-run value.
_EPOCH_RANGE, _OPTIMIZER_STEP_RANGE = (15, 60), (1000, 10_000)
_AUGMENTATION_RANGES = {"scale": (0.25, 0.5), "hsv_s": (0.3, 0.7), "hsv_v": (0.2, 0.4), "mosaic": (0.5, 1)}
# A short run has a lower momentum, and a higher learning rate that preserves the effective step size.
_OPTIMIZER_RANGES = {"lr0": (0.03, 0.01), "momentum": (0.8, 0.937)}


def resolve_auto_options(
    options: TrainOptions,
    stored: Mapping[str, Any] | None,
    dataset: Dataset,
    read_spec: Callable[[], ModelSpec],
    tiling: Tiling | None,
    world_size: int,
) -> dict[str, Any]:
    """Return values for the options that are left automatic. A started run keeps those in its `stored` options."""
    sample_count = count_samples_per_epoch(dataset.read_audit()["images"]["train"], options.img_size, tiling)
    resolved = resolve_batch_size(options, stored, sample_count, world_size)
    if stored is not None:
        return resolved | {"chosen_hyp": stored.get("chosen_hyp", {})}
    hyp = _choose_hyperparameters(options.model_copy(update=resolved), dataset, read_spec(), sample_count)
    return resolved | {"chosen_hyp": hyp}


def _choose_hyperparameters(
    options: TrainOptions, dataset: Dataset, spec: ModelSpec, sample_count: int
) -> dict[str, float]:
    """Return the hyperparameters that --hyp does not set.

    They are tuned for Muon, so the result is empty with --recipe classic or an explicit --optimizer.
    """
    if options.recipe == "classic" or options.optimizer != "auto":
        return {}
    user_hyp = load_user_hyperparameters(options, dataset.workspace).model_dump(exclude_unset=True)
    records = dataset.load_manifest(options.single_cls).select_split("train")
    values = compute_default_hyp(options, user_hyp, sample_count, spec)
    if "fliplr" not in user_hyp and is_flip_sensitive(dataset, records):
        values["fliplr"] = 0.0
    return values


def compute_default_hyp(
    options: TrainOptions, user_hyp: dict[str, float], sample_count: int, spec: ModelSpec
) -> dict[str, float]:
    """Return the defaults for a run with `sample_count` samples per epoch, without the keys in `user_hyp`."""
    batch_size = options.batch_size or options.chosen_batch_size or IMAGES_PER_GPU
    steps = math.ceil(sample_count / batch_size) * options.epochs
    optimizer_steps, from_scratch = steps / choose_accumulation_steps(steps, batch_size), options.weights == ""
    epoch_fraction = float(np.interp(math.log(options.epochs), np.log(_EPOCH_RANGE), [0, 1]))
    length_fraction = max(
        epoch_fraction, float(np.interp(math.log(optimizer_steps), np.log(_OPTIMIZER_STEP_RANGE), [0, 1]))
    )

    # Augmentation strength depends on the epoch count alone, because memorizing an image requires repetition.
    values = _interpolate_ranges(_AUGMENTATION_RANGES, epoch_fraction)
    values["muon_lr"] = (0.03 if from_scratch else 0.009) * min(1, math.sqrt(_SHORT_RUN_STEPS / optimizer_steps))
    # A lower user-specified lr0 is meant to apply to all parameters, including Muon's.
    values["muon_lr"] *= min(1, user_hyp.get("lr0", _UPSTREAM_HYP.lr0) / _UPSTREAM_HYP.lr0)
    # With a single class, additional epochs only degrade the pretrained features.
    if spec.nc == 1 and not from_scratch:
        values["muon_lr"] *= 1 - 0.6 * epoch_fraction
    values["frozen_share"] = 0 if from_scratch or options.freeze else 1 - length_fraction
    values |= {"class_balance": 0.5, "close_mosaic_share": 0.15}
    if not user_hyp.keys() & _OPTIMIZER_RANGES.keys():
        values |= _interpolate_ranges(_OPTIMIZER_RANGES, length_fraction)
    values |= _interpolate_ranges(spec.task.loss_weight_ranges, length_fraction)
    return {name: float(f"{value:.3g}") for name, value in values.items() if name not in user_hyp}


def _interpolate_ranges(ranges: Mapping[str, tuple[float, float]], fraction: float) -> dict[str, float]:
    return {name: short + fraction * (long - short) for name, (short, long) in ranges.items()}
