"""Choosing the runtime for a model. Only the chosen one is imported."""

import importlib.util
import pkgutil

from yolobatch.config.fields import parse_gpu_indices
from yolobatch.errors import UserError
from yolobatch.inference.backends.export_backend import ExportBackend
from yolobatch.inference.predictor import Backend
from yolobatch.models.weights.files import Weights
from yolobatch.runtime.allocator import disable_malloc_trim

TORCH_REQUIRED_MESSAGE = (
    "This environment has no torch, so it runs only ONNX and OpenVINO exports. "
    "Give one of those, or install all of yolobatch."
)


def load_backend(weights: Weights, device: str, precision: str, gpus: int | None = None) -> Backend:
    if weights.exported:
        if device == "cuda" or parse_gpu_indices(device):
            raise UserError("yolobatch runs an export on the CPU. Pass --device cpu, or the weights that it came from.")
        return ExportBackend(weights, precision)
    if importlib.util.find_spec("torch") is None:
        raise UserError(TORCH_REQUIRED_MESSAGE)
    torch_backend = pkgutil.resolve_name("yolobatch.inference.backends.torch_backend:TorchBackend")
    return torch_backend.from_weights(weights, device, precision, gpus)


def load_tuned_backend(weights: Weights, device: str, precision: str, gpus: int | None = None) -> Backend:
    """Call `load_backend` and, on a CPU, tune the process-wide allocator. For commands, which own their process."""
    backend = load_backend(weights, device, precision, gpus)
    if str(get_backend_device(backend)) == "cpu":
        disable_malloc_trim()
    return backend


def get_backend_device(backend: Backend) -> object:
    """Return the torch device of `backend`, or "cpu" for an export."""
    return getattr(backend, "device", "cpu")
