"""Renders review.html: likely label errors, each as a crop with the label and the suggestion."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
from PIL import Image

from yolobatch.data.store.catalog import Dataset
from yolobatch.data.store.manifest import ImageRecord
from yolobatch.imaging.decoding import decode_rgb, encode_image
from yolobatch.report.page import render_template, to_data_url

_ISSUE_TITLES = {
    "missing": "Missing box",
    "wrong_class": "Wrong class",
    "misplaced": "Misplaced box",
    "spurious": "Spurious box",
}
_CROP_PX = 264
# A crop spans _CONTEXT_FACTOR times the extent of its boxes, and at least _MIN_CROP_PX image pixels.
_CONTEXT_FACTOR, _MIN_CROP_PX = 2.2, 64
_MAX_NEIGHBOURS = 40


def render_review_page(review: dict[str, Any], records: list[ImageRecord], dataset: Dataset) -> str:
    """Render the page from `review`, the contents of review.json. `records` are the images of its first issues."""
    cards, by_image = [dict(row) for row in review["suspects"][: len(records)]], defaultdict(list)
    for card, record in zip(cards, records, strict=True):
        card |= {"classes": {card["label"], card["suggested_class"]} - {None}, "url": None}
        card |= _compute_viewport(card, record)
        by_image[record.name].append(card)
    for record in {record.name: record for record in records}.values():
        if data := dataset.try_read_image(record):
            _add_crops(by_image[record.name], record, data)
    kinds, classes = (
        Counter(card["kind"] for card in cards),
        Counter(name for card in cards for name in card["classes"]),
    )
    return render_template(
        "review.html",
        name=dataset.workspace.name,
        review=review,
        cards=cards,
        titles=_ISSUE_TITLES,
        kinds=kinds,
        classes={name: (index, classes[name]) for index, name in enumerate(sorted(classes))},
        several_sources=len(dataset.read_provenance().sources) > 1,
    )


def _compute_viewport(card: dict[str, Any], record: ImageRecord) -> dict[str, Any]:
    """Return the square viewport (x, y, side) in image pixels, and the other labels that intersect it."""
    corners, size = (
        np.reshape([card["box"], card["suggested_box"] or card["box"]], (4, 2)),
        (record.width, record.height),
    )
    top_left, bottom_right = corners.min(0), corners.max(0)
    side = min(max(_CONTEXT_FACTOR * (bottom_right - top_left).max(), _MIN_CROP_PX), max(size))
    max_offset = np.subtract(size, side)
    start = np.where(max_offset < 0, max_offset / 2, ((top_left + bottom_right - side) / 2).clip(0, max_offset.clip(0)))
    boxes = record.instances.xyxy
    is_neighbour = (boxes[:, :2] < start + side).all(1) & (boxes[:, 2:] > start).all(1)
    is_neighbour &= np.abs(boxes - card["box"]).max(1) > 0.01
    return {
        "view": (*start.tolist(), float(side)),
        "neighbours": boxes[is_neighbour][:_MAX_NEIGHBOURS].round(1).tolist(),
    }


def _add_crops(cards: list[dict[str, Any]], record: ImageRecord, data: bytes) -> None:
    """Add a crop to each of `cards`. The image is decoded once, at the resolution that the smallest crop needs."""
    max_side = max(record.width, record.height)
    pixels = decode_rgb(data, min(max_side, round(max_side * _CROP_PX / min(card["view"][2] for card in cards))))
    scale = np.divide(pixels.shape[1::-1], (record.width, record.height))
    for card in cards:
        *start, side = card["view"]
        top_left = np.floor(scale * start).clip(0).astype(int)
        bottom_right = np.minimum(np.ceil(scale * np.add(start, side)), pixels.shape[1::-1]).astype(int)
        crop = Image.fromarray(pixels[top_left[1] : bottom_right[1], top_left[0] : bottom_right[0]])
        url = to_data_url(encode_image(crop, lossless=False), min(_CROP_PX, max(crop.size)))
        card |= {"url": url, "place": [*top_left / scale, *(bottom_right - top_left) / scale]}
