"""Checks of the CUDA path. Each takes the device and a folder of its own, and returns what it found."""

import os
import signal
import subprocess

import numpy as np
import onnxruntime
import torch

import yolobatch
from tests.harness import COMMAND, read_json
from tests.training.steps import build_trainer_and_loader, train_steps
from yolobatch.ops.cuda_graphs import CUDAGraphFunction
from yolobatch.training.distributed import RankContext, join_process_group
from yolobatch.training.kernel_selection import KernelSelection, load_check_results

CPU = torch.device("cpu")


def run_command(*arguments):
    done = subprocess.run([*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0 and "without CUDA graphs" not in done.stdout, done.stdout[-3000:]
    return done.stdout


def _compute_losses(model, rank, steps, **options):
    trainer, batches = build_trainer_and_loader(model, rank, img_size=128, batch_size=8, **options)
    terms = train_steps(trainer, batches.iterate_batches(0, 2, trainer.kernels.augmentation), range(steps)).cpu()
    if rank.on_gpu and options.get("cuda_graphs", True):
        assert trainer.captured_step.is_captured, "the graph was not recorded"
    return terms


def pictures(device, _folder):
    for hyp in ({}, {"mixup": 0.5, "degrees": 20, "perspective": 0.001}):
        streams = (
            build_trainer_and_loader("yolov5n", RankContext(0, 1, on), hyp)[1].iterate_batches(0, 2)
            for on in (device, CPU)
        )
        for _, ours, expected in zip(range(10), *streams, strict=False):
            torch.testing.assert_close([tensor.cpu() for tensor in ours], expected, atol=1e-2, rtol=0)
    return "augmented batches equal the CPU's"


def graphs(device, _folder):
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    for model in ("yolov5n", "yolov5nu", "yolo26n"):
        # So low a rate that rounding does not grow from step to step.
        options = {"hyp": {"lr0": 1e-6, "warmup_bias_lr": 1e-6}}
        direct = _compute_losses(model, RankContext(0, 1, device), 10, cuda_graphs=False, **options)
        torch.testing.assert_close(
            direct[:2], _compute_losses(model, RankContext(0, 1, CPU), 2, **options), rtol=5e-3, atol=1e-4
        )
        torch.testing.assert_close(
            _compute_losses(model, RankContext(0, 1, device), 10, **options), direct, rtol=5e-3, atol=1e-4
        )
    return "recorded for three heads, with the losses of direct steps and of the CPU"


def kernels(device, directory):
    """Also past 2^31 elements, where 32-bit offsets would wrap."""
    if device.type != "cuda":
        return "needs a GPU"
    from yolobatch.ops.normalization_kernel import Branch, normalize_activate

    verdicts = load_check_results(directory / "verdicts.json", device, torch.bfloat16)
    assert all(verdict.reason.endswith("x") for verdict in verdicts.values()), verdicts
    torch.backends.cudnn.allow_tf32 = False
    for model in ("yolov5n", "yolov5nu", "yolo26n"):
        rank, options = RankContext(0, 1, device), {"hyp": {"lr0": 1e-6, "warmup_bias_lr": 1e-6}}
        fused = _compute_losses(model, rank, 10, kernels=KernelSelection(True, True, True, True), **options)
        torch.testing.assert_close(
            fused, _compute_losses(model, rank, 10, cuda_graphs=False, **options), rtol=5e-3, atol=1e-4
        )
    if torch.cuda.mem_get_info(device)[0] > 30 << 30:
        norm = torch.nn.BatchNorm2d(64).to(device)
        x = torch.randn(1, 1024, 1024, 64, device=device, dtype=torch.bfloat16)
        results = []
        for copies in (1, 33):
            leaf = x.repeat(copies, 1, 1, 1).permute(0, 3, 1, 2).requires_grad_()
            y = normalize_activate([Branch(norm, leaf)])
            results.append([y[-1].detach().clone(), torch.autograd.grad(y, leaf, leaf.detach())[0][-1].clone()])
        torch.testing.assert_close(*results, rtol=2e-2, atol=1e-2)
    return "the losses of unfused steps; " + ", ".join(f"{name} {verdict.reason}" for name, verdict in verdicts.items())


def failed_recording(device, _folder):
    if device.type != "cuda":
        return "needs a GPU"
    function, stream = CUDAGraphFunction(lambda x: x * float(x), "a read"), torch.cuda.current_stream()
    assert [int(function(torch.full((), 3.0, device=device))) for _ in range(6)] == [9] * 6
    assert not function.is_captured and torch.cuda.current_stream() == stream
    assert _compute_losses("yolov5n", RankContext(0, 1, device), 8).isfinite().all()
    return "work goes on, on its own stream"


def nccl(device, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    join_process_group(RankContext(0, 1, device), None, 60, folder)
    one_of_two = RankContext(0, 2, device)  # so that it does all-reduce, in a group of one
    assert _compute_losses("yolov5n", one_of_two, 8).isfinite().all() and one_of_two.all_reduce_any(True)
    torch.distributed.destroy_process_group()
    if (gpus := torch.cuda.device_count()) < 2:
        return "all-reduces between recorded steps, in a group of one"
    return f"{gpus} GPUs: " + _run_demo(device, folder, "--gpus", gpus)


def _run_demo(device, folder, *options):
    run_command("demo", "--out", folder, "--device", device.type, *options)
    score = read_json(folder / "runs/exp/metrics.json")["map50"]
    assert score >= 0.8, score
    return f"the demo reaches mAP50 {score:.2f}"


def float16(device, folder):
    return _run_demo(device, folder, "--precision", "fp16")


def bfloat16(device, folder):
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8:
        return "this GPU has none"
    return _run_demo(device, folder, "--precision", "bf16")


def anchor_free(device, folder):
    return _run_demo(device, folder, "--cfg", "yolov5nu")


def resume_predict_export(device, folder):
    options = ["demo", "--out", str(folder), "--device", device.type]
    with subprocess.Popen([*COMMAND, *options], stdout=subprocess.PIPE, text=True) as stopped:
        assert any(line.startswith("Epoch 10/") for line in stopped.stdout)
        stopped.send_signal(signal.SIGTERM)
        assert stopped.wait() == 75
    assert "resuming at step" in run_command(*options)
    run, images = folder / "runs/exp", folder / "source/JPEGImages"
    score = read_json(run / "metrics.json")["map50"]
    assert score >= 0.8, score

    run_command("predict", "--out", folder, "--source", images, "--device", device.type, "--no-pictures")
    found = read_json(next(run.glob("predictions/*/detections.json")))
    files = sorted(images.iterdir())
    expected = yolobatch.load(run, device="cpu", precision="fp32")(files)
    assert abs(len(found) / sum(map(len, expected)) - 1) < 0.02
    for ours, theirs in zip(
        yolobatch.load(run, device=device.type, precision="fp32")(files[:20]), expected, strict=False
    ):
        np.testing.assert_allclose(np.sort(ours.boxes, 0), np.sort(theirs.boxes, 0), atol=0.5)
    session = onnxruntime.InferenceSession(run / "export/model.onnx")
    assert np.isfinite(session.run(None, {"images": np.zeros((1, 3, 128, 128), np.float32)})[0]).all()
    return f"stopped and resumed to mAP50 {score:.2f}; {len(found)} predictions as on the CPU; the export runs"


CHECKS = [pictures, graphs, kernels, failed_recording, nccl, float16, bfloat16, anchor_free, resume_predict_export]
