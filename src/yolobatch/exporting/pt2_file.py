"""A `torch.export` program, the successor of TorchScript, with the input and the output of the ONNX model."""

import copy
import io
import json

import numpy as np
import torch
from torch.export import Dim
from torch.fx.experimental import _config as shape_config

from yolobatch.exporting.modules import build_export_module
from yolobatch.exporting.source import ExportArtifact, ExportInput


def to_pt2(export_input: ExportInput) -> ExportArtifact:
    image_size, stride, is_dynamic = (
        export_input.options.img_size,
        export_input.detector.stride,
        export_input.options.dynamic,
    )
    module = build_export_module(copy.deepcopy(export_input.detector), "pt2", image_size, is_dynamic)
    if is_dynamic:
        # torch.export specializes a dimension whose example value is 1, and unifies those with equal values.
        images = torch.zeros(2, 3, 3 * stride, 4 * stride)
        dimensions = {0: Dim("batch"), 2: stride * Dim("row_count"), 3: stride * Dim("column_count")}
        # Without this, the program's guards reject a height or width of exactly one stride.
        with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            program = torch.export.export(module, (images,), dynamic_shapes=(dimensions,))
    else:
        program = torch.export.export(module, (torch.zeros(1, 3, image_size, image_size),))
    program.example_inputs = None  # otherwise the archive stores them
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={"config.txt": json.dumps(export_input.build_metadata())})
    loaded = torch.export.load(io.BytesIO(buffer.getvalue())).module()

    def run_inference(nchw_images: np.ndarray) -> np.ndarray:
        return export_input.task.convert_export_output(loaded(torch.from_numpy(nchw_images))[0].numpy())

    return ExportArtifact({"": buffer.getvalue()}, run_inference, needs_square_input=not is_dynamic)
