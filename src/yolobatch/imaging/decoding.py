"""Image validation, repair and decoding."""

import io
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from yolobatch.errors import InvalidSampleError, describe_placeholder
from yolobatch.imaging.conversion import (
    UNDECODABLE,
    HighBitDepthHeader,
    Notes,
    convert_array_to_rgb,
    convert_image_to_rgb,
    decode_high_bit_depth,
    has_transparency,
    is_high_bit_depth,
    is_tiff,
    list_dropped_content,
    make_unsupported_tiff_error,
    parse_high_bit_depth_header,
)
from yolobatch.imaging.thumbnails import MIN_HEIGHT, MIN_WIDTH, compute_image_thumbnail, compute_thumbnail
from yolobatch.imaging.tone_mapping import AUTOMATIC_TONE_MAP, IntensityRange, ToneMap, measure_intensity_range
from yolobatch.runtime.shared_memory_budget import SharedMemoryBudget

MAX_PIXELS = Image.MAX_IMAGE_PIXELS = 500_000_000
BYTES_PER_PIXEL = 12  # peak during validation or decoding: Pillow uses 4, and there may be two copies
UNUSUAL_ENCODING = "unusual image encoding"

FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "AVIF", "PPM")
_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_PNG_START = b"\x89PNG"
_LARGE_PIXELS, _BAND_PIXELS = 64_000_000, 8_000_000  # a large image is converted and resized in horizontal strips
_JPEG_DAMAGE = ("premature end", "bad huffman", "instead of rst")
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class CheckedImage(NamedTuple):
    width: int  # after applying the EXIF orientation
    height: int
    orientation: int  # EXIF; 1 is upright
    thumbnail: bytes
    repair: tuple[str, bytes] | None  # (reason, repaired file), if other decoders would produce different pixels
    notes: Sequence[tuple[str, str]] = ()  # conversions applied to its bit depth, bands and pages


def check_image(data: bytes, tone_map: ToneMap | None = None, budget: SharedMemoryBudget | None = None) -> CheckedImage:
    """Validate `data` by decoding it fully, whatever its file name. Raise `InvalidSampleError` on failure."""
    if data.startswith(_JPEG_START) and (checked := _check_plain_jpeg(data, budget)):
        return checked
    with _translate_decode_errors(data):
        if header := parse_high_bit_depth_header(data):
            return _check_high_bit_depth(data, header, tone_map or AUTOMATIC_TONE_MAP, budget)
        image = _open_image(data)
        with _reserve_memory(*image.size, budget), closing(image):
            return _check_opened_image(data, image, tone_map or AUTOMATIC_TONE_MAP)


def read_intensity_range(data: bytes) -> IntensityRange | None:
    """Return the intensity range of a high-bit-depth image. For any other image, return None without decoding it."""
    with suppress(InvalidSampleError), _translate_decode_errors(data):
        if header := parse_high_bit_depth_header(data):
            with _reserve_memory(header.width, header.height, None):
                return measure_intensity_range(decode_high_bit_depth(data, header, [])[..., :3])
        if is_high_bit_depth(image := _open_image(data)):
            with _reserve_memory(*image.size, None):
                return measure_intensity_range(np.asarray(image))
    return None


def estimate_decoding_bytes(data: bytes) -> int:
    """Return the peak memory for validating or decoding `data`, estimated from its header."""
    with suppress(InvalidSampleError), _translate_decode_errors(data):  # decoding reports the error later
        if header := parse_high_bit_depth_header(data):
            return len(data) + header.width * header.height * _estimate_bytes_per_pixel(header)
        width, height = Image.open(io.BytesIO(data), formats=FORMATS).size
        return len(data) + width * height * BYTES_PER_PIXEL
    return len(data)


@contextmanager
def _translate_decode_errors(data: bytes) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about malformed EXIF, and about sizes that are checked here
            yield
    except InvalidSampleError:
        raise
    except Image.DecompressionBombError:
        raise _make_pixel_limit_error() from None
    except Exception as error:  # decoders raise arbitrary exception types on corrupt input
        is_unknown_format = isinstance(error, Image.UnidentifiedImageError | ImportError)
        reason = f"it is not {', '.join(FORMATS[:-1])} or {FORMATS[-1]}" if is_unknown_format else str(error)
        raise InvalidSampleError(UNDECODABLE, describe_placeholder(data) or reason) from None


