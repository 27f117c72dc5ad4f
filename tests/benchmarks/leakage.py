"""How many copies of training images are recognised by their signatures, and how many new images are taken for one.

python -m tests.benchmarks.leakage [--sets bccd,seeds,chess] [--seed 0]
"""

import argparse
import io
import random
import tempfile

import numpy as np
from msgspec.structs import replace
from PIL import Image

from tests.formats import encode_image
from tests.harness import get_shared_path, yolobatch
from yolobatch.data.splitting.signatures import compute_signatures, match_signatures, read_thumbnails
from yolobatch.data.store.catalog import find_latest_dataset
from yolobatch.data.store.manifest import ImageRecord, encode_instances
from yolobatch.imaging.decoding import check_image
from yolobatch.structures.instances import Instances
from yolobatch.workspace.layout import Workspace


def prepare_dataset(source, output_directory):
    yolobatch("prepare", "--data", source, "--out", output_directory, "--workers", 1).assert_succeeded()
    return find_latest_dataset(Workspace(str(output_directory), "exp"))


def make_copy(dataset, entry, rng):
    """Return the record and thumbnail of a resized, recompressed and perhaps mirrored copy."""
    image = Image.open(io.BytesIO(dataset.try_read_image(entry)))
    image.draft("RGB", (640, 640))
    image = image.convert("RGB")
    instances = entry.instances
    xyxy = instances.xyxy.copy()
    if rng.random() < 0.5:
        image, xyxy[:, [0, 2]] = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), entry.width - xyxy[:, [2, 0]]
    width, height = rng.choice([(416, 416), (640, 640), (entry.width // 2, entry.height // 2)])
    xyxy = (xyxy * ((width / entry.width, height / entry.height) * 2)).round()
    packed_boxes = encode_instances(Instances(xyxy, instances.class_id, instances.ignore_flag))
    data = encode_image(image.resize((width, height), Image.Resampling.BILINEAR), quality=rng.randint(40, 90))
    return ImageRecord(entry.name, "val", width, height, "0" * 32, packed_boxes), check_image(data).thumbnail


def measure_recognition(dataset, rng):
    """Sign the first half by name. Return the matched fraction of copies, unlabelled copies and the second half."""
    entries = sorted(dataset.load_manifest().image_records, key=lambda entry: entry.name)
    trained, new = entries[: len(entries) // 2], entries[len(entries) // 2 :]
    signatures = compute_signatures(trained, read_thumbnails(dataset, trained))
    copies, thumbnails = zip(*(make_copy(dataset, entry, rng) for entry in trained), strict=True)
    thumbnails = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(len(copies), -1)
    unlabelled = [replace(entry, packed_boxes=b"") for entry in copies]
    cases = (copies, thumbnails), (unlabelled, thumbnails), (new, read_thumbnails(dataset, new))
    return [len(match_signatures(*case, signatures)) / len(case[0]) for case in cases]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", default="bccd,seeds,aquarium,raccoon,oil-tanks,chess,radar")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.sets.split(","):
        with tempfile.TemporaryDirectory() as output_directory:
            dataset = prepare_dataset(get_shared_path(f"data/{name}"), output_directory)
            copies, unlabelled, new = measure_recognition(dataset, random.Random(options.seed))
            print(f"{name}, {len(dataset.load_manifest().image_records)} images:", end=" ")
            print(f"copies {copies:.1%}, copies without their boxes {unlabelled:.1%}, new images {new:.1%}", flush=True)


if __name__ == "__main__":
    main()
