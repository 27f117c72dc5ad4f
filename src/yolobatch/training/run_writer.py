"""Writing a run's weights, logs and checkpoints in a background thread."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import numpy as np

from yolobatch.data.store.tiling import Tiling
from yolobatch.imaging.tone_mapping import ToneMap
from yolobatch.models.detector import Detector
from yolobatch.models.weights.files import Weights
from yolobatch.runtime.console import log
from yolobatch.storage import Location
from yolobatch.training.checkpoint import Checkpoint, TrainState, save_checkpoint
from yolobatch.training.metrics_logger import MetricsLogger
from yolobatch.workspace.layout import Workspace


class ModelMetadata(NamedTuple):
    """The fields of `Weights` that describe the training data."""

    seen: np.ndarray
    max_det: int
    image_side: int
    tone_map: ToneMap | None
    tiling: Tiling | None
    seen_signatures: np.ndarray


class RunWriter:
    """Writes a run's files, on the main process only. At most one save is in flight."""

    def __init__(self, workspace: Workspace, metadata: ModelMetadata, img_size: int, logger: MetricsLogger) -> None:
        self.workspace = workspace
        self.metadata = metadata
        self.logger = logger
        self.pending_weights: dict[Location, Weights] = {}  # written by the next save
        self.last_save_time = -math.inf
        self._img_size = img_size
        self._executor = ThreadPoolExecutor(1)
        self._pending_save: Future[None] | None = None

    def build_weights(self, detector: Detector) -> Weights:
        return replace(detector.to_weights(self._img_size), **self.metadata._asdict())

    def start_save(self, checkpoint: Checkpoint) -> None:
        """Start a background save. Call `wait_for_save` first, before the copy that `checkpoint` holds is made."""
        self._pending_save = self._executor.submit(self._write_files, self.pending_weights, checkpoint)
        self.pending_weights = {}
        self.last_save_time = perf_counter()

    def wait_for_save(self) -> None:
        if self._pending_save:
            self._pending_save.result()

    def close(self) -> None:
        self._executor.shutdown()

    def _write_files(self, weights_by_file: dict[Location, Weights], checkpoint: Checkpoint) -> None:
        """Write the weights, the logs and then the checkpoint.

        After a crash before the checkpoint is written, the steps are repeated and the other files are rewritten.
        """
        for file, weights in weights_by_file.items():
            file.write(weights.to_bytes())
        if len(checkpoint.state.results) > self.logger.logged_epoch_count:
            self.logger.log_epochs(checkpoint.state.results, checkpoint.state.best_epoch)
        save_checkpoint(self.workspace, checkpoint)

    def restore_missing_files(self, detector: Detector, state: TrainState) -> None:
        """Rewrite the deleted files of a finished run, from the last epoch's EMA model."""
        best = self.workspace.best_weights
        last = self.workspace.last_weights
        last_epoch = len(state.results)
        for file in (last, best):
            if not file.exists():
                log.warning(f"{file} is missing. It now holds the weights of epoch {last_epoch}, the last.")
                file.write(self.build_weights(detector).to_bytes())
        is_last_best = state.best_epoch == last_epoch or best.read() == last.read()
        self.logger.log_epochs(state.results, last_epoch if is_last_best else state.best_epoch)
