"""An export's layers in ONNX Runtime, without the decoding that follows them in the file."""

import functools
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from yolobatch.errors import UserError
from yolobatch.inference.backends.runtimes import ThreadConfig, create_onnx_session, import_runtime
from yolobatch.models.weights.exports import INPUT_NAME, ExportedModel


class OnnxNetwork:
    def __init__(self, exported: ExportedModel, precision: str) -> None:
        if precision not in ("auto", "fp32"):
            raise UserError(f"ONNX Runtime cannot compute this model in {precision}. Leave out --precision.")
        onnx = import_runtime("onnx")
        model, names = onnx.load_from_string(exported.files[0]), exported.layout.outputs
        if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in model.graph.initializer):
            raise ValueError("its weights are in another file")
        self._model = extract_subgraph(model, names).SerializeToString()
        self._lock, self._get_session = (
            threading.Lock(),
            functools.cache(functools.partial(create_onnx_session, self._model)),
        )

    def __call__(self, image: np.ndarray, threads: ThreadConfig) -> list[np.ndarray]:
        """Return the logits for a uint8 `image` (1, height, width, 3)."""
        with self._lock:  # calling threads also compute, in addition to the session's thread pool
            session = self._get_session(threads.cores - threads.callers + 1)
        return session.run(None, {INPUT_NAME: to_nchw(image)})


def to_nchw(images: np.ndarray) -> np.ndarray:
    """Convert uint8 `images` (batch, height, width, 3) to an export's input: float32 NCHW in [0, 1]."""
    return np.divide(images.transpose(0, 3, 1, 2), 255, dtype=np.float32, order="C")


def find_ancestor_nodes(graph: Any, outputs: Iterable[str]) -> list[Any]:
    """Return the nodes of the ONNX `graph` between the network's input and `outputs`, in topological order."""
    needed, nodes = set(outputs), []
    for node in reversed(graph.node):
        if needed.intersection(node.output) - {INPUT_NAME}:
            nodes.append(node)
            needed.update(node.input)
    return nodes[::-1]


def extract_subgraph(model: Any, outputs: list[str]) -> Any:
    """Return an ONNX model that computes `outputs` for an image of any height and width."""
    onnx = import_runtime("onnx")
    nodes, helper, float_type = find_ancestor_nodes(model.graph, outputs), onnx.helper, onnx.TensorProto.FLOAT
    input_names = {name for node in nodes for name in node.input}
    graph = helper.make_graph(
        nodes,
        model.graph.name,
        [helper.make_tensor_value_info(INPUT_NAME, float_type, [1, 3, "height", "width"])],
        [helper.make_tensor_value_info(name, float_type, None) for name in outputs],
        [tensor for tensor in model.graph.initializer if tensor.name in input_names],
    )
    return helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
