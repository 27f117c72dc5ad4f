import itertools
import random

import numpy as np
import pytest
from PIL import Image

from tests.benchmarks.likeness import group_near_duplicates, measure_grouping
from tests.dataset.steps import prepare_in_process
from tests.dataset.test_splits import make_source_files
from tests.formats import encode_image, generate_image
from tests.harness import get_shared_path
from yolobatch.imaging.decoding import check_image


def compute_thumbnails(images):
    return [check_image(encode_image(image)).thumbnail for image in images]


def test_every_flip_and_rotation_is_detected_as_a_near_duplicate():
    originals = [generate_image(seed) for seed in range(1400)]
    groups = group_near_duplicates(
        compute_thumbnails(originals + [image.transpose(n % 7) for n, image in enumerate(originals[:280])])
    )
    assert all(groups.find_root(index) == groups.find_root(1400 + index) for index in range(280))
    assert len(set(map(groups.find_root, range(1680)))) == 1400


@pytest.mark.parametrize("noise", [0, 3])
@pytest.mark.parametrize("lighting", ["slope", "vignette"])
def test_images_that_share_only_their_lighting_are_not_grouped(lighting, noise):
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:240, :320]
    illumination = 30 + x / 2 + y / 8 if lighting == "slope" else 220 - ((x - 160) ** 2 + (y - 120) ** 2) / 250
    images = []
    for _ in range(30):
        pixels = illumination + rng.normal(0, noise, illumination.shape)
        for left, top in rng.integers(0, (290, 210), (4, 2)):
            pixels[top : top + 25, left : left + 25] += rng.choice([-25, 25])
        images.append(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))
    assert np.corrcoef([np.ravel(image) for image in images[:2]])[0, 1] > 0.97
    assert len(set(map(group_near_duplicates(compute_thumbnails(images)).find_root, range(30)))) == 30


def test_rotated_duplicates_and_roboflow_augmentations_share_a_split(tmp_path):
    images_by_stem, hashes = {}, (f"{index:032x}" for index in itertools.count())
    for index in range(20):
        original = generate_image(index)
        images_by_stem |= {f"s{index}-a": original, f"s{index}-b": original.transpose(index % 7)}
        images_by_stem |= {
            f"r{index}-x_jpg.rf.{next(hashes)}": generate_image(100 + index).rotate(angle) for angle in (-15, 15)
        }
    result = prepare_in_process(tmp_path, make_source_files(images_by_stem), val_fraction=0.4)
    assert len({(stem.split("-")[0], split) for stem, split in result.splits.items()}) == 40
    assert result.kinds["near-identical images"] == 20  # a matching name alone is not reported as a near-duplicate


@pytest.mark.slow
def test_seed_plate_images_are_not_grouped_and_their_duplicates_are_detected():
    recall_by_transform, grouped = measure_grouping(
        sorted(get_shared_path("data/seeds").rglob("*.jpg"))[:20], random.Random(0)
    )
    assert min(recall_by_transform.values()) >= 0.95 and not grouped
