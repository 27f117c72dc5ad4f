"""A smoke test of the devices that a training run would use."""

import functools
import platform
import threading
from pathlib import Path
from time import perf_counter

import torch

from yolobatch.config.options import JobContext, Resources
from yolobatch.errors import UserError
from yolobatch.inference.devices import create_autocast, get_device_name, resolve_dtype
from yolobatch.models.detector import Detector
from yolobatch.models.spec import load_builtin_spec
from yolobatch.runtime.console import log
from yolobatch.training.distributed import RankContext
from yolobatch.training.launch import run_on_ranks

_GRADIENT_FLOATS = 7_000_000  # the parameter count of yolov5s


def probe_devices(
    devices: list[torch.device], resources: Resources, context: JobContext, temporary_directory: Path
) -> None:
    run_on_ranks(functools.partial(_probe_rank, resources.precision), devices, resources, context, temporary_directory)


def _probe_rank(precision: str, rank: RankContext, _stop: threading.Event) -> None:
    device, dtype = rank.device, resolve_dtype(rank.device, precision)
    with create_autocast(device, dtype):
        logits = Detector(load_builtin_spec("yolov5n"), []).to(device)(torch.rand(2, 3, 64, 64, device=device))
    logits[0].sum().backward()
    log.info(f"{platform.node()}: torch {torch.__version__} computes in {dtype} on its {get_device_name(device)}.")
    if rank.world_size == 1:
        return
    for _ in range(2):  # the first all-reduce includes the connection setup
        values, started = torch.full((_GRADIENT_FLOATS,), rank.rank + 1.0, device=device), perf_counter()
        rank.all_reduce(values)
        if not (values == sum(range(rank.world_size + 1))).all():
            raise UserError(
                f"An all-reduce over {rank.world_size} ranks gave a wrong sum on {platform.node()}, {device}."
            )
    if rank.is_main_process:
        log.info(
            f"An all-reduce of 28 MB over {rank.world_size} ranks took {1000 * (perf_counter() - started):.0f} ms."
        )
