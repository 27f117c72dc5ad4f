"""OpenVINO IR export, with the same input and output as the ONNX model."""

import functools
import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx

from yolobatch.config.export_formats import OPENVINO_FILES
from yolobatch.config.yaml_file import dump_yaml
from yolobatch.exporting import quantization
from yolobatch.exporting.source import ExportArtifact, ExportInput
from yolobatch.inference.backends.runtimes import get_openvino_core, import_runtime
from yolobatch.models.weights.exports import METADATA_KEY
from yolobatch.tasks.task import ExportLayout


def to_openvino(export_input: ExportInput) -> ExportArtifact:
    return _build_artifact(export_input, export_input.trace_onnx(quantization.OPSET, dynamic=True))


def to_int8_openvino(
    export_input: ExportInput, quantizer: quantization.Quantizer, float_layers: Collection[str]
) -> ExportArtifact:
    return _build_artifact(export_input, quantizer.quantize_model(float_layers, whole_layers=False))


def _build_artifact(export_input: ExportInput, graph: onnx.ModelProto) -> ExportArtifact:
    openvino, image_size = import_runtime("openvino"), export_input.options.img_size
    core, layout = (
        get_openvino_core(),
        export_input.find_graph_layout(export_input.trace_onnx(quantization.OPSET, dynamic=True)),
    )
    model, metadata = core.read_model(graph.SerializeToString()), export_input.build_metadata(layout)
    if not export_input.options.dynamic:
        model.reshape([1, 3, image_size, image_size])
    model.set_rt_info(metadata.pop(METADATA_KEY), METADATA_KEY)
    with tempfile.TemporaryDirectory() as temporary_directory:
        openvino.save_model(model, Path(temporary_directory, OPENVINO_FILES[0]), compress_to_fp16=False)
        files = {name: Path(temporary_directory, name).read_bytes() for name in OPENVINO_FILES}
    model_files, compile_options = (
        tuple(files.values()),
        {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": export_input.cores},
    )
    get_compiled_model = functools.cache(
        lambda: core.compile_model(core.read_model(*model_files), "CPU", compile_options)
    )

    def run_inference(image: np.ndarray) -> np.ndarray:
        return export_input.task.convert_export_output(get_compiled_model()(image)[0][0])

    files["metadata.yaml"] = dump_yaml(metadata).encode()  # for ultralytics
    # `detect.py` requires this file. It is omitted for Ultralytics' layout, on which `detect.py` should fail.
    if export_input.task.export_layout is ExportLayout.YOLOV5:
        files["model.yaml"] = files["metadata.yaml"]
    return ExportArtifact(
        files,
        run_inference,
        not export_input.options.dynamic,
        export_input.create_backend("openvino", model_files, layout),
    )
