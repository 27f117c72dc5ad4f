"""A very small model, saved as the classic code and ultralytics save theirs."""

import io
import sys
import types
from unittest import mock

import torch

from yolobatch.models.detector import Detector
from yolobatch.models.spec import parse_spec

ANCHOR_BASED = b"""nc: 2
depth_multiple: 0.33
width_multiple: 0.25
anchors: [[10, 13, 16, 30], [30, 61, 62, 45]]
backbone:
  - [-1, 1, Conv, [32, 6, 2, 2]]
  - [-1, 1, GhostConv, [32, 3, 2]]
  - [-1, 3, C3, [32, False]]
  - [-1, 1, DWConv, [32, 3, 2]]
  - [-1, 1, SPPF, [32, 5]]
head:
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, 2], 1, Concat, [1]]
  - [[6, 4], 1, Detect, [nc, anchors]]
"""
ANCHOR_FREE = b"""nc: 2
scale: n
scales: {n: [0.33, 0.25, 1024], s: [0.33, 0.5, 1024]}
backbone:
  - [-1, 1, Conv, [32, 3, 4]]
  - [-1, 3, C2f, [32, True]]
  - [-1, 1, C3k2, [64, False, 0.25]]
  - [-1, 1, SPP, [32, [5, 9]]]
head:
  - [[3], 1, Detect, [nc]]
"""


def build_small_weights(text):
    return Detector(parse_spec(text, "small.yaml"), ["cat", "dog"]).to_weights(64)


def build_checkpoint(tensors, attributes, module="models.yolo", **extras):
    """The bytes of a .pt file whose model is of a class in `module`, and has these tensors and attributes."""
    model_class = type("Model", (torch.nn.Module,), {"__module__": module})
    model = model_class()
    vars(model).update(attributes)
    for name, tensor in tensors.items():
        *path, leaf = name.split(".")
        owner = model
        for part in path:
            owner = owner._modules.setdefault(part, torch.nn.Module())
        owner.register_buffer(leaf, torch.as_tensor(tensor))
    packages = {module.partition(".")[0]: types.ModuleType("package"), module: types.ModuleType(module)}
    packages[module].Model = model_class
    with mock.patch.dict(sys.modules, packages):
        torch.save({"model": model, **extras}, buffer := io.BytesIO())
    return buffer.getvalue()
