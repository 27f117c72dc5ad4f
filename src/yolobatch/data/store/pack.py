"""The image cache: the dataset's images, resized for training, in a few large shard files.

A shard, NAME.pack, is its encoded images concatenated, then a msgpack offset table, then the table's length in 8 bytes.
NAME.keys lists the cache keys of its images, and is written last. All dataset versions share the shards. A tiled image
is stored as a grid of chunks for each pyramid level, so that reading a tile decodes only a few chunks.
"""

import bisect
import itertools
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct
from PIL import Image

from yolobatch.data.store.catalog import Dataset
from yolobatch.data.store.manifest import ImageRecord
from yolobatch.data.store.tiling import Tiling, decode_pyramid
from yolobatch.errors import UserError
from yolobatch.imaging.decoding import BYTES_PER_PIXEL, decode_rgb, encode_image
from yolobatch.runtime.shared_memory_budget import SharedMemoryBudget
from yolobatch.storage import Location, compute_digest
from yolobatch.workspace.layout import check_format_version

PACK_FORMAT = KEYS_FORMAT = 1
CHUNK_PX, CHUNK_KEY_SEPARATOR = 256, "-cells-"
_READ_AHEAD_PIXELS = 30_000_000


class _OffsetTable(Struct):
    format: int
    ends: list[int]  # the end offset of each encoded image or chunk
    digests: list[str]
    firsts: list[int] = []  # the index of each image's first chunk; empty without tiling


class _KeyList(Struct):
    keys: list[str]
    format: int = KEYS_FORMAT


def make_cache_key(record: ImageRecord, img_size: int, tiling: Tiling | None = None) -> str:
    """Return the cache key of `record`. Images with equal keys are cached as the same bytes."""
    if tiling:
        return f"{record.digest}{CHUNK_KEY_SEPARATOR}{tiling.scale:g}x{tiling.levels}"
    lossless = record.split != "train" and max(record.width, record.height) > img_size
    return f"{record.digest}-lossless" if lossless else record.digest


def get_keys_file(shard_file: Location) -> Location:
    return shard_file.parent / f"{shard_file.name.removesuffix('.pack')}.keys"


def write_keys(shard_file: Location, keys: list[str]) -> None:
    get_keys_file(shard_file).write(msgspec.msgpack.encode(_KeyList(keys)))


def read_keys(shard_file: Location) -> list[str]:
    """Return the cache keys in `shard_file`, or [] if its key list is corrupt or missing, so they are cached again."""
    try:
        stored = msgspec.msgpack.decode(get_keys_file(shard_file).read(), type=_KeyList)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return []
    check_format_version(get_keys_file(shard_file), stored.format, KEYS_FORMAT)
    return stored.keys


def list_cache_shards(directory: Location) -> dict[str, list[str]]:
    """Return the cache keys of each shard in `directory`, by file name. A directory holds one image size."""
    names = [f"{name.removesuffix('.keys')}.pack" for name in directory.list_names() if name.endswith(".keys")]
    return dict(zip(names, directory.map(lambda name: read_keys(directory / name), names), strict=True))


def cache_shard_images(
    dataset: Dataset, img_size: int, shard: int, shards: int, tiling: Tiling | None = None, memory_mb: int | None = None
) -> None:
    """Cache the images of this `shard` of the dataset that are not cached yet.

    Concurrent jobs at worst cache an image twice.
    """
    manifest = dataset.load_manifest()
    if not dataset.workspace.is_holdout:
        manifest.require_boxes("val")  # fail now, not after queueing for a GPU
    missing = {make_cache_key(record, img_size, tiling): record for record in manifest.image_records[shard::shards]}
    for keys in list_cache_shards(dataset.workspace.get_pack_directory(img_size)).values():
        for key in missing.keys() & keys:
            del missing[key]
    if missing:
        write_cache_shard(dataset, img_size, missing, tiling, memory_mb)


def write_cache_shard(
    dataset: Dataset,
    img_size: int,
    records: dict[str, ImageRecord],
    tiling: Tiling | None = None,
    memory_mb: int | None = None,
) -> Location:
    """Write a cache shard of `records`, which are by cache key, and return its location."""
    workspace, table = dataset.workspace, _OffsetTable(PACK_FORMAT, [], [])
    shard_file = workspace.get_pack_directory(img_size) / f"{compute_digest(' '.join(records).encode())}.pack"
    is_large = any(record.width * record.height > _READ_AHEAD_PIXELS for record in records.values())
    map_function, budget = map if is_large else workspace.out.map, SharedMemoryBudget(memory_mb)
    with shard_file.open_writer() as file:
        for record, data in zip(records.values(), map_function(dataset.read_image, records.values()), strict=True):
            if tiling:
                table.firsts.append(len(table.ends))
            with budget.reserve_bytes(len(data) + record.width * record.height * BYTES_PER_PIXEL):
                for encoded_image in (
                    _encode_chunks(record, data, tiling) if tiling else [_encode_scaled_image(record, data, img_size)]
                ):
                    file.write(encoded_image)
                    table.ends.append(file.tell())
                    table.digests.append(compute_digest(encoded_image))
        encoded_table = msgspec.msgpack.encode(table)
        file.write(encoded_table + len(encoded_table).to_bytes(8, "little"))
    write_keys(shard_file, list(records))
    return shard_file


