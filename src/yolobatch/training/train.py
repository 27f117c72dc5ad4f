"""The `train` pipeline step: stage the data, launch the ranks, and initialize each rank."""

import functools
import shutil
import tempfile
import threading
from pathlib import Path
from time import perf_counter

import numpy as np
import torch

from yolobatch.config.options import JobContext, Resources, TrainOptions
from yolobatch.data.store.catalog import Dataset
from yolobatch.data.store.manifest import ImageRecord, Manifest
from yolobatch.data.store.pack import CachedChunks, CachedImages
from yolobatch.data.store.staging import stage_cache_shards
from yolobatch.data.store.tiling import Tiling
from yolobatch.errors import UserError
from yolobatch.evaluation.coco import CocoEvaluator
from yolobatch.evaluation.selection import TrainingImageHashes
from yolobatch.inference.devices import choose_devices, get_device_name, resolve_dtype, tune_allocator
from yolobatch.inference.limits import compute_max_detections
from yolobatch.inference.thresholds import build_eval_thresholds
from yolobatch.models.detector import Detector
from yolobatch.models.spec import parse_spec
from yolobatch.models.weights.inputs import load_initial_weights
from yolobatch.runtime.console import log
from yolobatch.runtime.resource_limits import count_usable_cores, get_usable_memory_bytes
from yolobatch.training.checkpoint import Checkpoint, load_checkpoint
from yolobatch.training.data.cache import ImageCache, SharedMemory
from yolobatch.training.data.loader import BatchLoader
from yolobatch.training.data.samples import (
    ImageSamples,
    TileSamples,
    TrainingSamples,
    ValidationImages,
    ValidationTiles,
)
from yolobatch.training.distributed import RankContext
from yolobatch.training.kernel_selection import KernelSelection, select_kernels
from yolobatch.training.launch import run_on_ranks
from yolobatch.training.leakage import collect_training_hashes, select_validation_records
from yolobatch.training.metrics_logger import MetricsLogger
from yolobatch.training.recipe import build_recipe
from yolobatch.training.run_writer import ModelMetadata, RunWriter
from yolobatch.training.trainer import Trainer
from yolobatch.training.validator import Validator
from yolobatch.workspace.layout import Workspace

# The image cache size, as a fraction of the job's memory or, for "disk", of the free space in the temporary directory.
_CACHE_FRACTIONS = {"auto": 0.25, "ram": 0.6, "disk": 0.5, "none": 0.0}
_CUDNN_TUNING_STEPS = 5000  # tuning takes about as long as 500 steps, so a shorter run cannot amortize it


