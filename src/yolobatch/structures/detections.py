"""A model's detections in one image."""

from dataclasses import dataclass

import numpy as np

from yolobatch.structures.geometry import convert_xyxy_to_xywh
from yolobatch.structures.tables import DetectionTable

SCORE_DECIMALS = 6  # of the scores in files, from which confidence thresholds are derived


@dataclass(frozen=True)
class Detections:
    """One image's detections, sorted by descending score."""

    boxes: np.ndarray  # (n, 4): xyxy in the upright image's pixels
    scores: np.ndarray
    class_ids: np.ndarray
    names: list[str]
    capped: bool = False  # `max_det` excluded detections with lower scores

    def __len__(self) -> int:
        return len(self.boxes)

    def to_table(self, image_id: int) -> DetectionTable:
        """Return the detections with coordinates and scores rounded as they are in files."""
        xywh = convert_xyxy_to_xywh(self.boxes).round(3)
        return DetectionTable.from_fields(image_id, xywh, self.scores.round(SCORE_DECIMALS), self.class_ids)
