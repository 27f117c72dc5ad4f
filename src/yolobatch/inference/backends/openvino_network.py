"""An export's layers in OpenVINO, without the decoding that follows them in the file."""

import functools
import math
import threading
from pathlib import Path
from typing import Any

import numpy as np

from yolobatch.errors import UserError
from yolobatch.inference.backends.runtimes import ThreadConfig, get_openvino_core, import_runtime
from yolobatch.models.weights.exports import ExportedModel

_COMMON_ASPECT_RATIOS = (1, 4 / 5, 3 / 4, 2 / 3, 9 / 16)
_DYNAMIC_SHAPE = (1, -1, -1, 3)
_MAX_COMPILED = 48


class OpenVinoNetwork:
    """An OpenVINO model that is compiled on demand for each input shape.

    A static shape is 10% faster, but compiling takes as long as inference on many images. So each common photo and
    video shape gets a static model, and all other shapes share a dynamic one. The two kinds round INT8 differently, so
    the choice depends only on the shape.
    """

    def __init__(self, exported: ExportedModel, precision: str, img_size: int) -> None:
        openvino = import_runtime("openvino")
        self._core = get_openvino_core()
        self._config: dict[str, Any] = {"ENABLE_CPU_PINNING": False}
        if precision != "auto":
            if precision.upper() not in self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
                raise UserError(f"OpenVINO cannot compute in {precision} on this CPU. Leave out --precision.")
            self._config["INFERENCE_PRECISION_HINT"] = precision.replace("fp", "f")
        full_model = self._core.read_model(*exported.files)
        logits = [output.get_node() for output in full_model.add_outputs(exported.layout.outputs)]
        preprocessor = openvino.preprocess.PrePostProcessor(openvino.Model(logits, full_model.get_parameters()))
        preprocessor.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
        preprocessor.input().model().set_layout(openvino.Layout("NCHW"))
        preprocessor.input().preprocess().convert_element_type(openvino.Type.f32).scale(255.0)
        self._model = preprocessor.build()

        stride = max(exported.layout.strides)
        shorter_sides = (math.ceil(round(img_size * aspect) / stride) * stride for aspect in _COMMON_ASPECT_RATIOS)
        self._common_shapes = {frozenset((img_size, side)) for side in shorter_sides}
        # On CPUs with AMX, OpenVINO crashes on an INT8 model with a dynamic shape.
        self._needs_static_shape = (
            b'"FakeQuantize"' in exported.files[0] and "amx_int8" in Path("/proc/cpuinfo").read_text()
        )
        self._lock, self._get_compiled_model = threading.Lock(), functools.lru_cache(_MAX_COMPILED)(self._compile_model)

    def __call__(self, image: np.ndarray, threads: ThreadConfig) -> list[np.ndarray]:
        """Return the logits for a uint8 `image` (1, height, width, 3). They are valid until this thread's next call."""
        is_static = self._needs_static_shape or frozenset(image.shape[1:3]) in self._common_shapes
        with self._lock:
            compiled, thread_state = self._get_compiled_model(image.shape if is_static else _DYNAMIC_SHAPE, threads)
        if not hasattr(thread_state, "request"):
            thread_state.request = compiled.create_infer_request()
        return list(thread_state.request.infer([image], share_inputs=True, share_outputs=True).values())

    def _compile_model(self, shape: tuple[int, ...], threads: ThreadConfig) -> tuple[Any, threading.local]:
        model = self._model.clone()
        model.reshape(list(shape))
        config = self._config | {"NUM_STREAMS": threads.callers, "INFERENCE_NUM_THREADS": threads.cores}
        return self._core.compile_model(model, "CPU", config), threading.local()
