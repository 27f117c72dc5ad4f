"""Running independent work beside the current CUDA stream. In a CUDA graph it becomes parallel branches."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class SideStreams:
    """On another device than a GPU, the work runs where it is."""

    def __init__(self, device: torch.device, count: int) -> None:
        self._streams = [torch.cuda.Stream(device) for _ in range(count if device.type == "cuda" else 0)]
        self._forked: set[torch.cuda.Stream] = set()
        self._inputs: list[torch.Tensor] = []

    @contextmanager
    def fork(self, index: int, *inputs: torch.Tensor) -> Iterator[None]:
        """Run the block on a side stream, after the current stream's work so far. `inputs` are held until `join`."""
        if not self._streams:
            yield
            return
        stream = self._streams[index % len(self._streams)]
        stream.wait_stream(torch.cuda.current_stream())
        self._forked.add(stream)
        self._inputs += inputs
        with torch.cuda.stream(stream):
            yield

    def join(self) -> None:
        while self._forked:
            torch.cuda.current_stream().wait_stream(self._forked.pop())
        self._inputs.clear()
