"""The maximum number of detections per image."""

import math

from yolobatch.data.store.manifest import ImageRecord

DEFAULT_MAX_DET = 300
_DETECTIONS_PER_OBJECT = 2  # a margin for false positives, and for images denser than any labelled one


def compute_max_detections(image_records: list[ImageRecord]) -> int:
    """Return twice the maximum instance count per image, rounded up to a multiple of 100; at least DEFAULT_MAX_DET."""
    max_instance_count = max((record.instance_count for record in image_records), default=0)
    return max(DEFAULT_MAX_DET, math.ceil(max_instance_count * _DETECTIONS_PER_OBJECT / 100) * 100)