def _encode_scaled_image(record: ImageRecord, data: bytes, img_size: int) -> bytes:
    # Held-out images are evaluated, so they are not JPEG-compressed again; a small file is stored unchanged.
    held_out = record.split != "train"
    if max(record.width, record.height) > img_size and not (held_out and len(data) < img_size**2):
        return encode_image(Image.fromarray(decode_rgb(data, img_size)), lossless=held_out)
    return data


def _encode_chunks(record: ImageRecord, data: bytes, tiling: Tiling) -> Iterator[bytes]:
    """Yield the encoded chunks of an image, ordered by level, row and column."""
    for pixels in decode_pyramid(data, record.width, record.height, tiling):
        for top, left in itertools.product(*(range(0, side, CHUNK_PX) for side in pixels.shape[:2])):
            yield encode_image(Image.fromarray(pixels[top : top + CHUNK_PX, left : left + CHUNK_PX]), lossless=False)


class _CacheReader:
    """Reads the encoded images with the given cache keys from local shard files."""

    def __init__(self, keys: list[str], shard_paths: list[Path]) -> None:
        self._shards = [(path, _read_offset_table(path)) for path in shard_paths]
        locations = {
            key: (shard_index, table.firsts[key_index] if table.firsts else key_index)
            for shard_index, (path, table) in enumerate(self._shards)
            for key_index, key in enumerate(read_keys(Location.from_url(path)))
        }
        self._locations = [locations[key] for key in keys]

    def read_encoded_image(self, image_index: int, chunk_index: int = 0) -> bytes:
        shard_index, first_index = self._locations[image_index]
        (path, table), table_index = self._shards[shard_index], first_index + chunk_index
        with path.open("rb", buffering=0) as file:  # the shard count may exceed the open-file limit
            start = file.seek(table.ends[table_index - 1] if table_index else 0)
            data = file.read(table.ends[table_index] - start)
        if compute_digest(data) != table.digests[table_index]:
            raise UserError(f"{path} was damaged while in use. The same command replaces it and goes on.")
        return data


class CachedImages:
    """A subset of a dataset's cached images, indexed as in `records`."""

    def __init__(self, records: list[ImageRecord], shard_paths: list[Path], img_size: int) -> None:
        self.img_size, self.image_records = img_size, records
        self._reader = _CacheReader([make_cache_key(record, img_size) for record in records], shard_paths)

    def __len__(self) -> int:
        return len(self.image_records)

    def read_pixels(self, index: int) -> np.ndarray:
        """Return uint8 (height, width, 3), with the max side equal to `img_size`."""
        return decode_rgb(self._reader.read_encoded_image(index), self.img_size)


class CachedChunks:
    """The cached chunks of a subset of a dataset's images, indexed consecutively across the images."""

    def __init__(self, records: list[ImageRecord], shard_paths: list[Path], tiling: Tiling) -> None:
        self.image_records, self.tiling = records, tiling
        self._reader = _CacheReader([make_cache_key(record, 0, tiling) for record in records], shard_paths)
        sizes = [
            tiling.compute_level_size(record.width, record.height, level)
            for record in records
            for level in range(tiling.levels)
        ]
        grids = [_compute_chunk_sizes(*size) for size in sizes]
        self._columns = [grid.shape[1] for grid in grids]
        self._grid_offsets = np.cumsum([0, *(grid.size // 2 for grid in grids)])  # by image, then by level
        self.sizes = np.concatenate([grid.reshape(-1, 2) for grid in grids])  # each chunk's width and height

    def get_chunk_index(self, image_index: int, level: int, row: int, column: int) -> int:
        grid_index = image_index * self.tiling.levels + level
        return int(self._grid_offsets[grid_index]) + row * self._columns[grid_index] + column

    def read_pixels(self, index: int) -> np.ndarray:
        image_offsets = self._grid_offsets[:: self.tiling.levels]
        image_index = bisect.bisect_right(image_offsets, index) - 1
        return decode_rgb(
            self._reader.read_encoded_image(image_index, index - image_offsets[image_index]), self.sizes[index].max()
        )


def _compute_chunk_sizes(width: int, height: int) -> np.ndarray:
    """Return the width and height of each chunk of a `width` x `height` image, as (rows, columns, 2)."""
    widths, heights = (np.minimum(CHUNK_PX, side - np.arange(0, side, CHUNK_PX)) for side in (width, height))
    return np.stack(np.meshgrid(widths, heights), axis=2)


def is_cache_shard_intact(path: Path) -> bool:
    try:
        table = _read_offset_table(path)
    except (msgspec.DecodeError, FileNotFoundError):
        return False
    sizes = np.diff([0, *table.ends]).clip(0, path.stat().st_size).tolist()
    with path.open("rb") as file:
        return [compute_digest(file.read(size)) for size in sizes] == table.digests


def _read_offset_table(path: Path) -> _OffsetTable:
    with path.open("rb") as file:
        end = file.seek(max(0, path.stat().st_size - 8))
        length = int.from_bytes(file.read(), "little")
        file.seek(max(0, end - length))
        table = msgspec.msgpack.decode(file.read(length if length <= end else 0), type=_OffsetTable)
    check_format_version(Location.from_url(path), table.format, PACK_FORMAT)
    return table
