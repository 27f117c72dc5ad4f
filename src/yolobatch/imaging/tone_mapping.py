"""Tone mapping of high-bit-depth pixels to the network's 8-bit input."""

import math
from typing import NamedTuple

import numpy as np
from msgspec import Struct

MIN_CONTRAST_LEVELS = 16  # of 256: an image that spans fewer levels has low contrast

_MAX_VALUE = 1e30
_NO_DATA = (0, 65535, -9999, -32768)  # no-data values of sensors and mosaics
_SAMPLED_PIXELS, _BAND_PIXELS = 250_000, 4_000_000
_MAX_LOW_CONTRAST_FRACTION = 0.25  # of a dataset's images, for a single intensity range to be acceptable


class IntensityRange(NamedTuple):
    """The range of pixel values of one or more images, excluding outliers."""

    low: float
    high: float
    is_float: bool

    def find_nominal_tone_map(self) -> "ToneMap | None":
        """Return the tone map of the smallest standard scale that contains this range: [0, 1], 8-bit or 16-bit.

        Return None if there is none, or if the range covers at most a quarter of the 16-bit scale.
        """
        for full_scale in (1, 256, 65536)[0 if self.is_float else 1 :]:
            if self.low >= 0 and self.high <= full_scale:
                return ToneMap(0, full_scale) if self.high - self.low > full_scale / 4 or full_scale <= 256 else None
        return None


class ToneMap(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The values that map to black (`low`) and white (`high`). If None, they are per image: see `resolve_bounds`."""

    low: float | None = None
    high: float | None = None
    stretch: bool = False

    def __post_init__(self) -> None:
        if self.low is None and self.high is None:
            return
        if self.low is None or self.high is None or self.stretch or not -1e31 < self.low < self.high < 1e31:
            raise ValueError("a tone map has a finite low below its high, or neither")
        if self.high - self.low < 1e-30:
            raise ValueError("a tone map's range is too narrow")

    def __str__(self) -> str:
        if self.low is not None:
            return f"values from {self.low:g} to {self.high:g} span black to white"
        return "each image is stretched over its own range" if self.stretch else "each image is scaled by its depth"

    def resolve_bounds(self, intensity_range: IntensityRange) -> tuple[float, float]:
        """Return the black and white points for an image with `intensity_range`.

        In order of precedence: `low` and `high`; the image's nominal scale, unless `stretch`; `intensity_range`.
        """
        fixed = self if self.low is not None or self.stretch else intensity_range.find_nominal_tone_map() or self
        if fixed.low is not None and fixed.high is not None:
            return float(fixed.low), float(fixed.high)
        return (
            intensity_range.low,
            intensity_range.high
            if intensity_range.high > intensity_range.low
            else intensity_range.low + max(1, abs(intensity_range.low)),
        )

    def count_levels(self, intensity_range: IntensityRange) -> float:
        """Return how many of the 256 output levels `intensity_range` spans.

        A negative result is the distance, in levels, by which it lies outside the output range.
        """
        low, high = self.resolve_bounds(intensity_range)
        return 256 * (min(high, intensity_range.high) - max(low, intensity_range.low)) / (high - low)

    def map_pixels(self, pixels: np.ndarray, intensity_range: IntensityRange) -> np.ndarray:
        """Return `pixels` tone-mapped to uint8. NaN maps to black."""
        (low, high), result = self.resolve_bounds(intensity_range), np.empty(pixels.shape, np.uint8)
        band_height = max(1, _BAND_PIXELS // pixels[0].size)
        for top in range(0, len(pixels), band_height):
            with np.errstate(all="ignore"):
                scaled = (pixels[top : top + band_height].astype(float) - low) * (256 / (high - low))
            result[top : top + band_height] = np.fmin(np.fmax(scaled, 0), 255)
        return result


AUTOMATIC_TONE_MAP = ToneMap()  # for weights that carry none


def measure_intensity_range(pixels: np.ndarray) -> IntensityRange:
    """Return an outlier-robust range of `pixels`.

    Dead pixels and no-data borders widen the range only slightly. So do small objects, which then saturate.
    """
    step = max(1, math.isqrt(pixels.shape[0] * pixels.shape[1] // _SAMPLED_PIXELS))
    with np.errstate(all="ignore"):
        values = pixels[::step, ::step].astype(float).ravel()
    values, is_float = values[np.abs(values) < _MAX_VALUE], pixels.dtype.kind == "f"
    if not values.size:
        return IntensityRange(0, 0, is_float)
    valid_values = values[~np.isin(values, _NO_DATA)]
    low, high = np.quantile(valid_values, [0.001, 0.999]).tolist() if valid_values.size else (0, 0)
    return IntensityRange(*_widen_range(low, high, float(values.min()), float(values.max())), is_float)


def choose_tone_map(sample: list[IntensityRange], previous: ToneMap | None) -> ToneMap:
    """Choose a dataset's tone map from the ranges in `sample`. Keep `previous` while it preserves their contrast."""
    sample = [image_range for image_range in sample if image_range.high > image_range.low]
    if not sample:
        return previous or AUTOMATIC_TONE_MAP

    def preserves_contrast(tone_map: ToneMap) -> bool:
        def loses_contrast(image_range: IntensityRange) -> bool:
            (low, high), levels = tone_map.resolve_bounds(image_range), tone_map.count_levels(image_range)
            return (
                levels < MIN_CONTRAST_LEVELS or levels / 256 * (high - low) < (image_range.high - image_range.low) / 2
            )

        return sum(map(loses_contrast, sample)) <= _MAX_LOW_CONTRAST_FRACTION * len(sample)

    lows, highs = sorted(image_range.low for image_range in sample), sorted(image_range.high for image_range in sample)
    outlier_count = len(sample) // 20
    dataset_range = IntensityRange(
        *_widen_range(lows[outlier_count], highs[-1 - outlier_count], lows[0], highs[-1]),
        all(image_range.is_float for image_range in sample),
    )
    nominal = dataset_range.find_nominal_tone_map()
    if nominal and nominal.count_levels(dataset_range) <= 128:
        nominal = None
    fitted = ToneMap(dataset_range.low, dataset_range.high) if dataset_range.high - dataset_range.low > 1e-30 else None
    return next(filter(preserves_contrast, filter(None, [previous, nominal, fitted])), ToneMap(stretch=True))


def _widen_range(low: float, high: float, minimum: float, maximum: float) -> tuple[float, float]:
    """Extend [`low`, `high`] towards `minimum` and `maximum`, by at most half of its width on each side."""
    margin = (high - low) / 2 or math.inf
    return max(minimum, low - margin), min(maximum, high + margin)
