"""Selection of a process's compute device and precision."""

import os
import re
import shutil
import subprocess
import warnings

import torch

from yolobatch.config.fields import parse_gpu_indices
from yolobatch.errors import UserError
from yolobatch.runtime.allocator import disable_malloc_trim

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MIN_DRIVER_VERSIONS = {12: 525, 13: 580}  # by CUDA's major version
_CUDA_13_CAPABILITY = (7, 5)  # the minimum compute capability that CUDA 13 supports


def choose_devices(device: str, gpus: int | None, count: int) -> list[torch.device]:
    """Return one device for each of `count` processes.

    GPU indices are relative to the visible devices; CUDA_VISIBLE_DEVICES is not modified.
    """
    if device == "cpu":
        return [torch.device("cpu")] * count
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's warning about an unusable GPU includes inapplicable hints
        if not torch.cuda.is_available():
            reason = _diagnose_driver()
            if device == "auto" and gpus is None and not reason:
                return [torch.device("cpu")] * count
            reason = reason or f"torch {torch.__version__} finds no CUDA device. Check the driver with nvidia-smi"
            raise UserError(f"The GPU cannot be used: {reason}. To work on the CPU instead, pass --device cpu.")
        indices = parse_gpu_indices(device)[:count] or list(range(count))
        if max(indices) >= (visible_count := torch.cuda.device_count()):
            raise UserError(
                f"GPU {max(indices)} is needed, but only {visible_count} are visible. Lower --gpus or --device."
            )
        for index in indices:
            _validate_gpu_architecture(index)
    return [torch.device("cuda", index) for index in indices]


def _diagnose_driver() -> str | None:
    """Return why torch cannot use this machine's GPU, or None if it has none or CUDA_VISIBLE_DEVICES hides all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles") or not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    output = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    if "version mismatch" in output:
        return "the driver's libraries do not match its kernel module. Restart the machine"
    if not (match := re.match(r"(.+), ((\d+)[\d.]+)$", output, re.MULTILINE)):
        return None
    name, driver, major = match[1], match[2], int(match[3])
    hint = _format_install_hint("13" if major >= _MIN_DRIVER_VERSIONS[13] else "12.6")
    if not torch.version.cuda:
        return f"this machine has a {name}, but torch {torch.__version__} is built without CUDA. {hint}"
    if major < (min_version := _MIN_DRIVER_VERSIONS.get(int(torch.version.cuda.partition(".")[0]), 0)):
        hint = hint if major >= _MIN_DRIVER_VERSIONS[12] else "Have the driver updated"
        return f"the {name} has driver {driver}, and CUDA {torch.version.cuda} needs {min_version} or later. {hint}"
    return f"CUDA does not start on the {name}, with driver {driver}. Check CUDA_VISIBLE_DEVICES and nvidia-smi"


def _validate_gpu_architecture(index: int) -> None:
    """Raise UserError if torch has no kernels for the GPU `index`.

    Machine code runs on later GPUs of the same major compute capability, and PTX on all later GPUs.
    """
    capability = torch.cuda.get_device_capability(index)
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(archs := torch.cuda.get_arch_list())):
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return
    if torch.version.cuda:  # a ROCm build uses different architecture names
        raise UserError(
            f"The GPU cannot be used: the {torch.cuda.get_device_name(index)} has compute capability "
            f"{capability[0]}.{capability[1]}, and torch {torch.__version__} has kernels for {' '.join(archs)} only. "
            f"{_format_install_hint('13' if capability >= _CUDA_13_CAPABILITY else '12.6')}."
        )


def _format_install_hint(cuda: str) -> str:
    return f"Install the CUDA {cuda} build with `make setup CUDA={cuda}`, or for an image `make image sif CUDA={cuda}`"


def get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def bind_thread(device: torch.device) -> None:
    """Set this thread's CUDA device. A new thread defaults to GPU 0, where every rank would allocate memory."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def resolve_dtype(device: torch.device, precision: str) -> torch.dtype:
    """Return the dtype for `precision`.

    `auto` selects the narrowest dtype that `device` supports natively, because emulation is slower than float32.
    """
    major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else None
    if precision == "bf16" and major is not None and major < 8:
        raise UserError(f"The {get_device_name(device)} has no bfloat16. Leave out --precision.")
    if precision != "auto":
        return _DTYPES[precision]
    if major is not None:
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    has_native_bf16 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_native_bf16 else torch.float32


def create_autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # A CUDA graph would retain cached weight casts indefinitely, and each weight is used only once per forward pass.
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def tune_allocator(device: torch.device) -> None:
    if device.type == "cpu":
        disable_malloc_trim()
