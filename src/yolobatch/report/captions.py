"""Layout of box captions for the picture.html template."""

import unicodedata
from collections.abc import Sequence
from typing import Any

from yolobatch.imaging.drawing import compute_caption_positions

_MAX_CAPTION_LENGTH = 26


def build_captions(boxes: Sequence[Sequence[Any]], width: int, height: int, font_size: float) -> list[dict[str, Any]]:
    """Return the captions for `boxes` of (label, colour, x0, y0, x1, y1).

    The browser fits each text to the width that is estimated here.
    """
    labelled = [box for box in boxes if box[0]]
    half = _MAX_CAPTION_LENGTH // 2  # keep the end of the text, which may hold a score
    texts = [text if len(text) <= _MAX_CAPTION_LENGTH else f"{text[:half]}…{text[1 - half :]}" for text, *_ in labelled]
    sizes = [((_estimate_width_em(text) + 0.4) * font_size, 1.3 * font_size) for text in texts]
    positions = compute_caption_positions([box[2:] for box in labelled], sizes, width, height)
    return [
        {"text": text, "colour": box[1], "x": position[0], "y": position[1], "width": size[0], "height": size[1]}
        for text, box, size, position in zip(texts, labelled, sizes, positions, strict=True)
        if position
    ]


def _estimate_width_em(text: str) -> float:
    return sum(
        1 if unicodedata.east_asian_width(character) in "WF" else 0.7 if character.isupper() else 0.55
        for character in text
    )
