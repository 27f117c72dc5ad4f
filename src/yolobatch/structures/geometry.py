"""Box arithmetic. Every function takes arrays whose last axis holds one box."""

import numpy as np


def compute_box_sizes(xyxy: np.ndarray) -> np.ndarray:
    """Return (..., 2): width and height."""
    return xyxy[..., 2:] - xyxy[..., :2]


def compute_box_centres(xyxy: np.ndarray) -> np.ndarray:
    """Return (..., 2): x and y."""
    return (xyxy[..., :2] + xyxy[..., 2:]) / 2


def convert_xyxy_to_xywh(xyxy: np.ndarray) -> np.ndarray:
    """Return COCO's layout: left, top, width and height."""
    return np.concatenate([xyxy[..., :2], compute_box_sizes(xyxy)], axis=-1)


def convert_xywh_to_xyxy(xywh: np.ndarray) -> np.ndarray:
    return np.concatenate([xywh[..., :2], xywh[..., :2] + xywh[..., 2:]], axis=-1)


def convert_xyxy_to_cxcywh(xyxy: np.ndarray) -> np.ndarray:
    return np.concatenate([compute_box_centres(xyxy), compute_box_sizes(xyxy)], axis=-1)


def convert_cxcywh_to_xyxy(cxcywh: np.ndarray) -> np.ndarray:
    centres, half_sizes = cxcywh[..., :2], cxcywh[..., 2:] / 2
    return np.concatenate([centres - half_sizes, centres + half_sizes], axis=-1)


def compute_iou_and_ioa(xywh: np.ndarray, other_xywh: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's intersection over union, and over the area of the box in `xywh`. The arguments broadcast.

    Both are 0 for a box without area.
    """
    left, top, width, height = np.moveaxis(xywh, -1, 0)
    other_left, other_top, other_width, other_height = np.moveaxis(other_xywh, -1, 0)
    overlap_width = np.minimum(left + width, other_left + other_width) - np.maximum(left, other_left)
    overlap_height = np.minimum(top + height, other_top + other_height) - np.maximum(top, other_top)
    intersection = np.maximum(overlap_width, 0) * np.maximum(overlap_height, 0)
    area = width * height
    union = area + other_width * other_height - intersection
    return intersection / np.maximum(union, 1e-12), intersection / np.maximum(area, 1e-12)
