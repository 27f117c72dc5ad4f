"""A small synthetic VOC dataset of shapes, for trying every command offline."""

import colorsys
import io
import random

from PIL import Image, ImageDraw

from yolobatch.data.discovery.source import is_ignored_file
from yolobatch.storage import Location
from yolobatch.workspace.managed_directory import make_conflict_error

# Small images and the smallest model, so that training from scratch on two cores takes minutes.
DEMO_OPTIONS = {"out": "out/demo", "weights": "", "cfg": "yolov5n", "img_size": 128, "epochs": 40}

CLASSES = ("disc", "square", "triangle")
_WIDTH, _HEIGHT = 256, 192


def write_demo_dataset(directory: Location, count: int = 400, seed: int = 0) -> None:
    """Write the missing demo files to `directory`. Raise `UserError` if it also contains unmanaged files.

    The same `seed` always generates the same files, so they are recognized by content, without a checksum manifest. A
    complete dataset is left unchecked.
    """
    existing_paths = (
        {path for path, _ in directory.walk(is_ignored_file)} if directory.get_kind() == "directory" else set()
    )
    pairs = [(f"JPEGImages/{index:04d}.jpg", f"Annotations/{index:04d}.xml") for index in range(count)]
    if all(path in existing_paths for pair in pairs for path in pair):
        return
    files: dict[str, bytes] = {}
    for index, (image, annotation) in enumerate(pairs):
        jpeg, xml = _draw_sample(random.Random(f"{seed}-{index}"))
        files |= {image: jpeg, annotation: xml.encode()}
    if unmanaged_paths := [
        path for path in existing_paths if path not in files or (directory / path).read() != files[path]
    ]:
        hint = "To train on these files, give their directory as --data. For the demo's images, choose another --out."
        raise make_conflict_error(directory, unmanaged_paths, hint)
    for path in files.keys() - existing_paths:
        (directory / path).write(files[path])


def _draw_sample(rng: random.Random) -> tuple[bytes, str]:
    background = Image.frombytes("RGB", (8, 6), bytes(rng.randrange(20, 110) for _ in range(8 * 6 * 3)))
    image = background.resize((_WIDTH, _HEIGHT), Image.Resampling.BICUBIC)
    draw, objects = ImageDraw.Draw(image), []
    quadrants = [(x, y) for x in (0, _WIDTH // 2) for y in (0, _HEIGHT // 2)]
    for left, top in rng.sample(quadrants, rng.randint(1, 4)):
        name, width = rng.choice(CLASSES), rng.randint(36, 80)
        height = round(width * rng.uniform(0.85, 1.15))
        x0, y0 = left + rng.randint(0, _WIDTH // 2 - width), top + rng.randint(0, _HEIGHT // 2 - height)
        x1, y1 = x0 + width, y0 + height
        colour = tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.3, 0.9), 1))
        if name == "triangle":
            draw.polygon([(x0, y1 - 1), (x1 - 1, y1 - 1), ((x0 + x1) // 2, y0)], colour)
        else:
            (draw.ellipse if name == "disc" else draw.rectangle)((x0, y0, x1 - 1, y1 - 1), colour)
        box = f"<xmin>{x0}</xmin><ymin>{y0}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax>"
        objects.append(f"  <object><name>{name}</name><bndbox>{box}</bndbox></object>\n")
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=90)
    size = f"  <size><width>{_WIDTH}</width><height>{_HEIGHT}</height></size>\n"
    return jpeg.getvalue(), f"<annotation>\n{size}{''.join(objects)}</annotation>\n"
