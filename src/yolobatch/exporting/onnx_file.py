"""ONNX export in upstream YOLOv5's output layout, which FastDeploy and `detect.py` read, or in Ultralytics' layout."""

import functools
from collections.abc import Collection

import numpy as np
import onnx

from yolobatch.exporting import quantization
from yolobatch.exporting.source import ExportArtifact, ExportInput
from yolobatch.inference.backends.runtimes import create_onnx_session
from yolobatch.models.weights.exports import INPUT_NAME, GraphLayout

# FastDeploy bundles ONNX Runtime 1.12, which reads up to opset 17 and IR version 8.
OPSET, IR_VERSION = 12, 7


def to_onnx(export_input: ExportInput) -> ExportArtifact:
    model = export_input.trace_onnx(OPSET, export_input.options.dynamic)
    return _build_artifact(export_input, model, export_input.find_graph_layout(model))


def to_int8_onnx(
    export_input: ExportInput, quantizer: quantization.Quantizer, float_layers: Collection[str]
) -> ExportArtifact:
    model, layout = (
        quantizer.quantize_model(float_layers, whole_layers=True),
        export_input.find_graph_layout(export_input.trace_onnx(quantization.OPSET, True)),
    )
    if not export_input.options.dynamic:
        image_size = export_input.options.img_size
        output_shape = export_input.task.compute_export_shape(
            sum((image_size // stride) ** 2 for stride in layout.strides)
        )
        for value, shape in (
            (model.graph.input[0], (1, 3, image_size, image_size)),
            (model.graph.output[0], output_shape),
        ):
            value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, shape))
    return _build_artifact(export_input, model, layout)


def serialize_onnx_model(
    export_input: ExportInput, model: onnx.ModelProto, layout: GraphLayout, ir_version: int = IR_VERSION
) -> bytes:
    model.ir_version = ir_version
    onnx.helper.set_model_props(model, {key: str(value) for key, value in export_input.build_metadata(layout).items()})
    onnx.checker.check_model(model)
    return model.SerializeToString()


def _build_artifact(export_input: ExportInput, model: onnx.ModelProto, layout: GraphLayout) -> ExportArtifact:
    data = serialize_onnx_model(export_input, model, layout)
    get_session = functools.cache(lambda: create_onnx_session(data, export_input.cores))

    def run_inference(image: np.ndarray) -> np.ndarray:
        return export_input.task.convert_export_output(get_session().run(None, {INPUT_NAME: image})[0][0])

    return ExportArtifact(
        {"": data},
        run_inference,
        not export_input.options.dynamic,
        export_input.create_backend("onnx", (data,), layout),
    )
