"""The input and output types of the format converters."""

import copy
import io
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
import onnx
import torch

from yolobatch.config.options import ExportOptions
from yolobatch.errors import UserError
from yolobatch.exporting.modules import build_export_module, create_example_input
from yolobatch.inference.backends.export_backend import ExportBackend
from yolobatch.inference.backends.onnx_network import find_ancestor_nodes
from yolobatch.inference.predictor import Backend
from yolobatch.inference.thresholds import Thresholds
from yolobatch.models.detector import Detector
from yolobatch.models.weights.exports import INPUT_NAME, METADATA_KEY, OUTPUT_NAME, ExportedModel, GraphLayout, Runtime
from yolobatch.models.weights.files import Weights
from yolobatch.structures.detections import Detections
from yolobatch.tasks.task import ExportLayout

# ultralytics decodes any detection output as (batch, 4 + classes, boxes), without checking its shape. It calls int() on
# the metadata key `batch`, which `detect.py` does not read, so this value becomes the text of a ValueError at load.
_ULTRALYTICS_REJECTION = (
    "ultralytics cannot decode an anchor-based YOLOv5 export. Use yolobatch.load or YOLOv5's detect.py, "
    "or train an anchor-free model, such as --cfg yolov5nu."
)


class ExportArtifact(NamedTuple):
    files: dict[str, bytes]  # by name in the format's directory; the key is "" for a single-file format
    # Runs `files` in their runtime: float32 (1, 3, height, width) to (boxes, 5 + classes), upstream YOLOv5's layout.
    run: Callable[[np.ndarray], np.ndarray]
    needs_square_input: bool  # `run` accepts only `img_size` by `img_size` inputs
    backend: Backend | None = None  # set if yolobatch has an inference backend for the format
    detect: Callable[[np.ndarray, Thresholds], Detections] | None = None  # set if the model takes a raw image


class ExportInput:
    """The trained model and the export options."""

    def __init__(self, weights: Weights, options: ExportOptions, cores: int) -> None:
        self.weights, self.options, self.cores = replace(weights, img_size=options.img_size), options, cores
        if weights.tiling and options.img_size < weights.tiling.window:
            raise UserError(
                f"These weights take {weights.tiling.format_summary()}. Give an --img-size of at least that."
            )
        self.detector = Detector.from_weights(weights).eval().requires_grad_(False)
        self.detector.validate_image_size(options.img_size)
        self.task = weights.spec.task
        self._traced: dict[tuple[int, bool], bytes] = {}

    def trace_onnx(self, opset: int, dynamic: bool) -> onnx.ModelProto:
        """Return the model traced to ONNX, with input `images` (RGB in [0, 1]) and output `output0`."""
        if (opset, dynamic) not in self._traced:
            buffer, image_size, boxes_axis = io.BytesIO(), self.options.img_size, self.task.export_box_axis
            axes = {INPUT_NAME: {0: "batch", 2: "height", 3: "width"}, OUTPUT_NAME: {0: "batch", boxes_axis: "boxes"}}
            torch.onnx.export(
                build_export_module(copy.deepcopy(self.detector), "onnx", image_size, dynamic),
                (create_example_input(image_size, image_size),),
                buffer,  # type: ignore[arg-type]
                input_names=[INPUT_NAME],
                output_names=[OUTPUT_NAME],
                dynamic_axes=axes if dynamic else None,
                opset_version=opset,
                dynamo=False,  # the tracing exporter is the one that writes opsets before 18
            )
            self._traced[opset, dynamic] = buffer.getvalue()
        return onnx.load_from_string(self._traced[opset, dynamic])

    def find_graph_layout(self, model: onnx.ModelProto) -> GraphLayout:
        """Return the logit tensors, strides and input shape support of `model`, a result of `trace_onnx`."""
        head_pattern = rf"model\.{len(self.detector.model) - 1}\.(?:m\.(\d+)|cv[23]\.(\d+)\.2)\.weight$"
        strides = self.detector.head.strides
        logits: list[list[str]] = [[] for _ in strides]
        for node in model.graph.node:  # the box branch precedes the class branch
            if node.op_type == "Conv" and (match := re.search(head_pattern, node.input[1])):
                logits[int(match[1] or match[2])].append(node.output[0])
        is_dynamic = bool(model.graph.input[0].type.tensor_type.shape.dim[2].dim_param)
        layers = find_ancestor_nodes(model.graph, GraphLayout(logits, strides).outputs)
        any_shape = is_dynamic or all(node.op_type != "Reshape" for node in layers)
        return GraphLayout(logits, strides, any_shape)

    def build_metadata(self, layout: GraphLayout | None = None) -> dict[str, object]:
        """Return the metadata that upstream YOLOv5's `detect.py`, Ultralytics and yolobatch read from an export."""
        metadata: dict[str, object] = {"stride": self.detector.stride, "names": dict(enumerate(self.weights.classes))}
        if self.task.export_layout is ExportLayout.YOLOV5:
            metadata["batch"] = _ULTRALYTICS_REJECTION
        else:
            metadata |= {"task": "detect", "batch": 1, "imgsz": [self.options.img_size] * 2}
        extra = {"graph": msgspec.to_builtins(layout)} if layout else {}
        return metadata | {METADATA_KEY: self.weights.serialize_metadata(**extra)}

    def create_backend(self, runtime: Runtime, files: tuple[bytes, ...], layout: GraphLayout) -> Backend:
        """Return the backend with which `predict` would run `files`."""
        exported = replace(self.weights, tensors={}, file="The export", exported=ExportedModel(runtime, files, layout))
        return ExportBackend(exported, "auto", self.cores)
