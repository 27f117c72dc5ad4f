"""Conversion of images of any bit depth and band count to 8-bit RGB."""

import io
import re
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, TiffImagePlugin

from yolobatch.errors import InvalidSampleError
from yolobatch.imaging.tone_mapping import (
    AUTOMATIC_TONE_MAP,
    MIN_CONTRAST_LEVELS,
    IntensityRange,
    ToneMap,
    measure_intensity_range,
)

HIGH_BIT_DEPTH, CONTRAST_LOST, UNDECODABLE = "more than 8 bits", "contrast lost", "unreadable image"
BACKGROUND_GREY = 114  # contrasts with both black and white content

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PPM_DEPTH = re.compile(rb"P[36]\s+(\d{1,9})\s+(\d{1,9})\s+(\d{1,5})\s")
_WIDTH, _HEIGHT, _BITS, _PHOTOMETRIC, _ORIENTATION, _SAMPLES, _PLANAR, _EXTRA = 256, 257, 258, 262, 274, 277, 284, 338
_SUBFILE_TYPE, _OVERVIEW_OR_MASK = 254, 5
_MAX_TIFF_PAGES = 64

Notes = list[tuple[str, str]]  # (kind, action) of each finding


class HighBitDepthHeader(NamedTuple):
    """The header of a multi-band file with more than 8 bits per band, which Pillow would truncate or fail to open."""

    width: int
    height: int
    bands: int
    bytes_per_pixel: int
    has_alpha: bool
    orientation: int = 1  # a TIFF's orientation tag, which OpenCV applies when decoding


def parse_high_bit_depth_header(data: bytes) -> HighBitDepthHeader | None:
    if data.startswith(b"\x89PNG") and data[24:25] == b"\x10" and (bands := {2: 3, 4: 2, 6: 4}.get(data[25])):
        return HighBitDepthHeader(int.from_bytes(data[16:20]), int.from_bytes(data[20:24]), bands, 8, bands != 3)
    if data.startswith(b"P") and (match := _PPM_DEPTH.match(re.sub(rb"#.*", b"", data[:1024]))):
        return HighBitDepthHeader(int(match[1]), int(match[2]), 3, 6, False) if int(match[3]) > 255 else None
    if not data.startswith(_TIFF_STARTS):
        return None
    tags = _read_tiff_tags(data, 1)[0]
    bands, bits = tags.get(_SAMPLES, 1), max(tags.get(_BITS, (1,)))
    if bands == 1 or bits <= 8:
        return None
    if bands not in (3, 4) or tags.get(_PLANAR) == 2 or tags.get(_PHOTOMETRIC) != 2:
        raise make_unsupported_tiff_error(data)
    has_alpha = bands == 4 and tags.get(_EXTRA) in ((1,), (2,))
    return HighBitDepthHeader(
        tags[_WIDTH], tags[_HEIGHT], bands, bands * bits // 8, has_alpha, tags.get(_ORIENTATION, 1)
    )


def decode_high_bit_depth(data: bytes, header: HighBitDepthHeader, notes: Notes) -> np.ndarray:
    """Decode `data` to RGB (height, width, 3), or RGBA (height, width, 4), at its original bit depth."""
    import cv2

    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None or pixels.ndim != 3 or pixels.itemsize == 1:
        raise (
            make_unsupported_tiff_error(data)
            if is_tiff(data)
            else InvalidSampleError(UNDECODABLE, "it is cut off or damaged")
        )
    if header.bands == 4 and not header.has_alpha:
        notes.append(("bands dropped", "used the first 3 of 4"))
    return pixels[..., [2, 1, 0, 3]] if header.has_alpha else pixels[..., 2::-1]


def is_tiff(data: bytes) -> bool:
    return data.startswith(_TIFF_STARTS)


def make_unsupported_tiff_error(data: bytes) -> InvalidSampleError:
    tags = _read_tiff_tags(data, 1)[0]
    layout = f"{tags.get(_SAMPLES, 1)} bands of {max(tags.get(_BITS, (1,)))} bits"
    hint = "Save one grey band, or three as pixel-interleaved RGB"
    return InvalidSampleError(
        UNDECODABLE, f"it is a damaged TIFF, or of a kind that is not supported ({layout}). {hint}"
    )


