"""The resolved hyperparameters of a run, and their schedules."""

import math
from dataclasses import dataclass

import numpy as np

from yolobatch.config.batch_size import IMAGES_PER_GPU
from yolobatch.config.hyperparameters import Hyperparameters
from yolobatch.config.options import TrainOptions
from yolobatch.data.store.manifest import Manifest
from yolobatch.data.store.tiling import Tiling, compute_training_box_sizes, count_samples_per_epoch
from yolobatch.errors import UserError
from yolobatch.models.spec import ModelSpec
from yolobatch.models.weights.inputs import load_user_hyperparameters
from yolobatch.workspace.layout import Workspace

FROZEN_LAYER_COUNT = 4  # these layers extract edges and textures, and take a quarter of a step's time
_TARGET_OPTIMIZER_STEPS = 20_000
_SMALL_BOX_PX, _MIN_SCALE = 16, 0.6
_FULL_SIZE_OPTIMIZER_STEPS = 200  # the steps that a model needs to adapt to a change of image size


@dataclass(frozen=True)
class Recipe:
    hyp: Hyperparameters
    epochs: int
    steps_per_epoch: int
    global_batch_size: int
    micro_batch_size: int | None  # images per forward pass on a device; None if the user set the batch size
    gradient_accumulation_steps: int
    warmup_steps: int
    ema_horizon_fraction: float  # the minimum EMA horizon, as a fraction of the optimizer steps so far
    mosaic_steps: int  # mosaic is off from this step on
    transfer_head: bool
    reduced_size_epochs: int
    # The image size in the first two thirds of `reduced_size_epochs`, in the last third, and afterwards.
    image_sizes: tuple[int, int, int]

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def weight_decay(self) -> float:
        """The weight decay, scaled by the images per optimizer step, because gradients are summed over them."""
        return self.hyp.weight_decay * self.global_batch_size * self.gradient_accumulation_steps / 64

    def get_rank_indices(self, rank: int, world_size: int) -> np.ndarray:
        """Return the indices in the global batch that `rank` processes.

        BatchNorm over fewer than `micro_batch_size` images reduces accuracy. If the global batch is too small to fill
        every rank's micro-batches, several ranks therefore take the same image and augment it independently.
        """
        if not self.micro_batch_size:
            return np.array_split(np.arange(self.global_batch_size), world_size)[rank]
        local_batch_size = (
            math.ceil(self.global_batch_size / world_size / self.micro_batch_size) * self.micro_batch_size
        )
        return (rank * local_batch_size + np.arange(local_batch_size)) % self.global_batch_size

    def compute_image_weight(self, world_size: int) -> float:
        """Return the loss weight per image, which keeps a batch's total weight constant when images repeat."""
        return self.global_batch_size / sum(len(self.get_rank_indices(rank, world_size)) for rank in range(world_size))

    def compute_schedule(self, step: int) -> tuple[float, float, float]:
        """Return the learning rate, the bias learning rate and the momentum at `step`."""
        hyp, epoch = self.hyp, step // self.steps_per_epoch
        learning_rate = hyp.lr0 * ((1 - epoch / self.epochs) * (1 - hyp.lrf) + hyp.lrf)
        warmup_fraction = self._compute_warmup_fraction(step)
        bias_learning_rate = hyp.warmup_bias_lr + warmup_fraction * (learning_rate - hyp.warmup_bias_lr)
        return (
            warmup_fraction * learning_rate,
            bias_learning_rate,
            hyp.warmup_momentum + warmup_fraction * (hyp.momentum - hyp.warmup_momentum),
        )

    def compute_muon_lr(self, step: int) -> float:
        remaining_fraction = 1 - step / self.total_steps
        return (
            self.hyp.muon_lr
            * self._compute_warmup_fraction(step + 1)
            * (remaining_fraction * (1 - self.hyp.lrf) + self.hyp.lrf)
        )

    @property
    def frozen_epochs(self) -> int:
        return round(self.hyp.frozen_share * self.epochs)

    def get_image_size(self, epoch: int) -> int:
        """Return the image size in pixels for the zero-based `epoch`."""
        return self.image_sizes[(epoch >= self.reduced_size_epochs * 2 / 3) + (epoch >= self.reduced_size_epochs)]

    def get_accumulation_steps(self, step: int) -> int:
        return round(1 + self._compute_warmup_fraction(step) * (self.gradient_accumulation_steps - 1))

    def compute_ema_decay(self, optimizer_steps: int) -> float:
        min_decay = 1 - 1 / max(1, optimizer_steps * self.ema_horizon_fraction)
        return 0.9999 * max(1 - math.exp(-optimizer_steps / 2000), min_decay)

    def _compute_warmup_fraction(self, step: int) -> float:
        return min(1, step / self.warmup_steps) if self.warmup_steps else 1


