"""Selection of fused GPU kernels. Each is compared with its reference on first use, and the result is cached."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

from yolobatch import ops
from yolobatch.config.options import Resources, TrainOptions
from yolobatch.models.weights.inputs import get_cache_directory
from yolobatch.runtime.console import log
from yolobatch.storage import Location, compute_digest

_CHECK_MODULE, _CHECK_TIMEOUT_SECONDS = "yolobatch.training.kernel_checks", 300


class KernelSelection(NamedTuple):
    """For each operation, whether its fused kernel replaces the reference implementation."""

    normalization: bool = False
    convolution: bool = False
    augmentation: bool = False
    nms: bool = False


class KernelCheckResult(msgspec.Struct):
    is_selected: bool
    reason: str


def can_use_cuda_graphs(options: TrainOptions, resources: Resources, device: torch.device) -> bool:
    return device.type == "cuda" and resources.cuda_graphs and not (options.multi_scale or options.rect)


def select_kernels(device: torch.device, dtype: torch.dtype) -> KernelSelection:
    """Return the fused kernels to use on `device`.

    Call before the ranks start: they inherit the directory of compiled kernels through the environment.
    """
    if device.type != "cuda" or not (triton := importlib.util.find_spec("triton")):
        return KernelSelection()
    directory = _find_writable_cache()
    os.environ.setdefault("TRITON_CACHE_DIR", str(directory / "triton"))
    sources = [*sorted(Path(ops.__file__).parent.glob("*.py")), Path(str(triton.origin))]
    cache_key = [torch.cuda.get_device_name(device), torch.__version__, str(dtype), *map(Path.read_text, sources)]
    results = load_check_results(directory / f"{compute_digest(json.dumps(cache_key).encode())}.json", device, dtype)
    summaries = (
        f"{name} {'fused' if result.is_selected else 'unfused'} ({result.reason})" for name, result in results.items()
    )
    log.info(f"GPU kernels: {', '.join(summaries)}.")
    return KernelSelection(**{name: result.is_selected for name, result in results.items()})


def load_check_results(cache_file: Path, device: torch.device, dtype: torch.dtype) -> dict[str, KernelCheckResult]:
    """Return the results in `cache_file`, or run the kernel checks and cache their results.

    The checks run in a subprocess, because an illegal memory access invalidates the CUDA context. A check that fails to
    finish, on a node without a C compiler for example, is not cached.
    """
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(cache_file.read_bytes(), type=dict[str, KernelCheckResult])
    log.info("Comparing the fused kernels with their references, once for this kind of GPU.")
    command = [sys.executable, "-m", _CHECK_MODULE, str(device), str(dtype).removeprefix("torch.")]
    try:
        process = subprocess.run(command, capture_output=True, timeout=_CHECK_TIMEOUT_SECONDS, check=True)
        report = process.stdout.splitlines()[-1]
    except subprocess.SubprocessError as error:
        failure_reason = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip().rpartition("\n")[2]
        log.warning(f"The check of the fused kernels failed: {failure_reason or error}")
        return dict.fromkeys(KernelSelection._fields, KernelCheckResult(False, "not checked"))
    with suppress(OSError):  # if the disk quota is exceeded, the next run repeats the check
        Location.from_url(cache_file).write(report)
    return msgspec.json.decode(report, type=dict[str, KernelCheckResult])


def _find_writable_cache() -> Path:
    """Return a writable directory for the kernel cache.

    A container may have no writable home directory, but shares the node's temporary directory.
    """
    with suppress(OSError):
        (directory := Path(get_cache_directory().path, "kernels")).mkdir(parents=True, exist_ok=True)
        if os.access(directory, os.W_OK):
            return directory
    (directory := Path(tempfile.gettempdir(), f"yolobatch-kernels-{os.getuid()}")).mkdir(mode=0o700, exist_ok=True)
    # The compiled kernels are loaded as code, so a directory that another user created is not trusted.
    return directory if directory.lstat().st_uid == os.getuid() else Path(tempfile.mkdtemp())
