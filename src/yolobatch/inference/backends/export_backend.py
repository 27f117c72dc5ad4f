"""An ONNX or OpenVINO export, run on the CPU up to its head's logits."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from yolobatch.errors import UserError
from yolobatch.inference.backends.onnx_network import OnnxNetwork
from yolobatch.inference.backends.openvino_network import OpenVinoNetwork
from yolobatch.inference.backends.runtimes import ThreadConfig
from yolobatch.inference.decoding import rank_decoded_rows
from yolobatch.inference.nms import Candidates
from yolobatch.inference.predictor import MAX_THREADS
from yolobatch.inference.thresholds import Thresholds
from yolobatch.models.weights.files import Weights
from yolobatch.runtime.resource_limits import count_usable_cores
from yolobatch.runtime.threads import map_concurrently


class ExportBackend:
    def __init__(self, weights: Weights, precision: str, cores: int | None = None) -> None:
        exported, size = weights.exported, weights.img_size
        assert exported and size
        self._task, self._layout, self._file = weights.spec.task, exported.layout, weights.file
        self.classes, self.stride = weights.classes, max(self._layout.strides)
        self.fixed_shape = None if self._layout.any_shape else (size, size)
        self._default_threads, self._thread_local = ThreadConfig(1, count_usable_cores(cores)), threading.local()
        with _translate_runtime_errors(self._file):
            is_onnx = exported.runtime == "onnx"
            self._network = OnnxNetwork(exported, precision) if is_onnx else OpenVinoNetwork(exported, precision, size)

    def get_batch_size(self, img_size: int) -> int:
        if self.fixed_shape and img_size > self.fixed_shape[0]:
            raise UserError(f"This export takes images of up to {self.fixed_shape[0]} px. Leave out --img-size.")
        return 1

    def compute_candidates(self, images: np.ndarray, thresholds: Thresholds) -> list[Candidates]:
        threads, candidates = getattr(self._thread_local, "threads", self._default_threads), []
        for image in images:
            with _translate_runtime_errors(self._file):
                outputs = iter(self._network(image[None], threads))
                levels = [[next(outputs)[0] for _ in names] for names in self._layout.logits]
                rows = self._task.decode_logits(levels, self._layout.strides, thresholds.confidence)
            candidates.append(rank_decoded_rows(rows, thresholds))
        return candidates

    def map_batches[T, R](self, function: Callable[[T], R], batches: Iterable[T], cores: int) -> Iterator[R]:
        """Process each image on one thread from decoding to result, so that no core waits for another."""
        threads = ThreadConfig(min(cores, MAX_THREADS), cores)
        return map_concurrently(
            function, batches, threads.callers, lambda: setattr(self._thread_local, "threads", threads)
        )


@contextmanager
def _translate_runtime_errors(file: str) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each runtime defines its own exception types
        reason = " ".join(str(error).split())[-300:]
        raise UserError(
            f"{file} cannot be run ({reason}). If it is damaged or was changed by another tool, export it again."
        ) from error
