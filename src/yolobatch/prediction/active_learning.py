"""Active-learning selection: images with uncertain detections that are also dissimilar to each other."""

from collections.abc import Callable

import numpy as np
from msgspec import Struct
from PIL import Image

MIN_SELECTION_SCORE = 0.05  # the lowest score that contributes to an image's uncertainty

_THUMBNAIL_PX = 8  # side length of the thumbnails used to compare images
_DUPLICATE_DISTANCE = 0.7  # fraction of the median pairwise distance below which images are partial duplicates
_BASELINE_UTILITY = 0.01  # fraction of the highest utility; the model may have missed every object in an image


class SelectionFeatures(Struct, array_like=True):
    """The features of one image for active-learning selection."""

    thumbnail: bytes
    class_ids: list[int]
    uncertainties: list[float]  # the summed uncertainty of each class in class_ids


def compute_selection_features(pixels: np.ndarray, scores: np.ndarray, class_ids: np.ndarray) -> SelectionFeatures:
    """Return an image's features from its detections above MIN_SELECTION_SCORE. Uncertainty peaks at score 0.5."""
    stride = max(1, min(pixels.shape[:2]) // (16 * _THUMBNAIL_PX))
    thumbnail = Image.fromarray(pixels[::stride, ::stride]).resize((_THUMBNAIL_PX, _THUMBNAIL_PX), Image.Resampling.BOX)
    unique_classes, class_indices = np.unique(class_ids, return_inverse=True)
    uncertainties = np.bincount(class_indices, 4 * scores * (1 - scores), len(unique_classes))
    return SelectionFeatures(thumbnail.tobytes(), unique_classes.tolist(), uncertainties.tolist())


def select_for_labelling(
    features: list[SelectionFeatures], count: int, is_labelled: Callable[[int], bool]
) -> list[int]:
    """Return the indices of up to `count` images, by descending utility.

    Each greedy step selects the image that most increases the sum of the square roots of the per-class uncertainty
    totals, which favours classes that the selection lacks so far, such as rare ones. The utility is scaled down for an
    image that resembles one already selected.
    """
    image_indices = np.arange(len(features)).repeat([len(image_features.class_ids) for image_features in features])
    class_ids = np.array([class_id for image_features in features for class_id in image_features.class_ids], int)
    uncertainties = np.array(
        [uncertainty for image_features in features for uncertainty in image_features.uncertainties], float
    )
    coverage, embeddings = np.ones(class_ids.max(initial=0) + 1), _compute_embeddings(features)
    squared_norms = np.einsum("ij,ij->i", embeddings, embeddings)
    novelty, is_visited, selected = np.ones(len(features)), np.zeros(len(features), bool), list[int]()
    while len(selected) < count and not is_visited.all():
        gains = np.sqrt(coverage[class_ids] + uncertainties) - np.sqrt(coverage)[class_ids]
        utility = np.bincount(image_indices, gains, len(features))
        utility = (utility + _BASELINE_UTILITY * (utility.max() or 1)) * novelty
        best = int(np.where(is_visited, -1, utility).argmax())
        is_visited[best] = True
        novelty = np.minimum(
            novelty, (squared_norms + squared_norms[best] - embeddings @ (2 * embeddings[best])).clip(0) ** 2
        )
        if not is_labelled(best):
            selected.append(best)
            coverage[features[best].class_ids] += features[best].uncertainties
    return selected


def _compute_embeddings(features: list[SelectionFeatures]) -> np.ndarray:
    """Return a brightness-invariant embedding per image. Images at a distance of 1 or more count as dissimilar."""
    embeddings = (
        np.frombuffer(b"".join(image_features.thumbnail for image_features in features), np.uint8)
        .reshape(len(features), -1)
        .astype("f4")
    )
    embeddings /= embeddings.mean(1, keepdims=True) + 1
    embeddings -= embeddings.mean(0)
    first, second = np.random.default_rng(0).integers(len(embeddings), size=(2, 2000))
    distances = np.linalg.norm(embeddings[first] - embeddings[second], axis=1)
    return embeddings / np.float32(_DUPLICATE_DISTANCE * np.median(distances[distances > 0]) if distances.any() else 1)
