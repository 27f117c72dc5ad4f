"""Generated sets of look-alike classes: glyphs that share most of their strokes, on clutter of the same strokes."""

import colorsys
import itertools
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

from tests.formats import format_voc_xml

_POINTS = list(itertools.product((-1, 0, 1), repeat=2))
_STROKES = [(a, b) for a, b in itertools.combinations(_POINTS, 2) if math.dist(a, b) < 1.5]
_SUPERSAMPLING = 2  # drawn at this many times the size, for smooth edges


def write_glyph_dataset(folder: Path, kind="plain", classes=12, train=400, val=150, side=192, seed=0) -> Path:
    """VOC, in train/ and val/. In `mirrored`, each class has its mirror image as another. In `tail`, the training
    images hold the last class a thirtieth as often as the first; val holds all equally."""
    if (folder / "complete").exists():
        return folder
    rng = random.Random(f"{kind}-{seed}")
    shapes = _generate_alphabet(classes, kind == "mirrored", rng)
    for split, count in (("train", train), ("val", val)):
        (folder / split).mkdir(parents=True, exist_ok=True)
        fall = 30 if (kind, split) == ("tail", "train") else 1
        weights = [fall ** (-rank / (classes - 1)) for rank in range(classes)]
        for number in range(count):
            image, boxes = _render_scene(shapes, weights, side, rng)
            image.save(folder / f"{split}/{split}{number:04d}.jpg", quality=90)
            (folder / f"{split}/{split}{number:04d}.xml").write_text(format_voc_xml(boxes, (side, side)))
    (folder / "complete").touch()
    return folder


def _flip_glyph(shape):
    return frozenset(tuple(sorted((-x, y) for x, y in stroke)) for stroke in shape)


def _generate_alphabet(count, mirrored, rng):
    """Families of four, which share four strokes of six."""
    shapes = []
    while len(shapes) < count:
        if len(shapes) % 4 == 0:
            shared = rng.sample(_STROKES, 4)
        shape = frozenset(shared + rng.sample(_STROKES, 2))
        spans = all({-1, 1} <= {point[axis] for stroke in shape for point in stroke} for axis in (0, 1))
        if len(shape) == 6 and spans and not {shape, _flip_glyph(shape)} & set(shapes) and shape != _flip_glyph(shape):
            shapes += [shape, _flip_glyph(shape)] if mirrored else [shape]
    return [sorted(shape) for shape in shapes[:count]]


def _render_scene(shapes, weights, side, rng):
    size = side * _SUPERSAMPLING
    ground = Image.frombytes("RGB", (7, 7), bytes(rng.randrange(20, 140) for _ in range(7 * 7 * 3)))
    image = ground.resize((size, size), Image.Resampling.BICUBIC)
    pen, boxes, cell = ImageDraw.Draw(image), [], size / 3

    def colour(least):
        parts = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0, 0.7), rng.uniform(least, 1))
        return tuple(round(255 * part) for part in parts)

    for _ in range(18):
        x, y = rng.uniform(0, size), rng.uniform(0, size)
        end = x + rng.gauss(0, cell / 4), y + rng.gauss(0, cell / 4)
        pen.line([(x, y), end], colour(0.3), rng.randint(2, 5))
    for column, row in rng.sample(list(itertools.product(range(3), repeat=2)), rng.randint(2, 6)):
        (class_id,) = rng.choices(range(len(shapes)), weights)
        half, angle = cell * rng.uniform(0.19, 0.36), rng.gauss(0, 0.1)
        room, ink, width = cell / 2 - 1.25 * half, colour(0.8), max(3, round(half * rng.uniform(0.16, 0.26)))
        centre = complex(
            (column + 0.5) * cell + rng.uniform(-room, room), (row + 0.5) * cell + rng.uniform(-room, room)
        )
        turn, narrow = half * complex(math.cos(angle), math.sin(angle)), rng.uniform(0.7, 1)
        ends = [[centre + complex(x * narrow, y) * turn for x, y in stroke] for stroke in shapes[class_id]]
        for stroke in ends:
            pen.line([(point.real, point.imag) for point in stroke], ink, width)
        xs, ys = zip(*((point.real, point.imag) for stroke in ends for point in stroke), strict=True)
        corners = min(xs) - width / 2, min(ys) - width / 2, max(xs) + width / 2, max(ys) + width / 2
        boxes.append(
            (f"glyph{class_id:02d}", *(round(min(max(value / _SUPERSAMPLING, 0), side), 1) for value in corners))
        )
    return image.reduce(_SUPERSAMPLING), boxes
