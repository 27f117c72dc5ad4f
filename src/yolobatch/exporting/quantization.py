"""Static INT8 quantization of an ONNX graph with QuantizeLinear/DequantizeLinear (QDQ) pairs.

Weights are symmetric per output channel. Activations are unsigned, with a per-tensor zero point. Box decoding stays in
float.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from yolobatch.inference.backends.onnx_network import extract_subgraph, find_ancestor_nodes, to_nchw
from yolobatch.inference.backends.runtimes import create_onnx_session
from yolobatch.models.weights.exports import INPUT_NAME

OPSET = 13  # the first opset with per-channel scales
_DATA_MOVEMENT_OPS = ("Concat", "MaxPool", "Resize", "Split")  # run in INT8 if input and output share a scale
_SILU_FLOOR = -8.0  # SiLU is nearly 0 below this value, so its input range is clipped here
_RANGE_QUANTILE = 0.99  # of the per-image extrema, so that one outlier image does not inflate the scale


class Quantizer:
    def __init__(self, model: onnx.ModelProto, logits: list[str], images: Iterable[np.ndarray], cores: int) -> None:
        """Calibrate `model` on `images`, each uint8 (1, height, width, 3)."""
        self._model, self._logits, self._cores = model, logits, cores
        nodes = find_ancestor_nodes(model.graph, logits)
        self._convolutions = [node for node in nodes if node.op_type == "Conv"]
        self._producers = {name: node for node in nodes for name in node.output}
        self._constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        for node in nodes:  # the exporter deduplicates equal tensors
            if node.op_type == "Identity" and node.input[0] in self._constants:
                self._constants[node.output[0]] = self._constants[node.input[0]]
        self._sigmoids = {node.input[0]: node.output[0] for node in nodes if node.op_type == "Sigmoid"}
        self._products = {node.input[-1]: node.output[0] for node in nodes if node.op_type == "Mul"}
        self._ranges, self._means = self._calibrate(images)

    @property
    def layers(self) -> list[str]:
        """The names of the layers of the model configuration that contain convolutions."""
        return list(dict.fromkeys(map(_get_layer_name, self._convolutions)))

    def quantize_model(self, float_layers: Collection[str], whole_layers: bool) -> onnx.ModelProto:
        """Return a quantized copy of the model, in which `float_layers` stay in float.

        With `whole_layers`, activation functions are quantized too, which ONNX Runtime requires to use its integer
        convolution. OpenVINO fuses an activation function that is left in float.
        """
        convolutions = [node for node in self._convolutions if _get_layer_name(node) not in float_layers]
        ranges = self._compute_shared_ranges([node.input[0] for node in convolutions])
        qparams = {name: _compute_quantization_params(*value_range) for name, value_range in ranges.items()}
        if whole_layers:
            output_names = (
                name for node in convolutions for name in self._list_output_tensors(node) if name not in qparams
            )
            qparams |= {name: _compute_quantization_params(*self._ranges[name]) for name in output_names}
        qdq_tensors = {name for name in qparams if whole_layers or not self._is_data_movement(name)}

        model, outputs = onnx.ModelProto(), {node.output[0] for node in convolutions}
        model.CopyFrom(self._model)
        graph = model.graph
        del graph.node[:]
        if INPUT_NAME in qdq_tensors:
            _add_qdq_pair(graph, INPUT_NAME, *qparams[INPUT_NAME])
        for original in self._model.graph.node:
            node = onnx.NodeProto()
            node.CopyFrom(original)
            if node.output[0] in outputs:
                self._quantize_weights(graph, node, qparams[node.input[0]][0])
            if node.op_type != "Conv" or node.output[0] in outputs:
                node.input[:] = [f"{name}/rounded" if name in qdq_tensors else name for name in node.input]
            graph.node.append(node)
            for name in node.output:
                if name in qdq_tensors:
                    _add_qdq_pair(graph, name, *qparams[name])
        used_names = {name for node in graph.node for name in node.input}
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in used_names:
                del graph.initializer[index]
        return model

    def measure_layer_errors(self, images: list[np.ndarray]) -> dict[str, float]:
        """Return, for each layer, the mean squared error of the logits when only that layer is quantized."""

        def compute_logits(model: onnx.ModelProto) -> list[np.ndarray]:
            session = create_onnx_session(extract_subgraph(model, self._logits).SerializeToString(), self._cores)
            return [level for image in images for level in session.run(None, {INPUT_NAME: to_nchw(image)})]

        reference_logits, errors = compute_logits(self._model), {}
        for layer in self.layers:
            quantized_logits = compute_logits(self.quantize_model(set(self.layers) - {layer}, whole_layers=True))
            errors[layer] = float(
                np.mean([np.mean((a - b) ** 2) for a, b in zip(quantized_logits, reference_logits, strict=True)])
            )
        return errors

    def _calibrate(self, images: Iterable[np.ndarray]) -> tuple[dict[str, tuple[float, float]], dict[str, np.ndarray]]:
        """Return each tensor's range, and the per-channel mean of each convolution's input."""
        inputs = {node.input[0] for node in self._convolutions}
        outputs = {name for node in self._convolutions for name in self._list_output_tensors(node)}
        grouped = {name for group in self._group_shared_tensors(inputs) for name in group}
        names = sorted((grouped | outputs) - {INPUT_NAME, *self._sigmoids.values()})
        session = create_onnx_session(extract_subgraph(self._model, names).SerializeToString(), self._cores)
        extrema, means = defaultdict(list), defaultdict(list)
        for image in images:
            nchw_images = to_nchw(image)
            means[INPUT_NAME].append(nchw_images[0].mean((1, 2)))
            for name, values in zip(names, session.run(None, {INPUT_NAME: nchw_images}), strict=True):
                extrema[name].append((-values.min(), values.max()))
                if name in inputs:
                    means[name].append(values[0].mean((1, 2)))
        ranges = dict.fromkeys([INPUT_NAME, *self._sigmoids.values()], (0.0, 1.0))
        for name, image_values in extrema.items():
            negated_min, maximum = np.quantile(image_values, _RANGE_QUANTILE, axis=0).tolist()
            ranges[name] = (max(-negated_min, _SILU_FLOOR) if name in self._sigmoids else -negated_min, maximum)
        return ranges, {name: np.mean(image_values, axis=0) for name, image_values in means.items()}

    def _list_output_tensors(self, convolution: onnx.NodeProto) -> list[str]:
        """Return the output of `convolution` and the two tensors of its SiLU.

        The list is empty for a head's logits, for which a per-tensor scale would be too coarse.
        """
        if (output := convolution.output[0]) in self._logits:
            return []
        return [output, sigmoid, self._products[sigmoid]] if (sigmoid := self._sigmoids.get(output)) else [output]

    def _is_data_movement(self, name: str) -> bool:
        return name in self._producers and self._producers[name].op_type in _DATA_MOVEMENT_OPS

    def _group_shared_tensors(self, names: Iterable[str]) -> list[set[str]]:
        """Group the tensors `names` with those linked by data movement ops. Each group must share one scale."""
        groups: list[set[str]] = []
        for name in names:
            group, pending = set(), [name]
            while pending:
                group.add(member := pending.pop())
                if self._is_data_movement(member):
                    node = self._producers[member]
                    sources = node.input if node.op_type == "Concat" else node.input[:1]
                    pending += {*sources, *node.output} - group
            overlapping = [other for other in groups if other & group]
            groups = [other for other in groups if other not in overlapping] + [group.union(*overlapping)]
        return groups

    def _compute_shared_ranges(self, names: list[str]) -> dict[str, tuple[float, float]]:
        ranges: dict[str, tuple[float, float]] = {}
        for group in self._group_shared_tensors(names):
            lows, highs = zip(*(self._ranges[name] for name in group), strict=True)
            ranges |= dict.fromkeys(group, (min(lows), max(highs)))
        return ranges

    def _quantize_weights(self, graph: onnx.GraphProto, node: onnx.NodeProto, input_scale: np.ndarray) -> None:
        weights = self._constants[node.input[1]]
        bias = self._constants[node.input[2]] if node.input[2:] else np.zeros(len(weights), np.float32)
        # Without VNNI, a CPU adds pairs of products in 16 bits, which bright pixels would overflow.
        max_magnitude = 63 if node.input[0] == INPUT_NAME else 127
        min_scales = np.abs(bias) / input_scale / 2**30  # so that the bias fits in int32
        scales = np.maximum(np.abs(weights).max((1, 2, 3)) / max_magnitude, min_scales).clip(1e-12).astype(np.float32)
        quantized = (weights / scales[:, None, None, None]).round()
        # Bias correction: cancel the shift that weight rounding causes in each channel's mean output.
        shifts = (quantized * scales[:, None, None, None] - weights).sum((2, 3))
        means = self._means[node.input[0]].reshape(-1, 1, weights.shape[1])  # for each group of channels
        bias = bias - (shifts.reshape(len(means), -1, weights.shape[1]) * means).sum(2).ravel()
        bias_scales = scales * input_scale
        node.input[1:] = [
            _add_quantized_constant(graph, f"{node.output[0]}/weights", quantized.astype(np.int8), scales),
            _add_quantized_constant(
                graph, f"{node.output[0]}/bias", (bias / bias_scales).round().astype(np.int32), bias_scales
            ),
        ]


def _get_layer_name(convolution: onnx.NodeProto) -> str:
    match = re.search(r"model\.\d+", convolution.input[1])
    return match[0] if match else convolution.name


def _compute_quantization_params(low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the uint8 scale and zero point that cover [`low`, `high`] and represent 0 exactly."""
    low, high = min(low, 0), max(high, 1e-6)
    zero_point = min(254, int(np.ceil(255 * -low / (high - low))))
    return np.array(high / (255 - zero_point), np.float32), np.array(zero_point, np.uint8)


def _add_qdq_pair(graph: onnx.GraphProto, name: str, scale: np.ndarray, zero_point: np.ndarray) -> None:
    qparam_names = [f"{name}/scale", f"{name}/zero"]
    graph.initializer.extend(map(numpy_helper.from_array, (scale, zero_point), qparam_names))
    graph.node.append(helper.make_node("QuantizeLinear", [name, *qparam_names], [f"{name}/bytes"]))
    graph.node.append(helper.make_node("DequantizeLinear", [f"{name}/bytes", *qparam_names], [f"{name}/rounded"]))


def _add_quantized_constant(graph: onnx.GraphProto, name: str, quantized: np.ndarray, scales: np.ndarray) -> str:
    input_names = [f"{name}/steps", f"{name}/scale", f"{name}/zero"]
    graph.initializer.extend(
        map(numpy_helper.from_array, (quantized, scales, np.zeros(len(quantized), quantized.dtype)), input_names)
    )
    graph.node.append(helper.make_node("DequantizeLinear", input_names, [name], axis=0))
    return name
