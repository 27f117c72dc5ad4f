"""A CPU mock of CUDA graphs: it captures the dispatched operations, and replays them on the same tensors.

Like a real graph, it fixes every Python value at capture time, cannot capture a device-to-host read, and has no effect
until it is replayed.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from yolobatch.training import trainer
from yolobatch.training.data import loader as batches

DEVICE_READ_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def collect_tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def is_device_read(function, args):
    if function is torch.ops.aten.index.Tensor:  # tagged for masks, whatever the indices are
        return any(index.dtype == torch.bool for index in collect_tensors(args[1]))
    return bool(DEVICE_READ_TAGS & set(function.tags))


class OperationRecorder(TorchDispatchMode):
    """Records the operations that would launch a kernel, and those that would synchronize with the device."""

    def __init__(self):
        super().__init__()
        self.launched, self.reads = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and function.namespace != "profiler":
            self.launched.append(function)
            if "_foreach_" in str(function):  # with mismatched strides, CUDA launches one kernel per tensor
                lists = [argument for argument in args if isinstance(argument, list) and collect_tensors(argument)]
                layouts = [[[s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1] for t in ts] for ts in lists]
                self.launched += [function] * len(lists[0]) * any(layout != layouts[0] for layout in layouts)
        if is_device_read(function, args):
            self.reads.append(function)
        return function(*args, **(kwargs or {}))


class MockCUDAGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._operations, self._before = [], {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if is_device_read(function, args) or function is torch.ops.aten.lift_fresh.default:
            raise RuntimeError(f"{function} is not permitted when a stream is capturing")
        for storage in (tensor.untyped_storage() for tensor in collect_tensors(args, kwargs)):
            if storage.data_ptr() not in self._before:
                self._before[storage.data_ptr()] = storage, storage.clone()
        result = function(*args, **(kwargs or {}))
        # In inference mode, operations such as `to` and `reshape` are not decomposed, and may return views or copies.
        is_view = function.is_view and _get_storage_address(args[0]) == _get_storage_address(collect_tensors(result)[0])
        if not is_view and torch.Tag.inplace_view not in function.tags:
            self._operations.append(
                torch.utils._pytree.tree_map(_detach_if_tensor, (function, args, kwargs or {}, result))
            )
        return result

    @contextlib.contextmanager
    def capture(self, **_):
        try:
            with self:
                yield
        finally:
            for storage, contents in self._before.values():
                storage.copy_(contents)

    def replay(self):
        with _disable_current_modes(), torch.no_grad():
            for function, args, kwargs, result in self._operations:
                replayed_result = function(*args, **kwargs)
                for captured_tensor, replayed_tensor in zip(
                    collect_tensors(result), collect_tensors(replayed_result), strict=True
                ):
                    if captured_tensor.data_ptr() != replayed_tensor.data_ptr():
                        captured_tensor.copy_(replayed_tensor)


def _get_storage_address(tensor):
    return tensor.untyped_storage().data_ptr()


def _detach_if_tensor(value):
    return value.detach() if isinstance(value, torch.Tensor) else value


def install_cuda_mocks(monkeypatch, memory_fraction=0.1):
    """Mock the CUDA graph API, and return a list that records the streams passed to `torch.cuda.set_stream`."""
    restored_streams = []
    for name, mock in {
        "CUDAGraph": MockCUDAGraph,
        "graph": MockCUDAGraph.capture,
        "reset_peak_memory_stats": lambda: None,
        "max_memory_allocated": lambda: memory_fraction,
        "mem_get_info": lambda: (0, 1),
        "current_stream": lambda: "training's stream",
        "set_stream": restored_streams.append,
        "graph_pool_handle": object,
    }.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    for module in (batches, trainer):
        monkeypatch.setattr(module, "can_use_cuda_graphs", lambda _options, resources, _device: resources.cuda_graphs)
    return restored_streams
