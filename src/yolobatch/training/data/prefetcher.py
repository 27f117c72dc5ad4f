"""Host-to-device copies of batches, overlapped with the computation of previous steps."""

from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

# The number of steps that the host may run ahead of the GPU. Each holds a batch in host and GPU memory.
_MAX_PENDING_STEPS = 3


class DevicePrefetcher:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pending_steps: deque[torch.cuda.Event] = deque()

    def limit_pending_steps(self) -> None:
        """Block while too many steps are pending. Call once per step: CUDA graphs launch far faster than they run."""
        if self._stream:
            self._pending_steps.append(torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True)))
            if len(self._pending_steps) >= _MAX_PENDING_STEPS:
                self._pending_steps.popleft().synchronize()

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            uploaded = [tensor.to(self._device, non_blocking=True) for tensor in tensors]
        if self._stream:
            (compute := torch.cuda.current_stream()).wait_stream(self._stream)
            for tensor in uploaded:
                tensor.record_stream(compute)
        return uploaded
