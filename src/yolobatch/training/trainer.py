"""The training step and the loop over epochs. A new run is a run that resumes from step 0."""

import copy
import os
import threading
from collections.abc import Iterator
from contextlib import closing
from time import perf_counter
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from yolobatch.config.options import Resources, TrainOptions
from yolobatch.errors import Interrupted, UserError
from yolobatch.evaluation.results import compute_fitness, is_below_cutoff
from yolobatch.inference.devices import create_autocast, resolve_dtype
from yolobatch.models.detector import Detector, copy_to_host
from yolobatch.models.weights.files import Weights, parse_weights
from yolobatch.ops.convolution import RearrangedConvolutions
from yolobatch.ops.cuda_graphs import CUDAGraphFunction
from yolobatch.runtime.console import log, show_progress_bar
from yolobatch.storage import Location
from yolobatch.structures.tensor_views import unpack_targets
from yolobatch.training.checkpoint import SCORING_VERSION, Checkpoint, TrainState
from yolobatch.training.data.loader import BatchLoader
from yolobatch.training.distributed import RankContext
from yolobatch.training.kernel_selection import KernelSelection, can_use_cuda_graphs
from yolobatch.training.optim.ema import ModelEMA
from yolobatch.training.optim.optimizer import DistributedOptimizer
from yolobatch.training.recipe import FROZEN_LAYER_COUNT, Recipe
from yolobatch.training.run_writer import RunWriter
from yolobatch.training.validator import Validator

CHECKPOINT_SECONDS = 300  # within an epoch; every epoch also ends with a checkpoint
_GPU_SAVE_INTERVAL_SECONDS = 10  # a small dataset's epoch on a GPU takes less time than writing its files
_GPU_STOP_CHECK_STEPS = 16  # the all-reduce of the stop flag synchronizes the hosts, which CPU ranks do in every step
_TARGET_HEADROOM = 1.3  # a factor on the largest box count of a batch so far; exceeding it recaptures the graph


