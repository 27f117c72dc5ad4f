"""TorchScript, as an export format and as the input of pnnx."""

import copy
import io
import json

import numpy as np
import torch
from torch import nn

# torch 2.16 no longer exposes these as `torch.jit.load` and `torch.jit.trace`. They are the same functions in 2.11 to
# 2.16, and only the formats that need them import this module.
from torch.jit._serialization import load
from torch.jit._trace import trace

from yolobatch.exporting.modules import build_export_module, create_example_input
from yolobatch.exporting.source import ExportArtifact, ExportInput


def serialize_trace(module: nn.Module, img_size: int, extra_files: dict[str, str] | None = None) -> bytes:
    """Trace `module` on one square image, and return the TorchScript archive."""
    return trace(module, create_example_input(img_size, img_size), check_trace=False).save_to_buffer(
        _extra_files=extra_files or {}
    )


def to_torchscript(export_input: ExportInput) -> ExportArtifact:
    image_size = export_input.options.img_size
    module = build_export_module(copy.deepcopy(export_input.detector), "torchscript", image_size, dynamic=True)
    metadata = export_input.build_metadata() | {"shape": [1, 3, image_size, image_size]}
    archive = serialize_trace(module, image_size, {"config.txt": json.dumps(metadata)})
    loaded = load(io.BytesIO(archive))

    @torch.no_grad()
    def run_inference(nchw_images: np.ndarray) -> np.ndarray:
        with torch.jit.optimized_execution(False):  # otherwise it recompiles for each input shape
            return export_input.task.convert_export_output(loaded(torch.from_numpy(nchw_images))[0].numpy())

    return ExportArtifact({"": archive}, run_inference, needs_square_input=False)