def decode_rgb(data: bytes, max_side: int) -> np.ndarray:
    """Decode a validated image to uint8 RGB (height, width, 3), resized so that its longer side is `max_side`."""
    if data.startswith(_JPEG_START):
        height, width, *_ = simplejpeg.decode_jpeg_header(data, strict=False)
        size = compute_scaled_size(width, height, max_side)
        if size == (width, height):
            return simplejpeg.decode_jpeg(data, "RGB", strict=False)
    with warnings.catch_warnings(action="ignore"):
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        size = compute_scaled_size(*image.size, max_side)
        is_large = image.width * image.height > _LARGE_PIXELS
        if is_large and size == image.size and data.startswith(_PNG_START):
            import cv2  # OpenCV decodes directly into the array

            flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
            if (pixels := cv2.imdecode(np.frombuffer(data, np.uint8), flags)) is not None:
                return pixels
        drafted = image.draft("RGB", (2 * size[0], 2 * size[1]))  # a large JPEG decodes faster at reduced scale
        if image.width * image.height > _LARGE_PIXELS:
            extent = drafted[1][2:] if drafted else image.size
            return _scale_in_bands(lambda top, end: image.crop((0, top, image.width, end)), extent, size)
        if image.mode != "RGB":  # either call would copy an image that needs no change
            image = image.convert("RGB")
        if image.size != size:
            image = image.resize(size, Image.Resampling.BILINEAR, drafted[1] if drafted else None)
        return np.asarray(image)


def scale_pixels(pixels: np.ndarray, max_side: int) -> np.ndarray:
    height, width = pixels.shape[:2]
    if (size := compute_scaled_size(width, height, max_side)) == (width, height):
        return pixels
    if width * height > _LARGE_PIXELS:
        return _scale_in_bands(lambda top, end: Image.fromarray(pixels[top:end]), (width, height), size)
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))


def _scale_in_bands(
    read_rows: Callable[[int, int], Image.Image], extent: tuple[float, float], size: tuple[int, int]
) -> np.ndarray:
    """Resize an image from `extent` to `size`, both (width, height), in strips, and return it as RGB.

    `read_rows(top, end)` returns a strip of the source. Neither the source nor the result is copied as a whole.
    """
    pixels, step = np.empty((size[1], size[0], 3), np.uint8), extent[1] / size[1]
    band_height, margin = max(1, int(_BAND_PIXELS / extent[0] / step)), math.ceil(step) + 1
    for first_row in range(0, size[1], band_height):
        band = pixels[first_row : first_row + band_height]
        start, stop = first_row * step, min((first_row + len(band)) * step, extent[1])
        top, end = max(0, int(start) - margin), min(math.ceil(extent[1]), math.ceil(stop) + margin)
        box = 0, start - top, extent[0], stop - top
        scaled = read_rows(top, end).convert("RGB").resize((size[0], len(band)), Image.Resampling.BILINEAR, box)
        band[:] = np.asarray(scaled)
    return pixels


def compute_scaled_size(width: int, height: int, max_side: int) -> tuple[int, int]:
    scale = max_side / max(width, height)
    return max(1, round(width * scale)), max(1, round(height * scale))


def encode_image(image: Image.Image, lossless: bool) -> bytes:
    buffer = io.BytesIO()
    if lossless:
        image.save(buffer, "PNG", compress_level=1)
    else:
        image.save(buffer, "JPEG", quality=95, subsampling=0)
    return buffer.getvalue()


def detect_image_suffix(data: bytes) -> str:
    return ".jpg" if data.startswith(_JPEG_START) else ".png"


def _reserve_memory(
    width: int, height: int, budget: SharedMemoryBudget | None, bytes_per_pixel: int = BYTES_PER_PIXEL
) -> AbstractContextManager[None]:
    if width * height > MAX_PIXELS:
        raise _make_pixel_limit_error()
    return budget.reserve_bytes(width * height * bytes_per_pixel) if budget else nullcontext()


