"""Export of an anchor-free model as an Ultralytics checkpoint."""

import io

import numpy as np
import torch

from yolobatch.exporting.modules import to_ultralytics_model
from yolobatch.exporting.source import ExportArtifact, ExportInput
from yolobatch.models.weights.exports import METADATA_KEY


def to_ultralytics(export_input: ExportInput) -> ExportArtifact:
    model, buffer = to_ultralytics_model(export_input.detector), io.BytesIO()
    setattr(model, METADATA_KEY, export_input.weights.serialize_metadata())
    torch.save({"model": model, "train_args": {"task": "detect", "imgsz": export_input.options.img_size}}, buffer)

    def run_inference(nchw_images: np.ndarray) -> np.ndarray:
        return export_input.task.convert_export_output(model(torch.from_numpy(nchw_images))[0][0].numpy())

    return ExportArtifact({"": buffer.getvalue()}, run_inference, needs_square_input=False)
