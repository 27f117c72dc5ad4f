"""Class-balanced sampling: oversampling the images of rare classes."""

import numpy as np

_MAX_WEIGHT = 8  # relative to an image of the most frequent class; more would overfit a few images


def compute_image_weights(class_ids: list[np.ndarray], power: float) -> np.ndarray:
    """Return each image's sampling weight, from the image count of its rarest class.

    `class_ids` holds one array per image.
    """
    present = list(map(np.unique, class_ids))
    counts = np.bincount(np.concatenate(present))
    rarest = np.array([counts[image_classes].min(initial=counts.max()) for image_classes in present])
    return np.minimum((counts.max() / rarest) ** power, _MAX_WEIGHT)


def sample_weighted_order(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `len(weights)` shuffled image indices, by systematic sampling.

    Each image occurs its expected number of times, rounded up or down.
    """
    order = rng.permutation(len(weights))
    cumulative_weights = np.cumsum(weights[order])
    sample_points = (np.arange(len(weights)) + rng.random()) * cumulative_weights[-1] / len(weights)
    return rng.permutation(order[np.searchsorted(cumulative_weights, sample_points).clip(max=len(weights) - 1)])
