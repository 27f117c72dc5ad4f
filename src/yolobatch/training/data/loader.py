"""The batch loader. A batch depends only on the seed, the step and the rank, so a run can resume at any step."""

import functools
import math
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from yolobatch.config.options import Resources, TrainOptions
from yolobatch.data.store.manifest import collect_training_instances
from yolobatch.imaging.input_images import PADDING_VALUE
from yolobatch.inference.devices import bind_thread
from yolobatch.ops.cuda_graphs import EAGER_CALLS, CUDAGraphFunction
from yolobatch.training.data.augmentation import ImagePool, build_parameter_table
from yolobatch.training.data.augmentation_params import sample_augmentation, transform_boxes
from yolobatch.training.data.device_cache import DeviceImageCache, create_device_cache
from yolobatch.training.data.prefetcher import DevicePrefetcher
from yolobatch.training.data.samples import ImageSamples, TrainingSamples
from yolobatch.training.data.sampling import compute_image_weights, sample_weighted_order
from yolobatch.training.distributed import RankContext
from yolobatch.training.kernel_selection import can_use_cuda_graphs
from yolobatch.training.recipe import Recipe

_POOL_IMAGES, _POOL_BYTES = 128, 384 << 20
_ORDER_STREAM, _AUGMENTATION_STREAM, _SHAPE_STREAM = range(3)  # independent random streams


class _HostBatch(NamedTuple):
    images: Tensor  # the images of the batch that are not in the device cache
    cache_indices: tuple[Tensor, ...]  # with a device cache: the batch's indices in it, and those of `images`
    table: Tensor
    targets: Tensor
    shape: tuple[int, int]


