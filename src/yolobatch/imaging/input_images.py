"""Preprocessing of an image in any supported form into the network's input."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image, ImageOps

from yolobatch.errors import InvalidSampleError, UserError
from yolobatch.imaging.conversion import (
    CONTRAST_LOST,
    Notes,
    convert_array_to_rgb,
    convert_image_to_rgb,
    parse_high_bit_depth_header,
)
from yolobatch.imaging.decoding import (
    check_image,
    decode_rgb,
    detect_image_suffix,
    estimate_decoding_bytes,
    scale_pixels,
)
from yolobatch.imaging.tone_mapping import AUTOMATIC_TONE_MAP, ToneMap
from yolobatch.runtime.console import log
from yolobatch.runtime.thread_memory_budget import MemoryBudget
from yolobatch.storage import Location

PADDING_VALUE = 114
_REDUCED_DECODING_RATIO = 4  # from this multiple of the target size, `decode_rgb` decodes a JPEG at reduced scale
_CHANNEL_SHAPES = ((), (1,), (3,), (4,))
_WARNINGS = {
    CONTRAST_LOST: "An image has little contrast within the range of values that the model was trained on.",
    "pages dropped": "An image has several pages or frames. Only the first is used.",
    "bands dropped": "An image has more than three bands. Only the first three are used.",
}

ImageLike = str | os.PathLike[str] | bytes | np.ndarray | Image.Image


class InputImage(NamedTuple):
    """Upright uint8 RGB pixels at any scale, and the original size, which is the coordinate frame of the boxes."""

    pixels: np.ndarray
    width: int
    height: int

    @classmethod
    def from_pixels(cls, pixels: np.ndarray) -> Self:
        return cls(pixels, pixels.shape[1], pixels.shape[0])

    def scale_to(self, img_size: int) -> Self:
        return self._replace(pixels=scale_pixels(self.pixels, img_size))


class EncodedImage:
    """An image file's bytes, validated and EXIF-oriented like a dataset's images. May raise `InvalidSampleError`."""

    def __init__(self, data: bytes, tone_map: ToneMap | None = None) -> None:
        checked = check_image(data, tone_map)
        _log_image_warnings(checked.notes)
        self.width, self.height = checked.width, checked.height
        self._data = checked.repair[1] if checked.repair else data

    def decode_full_size(self) -> np.ndarray:
        return decode_rgb(self._data, max(self.width, self.height))

    def decode_scaled(self, img_size: int, full_size: np.ndarray | None = None) -> InputImage:
        """Return the image resized to `img_size`, with the same pixels as in the image cache.

        `full_size`, the decoded image, avoids a second decode where the result is identical.
        """
        is_large = max(self.width, self.height) >= _REDUCED_DECODING_RATIO * img_size
        if full_size is None or (is_large and detect_image_suffix(self._data) == ".jpg"):
            return InputImage(decode_rgb(self._data, img_size), self.width, self.height)
        return InputImage.from_pixels(full_size).scale_to(img_size)


def read_input_image(
    source: ImageLike,
    compute_max_side: Callable[[int, int], int],
    budget: MemoryBudget,
    tone_map: ToneMap | None = None,
) -> InputImage:
    """Read `source`, and resize it so that its longer side is `compute_max_side(width, height)`."""
    file = None
    try:
        if isinstance(source, Image.Image):
            source = _find_high_bit_depth_file(source) or source
        if isinstance(source, Image.Image | np.ndarray):
            full_size = InputImage.from_pixels(to_rgb_array(source, tone_map))
            return full_size.scale_to(compute_max_side(full_size.width, full_size.height))
        file = None if isinstance(source, bytes) else Location.from_url(os.fspath(source))
        data = file.read() if file else bytes(source)  # type: ignore[arg-type]
        with budget.reserve(estimate_decoding_bytes(data)):
            image = EncodedImage(data, tone_map)
            return image.decode_scaled(compute_max_side(image.width, image.height))
    except InvalidSampleError as error:
        raise UserError(f"{file or 'The image'} cannot be read: {error}.") from None


def to_rgb_array(source: Image.Image | np.ndarray, tone_map: ToneMap | None) -> np.ndarray:
    """Return upright uint8 RGB pixels, the same as from a file of `source`. May raise `InvalidSampleError`."""
    notes: Notes = []
    if isinstance(source, Image.Image):
        image = convert_image_to_rgb(ImageOps.exif_transpose(source), tone_map or AUTOMATIC_TONE_MAP, notes)
    elif (
        source.dtype.kind not in "uif" or source.ndim < 2 or source.shape[2:] not in _CHANNEL_SHAPES or not source.size
    ):
        raise UserError(
            "An array must be (height, width) or (height, width, 1, 3 or 4), of uint8 or a wider numeric type, not "
            f"{source.dtype} {source.shape}."
        )
    elif source.dtype == np.uint8 and source.shape[2:] == (3,):
        return source
    else:
        image = convert_array_to_rgb(source, tone_map or AUTOMATIC_TONE_MAP, notes)
    _log_image_warnings(notes)
    return np.asarray(image)


def _find_high_bit_depth_file(image: Image.Image) -> Path | None:
    """Return the file of `image` if it must be read again, since Pillow keeps only 8 bits of a colour image."""
    if image.format not in ("PNG", "TIFF", "PPM") or image.mode not in ("RGB", "RGBA"):
        return None
    file = Path(os.fsdecode(getattr(image, "filename", "")))
    if not (file.is_file() and parse_high_bit_depth_header(file.read_bytes())):
        return None
    if not getattr(image, "tile", None):  # it has been loaded, and perhaps edited
        raise UserError(f"Pillow has kept only 8 bits of {file}. Give its path, or an array of all its bits.")
    return file


def _log_image_warnings(notes: Sequence[tuple[str, str]]) -> None:
    for kind, _ in notes:
        if kind in _WARNINGS:
            _warn_once(kind)


@functools.cache
def _warn_once(kind: str) -> None:
    log.warning(_WARNINGS[kind])


def compute_padded_shape(pixels: np.ndarray, stride: int) -> tuple[int, int]:
    """Return the height and width of `pixels`, rounded up to multiples of `stride`."""
    height, width, _ = pixels.shape
    return math.ceil(height / stride) * stride, math.ceil(width / stride) * stride


def letterbox_image(
    pixels: np.ndarray, height: int, width: int, centred: bool = True
) -> tuple[np.ndarray, tuple[int, int]]:
    """Pad `pixels` with grey to (height, width, 3). Return the result and the image's (x, y) offset in it."""
    canvas = np.full((height, width, 3), PADDING_VALUE, np.uint8)
    top, left = ((height - pixels.shape[0]) // 2, (width - pixels.shape[1]) // 2) if centred else (0, 0)
    canvas[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return canvas, (left, top)
