"""Host-side augmentation: sampling the random parameters, and applying them to the boxes.

Each augmented image is a view of a mosaic canvas on which four images meet at the origin. Coordinates are continuous:
pixel i spans i to i + 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from yolobatch.config.hyperparameters import Hyperparameters
from yolobatch.structures.geometry import compute_box_sizes
from yolobatch.structures.instances import Instances

NO_MOSAIC_CENTRE = 1e6


class AugmentationParams(NamedTuple):
    """The parameters of one batch. The quadrant order is top left, top right, bottom left, bottom right."""

    pool_indices: np.ndarray  # (batch, 4): the pool index of each quadrant's image
    origins: np.ndarray  # (batch, 4, 2): the top left corner of each quadrant's image on the canvas
    mosaic_centre: np.ndarray  # (batch,): its x and y on the canvas; NO_MOSAIC_CENTRE shows only the first quadrant
    canvas_to_image: np.ndarray  # (batch, 3, 3): homography from the canvas to the augmented image's pixels
    zoom: np.ndarray  # (batch,)
    hsv: np.ndarray  # (batch, 3): hue rotation in radians, saturation gain and value gain
    mixup_ratio: np.ndarray  # (batch,): the blend weight of the previous image in the batch


def sample_augmentation(
    primary_indices: np.ndarray,
    pool_image_sizes: np.ndarray,
    shape: tuple[int, int],
    scale_factor: float,
    hyp: Hyperparameters,
    mosaic: bool,
    rng: np.random.Generator,
) -> AugmentationParams:
    """Sample the parameters of one batch, whose own images are at `primary_indices` in the pool.

    `pool_image_sizes` (pool size, 2) holds widths and heights. `shape` is the augmented images' height and width.
    """
    batch_size, batch_indices = len(primary_indices), np.arange(len(primary_indices))
    output_size = np.array(shape[::-1], float)

    def sample_uniform(limit: float, *trailing_shape: int) -> np.ndarray:
        return rng.uniform(-limit, limit, (batch_size, *trailing_shape))

    is_mosaic = rng.random(batch_size) < hyp.mosaic * mosaic
    pool_indices = rng.integers(len(pool_image_sizes), size=(batch_size, 4))
    pool_indices[batch_indices, rng.integers(4, size=batch_size) * is_mosaic] = primary_indices
    origins = pool_image_sizes[pool_indices] * np.array([[-1, -1], [0, -1], [-1, 0], [0, 0]], float)
    view_centre = np.where(is_mosaic[:, None], sample_uniform(0.5, 2) * pool_image_sizes.max(), origins[:, 0] / 2)

    zoom = (1 + sample_uniform(hyp.scale)) * scale_factor
    angle, flips = np.radians(sample_uniform(hyp.degrees)), rng.random((batch_size, 2)) < (hyp.fliplr, hyp.flipud)
    centring, perspective, rotation, shear, flip_translation = np.tile(np.eye(3), (5, batch_size, 1, 1))
    centring[:, :2, 2] = -view_centre
    perspective[:, 2, :2] = sample_uniform(hyp.perspective, 2) * min(1, 640 / pool_image_sizes.max())
    rotation[:, 0, 0] = rotation[:, 1, 1] = zoom * np.cos(angle)
    rotation[:, 0, 1], rotation[:, 1, 0] = zoom * np.sin(angle), -zoom * np.sin(angle)
    shear[:, 0, 1], shear[:, 1, 0] = np.tan(np.radians(sample_uniform(hyp.shear, 2))).T
    flip_translation[:, 0, 0], flip_translation[:, 1, 1] = np.where(flips, -1, 1).T
    flip_translation[:, :2, 2] = (0.5 + sample_uniform(hyp.translate, 2)) * output_size

    # Scaling the hue by 1 +- h, as upstream YOLOv5 does, rotates the mean hue by up to h * pi radians.
    hsv = sample_uniform(1, 3) * (np.pi * hyp.hsv_h, hyp.hsv_s, hyp.hsv_v) + (0, 1, 1)
    is_mixed = is_mosaic & (rng.random(batch_size) < hyp.mixup) & (batch_size > 1)
    return AugmentationParams(
        pool_indices=pool_indices,
        origins=origins,
        mosaic_centre=np.where(is_mosaic, 0, NO_MOSAIC_CENTRE),
        canvas_to_image=flip_translation @ shear @ rotation @ perspective @ centring,
        zoom=zoom,
        hsv=hsv,
        mixup_ratio=is_mixed * rng.beta(32, 32, batch_size),
    )


def transform_boxes(
    params: AugmentationParams, pool_instances: Sequence[Instances], shape: tuple[int, int]
) -> np.ndarray:
    """Apply `params` to the objects of the pool's images, and return the batch's targets, sorted by image.

    `shape` is the height and width of the augmented images. The result is that of `encode_targets`.
    """
    image_index, quadrant = np.nonzero((params.mosaic_centre == 0)[:, None] | (np.arange(4) == 0))
    parts = [pool_instances[index] for index in params.pool_indices[image_index, quadrant].tolist()]
    counts = np.array([len(part.xyxy) for part in parts])
    instances = Instances.concatenate(parts)
    offsets = params.origins[image_index, quadrant].repeat(counts, axis=0)
    image_index = image_index.repeat(counts)

    points = instances.xyxy[:, [0, 1, 2, 1, 0, 3, 2, 3]].reshape(-1, 4, 2) + offsets[:, None]
    matrix = params.canvas_to_image[image_index]
    projected = points @ matrix[:, :, :2].transpose(0, 2, 1) + matrix[:, None, :, 2]
    in_front = (projected[..., 2] > 0.05).all(1)
    projected = projected[..., :2] / projected[..., 2:].clip(0.05)
    top_left, bottom_right = projected.min(1).clip(0, shape[::-1]), projected.max(1).clip(0, shape[::-1])

    size = bottom_right - top_left
    unclipped_size = compute_box_sizes(instances.xyxy) * params.zoom[image_index, None]
    # A box that clipping made thin is dropped. One that was that thin before clipping is kept.
    is_visible = (size.prod(1) > 0.1 * unclipped_size.prod(1)) & (size > np.minimum(2, 0.9 * unclipped_size)).all(1)
    indices = np.flatnonzero(is_visible & in_front)

    # With mixup, an image also shows the objects of the previous one.
    next_image_index = (image_index[indices] + 1) % len(params.mixup_ratio)
    is_mixed = params.mixup_ratio[next_image_index] > 0
    image_index = np.concatenate([image_index[indices], next_image_index[is_mixed]])
    order = np.argsort(image_index, kind="stable")
    indices = np.concatenate([indices, indices[is_mixed]])[order]
    cxcywh = np.concatenate([(top_left + bottom_right) / 2, size], axis=1)
    return encode_targets(image_index[order], instances.class_id[indices], cxcywh[indices])


def encode_targets(image_index: np.ndarray, class_id: np.ndarray, cxcywh: np.ndarray) -> np.ndarray:
    """Return float32 (n, 6), for one host-to-device copy: image index, class id and cxcywh in pixels."""
    return np.concatenate([image_index[:, None], class_id[:, None], cxcywh], axis=1, dtype=np.float32)