class BatchLoader:
    def __init__(
        self,
        samples: TrainingSamples,
        recipe: Recipe,
        options: TrainOptions,
        resources: Resources,
        rank: RankContext,
        stride: int,
    ) -> None:
        self.wait_seconds = 0.0
        self._device_cache: DeviceImageCache | None = None
        self._samples, self._recipe, self._rank, self._stride = samples, recipe, rank, stride
        self._options, self._resources = options, resources
        self._rank_indices = recipe.get_rank_indices(rank.rank, rank.world_size)
        self.local_batch_size = len(self._rank_indices)
        self._image_size, self._sample_count = (
            recipe.image_sizes[-1],
            len(samples.image_records) * samples.samples_per_image,
        )
        pool_images = min(_POOL_IMAGES, _POOL_BYTES // (12 * self._image_size**2))
        self._pool_steps = math.ceil(max(pool_images, 4) / self.local_batch_size) if recipe.hyp.mosaic else 1
        self._get_epoch_order = functools.lru_cache(maxsize=self._pool_steps + 2)(self._shuffle_epoch)
        self._sampling_weights = None
        if power := recipe.hyp.class_balance:
            instances, _, instance_counts = collect_training_instances(samples.image_records)
            class_ids = np.split(instances.class_id, instance_counts.cumsum()[:-1])
            self._sampling_weights = np.tile(compute_image_weights(class_ids, power), samples.samples_per_image)

    def iterate_batches(
        self, start_step: int, cores: int, use_kernel: bool = False
    ) -> Generator[tuple[Tensor, Tensor], None, None]:
        """Yield images (batch, 3, height, width) and packed targets (boxes, 6) on the device, from `start_step` on.

        A batch is valid only until the next one is requested.
        """
        device, batch_size = self._rank.device, self.local_batch_size
        reader_count = max(1, self._resources.workers or (min(cores, 16) if self._rank.on_gpu else cores // 4))
        pool = ImagePool(self._pool_steps * batch_size, self._image_size, self._recipe.hyp, device, use_kernel)
        prefetcher = DevicePrefetcher(device)

        @functools.lru_cache(maxsize=1)
        def get_renderer(shape: tuple[int, int]) -> Callable[[Tensor], Tensor]:
            render = functools.partial(pool.render_batch, shape=shape)
            return (
                CUDAGraphFunction(render, "augmentation")
                if can_use_cuda_graphs(self._options, self._resources, device)
                else render
            )

        with ThreadPoolExecutor(reader_count, initializer=bind_thread, initargs=(device,)) as executor:
            prefill_steps = range(start_step - self._pool_steps + 1, start_step)
            for step, images in zip(
                prefill_steps, executor.map(self._read_images, map(self.get_sample_indices, prefill_steps)), strict=True
            ):
                pool.store_images(step % self._pool_steps * batch_size, images.to(device))
            pending_batches: deque[Future[_HostBatch]] = deque()
            for step in range(start_step, self._recipe.total_steps):
                while len(pending_batches) <= reader_count and step + len(pending_batches) < self._recipe.total_steps:
                    pending_batches.append(executor.submit(self._prepare_batch, step + len(pending_batches)))
                prefetcher.limit_pending_steps()
                started = perf_counter()
                host_batch = pending_batches.popleft().result()
                self.wait_seconds += perf_counter() - started
                images, table, targets, *indices = prefetcher(
                    [host_batch.images, host_batch.table, host_batch.targets, *host_batch.cache_indices]
                )
                if self._device_cache and indices:
                    images = self._device_cache.complete_batch(
                        host_batch.cache_indices[0].numpy(), indices[0], images, indices[1]
                    )
                if step == start_step + EAGER_CALLS + 2:  # the peak memory of a step has been measured
                    self._start_device_cache(host_batch.shape[0])
                pool.store_images(step % self._pool_steps * batch_size, images)
                yield get_renderer(host_batch.shape)(table), targets

    def _start_device_cache(self, current_side: int) -> None:
        """Create the device cache, if it applies.

        Tiles are not cached, because they differ in every epoch. Without CUDA graphs, later steps' sizes are unknown.
        """
        device, resources = self._rank.device, self._resources
        is_requested = resources.cache_images != "none" and can_use_cuda_graphs(self._options, resources, device)
        if self._rank.on_gpu and is_requested and isinstance(self._samples, ImageSamples):
            self._device_cache = create_device_cache(
                self._sample_count, self._image_size, device, (self._image_size / current_side) ** 2
            )

    def get_sample_indices(self, step: int) -> np.ndarray:
        """Return this rank's sample indices at `step`. Negative steps are valid, and prefill the image pool."""
        return self._get_global_indices(step)[self._rank_indices]

    def _get_global_indices(self, step: int) -> np.ndarray:
        epoch, batch = divmod(step, self._recipe.steps_per_epoch)
        return self._get_epoch_order(epoch)[batch]

    def _create_rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self._options.seed, *(key % 2**32 for key in stream)])

    def _shuffle_epoch(self, epoch: int) -> np.ndarray:
        """Return sample indices (steps, global batch size). Repeats pad the last batch, so all have one shape."""
        rng, shape = (
            self._create_rng(_ORDER_STREAM, epoch),
            (self._recipe.steps_per_epoch, self._recipe.global_batch_size),
        )
        order = (
            rng.permutation(self._sample_count)
            if self._sampling_weights is None
            else sample_weighted_order(self._sampling_weights, rng)
        )
        order = np.resize(order, math.prod(shape)) + epoch * self._sample_count
        if not self._options.rect:
            return order.reshape(shape)
        widths, heights = self._get_sample_sizes(order).T
        return rng.permutation(order[np.argsort(widths / heights, kind="stable")].reshape(shape))

    def _get_sample_sizes(self, sample_indices: np.ndarray) -> np.ndarray:
        return np.array([self._samples.get_sample(sample_index).size for sample_index in sample_indices.tolist()])

    def _read_images(self, sample_indices: np.ndarray) -> Tensor:
        side = self._image_size
        images = torch.empty((len(sample_indices), side, side, 3), dtype=torch.uint8, pin_memory=self._rank.on_gpu)
        for padded_image, sample_index in zip(images.numpy(), sample_indices.tolist(), strict=True):
            pixels = self._samples.read_pixels(sample_index)
            height, width, _ = pixels.shape
            padded_image[:height, :width] = pixels
            padded_image[height:] = padded_image[:height, width:] = PADDING_VALUE
        return images

    def _prepare_batch(self, step: int) -> _HostBatch:
        options, recipe = self._options, self._recipe
        # For each segment of the pool, the step whose images it holds at `step`.
        pool_steps = [step - (step - segment) % self._pool_steps for segment in range(self._pool_steps)]
        pool_samples = [
            self._samples.get_sample(sample_index)
            for pool_step in pool_steps
            for sample_index in self.get_sample_indices(pool_step).tolist()
        ]
        sizes, instances = zip(*pool_samples, strict=True)
        primary_indices = step % self._pool_steps * self.local_batch_size + np.arange(self.local_batch_size)

        scale_factor = self._create_rng(_SHAPE_STREAM, step).uniform(0.5, 1.5) if options.multi_scale else 1
        scale_factor *= recipe.get_image_size(step // recipe.steps_per_epoch) / self._image_size
        sides = (
            self._get_sample_sizes(self._get_global_indices(step)).max(0) if options.rect else (self._image_size,) * 2
        )
        width, height = (max(2, math.ceil(side * scale_factor / self._stride - 1e-6)) * self._stride for side in sides)
        rng, mosaic = self._create_rng(_AUGMENTATION_STREAM, step, self._rank.rank), step < recipe.mosaic_steps
        params = sample_augmentation(
            primary_indices, np.array(sizes), (height, width), scale_factor, recipe.hyp, mosaic, rng
        )
        targets = torch.from_numpy(transform_boxes(params, instances, (height, width)))
        table = build_parameter_table(params)
        if self._rank.on_gpu:
            table, targets = table.pin_memory(), targets.pin_memory()
        sample_indices, cache_indices = self.get_sample_indices(step), []
        if self._device_cache:
            indices = sample_indices % self._sample_count
            sample_indices = np.unique(indices[~self._device_cache.is_cached[indices]])
            cache_indices = [torch.from_numpy(array).pin_memory() for array in (indices, sample_indices)]
        return _HostBatch(self._read_images(sample_indices), tuple(cache_indices), table, targets, (height, width))
