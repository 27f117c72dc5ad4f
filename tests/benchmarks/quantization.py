"""Our INT8 quantizer beside `onnxruntime.quantization`, on the same float graph and calibration images.

python -m tests.benchmarks.quantization [OUT] [CFG]

Fine-tunes CFG (default: yolov5n) on BCCD at 192 px, once. Both quantizers leave the decoding in float. Our search for
sensitive layers is not used. Latency is the minimum for one image on one thread, with the models timed in turn.
"""

import functools
import io
import itertools
import math
import sys
import tempfile
import timeit
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from time import process_time

import onnx

from tests.benchmarks.training_speed import run_command
from tests.harness import get_shared_path
from yolobatch.config.options import ExportOptions
from yolobatch.data.store.catalog import find_latest_dataset
from yolobatch.exporting.measure import ExportValidator
from yolobatch.exporting.onnx_file import to_int8_onnx, to_onnx
from yolobatch.exporting.openvino_files import to_int8_openvino, to_openvino
from yolobatch.exporting.quantization import OPSET, Quantizer
from yolobatch.exporting.sample import ExportDataset
from yolobatch.exporting.source import ExportInput
from yolobatch.imaging.input_images import letterbox_image
from yolobatch.inference.backends.onnx_network import find_ancestor_nodes, to_nchw
from yolobatch.inference.backends.runtimes import import_runtime
from yolobatch.models.weights.exports import INPUT_NAME
from yolobatch.models.weights.files import parse_weights
from yolobatch.workspace.layout import Workspace

IMG_SIZE = 192
EPOCHS = 6
CONVERTERS = {"ONNX Runtime": (to_onnx, to_int8_onnx), "OpenVINO": (to_openvino, to_int8_openvino)}
CALIBRATIONS = {
    "MinMax": {},
    "Percentile": {"CalibTensorRangeSymmetric": False, "CalibStridedMinMax": 16},  # the stride bounds its memory
}
# Without VNNI, 8-bit weights overflow the CPU's 16-bit sums, above all in the first convolution.
OVERFLOW_REMEDIES = ("reduce_range", "first convolution in float")


class CalibrationReader:
    """Implements ONNX Runtime's `CalibrationDataReader`."""

    def __init__(self, images):
        self._images = images
        self.set_range(0, len(images))

    def __len__(self):
        return len(self._images)

    def set_range(self, start_index, end_index):
        self._pending = iter(self._images[start_index:end_index])

    def get_next(self):
        return next(({INPUT_NAME: to_nchw(image)} for image in self._pending), None)


class OnnxRuntimeQuantizer:
    """`quantize_static` behind the interface of our quantizer, so that the same converters write its files."""

    def __init__(self, model, logits, images, method, overflow_remedy):
        self._model = model
        self._logits = logits
        self._images = images
        self._method = method
        self._reduce_range = overflow_remedy == "reduce_range"

    def quantize_model(self, float_layers, whole_layers):
        quantization = import_runtime("onnxruntime.quantization")
        with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
            float_file = Path(directory, "float.onnx")
            int8_file = Path(directory, "int8.onnx")
            onnx.save(self._model, int8_file)
            quantization.quant_pre_process(int8_file, float_file, skip_symbolic_shape=True)
            graph = onnx.load(float_file).graph
            network_nodes = {node.name for node in find_ancestor_nodes(graph, self._logits)}
            if not self._reduce_range:
                network_nodes -= {node.name for node in graph.node if INPUT_NAME in node.input}
            # OpenVINO is fastest when only the convolutions' inputs are quantized.
            output_options = {} if whole_layers else {"OpTypesToExcludeOutputQuantization": ["Conv"]}
            quantization.quantize_static(
                float_file,
                int8_file,
                CalibrationReader(self._images),
                quant_format=quantization.QuantFormat.QDQ,
                op_types_to_quantize=None if whole_layers else ["Conv"],
                per_channel=True,
                reduce_range=self._reduce_range,
                activation_type=quantization.QuantType.QUInt8,
                weight_type=quantization.QuantType.QInt8,
                nodes_to_exclude=[node.name for node in graph.node if node.name not in network_nodes],
                calibrate_method=quantization.CalibrationMethod[self._method],
                extra_options=CALIBRATIONS[self._method] | output_options,
            )
            return onnx.load(int8_file)


def train_model(output_directory, cfg):
    workspace = Workspace(str(output_directory), cfg)
    if not workspace.best_weights.exists():
        model = [
            "--cfg",
            cfg,
            "--weights",
            get_shared_path("weights/yolov5n.pt"),
            "--img-size",
            IMG_SIZE,
            "--epochs",
            EPOCHS,
        ]
        run_command(
            "train",
            "--data",
            get_shared_path("data/bccd"),
            "--out",
            output_directory,
            "--name",
            cfg,
            *model,
            "--notest",
        )
    return parse_weights(workspace.best_weights.read(), cfg), find_latest_dataset(workspace)


def main(output_directory="out/quantization", cfg="yolov5n"):
    warnings.simplefilter("ignore")
    weights, dataset = train_model(Path(output_directory).resolve(), cfg)
    source = ExportInput(weights, ExportOptions(img_size=IMG_SIZE), cores=1)
    sample = ExportDataset(source.weights, dataset, source.detector.stride)
    bench = ExportValidator(source, sample)
    graph = source.trace_onnx(OPSET, dynamic=True)
    logits = source.find_graph_layout(graph).outputs
    images = list(sample.load_calibration_images())
    timed_image = to_nchw(letterbox_image(sample.load_timing_image(), IMG_SIZE, IMG_SIZE)[0][None])

    print(f"{cfg}: {len(images)} calibration images, {len(sample.evaluation_records)} validation images")
    print("| Runtime | Quantizer | mAP50-95 | ms | Conversion, CPU seconds |\n|---|---|---|---|---|")
    for runtime, (convert_float, convert_int8) in CONVERTERS.items():
        models = {"none": convert_float(source)}
        conversion_seconds = {"none": 0}
        for settings in [(), *itertools.product(CALIBRATIONS, OVERFLOW_REMEDIES)]:
            label = ", ".join(settings) or "yolobatch"
            started = process_time()
            if settings:
                quantizer = OnnxRuntimeQuantizer(graph, logits, images, *settings)
            else:
                quantizer = Quantizer(graph, logits, images, source.cores)
            models[label] = convert_int8(source, quantizer, [])
            conversion_seconds[label] = process_time() - started
        latencies = dict.fromkeys(models, math.inf)
        for _, (label, exported) in itertools.product(range(100), models.items()):
            seconds = timeit.repeat(functools.partial(exported.run, timed_image), number=1, repeat=2)
            latencies[label] = min(latencies[label], *seconds)
        for label, exported in models.items():
            figures = f"{bench.evaluate_map(exported).map50_95:.3f} | {1000 * latencies[label]:.2f}"
            print(f"| {runtime} | {label} | {figures} | {conversion_seconds[label]:.1f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
