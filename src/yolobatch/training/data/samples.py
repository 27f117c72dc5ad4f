"""Training samples: whole images, or tiles of large images.

A sample index is `epoch * samples_per_epoch + index_in_epoch`.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from yolobatch.data.store.manifest import ImageRecord, collect_training_instances, encode_instances
from yolobatch.data.store.pack import CHUNK_PX, CachedChunks
from yolobatch.data.store.tiles import Tile, crop_instances, crop_validation_instances, sample_tile
from yolobatch.imaging.input_images import PADDING_VALUE
from yolobatch.structures.instances import Instances
from yolobatch.training.data.cache import ImageCache, PixelCache

_TILE_RNG_STREAM = 3  # distinct from the RNG streams of `BatchLoader`
_MIN_VAL_TILES = 32


class TrainingSample(NamedTuple):
    size: tuple[int, int]  # width and height
    instances: Instances  # the objects to train on, in the sample's pixels


class ImageSamples:
    def __init__(self, cache: ImageCache) -> None:
        self.image_records, self.samples_per_image, self._cache = cache.image_records, 1, cache
        instances, image_sizes, instance_counts = collect_training_instances(cache.image_records)
        instances = instances.scale(cache.sizes.repeat(instance_counts, axis=0) / image_sizes)
        self._samples = list(map(TrainingSample, map(tuple, cache.sizes.tolist()), instances.split(instance_counts)))

    def get_sample(self, sample_index: int) -> TrainingSample:
        return self._samples[sample_index % len(self.image_records)]

    def read_pixels(self, sample_index: int) -> np.ndarray:
        return self._cache.read_pixels(sample_index % len(self.image_records))


class TileSamples:
    """Random tiles, each determined by the seed and its sample index, and assembled from the chunks it overlaps."""

    def __init__(self, chunks: CachedChunks, buffer: np.ndarray, samples_per_image: int, seed: int) -> None:
        self.image_records, self.samples_per_image, self.tiling = chunks.image_records, samples_per_image, chunks.tiling
        self._chunks, self._seed = chunks, seed
        self._cache = PixelCache(chunks.sizes, chunks.read_pixels, buffer)
        self.size_bytes = self._cache.size_bytes
        # Cached, because each sample is reused in mosaics while it is in the image pool.
        self.get_sample = functools.lru_cache(maxsize=4096)(self._build_sample)

    def sample_tile(self, sample_index: int) -> tuple[ImageRecord, Tile]:
        record = self.image_records[sample_index % len(self.image_records)]
        rng = np.random.default_rng([self._seed, _TILE_RNG_STREAM, sample_index % 2**64])
        return record, sample_tile(record, self.tiling, self.tiling.window, rng)

    def _build_sample(self, sample_index: int) -> TrainingSample:
        record, tile = self.sample_tile(sample_index)
        return TrainingSample((tile.width, tile.height), crop_instances(record, self.tiling, tile).drop_ignored())

    def read_pixels(self, sample_index: int) -> np.ndarray:
        level, left, top, width, height = self.sample_tile(sample_index)[1]
        pixels = np.empty((height, width, 3), np.uint8)
        for row in range(top // CHUNK_PX, math.ceil((top + height) / CHUNK_PX)):
            for column in range(left // CHUNK_PX, math.ceil((left + width) / CHUNK_PX)):
                chunk = self._cache.read_pixels(
                    self._chunks.get_chunk_index(sample_index % len(self.image_records), level, row, column)
                )
                y, x = row * CHUNK_PX - top, column * CHUNK_PX - left
                overlap = chunk[max(0, -y) : height - y, max(0, -x) : width - x]
                pixels[max(0, y) :, max(0, x) :][: overlap.shape[0], : overlap.shape[1]] = overlap
        return pixels


class ValidationTiles:
    """A fixed set of tiles, each treated as an image. Validation on whole images would take longer than training."""

    def __init__(self, tiles: TileSamples) -> None:
        self._tiles, side = tiles, tiles.tiling.window
        sampled_tiles = map(
            tiles.sample_tile, range(max(_MIN_VAL_TILES, len(tiles.image_records) * tiles.samples_per_image))
        )
        self.image_records: list[ImageRecord] = []
        for record, tile in sampled_tiles:
            instances = crop_validation_instances(record, tiles.tiling, tile)
            self.image_records.append(
                ImageRecord(record.name, "val", side, side, record.digest, encode_instances(instances))
            )

    def read_pixels(self, index: int) -> np.ndarray:
        pixels, side = self._tiles.read_pixels(index), self._tiles.tiling.window
        return np.pad(
            pixels, ((0, side - pixels.shape[0]), (0, side - pixels.shape[1]), (0, 0)), constant_values=PADDING_VALUE
        )


TrainingSamples = ImageSamples | TileSamples
ValidationImages = ImageCache | ValidationTiles
