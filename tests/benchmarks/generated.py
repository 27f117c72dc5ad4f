"""Datasets that the benchmarks draw for themselves."""

import os
import random
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
from PIL import Image, ImageDraw

from tests.formats import WRITERS, format_voc_xml, write_files


def write_thin_objects(folder: Path, count: int = 240, side: int = 256) -> Path:
    """Long thin rods, upright or level, in two colours, among blobs of the same colours. COCO's anchors miss most."""
    rng = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        ground = Image.frombytes("RGB", (12, 12), bytes(rng.randrange(40, 130) for _ in range(12 * 12 * 3)))
        image = ground.resize((side, side), Image.Resampling.BICUBIC)
        pen, boxes = ImageDraw.Draw(image), []
        colours = {"warm": (230, 150, 60), "cold": (80, 170, 240)}
        for _ in range(5):
            x, y, size = rng.randrange(side), rng.randrange(side), rng.randint(8, 30)
            pen.ellipse((x, y, x + size, y + size), rng.choice(list(colours.values())))
        for _ in range(rng.randint(2, 5)):
            width, height = rng.sample([rng.randint(70, 200), rng.randint(4, 9)], 2)
            x, y, name = rng.randint(0, side - width), rng.randint(0, side - height), rng.choice(list(colours))
            pen.rectangle((x, y, x + width - 1, y + height - 1), colours[name])
            boxes.append((name, x, y, x + width, y + height))
        image.save(folder / f"{number:04d}.jpg", quality=92)
        (folder / f"{number:04d}.xml").write_text(format_voc_xml(boxes, (side, side)))
    return folder


def generate_box_sizes(kind: str, count: int) -> np.ndarray:
    """Sizes (count, 2) at 640 px, from distributions unlike each other."""
    rng = np.random.default_rng(0)
    if kind == "log-normal":
        sizes = np.exp(rng.normal(3.8, 0.9, (count, 1)) + rng.normal(0, 0.35, (count, 2)))
    elif kind == "uniform":
        sizes = rng.uniform(2, 640, (count, 2))
    elif kind == "20 clusters":
        sizes = np.exp(rng.uniform(1.5, 6, (20, 2))[rng.integers(20, size=count)] + rng.normal(0, 0.08, (count, 2)))
    elif kind == "text lines":
        sizes = np.column_stack([rng.gamma(2, 70, count), rng.gamma(6, 2.5, count)])
    else:
        assert kind == "tiny, whole pixels"
        sizes = rng.poisson(5, (count, 2)) + 2.0
    return sizes.clip(2, 640)


def write_photo_dataset(
    folder: Path, count: int, grain: float, kinds=("voc", "coco", "yolo"), width=640
) -> dict[str, Path]:
    """Distinct 4:3 JPEGs with 1 to 14 boxes each, labelled in these formats. More grain makes larger files."""
    sources, size = {kind: folder / kind for kind in kinds}, (width, width * 3 // 4)
    if not (missing := {kind: source for kind, source in sources.items() if not (folder / f"{kind}.done").exists()}):
        return sources
    for source in missing.values():
        (source / "images").mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(partial(_write_photo, list(missing.values()), grain, size), range(count), chunksize=500))
    rng, labels = random.Random(0), {}
    for number in range(count):
        corners = [(rng.randrange(440), rng.randrange(300)) for _ in range(rng.randint(1, 14))]
        boxes = [
            (f"class{rng.randrange(20):02d}", x, y, x + rng.randint(8, 200), y + rng.randint(8, 180))
            for x, y in corners
        ]
        labels[f"{number:06d}"] = [(name, *(value * width // 640 for value in box)) for name, *box in boxes]
    flags = "<pose>Unspecified</pose><truncated>0</truncated><difficult>0</difficult>"
    for kind, source in missing.items():
        given = {stem: [(*box, flags) for box in boxes] for stem, boxes in labels.items()} if kind == "voc" else labels
        write_files(source, WRITERS[kind](given, size))
        (folder / f"{kind}.done").touch()
    return sources


@cache
def _generate_noise(grain: float, size: tuple[int, int]) -> np.ndarray:
    return np.random.default_rng(0).normal(14, grain, (*size[::-1], 1)).clip(0, 28).astype(np.uint8).repeat(3, 2)


def _write_photo(sources: list[Path], grain: float, size: tuple[int, int], number: int) -> None:
    coarse = np.random.default_rng(number).integers(0, 227, (6, 8, 3), np.uint8)
    pixels = cv2.resize(coarse, size) + _generate_noise(grain, size)
    first, *others = (source / f"images/{number:06d}.jpg" for source in sources)
    first.write_bytes(simplejpeg.encode_jpeg(pixels, 82, colorsubsampling="420", fastdct=True))
    for other in others:
        other.unlink(missing_ok=True)
        other.hardlink_to(first)
