"""Figures of true positives, false negatives and false positives, for the picture.html template."""

from typing import Any

from yolobatch.data.store.manifest import ImageRecord
from yolobatch.report.page import to_data_url

_TRUE_POSITIVE_COLOUR, _FALSE_NEGATIVE_COLOUR, _FALSE_POSITIVE_COLOUR = "#16a34a", "#2563eb", "#db2777"
LEGEND = {"found": _TRUE_POSITIVE_COLOUR, "missed": _FALSE_NEGATIVE_COLOUR, "false positive": _FALSE_POSITIVE_COLOUR}


def build_match_figure(
    match_result: dict[str, Any], record: ImageRecord, data: bytes, classes: list[str]
) -> dict[str, Any]:
    boxes = [("", _TRUE_POSITIVE_COLOUR, *xyxy) for _, *xyxy, _ in match_result["found"]]
    boxes += [(classes[int(class_id)], _FALSE_NEGATIVE_COLOUR, *xyxy) for class_id, *xyxy in match_result["missed"]]
    boxes += [
        (f"{classes[int(class_id)]} {score:.2f}", _FALSE_POSITIVE_COLOUR, *xyxy)
        for class_id, *xyxy, score in match_result["false"]
    ]
    counts = f"{len(match_result['missed'])} missed, {len(match_result['false'])} false positives"
    return {"entry": record, "url": to_data_url(data, 420), "boxes": boxes, "counts": counts}