def list_dropped_content(data: bytes, image: Image.Image | None) -> Notes:
    """Return notes on the pages, frames and 8-bit bands that decoding `data` drops."""
    if not is_tiff(data):
        is_animated = image and image.format != "MPO" and getattr(image, "is_animated", False)
        return [("pages dropped", "used only the first frame")] if is_animated else []
    first_page, *other_pages = _read_tiff_tags(data, _MAX_TIFF_PAGES)
    notes = []
    if any(not page.get(_SUBFILE_TYPE, 0) & _OVERVIEW_OR_MASK for page in other_pages):
        notes.append(("pages dropped", "used only the first page or band"))
    if image and (used_bands := len(image.mode.removesuffix("X")) if image.mode.startswith(("RGB", "L")) else 0):
        notes += [
            ("bands dropped", f"used the first {used_bands} of {n}")
            for n in [first_page.get(_SAMPLES, 1)]
            if n > used_bands
        ]
    return notes


def is_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def convert_array_to_rgb(pixels: np.ndarray, tone_map: ToneMap, notes: Notes) -> Image.Image:
    """Convert `pixels` to 8-bit RGB. Raise `InvalidSampleError` if `tone_map` would make the image blank.

    `pixels` is (height, width), or (height, width, bands) with 1, 3 or 4 bands, of which the fourth is alpha.
    """
    pixels = pixels.reshape(*pixels.shape[:2], -1)
    colours, alpha = (pixels[..., :3], pixels[..., 3]) if pixels.shape[2] == 4 else (pixels, None)
    if pixels.dtype != np.uint8:
        intensity_range = measure_intensity_range(colours)
        range_text, levels = (
            f"its values run from {intensity_range.low:g} to {intensity_range.high:g}",
            tone_map.count_levels(intensity_range),
        )
        if levels < -256 or (
            levels < 0.1 and intensity_range.high > intensity_range.low and (intensity_range.high <= 1 or levels >= 0)
        ):
            raise InvalidSampleError(CONTRAST_LOST, f"it would be blank: {range_text}, but {tone_map}")
        notes.append((HIGH_BIT_DEPTH, f"wrote an 8-bit copy, in which {tone_map}"))
        if levels < MIN_CONTRAST_LEVELS and intensity_range.high > intensity_range.low:
            notes.append((CONTRAST_LOST, f"kept it, though {range_text} and {tone_map}"))
        colours = tone_map.map_pixels(colours, intensity_range)
    image = Image.fromarray(colours[..., 0] if colours.shape[2] == 1 else colours).convert("RGB")
    if alpha is None:
        return image
    if alpha.dtype != np.uint8:
        alpha = AUTOMATIC_TONE_MAP.map_pixels(
            alpha, IntensityRange(0, float(np.nanmax(alpha)), alpha.dtype.kind == "f")
        )
    return _composite_on_background(image, Image.fromarray(alpha), notes)


def convert_image_to_rgb(image: Image.Image, tone_map: ToneMap, notes: Notes) -> Image.Image:
    """Convert `image` to 8-bit RGB, without a copy if it is RGB already. May raise `InvalidSampleError`."""
    if is_high_bit_depth(image):
        return convert_array_to_rgb(np.asarray(image), tone_map, notes)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    return _composite_on_background(image, image.getchannel("A"), notes)


def has_transparency(image: Image.Image) -> bool:
    if not image.has_transparency_data:
        return False
    return _is_alpha_used((image if image.mode in ("RGBA", "LA") else image.convert("RGBA")).getchannel("A"))


def _is_alpha_used(alpha: Image.Image) -> bool:
    """Return whether `alpha` is neither fully opaque nor fully transparent, which also counts as unused."""
    min_alpha, max_alpha = alpha.getextrema()
    return min_alpha != 255 and max_alpha != 0


def _composite_on_background(image: Image.Image, alpha: Image.Image, notes: Notes) -> Image.Image:
    """Composite `image` on a solid background, as a viewer does: the annotator did not see transparent pixels."""
    if not _is_alpha_used(alpha):
        return image.convert("RGB")
    histogram = np.array(image.convert("L").histogram(alpha))
    is_grey = histogram[BACKGROUND_GREY - 32 : BACKGROUND_GREY + 32].sum() > 0.8 * histogram.sum()
    background = Image.new("RGB", image.size, "white" if is_grey else (BACKGROUND_GREY,) * 3)
    background.paste(image, mask=alpha)
    notes.append(("transparency", f"wrote a copy on {'white' if is_grey else 'grey'}"))
    return background


def _read_tiff_tags(data: bytes, limit: int) -> list[Any]:
    """Return the tags of the first `limit` pages."""
    file, header = io.BytesIO(data), data[: 16 if b"+" in data[:4] else 8]
    pages, offset = list[Any](), TiffImagePlugin.ImageFileDirectory_v2(header).next
    while not pages or (0 < offset < len(data) and len(pages) < limit):
        file.seek(offset)
        pages.append(TiffImagePlugin.ImageFileDirectory_v2(header))
        pages[-1].load(file)
        offset = pages[-1].next if pages[-1].next != offset else 0
    return pages
