"""Builders for the `images` and `categories` sections of COCO output files."""

from collections.abc import Iterable
from typing import Any


def build_coco_images(images: Iterable[Any]) -> list[dict[str, Any]]:
    """Return the `images` section, with ids from 1. Each of `images` has a `name`, a `width` and a `height`."""
    return [
        {"id": image_id, "file_name": image.name, "width": image.width, "height": image.height}
        for image_id, image in enumerate(images, 1)
    ]


def build_coco_categories(classes: list[str], first_id: int = 0) -> list[dict[str, Any]]:
    return [{"id": category_id, "name": name} for category_id, name in enumerate(classes, first_id)]
