"""The time of one training step on a GPU, with each design alone and together.

python -m tests.benchmarks.gpu_step [--profile] [MODEL:DESIGN+DESIGN...]
"""

import argparse
import contextlib
import gc
import time
from unittest import mock

import torch

from tests.training.steps import build_trainer_and_loader
from yolobatch.ops import convolution
from yolobatch.training.data import loader as batches
from yolobatch.training.distributed import RankContext
from yolobatch.training.kernel_selection import KernelSelection
from yolobatch.training.optim import muon

# What turns each design off, unless it is a kernel.
DISABLING_PATCHES = {
    "stem": mock.patch.object(convolution, "is_stem", lambda _: False),
    "overlap": mock.patch.object(convolution, "_STREAM_COUNT", 0),
    "muon-streams": mock.patch.object(muon, "_STREAM_COUNT", 0),
    "device-cache": mock.patch.object(batches, "create_device_cache", lambda *_: None),
}
DESIGNS = ["normalization", "augmentation", *DISABLING_PATCHES]
VARIANTS = [*(f"yolov5s:{design}" for design in ("none", *DESIGNS, "all", "all+fp16")), "yolov5su:none", "yolov5su:all"]
WARMUP_STEPS, TIMED_STEPS = 24, 60


def measure_step(variant, batch_size, img_size, profile=False):
    """Return the milliseconds of a step, from the host's cache to the EMA. `variant` may add fp16 and compile."""
    model, _, names = variant.partition(":")
    designs = {design for name in names.split("+") for design in (DESIGNS if name == "all" else [name])}
    kernels = KernelSelection(
        "normalization" in designs, bool(designs & {"stem", "overlap"}), "augmentation" in designs
    )
    options = {"precision": "fp16" if "fp16" in designs else "bf16", "compile": "compile" in designs, "epochs": 100}
    options |= {"images": 8 * batch_size, "boxes": 7, "batch_size": batch_size, "img_size": img_size}
    with contextlib.ExitStack() as stack:
        for name in DISABLING_PATCHES.keys() - designs:
            stack.enter_context(DISABLING_PATCHES[name])
        rank = RankContext(0, 1, torch.device("cuda", 0))
        trainer, loader = build_trainer_and_loader(model, rank, {"frozen_share": 0}, kernels=kernels, **options)
        stream = stack.enter_context(contextlib.closing(loader.iterate_batches(0, 8, kernels.augmentation)))

        def run_steps(count):
            started = time.perf_counter()
            for _ in range(count):
                trainer.forward_backward_step(*next(stream))
                trainer.optimizer_step(trainer.optimizer_step_count)
            torch.cuda.synchronize()
            return (time.perf_counter() - started) / count * 1000

        warmup_seconds = run_steps(WARMUP_STEPS) * WARMUP_STEPS / 1000
        milliseconds = min(run_steps(TIMED_STEPS // 2) for _ in range(2))
        assert trainer.has_finite_weights() and trainer.captured_step.is_captured
        if profile:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
                run_steps(5)
            for event in sorted(profiler.key_averages(), key=lambda event: -event.self_device_time_total)[:45]:
                print(f"{event.self_device_time_total / 5000:7.3f} ms {event.count // 5:4} {event.key[:150]}")
    gc.collect()
    return f"{milliseconds:.2f} ms, {batch_size / milliseconds * 1000:.0f} images/s, warm-up {warmup_seconds:.1f} s"


def measure_steps(variants, batch_size=32, img_size=640, profile=False, tuning=True):
    """One process takes all variants, so that cuDNN tunes each shape once."""
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = tuning
    for variant in variants:
        print(f"step    {variant}: {measure_step(variant, batch_size, img_size, profile)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=VARIANTS)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--img-size", type=int, default=640)
    parser.add_argument("--profile", action="store_true", help="print each kernel's time")
    parser.add_argument("--no-tuning", dest="tuning", action="store_false", help="take cuDNN's heuristic choices")
    measure_steps(**vars(parser.parse_args()))
