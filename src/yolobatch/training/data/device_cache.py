"""Training images that stay on the GPU as uint8, so that each is decoded and uploaded once."""

import numpy as np
import torch
from torch import Tensor

# Headroom over the measured memory of a step, for layers that are unfrozen later, CUDA graphs and validation.
_STEP_MEMORY_FACTOR = 2.5


class DeviceImageCache:
    """Reader threads may read `is_cached`. Only the thread that launches the kernels calls `complete_batch`."""

    def __init__(self, image_count: int, side: int, device: torch.device) -> None:
        self.is_cached = np.zeros(image_count, bool)
        self._images = torch.empty((image_count, side, side, 3), dtype=torch.uint8, device=device)

    def complete_batch(
        self, indices: np.ndarray, device_indices: Tensor, images: Tensor, image_indices: Tensor
    ) -> Tensor:
        """Store `images` at `image_indices`, and return the images at `indices` (`device_indices` on the device)."""
        self._images.index_copy_(0, image_indices, images)
        self.is_cached[indices] = True
        return self._images.index_select(0, device_indices)


def create_device_cache(image_count: int, side: int, device: torch.device, growth: float) -> DeviceImageCache | None:
    """Return a cache, or None unless it fits in GPU memory with a step of `growth` times as many pixels.

    Call after a training step, whose peak memory is the basis of the estimate.
    """
    available_bytes = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    step_bytes = torch.cuda.max_memory_allocated(device) * growth * _STEP_MEMORY_FACTOR
    fits = image_count * side**2 * 3 <= min(available_bytes - step_bytes, available_bytes / 2)
    return DeviceImageCache(image_count, side, device) if fits else None
