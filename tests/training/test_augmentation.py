import colorsys

import numpy as np
import pytest
import torch

from yolobatch.config.hyperparameters import Hyperparameters
from yolobatch.imaging.input_images import PADDING_VALUE
from yolobatch.structures.instances import Instances
from yolobatch.training.data.augmentation import ImagePool, build_parameter_table
from yolobatch.training.data.augmentation_params import sample_augmentation, transform_boxes

IMAGE_SIZE, COUNT = 96, 8
NO_AUGMENTATION = {"hsv_h": 0, "hsv_s": 0, "hsv_v": 0, "scale": 0, "translate": 0, "fliplr": 0, "mosaic": 0}


def make_instances(class_ids=(), xyxy=()):
    return Instances(np.array(xyxy, float).reshape(-1, 4), np.array(class_ids, int), np.zeros(len(class_ids), int))


def augment_images(images, instances, seed, shape=(IMAGE_SIZE, IMAGE_SIZE), **hyp):
    sizes = np.array([image.shape[1::-1] for image in images])
    padded_images = np.full((len(images), IMAGE_SIZE, IMAGE_SIZE, 3), PADDING_VALUE, np.uint8)
    for padded_image, image in zip(padded_images, images, strict=True):
        padded_image[: image.shape[0], : image.shape[1]] = image
    pool = ImagePool(len(images), IMAGE_SIZE, Hyperparameters(**hyp), torch.device("cpu"))
    pool.store_images(0, torch.from_numpy(padded_images))
    params = sample_augmentation(
        np.arange(len(images)), sizes, shape, 1, Hyperparameters(**hyp), True, np.random.default_rng(seed)
    )
    augmented_images = pool.render_batch(build_parameter_table(params), shape).permute(0, 2, 3, 1).numpy()
    return augmented_images, transform_boxes(params, instances, shape)


def generate_patch_images(seed):
    """Return black images of various shapes and their instances. A patch's colour channel is its class id."""
    rng, images, instances = np.random.default_rng(seed), [], []
    for _ in range(COUNT):
        width, height = rng.permutation([IMAGE_SIZE, rng.integers(60, IMAGE_SIZE + 1)])
        x0, y0, class_id = rng.integers(4, 30), rng.integers(4, 30), rng.integers(3)
        x1, y1 = x0 + rng.integers(12, 26), y0 + rng.integers(12, 26)
        images.append(np.zeros((height, width, 3), np.uint8))
        images[-1][y0:y1, x0:x1, class_id] = 255
        instances.append(make_instances([class_id], [x0, y0, x1, y1]))
    return images, instances


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "hyp",
    [
        {},
        {"mosaic": 0},
        {"flipud": 0.5, "mosaic": 0.5},
        {"mixup": 1},
        {"degrees": 40, "shear": 8, "perspective": 0.001},
    ],
    ids=str,
)
def test_boxes_enclose_their_objects_pixels(seed, hyp):
    shape = (IMAGE_SIZE, IMAGE_SIZE) if seed % 2 else (64, 128)
    augmented_images, targets = augment_images(
        *generate_patch_images(seed), seed, shape, hsv_h=0, hsv_s=0, hsv_v=0, **hyp
    )
    chroma = augmented_images - augmented_images.min(3, keepdims=True)
    object_mask = chroma > (0.2 if "mixup" in hyp else 0.5)
    box_mask = np.zeros_like(object_mask)
    assert len(targets) >= COUNT // 2
    for image_index, class_id, x, y, width, height in targets:
        x0, y0, x1, y1 = np.round([x - width / 2, y - height / 2, x + width / 2, y + height / 2]).astype(int)
        box_mask[int(image_index), max(y0 - 1, 0) : y1 + 1, max(x0 - 1, 0) : x1 + 1, int(class_id)] = True
        if "degrees" not in hyp:  # then the box is also tight
            assert object_mask[int(image_index), y0 + 1 : y1 - 1, x0 + 1 : x1 - 1, int(class_id)].all()
        elif min(x0, y0) > 0 and x1 < shape[1] and y1 < shape[0]:
            rows, columns = np.nonzero(object_mask[int(image_index), y0:y1, x0:x1, int(class_id)])
            assert np.ptp(columns) >= width - 5 and np.ptp(rows) >= height - 5
    # Only thin object fragments at the image border have no box.
    assert not (object_mask & ~box_mask)[:, 12:-12, 12:-12].any()


def test_without_augmentation_an_image_is_letterboxed_exactly():
    image = np.random.default_rng(0).integers(0, 256, (64, IMAGE_SIZE, 3), np.uint8)
    (augmented_image,), targets = augment_images(
        [image], [make_instances([1], [10, 20, 11.5, 50])], 0, **NO_AUGMENTATION
    )
    np.testing.assert_allclose(augmented_image[16:80] * 255, image, atol=0.05)
    np.testing.assert_allclose(augmented_image[:16] * 255, PADDING_VALUE, atol=0.05)
    np.testing.assert_allclose(targets, [[0, 1, 10.75, 51, 1.5, 30]], atol=1e-4)


def test_colours_change_as_in_hsv():
    colours = np.random.default_rng(0).integers(20, 236, (32, 3), np.uint8)
    images = [np.broadcast_to(colour, (IMAGE_SIZE, IMAGE_SIZE, 3)) for colour in colours]
    original_hsv = np.array([colorsys.rgb_to_hsv(*colour / 255) for colour in colours])

    def compute_augmented_hsv(**hyp):
        augmented_images, _ = augment_images(images, [make_instances()] * 32, 0, **NO_AUGMENTATION | hyp)
        return np.array([colorsys.rgb_to_hsv(*augmented_image[40, 40]) for augmented_image in augmented_images])

    for channel, key in ((1, "hsv_s"), (2, "hsv_v")):
        gain = compute_augmented_hsv(**{key: 0.4}) / original_hsv
        np.testing.assert_allclose(np.delete(gain, channel, 1), 1, atol=1e-3)
        assert 0.6 <= gain[:, channel].min() < 0.75 and 1.25 < gain[:, channel].max() <= 1.4
    hue_shift = (compute_augmented_hsv(hsv_h=0.1)[:, 0] - original_hsv[:, 0] + 0.5) % 1 - 0.5
    assert 0.03 < np.abs(hue_shift).max() < 0.06
