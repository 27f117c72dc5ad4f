"""Validation during training, through the inference code that `predict` runs."""

from dataclasses import dataclass

import torch

from yolobatch.evaluation.coco import CocoEvaluator
from yolobatch.evaluation.inference import detect_images, group_by_aspect_ratio
from yolobatch.inference.backends.torch_backend import TorchBackend
from yolobatch.inference.predictor import Predictor
from yolobatch.inference.thresholds import Thresholds
from yolobatch.models.detector import Detector
from yolobatch.structures.tables import DetectionTable
from yolobatch.training.data.samples import ValidationImages
from yolobatch.training.distributed import RankContext


@dataclass
class Validator:
    images: ValidationImages
    evaluator: CocoEvaluator
    thresholds: Thresholds
    img_size: int
    rank: RankContext
    cores: int
    dtype: torch.dtype
    use_nms_kernel: bool
    _backend: TorchBackend | None = None

    def compute_metrics(self, detector: Detector, use_graphs: bool) -> dict[str, float]:
        """Return the metrics of the whole validation set on every rank. Each rank runs inference on one shard."""
        rank = self.rank
        val = self.images
        if self._backend:
            self._backend.load_weights(detector)
        else:
            self._backend = TorchBackend(detector, rank.device, self.dtype)
        if use_graphs:
            self._backend.enable_graphs(self.use_nms_kernel)
        predictor = Predictor(self._backend, self.img_size)
        shard = group_by_aspect_ratio(val.image_records, predictor.batch_size)[rank.rank :: rank.world_size]
        # Autotuning cuDNN for each shape of the validation images would take longer than the inference.
        was_autotuning = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = False
        local_detections = DetectionTable.concatenate(
            detect_images(predictor, self.thresholds, val.image_records, val.read_pixels, shard, self.cores)
        )
        torch.backends.cudnn.benchmark = was_autotuning
        detections = DetectionTable.concatenate(rank.all_gather(local_detections))
        return rank.all_gather(self.evaluator(detections) if rank.is_main_process else {})[0]
