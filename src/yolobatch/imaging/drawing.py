"""Rendering of boxes and captions on images."""

import functools
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#db2777", "#7c3aed", "#0891b2", "#ca8a04", "#dc2626")
_UNICODE_FONTS = ("NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "Arial Unicode.ttf", "msyh.ttc", "DejaVuSans.ttf")


def draw_boxes(pixels: np.ndarray, boxes: np.ndarray, class_ids: np.ndarray, captions: list[str]) -> None:
    """Draw the xyxy `boxes` (n, 4) in place on uint8 `pixels` (height, width, 3), with the first box on top."""
    height, width, _ = pixels.shape
    line_width = max(1, round(max(height, width) / 400))
    xyxy = boxes.round().clip(0, (width, height) * 2).astype(int).tolist()
    colours = [ImageColor.getrgb(COLOURS[int(class_id) % len(COLOURS)]) for class_id in class_ids]
    for (x0, y0, x1, y1), colour in reversed(list(zip(xyxy, colours, strict=True))):
        box = pixels[y0:y1, x0:x1]
        box[:line_width] = box[-line_width:] = box[:, :line_width] = box[:, -line_width:] = colour
    caption_images = {
        index: _render_caption(caption, colours[index], max(10, 7 * line_width))
        for index, caption in enumerate(captions)
        if caption
    }
    positions = compute_caption_positions(
        [xyxy[index] for index in caption_images],
        [caption_image.shape[1::-1] for caption_image in caption_images.values()],
        width,
        height,
    )
    for caption_image, position in zip(caption_images.values(), positions, strict=True):
        if position:
            region = pixels[int(position[1]) :, int(position[0]) :][: len(caption_image), : caption_image.shape[1]]
            region[:] = caption_image[: region.shape[0], : region.shape[1]]


def compute_caption_positions(
    boxes: Sequence[Sequence[float]], sizes: Sequence[Sequence[float]], width: int, height: int
) -> list[tuple[float, float] | None]:
    """Return each caption's top-left (x, y), at a corner of its xyxy box where it overlaps no previous caption.

    The position is None if there is no such corner. `sizes` holds each caption's width and height.
    """
    positions: list[tuple[float, float] | None] = []
    occupied, placed_count = np.empty((len(boxes), 4)), 0
    for (x0, y0, x1, y1), (caption_width, caption_height) in zip(boxes, sizes, strict=True):
        starts = np.array(
            [(x, y) for x in (x0, x1 - caption_width) for y in (y0 - caption_height, y0, y1, y1 - caption_height)]
        )
        starts = np.maximum(np.minimum(starts, (width - caption_width, height - caption_height)), 0)
        ends = np.add(starts, (caption_width, caption_height))
        overlaps = (
            ((starts[:, None] < occupied[:placed_count, 2:]) & (ends[:, None] > occupied[:placed_count, :2]))
            .all(2)
            .any(1)
        )
        if overlaps.all():
            positions.append(None)
            continue
        corner_index = overlaps.argmin()
        occupied[placed_count], placed_count = (*starts[corner_index], *ends[corner_index]), placed_count + 1
        positions.append((float(starts[corner_index, 0]), float(starts[corner_index, 1])))
    return positions


def make_names_renderable(classes: list[str]) -> list[str]:
    """Return `classes`, with the class id replacing each name that no installed font can render."""
    return [name if _find_font(name, 14) else str(class_id) for class_id, name in enumerate(classes)]


@functools.lru_cache(maxsize=2048)
def _render_caption(text: str, colour: tuple[int, ...], size: int) -> np.ndarray:
    font = _find_font(text, size) or ImageFont.load_default(size)
    caption_image = Image.new("RGB", (round(font.getlength(text)) + 4, round(size * 1.35)), colour)
    ImageDraw.Draw(caption_image).text((2, size), text, "white", font, anchor="ls")
    return np.asarray(caption_image)


def _find_font(text: str, size: int) -> ImageFont.FreeTypeFont | None:
    def render_glyph(font: ImageFont.FreeTypeFont, character: str) -> bytes:
        return bytes(font.getmask(character))

    non_ascii = {character for character in text if not character.isascii()}
    fonts = filter(None, (_load_font(name, size) for name in ("", *_UNICODE_FONTS)))
    return next(
        (font for font in fonts if all(render_glyph(font, c) != render_glyph(font, "\U0010fffd") for c in non_ascii)),
        None,
    )


@functools.lru_cache(maxsize=64)
def _load_font(name: str, size: int) -> ImageFont.FreeTypeFont | None:
    try:
        font = ImageFont.truetype(name, size) if name else ImageFont.load_default(size)
    except OSError:
        return None
    return font if isinstance(font, ImageFont.FreeTypeFont) else None