def _check_plain_jpeg(data: bytes, budget: SharedMemoryBudget | None) -> CheckedImage | None:
    """Validate a JPEG at 1/8 scale: the fast path. Return None if it needs any repair but an end marker."""
    terminated = data if data.endswith(_JPEG_END) else data + _JPEG_END
    try:
        height, width, colour_space, _ = simplejpeg.decode_jpeg_header(terminated)
        if colour_space in ("CMYK", "YCCK"):
            return None
        with _reserve_memory(width, height, budget):  # a progressive JPEG is buffered in full at any scale
            grey = simplejpeg.decode_jpeg(terminated, "GRAY", min_width=MIN_WIDTH, min_height=MIN_HEIGHT)
    except ValueError as error:
        # Pillow and OpenCV silently fill the missing data with grey.
        if any(pattern in str(error).lower() for pattern in _JPEG_DAMAGE):
            raise InvalidSampleError(UNDECODABLE, f"the JPEG is cut off or damaged ({error})") from None
        return None
    if _has_metadata(terminated):
        with _translate_decode_errors(data):
            if _read_exif_orientation(Image.open(io.BytesIO(terminated), formats=FORMATS)) != 1:
                return None
    repair = None if terminated is data else ("JPEG does not end with its end marker", terminated)
    return CheckedImage(width, height, 1, compute_thumbnail(grey[:, :, 0]), repair)


def _has_metadata(jpeg: bytes) -> bool:
    """Return whether an APP1 segment (EXIF or XMP) may precede the scan data. Much faster than opening the image."""
    offset = 2
    while offset + 1 < len(jpeg) and jpeg[offset] == 0xFF and jpeg[offset + 1] not in (0xDA, 0xE1, 0xFF):
        offset += 2 + int.from_bytes(jpeg[offset + 2 : offset + 4])
    return jpeg[offset : offset + 2] != b"\xff\xda"


def _open_image(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data + _JPEG_END if data.startswith(_JPEG_START) else data), formats=FORMATS)
    except Image.UnidentifiedImageError:
        if is_tiff(data):
            raise make_unsupported_tiff_error(data) from None
        raise


def _check_opened_image(data: bytes, image: Image.Image, tone_map: ToneMap) -> CheckedImage:
    image_format, orientation, notes = image.format, _read_exif_orientation(image), list_dropped_content(data, image)
    image.load()
    is_common_format = image_format in ("PNG", "BMP", "WEBP") and image.mode in ("RGB", "RGBA", "L", "P")
    if is_common_format and orientation == 1 and not notes and not has_transparency(image):
        return CheckedImage(*image.size, 1, compute_image_thumbnail(image), None)
    if (rgb_image := convert_image_to_rgb(image, tone_map, notes)) is not image:
        image.close()
    # Pillow applies a TIFF's orientation when loading it.
    return _make_repaired_copy(rgb_image, orientation, image_format != "TIFF", not data.startswith(_JPEG_START), notes)


def _check_high_bit_depth(
    data: bytes, header: HighBitDepthHeader, tone_map: ToneMap, budget: SharedMemoryBudget | None
) -> CheckedImage:
    with _reserve_memory(header.width, header.height, budget, _estimate_bytes_per_pixel(header)):
        notes = list_dropped_content(data, None)
        image = convert_array_to_rgb(decode_high_bit_depth(data, header, notes), tone_map, notes)
        if is_tiff(data):
            return _make_repaired_copy(
                image, header.orientation if header.orientation in _EXIF_TRANSPOSES else 1, False, True, notes
            )
        return _make_repaired_copy(image, _read_exif_orientation(_open_image(data)), True, True, notes)


def _estimate_bytes_per_pixel(header: HighBitDepthHeader) -> int:
    return 2 * header.bytes_per_pixel + BYTES_PER_PIXEL


def _make_repaired_copy(
    image: Image.Image, orientation: int, apply_orientation: bool, lossless: bool, notes: Notes
) -> CheckedImage:
    if apply_orientation and orientation != 1:
        with closing(image):
            image = image.transpose(_EXIF_TRANSPOSES[orientation])
    image.info.clear()
    repair = UNUSUAL_ENCODING if orientation == 1 else "EXIF orientation", encode_image(image, lossless)
    return CheckedImage(*image.size, orientation, compute_image_thumbnail(image), repair, notes)


def _read_exif_orientation(image: Image.Image) -> int:
    orientation = image.getexif().get(0x0112, 1)
    return orientation if orientation in _EXIF_TRANSPOSES else 1


def _make_pixel_limit_error() -> InvalidSampleError:
    return InvalidSampleError("over a limit", f"an image may have {MAX_PIXELS // 10**6} megapixels; cut it into tiles")
