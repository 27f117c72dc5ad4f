"""Tests of the CUDA code path that run without a GPU. `make bench-gpu` checks the rest."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.training import stand_in
from tests.training.steps import build_trainer_and_loader, train_steps
from yolobatch.models.losses.anchor_based import AnchorLoss
from yolobatch.ops.cuda_graphs import EAGER_CALLS, CUDAGraphFunction
from yolobatch.runtime.console import capture_messages, log
from yolobatch.training import trainer as trainer_module
from yolobatch.training.distributed import RankContext
from yolobatch.training.kernel_selection import KernelSelection

SINGLE_RANK = RankContext(0, 1, torch.device("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "precision"), [("yolov5n", "fp32"), ("yolov5n", "fp16"), ("yolo26n", "fp32")])
def test_captured_steps_equal_eager_steps(monkeypatch, model, precision):
    """Covers changes that a CUDA graph could miss: a new epoch's loss weights, and more targets than its capacity."""
    stand_in.install_cuda_mocks(monkeypatch)
    states, warmup_steps = [], EAGER_CALLS + 2
    for use_graphs in (True, False):
        trainer, batches = build_trainer_and_loader(
            model, SINGLE_RANK, {"mixup": 0.5}, kernels=KernelSelection(convolution=True), precision=precision, epochs=5
        )
        if not use_graphs:  # keep the target padding, which affects the summation order
            trainer.captured_step = trainer._accumulate_gradients
            monkeypatch.setattr(CUDAGraphFunction, "__call__", lambda self, *tensors: self._function(*tensors))
        stream = batches.iterate_batches(0, 1)
        losses = [train_steps(trainer, stream, range(warmup_steps))]
        assert not use_graphs or trainer.captured_step.is_captured
        trainer.loss.start_epoch(0, 32) if isinstance(trainer.loss, AnchorLoss) else trainer.start_epoch(3)
        losses.append(train_steps(trainer, stream, range(warmup_steps, warmup_steps + 1)))
        crowded = ((images, targets.repeat(4, 1)) for images, targets in stream)
        losses += [train_steps(trainer, crowded, range(1)), train_steps(trainer, stream, range(warmup_steps))]
        assert not use_graphs or trainer.captured_step.is_captured
        states.append([torch.cat(losses), trainer._get_state_tensors()])
    assert states[0][0].isfinite().all()
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["yolov5s", "yolov5nu"])
def test_a_distributed_step_stays_within_its_kernel_launch_budget(monkeypatch, model):
    stand_in.install_cuda_mocks(monkeypatch)
    monkeypatch.setattr(trainer_module, "_TARGET_HEADROOM", 4)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda flat: flat.mul_(4))
    trainer, batches = build_trainer_and_loader(model, RankContext(0, 4, torch.device("cpu")), batch_size=8)
    stream = batches.iterate_batches(0, 1)
    train_steps(trainer, stream, range(EAGER_CALLS + 1))
    with stand_in.OperationRecorder() as recorder:
        train_steps(trainer, stream, range(1))
    assert trainer.captured_step.is_captured and not recorder.reads
    assert 10 < len(recorder.launched) <= 50, recorder.launched


class SameDeviceChecker(TorchDispatchMode):
    """Asserts that all operands are on one device, as CUDA does. The meta device's own checks are weaker."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        devices = {tensor.device.type for tensor in stand_in.collect_tensors(args, kwargs) if tensor.ndim}
        assert len(devices) < 2 or function is torch.ops.aten.copy_.default, f"{function} has a tensor on the host"
        return function(*args, **(kwargs or {}))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["yolov5n", "yolov8n", "yolo26n"])
@pytest.mark.parametrize("hyp", [{}, {"degrees": 9, "mixup": 1, "fl_gamma": 1.5, "cls_pw": 2}], ids=["plain", "varied"])
def test_no_tensor_of_a_step_is_left_on_the_host(monkeypatch, model, hyp):
    monkeypatch.setattr(trainer_module, "create_autocast", lambda *_: torch.autocast("cpu", enabled=False))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    trainer, batches = build_trainer_and_loader(model, RankContext(0, 1, torch.device("meta")), hyp)
    with SameDeviceChecker():
        images, targets = next(batches.iterate_batches(0, 1))
        assert trainer.forward_backward_step(images, targets).device.type == "meta"
        with pytest.raises(AssertionError, match="on the host"):
            trainer.forward_backward_step(images, torch.ones(3, 6))


@pytest.mark.parametrize(("memory", "reason"), [(0.1, "the capture failed: aten._local_scalar"), (0.7, "takes 70%")])
def test_an_uncaptured_function_logs_the_reason_and_runs_eagerly(monkeypatch, memory, reason):
    restored_streams, total = stand_in.install_cuda_mocks(monkeypatch, memory), torch.zeros(())
    function = CUDAGraphFunction(lambda value: total.add_(value) * float(value), "adding")
    log.setLevel("INFO")
    with capture_messages() as lines:
        assert [int(function(torch.tensor(2.0))) for _ in range(6)] == [4, 8, 12, 16, 20, 24]
    assert len(lines) == 1 and reason in lines[0]
    assert restored_streams == (["training's stream"] if memory < 0.6 else [])
