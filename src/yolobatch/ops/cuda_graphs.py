"""Replaying a function's kernels from a CUDA graph. A small model spends most of a step on launching them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from yolobatch.runtime.console import log

EAGER_CALLS = 3  # with one set of shapes before the capture: they choose the kernels, and fill the caches
MAX_GRAPH_MEMORY_FRACTION = 0.6  # a graph keeps its memory to itself, and a model that needs more gains little


class CUDAGraphFunction[Result]:
    """A function of tensors that is captured once their shapes have settled, and replayed from then on.

    The function must not read from the device, and must keep whatever varies in tensors that change in place. Its
    result holds until the next call. A capture runs nothing, so the calls have the same effects as eager ones.
    """

    def __init__(self, function: Callable[..., Result], name: str, resets_peak: bool = True, pool: Any = None) -> None:
        """A function that runs after a larger one passes `resets_peak=False`, to leave it the peak memory statistic.

        Functions may share a memory `pool` if each result is read before any of them is called again. They are
        captured whatever the peak memory is.
        """
        self._function, self._name, self._resets_peak, self._pool = function, name, resets_peak, pool
        self._shapes: list[torch.Size] = []
        self._eager_calls = 0
        self._capture: tuple[torch.cuda.CUDAGraph, list[Tensor], Result] | None = None
        self.is_enabled = True

    @property
    def is_captured(self) -> bool:
        return self._capture is not None

    def __call__(self, *tensors: Tensor) -> Result:
        if (shapes := [tensor.shape for tensor in tensors]) != self._shapes:
            self._shapes, self._eager_calls, self._capture = shapes, 0, None
        if self._eager_calls == EAGER_CALLS and self.is_enabled and not self._capture:
            self._capture_graph(tensors)
        if not self._capture:
            self._eager_calls += 1
            if self._eager_calls == EAGER_CALLS and self._resets_peak:
                torch.cuda.reset_peak_memory_stats()  # choosing kernels takes more than a plain call does
            return self._function(*tensors)
        graph, inputs, output = self._capture
        for captured, tensor in zip(inputs, tensors, strict=True):
            captured.copy_(tensor)
        graph.replay()
        return output

    def _capture_graph(self, tensors: tuple[Tensor, ...]) -> None:
        fraction = torch.cuda.max_memory_allocated() / torch.cuda.mem_get_info()[1]
        if fraction > MAX_GRAPH_MEMORY_FRACTION and not self._pool:
            self._disable(f"training takes {fraction:.0%} of the GPU's memory")
            return
        graph, inputs, stream = torch.cuda.CUDAGraph(), [t.clone() for t in tensors], torch.cuda.current_stream()
        try:
            # thread_local, because the readers go on pinning memory meanwhile.
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                output = self._function(*inputs)
        except RuntimeError as error:
            torch.cuda.set_stream(stream)  # a capture that fails leaves its own stream current
            self._disable(f"the capture failed: {str(error.__context__ or error).splitlines()[0]}")
        else:
            self._capture = graph, inputs, output

    def _disable(self, reason: str) -> None:
        self.is_enabled = False
        log.warning(f"Running {self._name} without CUDA graphs, because {reason}.")
