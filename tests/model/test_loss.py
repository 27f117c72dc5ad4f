import torch
from torch.utils._python_dispatch import TorchDispatchMode

from yolobatch.config.hyperparameters import Hyperparameters
from yolobatch.models.detector import Detector
from yolobatch.models.losses.anchor_based import AnchorLoss
from yolobatch.models.spec import load_builtin_spec

TARGETS = torch.tensor([[0, 0, 20, 30, 18, 25], [1, 0, 40, 12, 30, 16.0]])


def build_model_and_loss(class_count):
    torch.manual_seed(0)
    spec = load_builtin_spec("yolov5n")
    detector = Detector(spec.replace_head(class_count, spec.anchors_px), [""] * class_count)
    return detector, AnchorLoss(detector.head, Hyperparameters(), 64), detector(torch.rand(2, 3, 64, 64))


def test_padding_rows_change_neither_loss_nor_gradient():
    _, loss, logits = build_model_and_loss(3)
    unpadded, padded = (loss(logits, rows) for rows in (TARGETS, torch.cat([TARGETS, torch.zeros(5, 6)])))
    torch.testing.assert_close(unpadded, padded)
    torch.testing.assert_close(torch.autograd.grad(unpadded.sum(), logits), torch.autograd.grad(padded.sum(), logits))


def test_one_class_is_scored_by_objectness_alone():
    detector, loss, logits = build_model_and_loss(1)
    assert loss(logits, TARGETS)[2] == 0
    assert (detector.head.decode(logits)[..., 5] == 1).all()


def test_the_loss_never_synchronizes_with_the_device():
    _, loss, logits = build_model_and_loss(3)
    dispatched_ops = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            dispatched_ops.add(function)
            return function(*args, **(kwargs or {}))

    with Watch():
        loss(logits, TARGETS).sum().backward()
    assert len(dispatched_ops) > 20
    synchronizing_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert not [function for function in dispatched_ops if synchronizing_tags & set(function.tags)]
