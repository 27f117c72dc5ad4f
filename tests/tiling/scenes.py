"""Large generated images, with bright rectangles of any size on a dark background."""

import numpy as np
from PIL import Image

from tests.formats import format_voc_xml


def sample_disjoint_boxes(rng, size, max_sides, gap=2):
    """Return (n, 4) disjoint xyxy boxes, one for each of `max_sides` that can be placed in an image of `size`."""
    boxes = np.empty((0, 4), int)
    for max_side in sorted(max_sides, reverse=True):
        extent = rng.permutation([max_side, max(6, round(max_side * rng.uniform(0.7, 1)))])
        for _ in range(20):
            top_left = rng.integers(0, np.subtract(size, extent) + 1)
            if not ((top_left < boxes[:, 2:] + gap) & (top_left + extent + gap > boxes[:, :2])).all(1).any():
                boxes = np.vstack([boxes, [*top_left, *top_left + extent]])
                break
    return boxes


def generate_scene(rng, size, max_sides):
    background = Image.fromarray(rng.integers(10, 110, (size[1] // 60, size[0] // 60, 3), np.uint8))
    pixels, boxes = (
        np.array(background.resize(size, Image.Resampling.BILINEAR)),
        sample_disjoint_boxes(rng, size, max_sides),
    )
    for x0, y0, x1, y1 in boxes:
        pixels[y0:y1, x0:x1] = rng.integers(170, 256, 3)
    return pixels, boxes


def write_scenes(directory, count, size, sample_max_sides, seed=0):
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        pixels, boxes = generate_scene(rng, size, sample_max_sides(rng))
        Image.fromarray(pixels).save(directory / f"{index:03d}.jpg", quality=92)
        (directory / f"{index:03d}.xml").write_text(format_voc_xml([("plate", *box) for box in boxes.tolist()], size))
    return directory