def train(
    options: TrainOptions,
    resources: Resources,
    context: JobContext,
    dataset: Dataset,
    tiling: Tiling | None,
    training_images: TrainingImageHashes,
) -> None:
    """Train on this node's devices.

    `training_images` covers the train split and the images that the initial weights were trained on.
    """
    devices = choose_devices(resources.device, resources.gpus, resources.ranks // context.nodes)
    kernels = select_kernels(devices[0], resolve_dtype(devices[0], resources.precision))
    with tempfile.TemporaryDirectory() as temporary_directory:
        # Stage the data before the ranks start, so that no rank times out waiting for another.
        started = perf_counter()
        shard_paths = stage_cache_shards(
            dataset, options.img_size, Path(temporary_directory), context.on_cluster, tiling
        )
        staging_seconds = perf_counter() - started
        on_disk = resources.cache_images == "disk"
        available_bytes = (
            shutil.disk_usage(temporary_directory).free if on_disk else get_usable_memory_bytes(resources.memory_mb)
        )
        with SharedMemory(
            int(available_bytes * _CACHE_FRACTIONS[resources.cache_images]),
            Path(temporary_directory) if on_disk else None,
        ) as cache:
            rank_function = functools.partial(
                _train_rank,
                options,
                resources,
                context,
                dataset,
                tiling,
                training_images,
                shard_paths,
                cache,
                staging_seconds,
                kernels,
            )
            run_on_ranks(rank_function, devices, resources, context, Path(temporary_directory))


def _train_rank(
    options: TrainOptions,
    resources: Resources,
    context: JobContext,
    dataset: Dataset,
    tiling: Tiling | None,
    training_images: TrainingImageHashes,
    shard_paths: list[Path],
    cache: SharedMemory,
    staging_seconds: float,
    kernels: KernelSelection,
    rank: RankContext,
    stop: threading.Event,
) -> None:
    workspace = dataset.workspace
    cores = max(1, count_usable_cores(resources.cores) // (rank.world_size // context.nodes))
    torch.set_num_threads(1 if rank.on_gpu else cores)
    tune_allocator(rank.device)

    manifest, buffer = dataset.load_manifest(options.single_cls), cache.map_array()
    checkpoint = load_checkpoint(workspace)
    training_image_hashes = collect_training_hashes(
        manifest, training_images.keys, checkpoint.weights.seen if checkpoint else None
    )
    val_records = select_validation_records(manifest, dataset.read_groups(), training_image_hashes)
    images, val = _build_samples(manifest, val_records, shard_paths, buffer, options, tiling)
    trainer = _build_trainer(options, resources, workspace, manifest, tiling, rank, kernels, checkpoint)
    del checkpoint  # frees a copy of all the tensors
    state = trainer.state
    state.staging_seconds += staging_seconds
    recipe = trainer.recipe
    is_long_run = recipe.total_steps - state.step >= _CUDNN_TUNING_STEPS
    torch.backends.cudnn.benchmark = is_long_run and not (options.multi_scale or options.rect)
    batches = BatchLoader(images, recipe, options, resources, rank, trainer.detector.stride)
    if rank.is_main_process:
        device_summary = f"{rank.world_size} x {get_device_name(rank.device)}" + (
            f" on {context.nodes} nodes" if context.nodes > 1 else ""
        )
        precision = str(trainer.dtype).removeprefix("torch.")
        resumed = f", resuming at step {state.step} of {recipe.total_steps}" if state.step else ""
        log.info(
            f"Training on {len(images.image_records)} images of dataset {dataset.label} "
            f"in batches of {recipe.global_batch_size}, ranks: {device_summary}, {precision}{resumed}."
        )
        if excluded_count := len(manifest.select_split("val")) - len(val_records):
            log.warning(f"Validating on {len(val_records)} images: {excluded_count} are left out as seen in training.")
    image_side = int(np.quantile([max(record.width, record.height) for record in images.image_records], 0.9))
    metadata = ModelMetadata(
        training_image_hashes,
        compute_max_detections(manifest.image_records),
        image_side,
        manifest.tone_map or None,
        tiling,
        training_images.signatures,
    )
    writer = RunWriter(workspace, metadata, options.img_size, MetricsLogger(workspace.run, len(state.results)))
    evaluator = CocoEvaluator(val.image_records, manifest.classes)
    thresholds = build_eval_thresholds(metadata.max_det)
    validator = Validator(val, evaluator, thresholds, recipe.image_sizes[-1], rank, cores, trainer.dtype, kernels.nms)
    try:
        trainer.train(batches, validator, writer, cores, stop)
    except torch.OutOfMemoryError:
        micro_batch_size = recipe.micro_batch_size or batches.local_batch_size
        raise UserError(
            f"{rank.device} ran out of memory with {micro_batch_size} images of {recipe.image_sizes[-1]} px. "
            "Train under a new --name, with a lower --img-size or with a --batch-size that gives each GPU fewer. "
            "Any checkpoint is intact."
        ) from None


def _build_samples(
    manifest: Manifest,
    val_records: list[ImageRecord],
    shard_paths: list[Path],
    buffer: np.ndarray,
    options: TrainOptions,
    tiling: Tiling | None,
) -> tuple[TrainingSamples, ValidationImages]:
    """Return the training samples and the validation images. Validation uses at most a third of the cache `buffer`."""
    train_records, img_size, val_buffer = manifest.select_split("train"), options.img_size, buffer[: len(buffer) // 3]
    if not tiling:
        val = ImageCache(CachedImages(val_records, shard_paths, img_size), val_buffer)
        return ImageSamples(
            ImageCache(CachedImages(train_records, shard_paths, img_size), buffer[val.size_bytes :])
        ), val
    tiles_per_image = tiling.count_tiles_per_image(img_size)
    val_tiles = TileSamples(CachedChunks(val_records, shard_paths, tiling), val_buffer, tiles_per_image, seed=0)
    train_tiles = TileSamples(
        CachedChunks(train_records, shard_paths, tiling), buffer[val_tiles.size_bytes :], tiles_per_image, options.seed
    )
    return train_tiles, ValidationTiles(val_tiles)


def _build_trainer(
    options: TrainOptions,
    resources: Resources,
    workspace: Workspace,
    manifest: Manifest,
    tiling: Tiling | None,
    rank: RankContext,
    kernels: KernelSelection,
    checkpoint: Checkpoint | None,
) -> Trainer:
    torch.manual_seed(options.seed)
    file = workspace.run / "model.yaml"
    spec = checkpoint.weights.spec if checkpoint else parse_spec(file.read(), str(file))
    recipe = build_recipe(options, workspace, manifest, spec, tiling)
    if checkpoint:
        trainer = Trainer(Detector(spec, manifest.classes), recipe, options, resources, rank, kernels)
        trainer.load_state_dict(checkpoint.weights.tensors, checkpoint.scalars)
        trainer.state = checkpoint.state
        return trainer

    if spec.nc != len(manifest.classes):
        raise UserError(f"{file} has nc: {spec.nc}, but the dataset has {len(manifest.classes)} classes. Correct it.")
    detector = Detector(spec, manifest.classes)
    detector.validate_image_size(options.img_size)
    if tiling and tiling.window % detector.stride:
        raise UserError(f"This model needs a --tile-size that is a multiple of {detector.stride}.")
    if weights := load_initial_weights(options, workspace):
        loaded_count, expected_count = detector.load_pretrained_weights(weights, recipe.transfer_head)
        if loaded_count < expected_count and (not options.cfg or loaded_count < expected_count / 4):
            raise UserError(
                f"Only {loaded_count} of the model's {expected_count} tensors are in {options.weights}. "
                "Give weights of this architecture, or train from scratch with --weights ''."
            )
        if rank.is_main_process:
            log.info(f"Starting from {options.weights}: {loaded_count} of {expected_count} backbone and neck tensors.")
    return Trainer(detector, recipe, options, resources, rank, kernels)
