"""Conversion of one image's decoded rows to candidates, without torch."""

import numpy as np

from yolobatch.config.options import DEFAULT_CONF
from yolobatch.inference.nms import Candidates
from yolobatch.inference.thresholds import Thresholds
from yolobatch.structures.geometry import convert_cxcywh_to_xyxy
from yolobatch.structures.tensor_views import unpack_decoded_rows


def rank_decoded_rows(rows: np.ndarray, thresholds: Thresholds) -> Candidates:
    """Return the candidates in `rows`, which are packed `DecodedRows`, sorted by descending score.

    A box occurs once for each class that scores above `thresholds.confidence`.
    """
    decoded = unpack_decoded_rows(rows)
    class_scores = decoded.class_probabilities * decoded.objectness
    row_indices, class_ids = np.nonzero(class_scores > thresholds.confidence)
    scores = class_scores[row_indices, class_ids]
    confident_count = int(np.count_nonzero(scores > DEFAULT_CONF))
    top_indices = np.argsort(-scores, kind="stable")[: max(thresholds.max_candidates, confident_count)]
    xyxy = convert_cxcywh_to_xyxy(decoded.cxcywh[row_indices[top_indices]].astype(float))
    return Candidates(xyxy, scores[top_indices].astype(float), class_ids[top_indices])
