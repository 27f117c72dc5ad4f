"""Small SVG charts. The browser renders their text, so class names in any writing system are legible."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup

from yolobatch.report.page import render_template

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 408, 44, 280  # the plot area within a 420 x 320 image
_HEIGHT, _BINS = 320, 36

Points = Sequence[Sequence[float]]


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    log: bool = False

    def normalize_values(self, values: Sequence[float] | np.ndarray) -> np.ndarray:
        """Return the positions of `values` along the axis, from 0 to 1."""
        scale = np.log if self.log else np.asarray
        return (scale(np.asarray(values, float)) - scale(self.low)) / ((scale(self.high) - scale(self.low)) or 1)

    def compute_ticks(self) -> list[float]:
        low, high = sorted((self.low, self.high))
        if self.log:
            powers = range(math.ceil(math.log2(low)), math.floor(math.log2(high)) + 1)
            return [2.0**power for power in powers[:: len(powers) // 8 + 1]]
        magnitude = 10 ** math.floor(math.log10((high - low) or 1) - 0.8)
        step = next(magnitude * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (magnitude * factor) <= 6)
        return [index * step for index in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


def render_chart(
    title: str,
    x: Axis,
    y: Axis,
    lines: dict[str, Points] | None = None,
    dots: dict[str, Points] | None = None,
    density: np.ndarray | None = None,
) -> Markup:
    """Render named `lines` and `dots` over a 2D histogram of `density`, an array of points with shape (n, 2)."""

    def project_x(values: Sequence[float] | np.ndarray) -> list[float]:
        return (_LEFT + x.normalize_values(values) * (_RIGHT - _LEFT)).round(1).tolist()

    def project_y(values: Sequence[float] | np.ndarray) -> list[float]:
        return (_BOTTOM - y.normalize_values(values) * (_BOTTOM - _TOP)).round(1).tolist()

    series = [
        {"name": name, "joined": group is lines, "points": list(zip(project_x(xs), project_y(ys), strict=True))}
        for group in (lines, dots)
        for name, points in (group or {}).items()
        for xs, ys in [np.reshape(points, (-1, 2)).T]
    ]
    cells, width, height = [], (_RIGHT - _LEFT) / _BINS, (_BOTTOM - _TOP) / _BINS
    if density is not None and len(density):
        column, row = (
            (axis.normalize_values(density[:, i]) * _BINS).astype(int).clip(0, _BINS - 1)
            for i, axis in enumerate((x, y))
        )
        counts = np.bincount(column * _BINS + row)
        for cell in np.flatnonzero(counts).tolist():
            opacity = 0.12 + 0.7 * math.sqrt(counts[cell] / counts.max())
            cells.append((_LEFT + cell // _BINS * width, _BOTTOM - (cell % _BINS + 1) * height, opacity))
    if len(series) <= 3 and all(len(name) <= 16 for name in (*(lines or {}), *(dots or {}))):
        legend_step = 118
        legend = [(_LEFT + index * legend_step, 30) for index in range(len(series))]
    else:  # below the plot, in two columns
        legend_step = (_RIGHT - _LEFT) // 2
        legend = [(_LEFT + index % 2 * legend_step, _HEIGHT + 8 + index // 2 * 16) for index in range(len(series))]
    return Markup(
        render_template(
            "chart.svg",
            title=title,
            frame=(_LEFT, _RIGHT, _TOP, _BOTTOM),
            labels=(x.label, y.label),
            x_ticks=zip(x.compute_ticks(), project_x(x.compute_ticks()), strict=True),
            y_ticks=zip(y.compute_ticks(), project_y(y.compute_ticks()), strict=True),
            cells=cells,
            cell_size=(width, height),
            series=series,
            legend=legend,
            legend_letters=legend_step // 7,
            height=max([_HEIGHT, *(y + 26 for _, y in legend)]),
        )
    )


def build_size_axes(*sizes: np.ndarray) -> tuple[Axis, Axis]:
    """Return logarithmic axes that span all the widths and heights in `sizes`."""
    low, high = min(array.min() for array in sizes) / 1.3, max(array.max() for array in sizes) * 1.3
    return Axis("width, px", low, high, log=True), Axis("height, px", low, high, log=True)
