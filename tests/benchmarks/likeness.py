"""How many copies are grouped with their original, and how many distinct images with another.

python -m tests.benchmarks.likeness [--sets seeds,bccd,aquarium,oil-tanks] [--seed 0]
"""

import argparse
import random

import numpy as np
from PIL import Image, ImageEnhance

from tests.formats import encode_image
from tests.harness import get_shared_path
from yolobatch.data.splitting.duplicates import DisjointSet, find_near_duplicates
from yolobatch.imaging.decoding import check_image

FLIPS = [Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM]
ROTATIONS = [Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_180, Image.Transpose.ROTATE_270]
TRANSFORMS = {
    "flipped": lambda image, rng: image.transpose(rng.choice(FLIPS)),
    "turned": lambda image, rng: image.transpose(rng.choice(ROTATIONS)),
    "brightened": lambda image, rng: ImageEnhance.Brightness(image).enhance(rng.uniform(1.1, 1.4)),
    "re-encoded": lambda image, rng: image.resize((rng.choice([416, 640]),) * 2, Image.Resampling.BILINEAR),
}


def apply_all_transforms(image, rng):
    for change in TRANSFORMS.values():
        image = change(image, rng)
    return image


def group_near_duplicates(thumbnails):
    groups = DisjointSet(len(thumbnails))
    for pair in find_near_duplicates(np.frombuffer(b"".join(thumbnails), np.uint8).reshape(len(thumbnails), -1)):
        groups.merge_sets(*pair)
    return groups


def measure_grouping(files, rng):
    """Each kind of copy is mixed with the originals alone, so that no copy is reached by way of another."""
    originals, copies = [], {name: [] for name in (*TRANSFORMS, "all four")}
    for file in files:
        originals.append(check_image(file.read_bytes()).thumbnail)
        image = Image.open(file)
        image.draft("RGB", (700, 700))
        for name, made in copies.items():
            copy = TRANSFORMS.get(name, apply_all_transforms)(image.convert("RGB"), rng)
            made.append(check_image(encode_image(copy, quality=rng.randint(40, 90))).thumbnail)
    count, found = len(files), {}
    for name, made in copies.items():
        groups = group_near_duplicates(originals + made)
        found[name] = sum(groups.find_root(row) == groups.find_root(count + row) for row in range(count)) / count
    groups = group_near_duplicates(originals)
    return found, [file.name for row, file in enumerate(files) if groups.count_members(row) > 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", default="seeds,bccd,aquarium,oil-tanks")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.sets.split(","):
        files = sorted(get_shared_path(f"data/{name}").rglob("*.jpg"))
        found, grouped = measure_grouping(files, random.Random(options.seed))
        print(f"{name}, {len(files)} images:", ", ".join(f"{kind} {share:.1%}" for kind, share in found.items()))
        print(f"  originals grouped with another: {len(grouped) / len(files):.1%}", *grouped[:12], flush=True)


if __name__ == "__main__":
    main()