class Trainer:
    """Trains `detector` on one rank."""

    def __init__(
        self,
        detector: Detector,
        recipe: Recipe,
        options: TrainOptions,
        resources: Resources,
        rank: RankContext,
        kernels: KernelSelection,
    ) -> None:
        self.detector = detector.to(rank.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.recipe = recipe
        self.kernels = kernels
        self.dtype = resolve_dtype(rank.device, resources.precision)
        self.state = TrainState()
        self.optimizer_step_count = 0
        self._options = options
        self._rank = rank
        self._use_graphs = can_use_cuda_graphs(options, resources, rank.device)
        self._image_weight = recipe.compute_image_weight(rank.world_size)
        self._target_capacity = 0
        self._is_save_code_loaded = False
        self._timer_start = perf_counter()

        _freeze_layers(detector, options.freeze)
        self.optimizer = DistributedOptimizer(detector, recipe, options.optimizer, rank, self.dtype, self._use_graphs)
        self.ema = ModelEMA(detector)  # after the optimizer moves the weights, and before any layer is patched
        self.loss = detector.spec.task.build_loss(detector.head, recipe.hyp, recipe.image_sizes[-1], recipe.epochs)
        self._loss_sums = torch.zeros(len(self.loss.component_names), device=rank.device)
        if not (rank.on_gpu or resources.compile):
            detector.make_gradients_contiguous()
        self._network = torch.compile(detector) if resources.compile else detector
        self._convolutions = None
        # The fused kernels have a higher launch overhead, which a CUDA graph removes.
        if self._use_graphs and not resources.compile:
            if kernels.convolution:
                self._convolutions = RearrangedConvolutions(detector, rank.device, self.dtype)
            if kernels.normalization:
                from yolobatch.models.fused_blocks import fuse_blocks

                fuse_blocks(detector)
        self._set_early_layers_frozen(False)

    def _set_early_layers_frozen(self, is_frozen: bool) -> None:
        layers = self.detector.model[: min(FROZEN_LAYER_COUNT, len(self.detector.model) // 4)]  # a tiny model has few
        early_ids = {id(parameter) for layer in layers for parameter in layer.parameters()}
        self._are_early_layers_frozen = is_frozen
        for parameter in self.optimizer.parameters.values():
            parameter.requires_grad_(not (is_frozen and id(parameter) in early_ids))
        self.captured_step = CUDAGraphFunction(self._accumulate_gradients, "the network") if self._use_graphs else None

    def start_epoch(self, epoch_index: int) -> None:
        """Apply the recipe's frozen layers and loss weights for `epoch_index`, which counts from 0."""
        if (is_frozen := epoch_index < self.recipe.frozen_epochs) != self._are_early_layers_frozen:
            self._set_early_layers_frozen(is_frozen)
        self.loss.start_epoch(epoch_index, self.recipe.get_image_size(epoch_index))

    def forward_backward_step(self, images: Tensor, targets: Tensor) -> Tensor:
        """Accumulate the gradients of `images` (batch, 3, height, width) and their packed `Targets`.

        Returns the loss components, summed over the images and still on the device.
        """
        micro_batch_size = self.recipe.micro_batch_size or len(images)
        if micro_batch_size == len(images):
            return self._run_micro_batch(images, targets)
        losses = images.new_zeros(len(self.loss.component_names))
        image_index, *other_fields = unpack_targets(targets)
        for index, micro_batch in enumerate(images.split(micro_batch_size)):
            renumbered = torch.column_stack([image_index % micro_batch_size, *other_fields])
            is_selected = image_index[:, None] // micro_batch_size == index  # the other boxes become padding
            losses += self._run_micro_batch(micro_batch, renumbered * is_selected)
        return losses

    def _run_micro_batch(self, images: Tensor, targets: Tensor) -> Tensor:
        if not self.captured_step:
            return self._accumulate_gradients(images, targets)
        if len(targets) > self._target_capacity:
            self._target_capacity = round(len(targets) * _TARGET_HEADROOM) + 32
        return self.captured_step(images, functional.pad(targets, (0, 0, 0, self._target_capacity - len(targets))))

    def _accumulate_gradients(self, images: Tensor, targets: Tensor) -> Tensor:
        if self._convolutions:
            self._convolutions.cast_weights()
        with create_autocast(images.device, self.dtype):
            logits = self._network(images)
        losses = self.loss(logits, targets) * (len(images) * self._image_weight)
        parameters = [parameter for parameter in self.optimizer.parameters.values() if parameter.requires_grad]
        gradients = torch.autograd.grad(self.optimizer.scaler.scale(losses.sum()), parameters)
        if self._convolutions:
            self._convolutions.join()
        torch._foreach_add_([cast(Tensor, parameter.grad) for parameter in parameters], gradients)
        return losses.detach()

    def optimizer_step(self, step: int) -> None:
        """Apply the accumulated gradients with the learning rates of batch `step`, and update the EMA."""
        self.optimizer.apply_gradients(step)
        self.optimizer_step_count += 1
        self.ema.update_weights(self.recipe.compute_ema_decay(self.optimizer_step_count))

    def has_finite_weights(self) -> bool:
        return bool(torch.stack(torch._foreach_norm(self.ema.source_tensors)).isfinite().all())

    def state_dict(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Return host copies of the model, EMA and optimizer tensors, and the scalar state as JSON data."""
        scalars = {"updates": self.optimizer_step_count, "scaler": self.optimizer.scaler.state_dict()}
        return copy_to_host(self._get_state_tensors()), scalars

    def load_state_dict(self, tensors: dict[str, np.ndarray], scalars: dict[str, Any]) -> None:
        for name, tensor in self._get_state_tensors().items():
            tensor.copy_(torch.from_numpy(tensors[name]))
        self.optimizer_step_count = scalars["updates"]
        if scalars["scaler"]:
            self.optimizer.scaler.load_state_dict(scalars["scaler"])

    def _get_state_tensors(self) -> dict[str, Tensor]:
        tensors = self.detector.state_dict(prefix="live.") | self.ema.model.state_dict(prefix="average.")
        return tensors | self.optimizer.get_state_tensors()

    def train(
        self, batches: BatchLoader, validator: Validator, writer: RunWriter, cores: int, stop: threading.Event
    ) -> None:
        """Train from `self.state` to the last epoch. If `stop` is set, save a checkpoint and raise `Interrupted`."""
        state = self.state
        best_file = writer.workspace.best_weights
        self._timer_start = perf_counter()
        if state.scoring_version != SCORING_VERSION:
            self._reevaluate_best_weights(best_file, validator)
        if state.best_epoch and not self._is_finished() and self._rank.all_reduce_any(not best_file.exists()):
            state.best_fitness = -1.0  # the deleted file is replaced by the best of the remaining epochs
        # A signal during the first validation unmounts a SIF while modules are still to be imported from it.
        save_before_validation = bool(os.environ.keys() & {"APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"})
        with closing(writer), closing(batches.iterate_batches(state.step, cores, self.kernels.augmentation)) as stream:
            while not self._is_finished():
                epoch = len(state.results) + 1
                self._train_epoch(epoch, stream, batches, writer, stop)
                if save_before_validation and self._rank.is_main_process:
                    self._start_save(writer)
                    writer.wait_for_save()
                save_before_validation = False
                should_validate = not self._options.notest or epoch == self.recipe.epochs
                self._end_epoch(
                    epoch, self._validate_model(self.ema.model, validator) if should_validate else {}, writer
                )
            writer.wait_for_save()
        if self._rank.is_main_process:
            writer.restore_missing_files(self.ema.model, state)

    def _train_epoch(
        self,
        epoch: int,
        stream: Iterator[tuple[Tensor, Tensor]],
        batches: BatchLoader,
        writer: RunWriter,
        stop: threading.Event,
    ) -> None:
        state = self.state
        recipe = self.recipe
        rank = self._rank
        end_step = epoch * recipe.steps_per_epoch
        completed_steps = state.step - (epoch - 1) * recipe.steps_per_epoch
        stop_check_steps = _GPU_STOP_CHECK_STEPS if rank.on_gpu and rank.world_size > 1 else 1
        self.start_epoch(epoch - 1)
        with show_progress_bar(
            f"Epoch {epoch}/{recipe.epochs}", recipe.steps_per_epoch, completed_steps, rank.is_main_process
        ) as advance:
            for step in range(state.step, end_step):
                images, targets = next(stream)
                if step == 0 and rank.is_main_process:
                    writer.logger.log_batch(images, targets, self.detector.classes)
                self._loss_sums += self.forward_backward_step(images, targets)
                advance()
                if step + 1 - state.step < recipe.get_accumulation_steps(step) and step + 1 < end_step:
                    continue  # gradient accumulation
                self.optimizer_step(step)
                state.step = step + 1
                if not self._is_save_code_loaded:
                    self._preload_save_code(writer)
                should_check = self.optimizer_step_count % stop_check_steps == 0 or state.step == end_step
                if should_check and rank.all_reduce_any(
                    stop.is_set() or perf_counter() - self._timer_start > CHECKPOINT_SECONDS
                ):
                    self._reduce_epoch_totals(batches)
                    if rank.is_main_process:
                        self._start_save(writer)
                        writer.wait_for_save()
                    if rank.all_reduce_any(stop.is_set()):
                        raise Interrupted(f"Training stopped and was saved in epoch {epoch}, at step {step + 1}.")
        self._reduce_epoch_totals(batches)

    def _is_finished(self) -> bool:
        epoch_count = len(self.state.results)
        is_pruned = is_below_cutoff(self.state.results, self._options.cutoff)
        epochs_since_best = epoch_count - max(self.state.best_epoch, self.recipe.reduced_size_epochs)
        stops_early = not self._options.notest and 0 < self._options.patience <= epochs_since_best
        return epoch_count == self.recipe.epochs or is_pruned or stops_early

    def _reduce_epoch_totals(self, batches: BatchLoader) -> None:
        """Add the losses and times since the last call to `self.state`. Training steps never read from the device."""
        state = self.state
        self._rank.all_reduce(self._loss_sums)
        state.loss_sums = (self._loss_sums.cpu().numpy() + state.loss_sums).tolist()
        self._loss_sums.zero_()
        if self._rank.all_reduce_any(not (np.isfinite(state.loss_sums).all() and self.has_finite_weights())):
            raise UserError(
                f"The loss stopped being finite by step {state.step}. The last checkpoint and weights are intact. "
                "Train again, without --resume and under a new --name, with a lower lr0 in a --hyp file or a smaller "
                "--batch-size."
            )
        state.seconds += perf_counter() - self._timer_start
        state.wait_seconds += batches.wait_seconds
        self._timer_start = perf_counter()
        batches.wait_seconds = 0.0

    def _end_epoch(self, epoch: int, metrics: dict[str, float], writer: RunWriter) -> None:
        state = self.state
        names = self.loss.component_names
        image_count = self.recipe.steps_per_epoch * self.recipe.global_batch_size
        row = {
            "epoch": epoch,
            "seconds": round(state.seconds + perf_counter() - self._timer_start, 3),
            "images_per_second": round(image_count / state.seconds, 1),
            "data_wait_seconds": round(state.wait_seconds, 3),
            "staging_seconds": round(state.staging_seconds, 3),
            **{
                f"{name}_loss": round(total / image_count, 6)
                for name, total in zip(names, state.loss_sums, strict=True)
            },
            "learning_rate": round(self.recipe.compute_schedule(state.step - 1)[0], 8),
            **{name: round(metrics[name], 5) if metrics else None for name in ("map50", "map50_95")},
        }
        state.results.append(row)
        state.loss_sums = [0.0] * len(names)
        state.seconds = state.wait_seconds = state.staging_seconds = 0.0
        self._timer_start = perf_counter()
        if metrics and compute_fitness(row) >= state.best_fitness:
            state.best_fitness = compute_fitness(row)
            state.best_epoch = epoch
        if not self._rank.is_main_process:
            return

        if not self._options.nosave or self._is_finished():
            weights = writer.build_weights(self.ema.model)
            if state.best_epoch == epoch or self._options.nosave:
                writer.pending_weights[writer.workspace.best_weights] = weights
            writer.pending_weights[writer.workspace.last_weights] = weights
        is_save_due = not self._rank.on_gpu or perf_counter() - writer.last_save_time > _GPU_SAVE_INTERVAL_SECONDS
        if self._is_finished() or is_save_due:
            self._start_save(writer)
        losses = "  ".join(f"{name} {row[f'{name}_loss']:.4f}" for name in names)
        maps = f"  mAP50 {metrics['map50']:.3f}  mAP50-95 {metrics['map50_95']:.3f}" if metrics else ""
        log.info(f"Epoch {epoch}/{self.recipe.epochs}  {losses}{maps}  {row['images_per_second']:.0f} images/s")

    def _create_checkpoint(self, training_image_hashes: np.ndarray) -> Checkpoint:
        """Return a copy of all state, which can be written while training continues."""
        tensors, scalars = self.state_dict()
        weights = Weights(self.detector.spec, self.detector.classes, None, tensors, seen=training_image_hashes)
        return Checkpoint(weights, scalars, copy.deepcopy(self.state))

    def _start_save(self, writer: RunWriter) -> None:
        writer.wait_for_save()
        self.state.saves += 1
        writer.start_save(self._create_checkpoint(writer.metadata.seen))

    def _preload_save_code(self, writer: RunWriter) -> None:
        """Run the code of a save once, because SLURM's stop signal also ends the process that mounts a SIF."""
        self.has_finite_weights()
        if self._rank.is_main_process:
            self._create_checkpoint(writer.metadata.seen).to_bytes()
        self._is_save_code_loaded = True

    def _validate_model(self, detector: Detector, validator: Validator) -> dict[str, float]:
        # If the training step runs eagerly, there may be no memory for inference graphs either.
        return validator.compute_metrics(detector, bool(self.captured_step and self.captured_step.is_enabled))

    def _reevaluate_best_weights(self, file: Location, validator: Validator) -> None:
        """Recompute `best_fitness`, which is not comparable across values of `SCORING_VERSION`."""
        if self.state.best_epoch and not self._is_finished() and not self._rank.all_reduce_any(not file.exists()):
            detector = Detector.from_weights(parse_weights(file.read(), str(file)))
            self.state.best_fitness = compute_fitness(self._validate_model(detector, validator))
        self.state.scoring_version = SCORING_VERSION


def _freeze_layers(detector: Detector, layers: list[int]) -> None:
    """Freeze `layers`, the value of --freeze: one count of leading layers, or several layer indices."""
    frozen = range(layers[0]) if len(layers) == 1 else layers
    if frozen and max(frozen) >= len(detector.model) - 1:
        raise UserError(f"--freeze reaches layer {max(frozen)}, but only 0 to {len(detector.model) - 2} can be frozen.")
    for index in frozen:
        detector.model[index].requires_grad_(False)