def choose_accumulation_steps(total_steps: int, batch_size: int) -> int:
    """Return the gradient accumulation steps for an effective batch size of 16 to 64.

    It exceeds 16 only as far as the run keeps `_TARGET_OPTIMIZER_STEPS` optimizer steps.
    """
    return max(1, round(min(64, max(16, total_steps * batch_size / _TARGET_OPTIMIZER_STEPS)) / batch_size))


def build_recipe(
    options: TrainOptions, workspace: Workspace, manifest: Manifest, spec: ModelSpec, tiling: Tiling | None
) -> Recipe:
    """Return the recipe for the train split of `manifest`. With `tiling`, the samples are tiles instead of images."""
    manifest.require_boxes("train")
    user_hyp = load_user_hyperparameters(options, workspace)
    sample_count = count_samples_per_epoch(len(manifest.select_split("train")), options.img_size, tiling)
    box_sizes = compute_training_box_sizes(manifest, options.img_size, tiling)
    if tiling:
        options = options.model_copy(update={"img_size": tiling.window})
    return compute_recipe(options, user_hyp, sample_count, box_sizes, spec)


def compute_recipe(
    options: TrainOptions, user_hyp: Hyperparameters, sample_count: int, box_sizes: np.ndarray, spec: ModelSpec
) -> Recipe:
    """Return the recipe for `sample_count` samples per epoch. Values set in `user_hyp` apply under either --recipe.

    `box_sizes` (n, 2) holds widths and heights in pixels of the network input.
    """
    batch_size = options.batch_size or options.chosen_batch_size or IMAGES_PER_GPU
    steps_per_epoch = math.ceil(sample_count / batch_size)
    total_steps = steps_per_epoch * options.epochs
    is_upstream_recipe, user_values = options.recipe == "classic", user_hyp.model_dump(exclude_unset=True)
    values = {"anchor_t": options.anchor_threshold} | options.chosen_hyp | user_values
    values |= spec.task.resolve_loss_weights(
        user_hyp, values, boost_class_loss=not is_upstream_recipe and options.weights == ""
    )
    if options.optimizer in ("adam", "adamw"):
        # Upstream's hyperparameter files all have SGD's learning rates, at which Adam's first steps ruin the weights.
        values["lr0"] = user_hyp.lr0 / 10 if user_hyp.lr0 >= 0.01 else user_hyp.lr0
        values["warmup_bias_lr"] = min(user_hyp.warmup_bias_lr, values["lr0"])
    if options.rect:
        values |= {"mosaic": 0.0, "mixup": 0.0}
    if values.get("muon_lr") and options.optimizer != "auto":
        raise UserError(
            f"muon_lr in {options.hyp} would have no effect with --optimizer {options.optimizer}. Leave out one."
        )
    hyp = Hyperparameters(**values)

    warmup_steps = round(hyp.warmup_epochs * steps_per_epoch)
    if is_upstream_recipe:
        warmup_steps = max(warmup_steps, 100)
    elif "warmup_epochs" not in user_values:
        warmup_steps = max(20, min(warmup_steps, total_steps // 30))
    accumulation_steps = (
        max(1, round(64 / batch_size)) if is_upstream_recipe else choose_accumulation_steps(total_steps, batch_size)
    )
    # Progressive resizing: start with smaller, cheaper images, as long as nearly all boxes stay large enough to learn.
    min_scale = 1 if is_upstream_recipe else np.clip(_SMALL_BOX_PX / np.quantile(box_sizes.min(1), 0.02), _MIN_SCALE, 1)
    initial_size, intermediate_size = (
        min(options.img_size, math.ceil(options.img_size * scale / 64) * 64)
        for scale in (min_scale, (1 + min_scale) / 2)
    )
    full_size_epochs = max(options.epochs / 4, _FULL_SIZE_OPTIMIZER_STEPS * accumulation_steps / steps_per_epoch)
    no_mosaic_epochs = (
        round(hyp.close_mosaic_share * options.epochs) if options.close_mosaic is None else options.close_mosaic
    )
    return Recipe(
        hyp=hyp,
        epochs=options.epochs,
        steps_per_epoch=steps_per_epoch,
        global_batch_size=batch_size,
        micro_batch_size=None if options.batch_size else IMAGES_PER_GPU,
        gradient_accumulation_steps=accumulation_steps,
        warmup_steps=warmup_steps,
        ema_horizon_fraction=0 if is_upstream_recipe else 1 / 30,
        mosaic_steps=total_steps - no_mosaic_epochs * steps_per_epoch,
        transfer_head=not is_upstream_recipe,
        reduced_size_epochs=max(0, math.floor(options.epochs - full_size_epochs))
        if initial_size < options.img_size
        else 0,
        image_sizes=(initial_size, intermediate_size, options.img_size),
    )
