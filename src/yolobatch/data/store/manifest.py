"""The manifest: one file that describes a prepared dataset to the steps after the split step."""

from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec import Struct

from yolobatch.errors import UserError
from yolobatch.imaging.tone_mapping import AUTOMATIC_TONE_MAP, ToneMap
from yolobatch.storage import Location
from yolobatch.structures.geometry import compute_box_sizes
from yolobatch.structures.instances import Instances
from yolobatch.workspace.layout import check_format_version

MANIFEST_FORMAT = 1
INSTANCE_BYTES = 48


def decode_instances(data: bytes) -> Instances:
    """Decode rows of six little-endian float64: class id, xyxy in pixels, and the ignore flag."""
    rows = np.frombuffer(data, "<f8").reshape(-1, 6)
    return Instances(rows[:, 1:5], rows[:, 0].astype(int), rows[:, 5].astype(int))


def encode_instances(instances: Instances) -> bytes:
    return np.column_stack([instances.class_id, instances.xyxy, instances.ignore_flag]).astype("<f8").tobytes()


def _zero_class_ids(data: bytes) -> bytes:
    return (np.frombuffer(data, "<f8").reshape(-1, 6) * (0, 1, 1, 1, 1, 1)).tobytes()


class ImageRecord(Struct, gc=False, array_like=True):
    name: str  # of the file in images/SPLIT
    split: str
    width: int
    height: int
    digest: str
    packed_boxes: bytes

    @property
    def instances(self) -> Instances:
        return decode_instances(self.packed_boxes)

    @property
    def instance_count(self) -> int:
        """The number of instances, including the ignored regions."""
        return len(self.packed_boxes) // INSTANCE_BYTES

    @property
    def path(self) -> str:
        """The image's path relative to OUT/dataset."""
        return f"images/{self.split}/{self.name}"


class Manifest(Struct):
    classes: list[str]
    image_records: list[ImageRecord] = msgspec.field(name="entries")
    format: int = MANIFEST_FORMAT
    tone_map: ToneMap | msgspec.UnsetType = msgspec.UNSET  # omitted from the file, and so from its digest, when unset

    def select_split(self, split: str) -> list[ImageRecord]:
        return [record for record in self.image_records if record.split == split]

    def compute_box_sizes(self, split: str, img_size: int) -> np.ndarray:
        """Return the (n, 2) width and height of the training boxes, with the image's max side scaled to `img_size`."""
        instances, image_sizes, _ = collect_training_instances(self.select_split(split))
        return compute_box_sizes(instances.xyxy) * (img_size / image_sizes.max(1, keepdims=True))

    def matches_tone_map(self, tone_map: ToneMap | None) -> bool:
        """Return whether the stored images are valid input for weights that were trained with `tone_map`."""
        return self.tone_map in (msgspec.UNSET, tone_map or AUTOMATIC_TONE_MAP)

    def require_tone_map(self, weights_tone_map: ToneMap | None) -> None:
        """Raise UserError unless the stored images have the pixel values that `predict` would give these weights."""
        if not self.matches_tone_map(weights_tone_map):
            raise UserError(
                f"This dataset has images of more than 8 bits, in whose copies {self.tone_map}. For these weights, "
                f"{weights_tone_map or AUTOMATIC_TONE_MAP}. To convert the images their way, run "
                "`yolobatch evaluate --weights FILE --data SOURCE` with a new --name."
            )

    def require_boxes(self, split: str) -> None:
        if not any(len(record.instances.drop_ignored()) for record in self.image_records if record.split == split):
            resplit = f"split them anew with --resplit and a larger --{split}-fraction"
            hint = "Label more images" if split == "train" else f"Label more images, or {resplit}"
            raise UserError(f"The {split} split has no boxes. {hint}; dataset/audit.html shows what was found.")


def read_manifest(file: Location, single_cls: bool = False) -> Manifest:
    manifest = msgspec.msgpack.decode(file.read(), type=Manifest)
    check_format_version(file, manifest.format, MANIFEST_FORMAT)
    if single_cls and len(manifest.classes) > 1:
        manifest.classes = ["item"]
        for record in manifest.image_records:
            record.packed_boxes = _zero_class_ids(record.packed_boxes)
    return manifest


def compute_image_keys(records: list[ImageRecord]) -> np.ndarray:
    """Return a uint64 key for each image: the first 64 bits of its digest."""
    return np.array([int(record.digest[:16], 16) for record in records], np.uint64)


def collect_training_instances(records: Sequence[ImageRecord]) -> tuple[Instances, np.ndarray, np.ndarray]:
    """Decode the instances of all `records` at once, without the ignored regions.

    Return the n instances, the width and height of each one's image as float32 (n, 2), and the count per image.
    """
    instances = decode_instances(b"".join([record.packed_boxes for record in records]))
    counts = np.array([len(record.packed_boxes) for record in records], int) // INSTANCE_BYTES
    ignored_image_index = counts.cumsum().searchsorted(np.flatnonzero(instances.ignore_flag), side="right")
    counts -= np.bincount(ignored_image_index, minlength=len(records))
    image_sizes = np.array([(record.width, record.height) for record in records], np.float32).reshape(-1, 2)
    return instances.drop_ignored(), image_sizes.repeat(counts, axis=0), counts
