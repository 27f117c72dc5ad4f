"""A network run by torch, on a CPU or a GPU."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np
import torch
from torch import Tensor

from yolobatch.config.options import DEFAULT_CONF
from yolobatch.inference.backends.replay import CUDAGraphNetwork, normalize_images, to_candidates
from yolobatch.inference.devices import bind_thread, choose_devices, resolve_dtype
from yolobatch.inference.nms import Candidates
from yolobatch.inference.predictor import MAX_THREADS
from yolobatch.inference.thresholds import Thresholds
from yolobatch.models.detector import Detector
from yolobatch.models.weights.files import Weights
from yolobatch.runtime.threads import map_concurrently
from yolobatch.structures.tensor_views import unpack_decoded_rows

_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 640**2, 16 * 640**2  # a CPU is fastest while a batch stays in its cache


class TorchBackend:
    """A copy of a model, fused and cast for inference."""

    fixed_shape: tuple[int, int] | None = None

    def __init__(self, detector: Detector, device: torch.device, dtype: torch.dtype) -> None:
        self._graph_network: CUDAGraphNetwork | None = None
        self.classes, self.stride, self.device, self._dtype = detector.classes, detector.stride, device, dtype
        self._network = detector.to_fused().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for parameter in self._network.parameters():  # not the anchors
            parameter.data = parameter.data.to(dtype)

    @classmethod
    def from_weights(cls, weights: Weights, device: str, precision: str, gpus: int | None = None) -> Self:
        (torch_device,) = choose_devices(device, gpus, 1)
        backend = cls(Detector.from_weights(weights), torch_device, resolve_dtype(torch_device, precision))
        if torch_device.type == "cuda":
            backend.enable_graphs()
        return backend

    def enable_graphs(self, use_nms_kernel: bool = False) -> None:
        """Replay batches from CUDA graphs. A batch with more candidates than a graph holds is run again, eagerly."""
        self._graph_network = self._graph_network or CUDAGraphNetwork(self._network, self._dtype, use_nms_kernel)

    def load_weights(self, detector: Detector) -> None:
        """Copy the current weights of `detector`, which must have the same layers. Captured graphs stay valid."""
        self._network.load_fused_weights(detector)

    def get_batch_size(self, img_size: int) -> int:
        pixels = _CPU_BATCH_PIXELS if self.device.type == "cpu" else _GPU_BATCH_PIXELS
        return min(32, max(1, pixels // img_size**2))

    def compute_candidates(self, images: np.ndarray, thresholds: Thresholds) -> list[Candidates]:
        if self.device.type == "cuda":
            return _get_cuda_executor(self.device).submit(self._forward, images, thresholds).result()
        return self._forward(images, thresholds)

    def map_batches[T, R](self, function: Callable[[T], R], batches: Iterable[T], cores: int) -> Iterator[R]:
        """Process each batch on one thread from decoding to result, so that no core waits for another."""
        thread_count, previous_thread_count = min(cores, MAX_THREADS), torch.get_num_threads()

        def initialize_thread() -> None:
            bind_thread(self.device)
            torch.set_num_threads(cores // thread_count if self.device.type == "cpu" else 1)

        try:
            yield from map_concurrently(function, batches, thread_count, initialize_thread)
        finally:
            torch.set_num_threads(previous_thread_count)

    @torch.no_grad()
    def _forward(self, images: np.ndarray, thresholds: Thresholds) -> list[Candidates]:
        # Not in inference mode: a capture allocates the CUDA generator's state, which later captures update in place.
        if self._graph_network and (candidates := self._graph_network.compute_candidates(images, thresholds)):
            return candidates
        with torch.inference_mode():
            logits = self._network(to_input_tensor(images, self.device, self._dtype))
            decoded, image_ids = self._network.head.decode_candidates(logits, thresholds.confidence)
            return rank_candidates(decoded, image_ids, len(images), thresholds)


@functools.cache
def _get_cuda_executor(device: torch.device) -> ThreadPoolExecutor:
    """Return the persistent thread that runs the convolutions on `device`, since cuDNN caches its plans per thread."""
    return ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,))


def to_input_tensor(images: np.ndarray, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Convert uint8 `images` (batch, height, width, 3) to the model's input: channels-last NCHW in [0, 1]."""
    return normalize_images(torch.from_numpy(images).to(device), dtype)


def rank_candidates(decoded: Tensor, image_ids: Tensor, image_count: int, thresholds: Thresholds) -> list[Candidates]:
    """Return each image's candidates, from packed `DecodedRows`, with one copy from the device.

    A box occurs once for each class that scores above the threshold.
    """
    cxcywh, objectness, class_probabilities = unpack_decoded_rows(decoded)
    class_scores = class_probabilities * objectness
    row_indices, class_id = (class_scores > thresholds.confidence).nonzero(as_tuple=True)
    score = class_scores[row_indices, class_id]
    # By image, then by score. The bits of positive floats sort as the floats do.
    keys, order = ((image_ids[row_indices] << 32) - score.view(torch.int32)).sort(stable=True)
    ends = torch.searchsorted(keys, torch.arange(image_count, device=keys.device) << 32).tolist()
    indices_by_image = [order[start:end] for start, end in itertools.pairwise([0, *ends])]
    # Candidates above DEFAULT_CONF are exempt from the limit.
    if (limit := thresholds.max_candidates) < max(map(len, indices_by_image)):
        indices_by_image = [
            indices[: max(limit, int((score[indices] > DEFAULT_CONF).sum()))] for indices in indices_by_image
        ]
    indices = torch.cat(indices_by_image)
    candidates = to_candidates(
        torch.column_stack([cxcywh[row_indices[indices]], score[indices], class_id[indices]]).cpu().numpy()
    )
    bounds = itertools.accumulate(map(len, indices_by_image), initial=0)
    return [candidates.take(slice(start, end)) for start, end in itertools.pairwise(bounds)]
