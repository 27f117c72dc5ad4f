"""The torch modules that are exported."""

import torch
from torch import Tensor, nn

from yolobatch.models.detector import Detector
from yolobatch.models.heads.anchor_free import build_ultralytics_config, set_class_count
from yolobatch.models.vendor import DetectionModel
from yolobatch.tasks.task import ExportLayout


class _DecodingModel(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor) -> Tensor:
        return self.detector.head.decode(self.detector(images))


def build_export_module(detector: Detector, target: str, img_size: int, dynamic: bool = False) -> nn.Module:
    """Return a fused model whose output has the task's `ExportLayout`."""
    if detector.spec.task.export_layout is ExportLayout.YOLOV5:
        return _DecodingModel(detector.to_fused()).eval()
    model = to_ultralytics_model(detector).fuse(verbose=False)
    for module in model.modules():
        if hasattr(module, "forward_split"):  # one Split, where `chunk` is traced as arithmetic on shapes
            module.forward = module.forward_split
    model.set_head_attr(export=True, format=target, dynamic=dynamic)
    model(create_example_input(img_size, img_size))  # caches the grid, which tracing records as a constant
    return model


def to_ultralytics_model(detector: Detector) -> DetectionModel:
    """Convert an anchor-free `detector` to Ultralytics' `DetectionModel`."""
    model = DetectionModel(build_ultralytics_config(detector.spec), verbose=False)
    set_class_count(model.model[-1], detector.spec.nc)
    model.yaml["nc"] = detector.spec.nc
    model.load_state_dict(detector.state_dict())
    model.names, model.task = dict(enumerate(detector.classes)), "detect"
    return model.eval().requires_grad_(False)


def create_example_input(height: int, width: int) -> Tensor:
    return torch.zeros(1, 3, height, width)
