"""Tests of tiling selection, tile sampling and the merging of tile detections, without training."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.harness import get_shared_path, read_json, yolobatch
from tests.tiling.scenes import generate_scene, write_scenes
from yolobatch.config.options import TileOptions
from yolobatch.data.store.catalog import find_latest_dataset
from yolobatch.data.store.manifest import ImageRecord, Manifest
from yolobatch.data.store.pack import CachedChunks
from yolobatch.data.store.staging import stage_cache_shards
from yolobatch.data.store.tiles import sample_tile_pixels
from yolobatch.data.store.tiling import Tiling, choose_tiling
from yolobatch.imaging.input_images import InputImage
from yolobatch.inference.nms import Candidates
from yolobatch.inference.predictor import Predictor
from yolobatch.inference.thresholds import Thresholds
from yolobatch.training.data.samples import TileSamples, ValidationTiles
from yolobatch.workspace.layout import Workspace


def resolve_tiling(image_px, box_sides, **options):
    boxes = np.array([[0, 0, 0, side, side, 0] for side in box_sides], float)
    manifest = Manifest(["a"], [ImageRecord("", "train", image_px, image_px, "", boxes.tobytes())])
    return choose_tiling(manifest, TileOptions(**options))[0]


def test_auto_tiles_only_when_downscaling_makes_boxes_too_small():
    assert resolve_tiling(2560, [18] * 9) == Tiling(1, 1, 320) and resolve_tiling(8000, [60] * 9) == Tiling(
        3 / 8, 1, 320
    )
    assert resolve_tiling(4000, [10] * 9 + [1500]) == Tiling(1, 3, 320)
    assert not (
        resolve_tiling(4000, [300] * 9 + [10])
        or resolve_tiling(1024, [6] * 9, img_size=64)
        or resolve_tiling(2560, [18], tile="off")
    )
    assert not resolve_tiling(2560, [8] * 9, img_size=1536)  # tiling would barely increase the resolution
    assert resolve_tiling(640, [80], tile="on") == Tiling(1 / 4, 1, 320)
    assert resolve_tiling(640, [80], tile_scale=2, tile_size=100) == Tiling(2, 2, 128)
    assert TileOptions(tile=False).tile == "off"  # YAML parses `off` as false


@pytest.mark.parametrize("name", ["bccd", "aquarium", "raccoon", "oil-tanks", "seeds"])
def test_auto_tiling_on_real_datasets(name, tmp_path):
    yolobatch("prepare", "--data", get_shared_path(f"data/{name}"), "--out", tmp_path).assert_succeeded()
    manifest = find_latest_dataset(Workspace(str(tmp_path), "exp")).load_manifest()
    for img_size in (320, 640):
        assert bool(choose_tiling(manifest, TileOptions(img_size=img_size))[0]) == (name in ("oil-tanks", "seeds"))


def find_bright_regions(pixels, min_value=140):
    """Return the xyxy boxes of the connected regions with all channels at least `min_value`. This is the oracle."""
    stats = cv2.connectedComponentsWithStats((pixels.min(2) >= min_value).astype(np.uint8), connectivity=4)[2][1:]
    return np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]]).astype(float)


def compute_errors_px(expected, actual):
    return np.abs(expected[:, None] - actual).max(2).min(1)


@pytest.mark.parametrize("scale", [1, 0.5])
def test_tile_labels_match_its_pixels_including_truncated_boxes(tmp_path, scale):
    source = write_scenes(tmp_path / "source", 4, (1300, 700), lambda rng: [*rng.integers(16, 60, 25), 400])
    yolobatch("prepare", "--data", source, "--out", tmp_path / "out").assert_succeeded()
    dataset, tiling = find_latest_dataset(Workspace(str(tmp_path / "out"), "exp")), Tiling(scale, 2, 192)
    chunks = CachedChunks(
        dataset.load_manifest().image_records, stage_cache_shards(dataset, 384, tmp_path, False, tiling), tiling
    )
    tiles, decoded, decode = TileSamples(chunks, np.zeros(0, np.uint8), 4, 0), [], chunks.read_pixels
    tiles._cache._decode = lambda index: decoded.append(index) or decode(index)
    truncated_count = 0
    for sample_index in range(-20, 60):
        (record, (level, left, top, width, height)), pixels = (
            tiles.sample_tile(sample_index),
            tiles.read_pixels(sample_index),
        )
        full_image = Image.open(source / record.name).resize(
            tiling.compute_level_size(record.width, record.height), Image.Resampling.BILINEAR
        )
        expected = np.asarray(full_image.reduce(4**level))[top : top + height, left : left + width]
        assert pixels.shape == expected.shape and np.abs(pixels - expected.astype(int)).mean() < 3
        label_xyxy, regions = tiles.get_sample(sample_index).instances.xyxy, find_bright_regions(pixels)
        if level == 0 and len(label_xyxy):
            assert compute_errors_px(label_xyxy, regions).max() <= 1.5
            large = np.array(
                [box for box in record.instances.drop_ignored().xyxy * scale if max(box[2:] - box[:2]) > 192]
            )
            regions = regions[(regions[:, 2:] - regions[:, :2]).min(1) > 3]
            assert (
                compute_errors_px(regions, np.vstack([label_xyxy, (large - (left, top) * 2).clip(0, 192)])) <= 1.5
            ).all()
            truncated_count += np.isin(label_xyxy, (0, 192)).any()
    assert truncated_count > 10 and len(decoded) <= 4 * 80
    assert {tiles.sample_tile(sample_index)[1].level for sample_index in range(60)} == {0, 1}
    val = ValidationTiles(tiles)
    assert {val.read_pixels(index).shape for index in range(len(val.image_records))} == {(192, 192, 3)}
    assert [max(pixels.shape) <= 256 for pixels in sample_tile_pixels(dataset, tiling, 256, 10)] == [True] * 10


def build_oracle_backend(fixed_shape=None):
    """Return a perfect detector backend that, like a real one, also detects objects truncated by a tile's edge."""

    def compute_candidates(images, _thresholds):
        shapes.extend(image.shape[:2] for image in images)
        regions = (find_bright_regions(image, 255) for image in images)
        return [Candidates(boxes, np.full(len(boxes), 0.9), np.zeros(len(boxes), int)) for boxes in regions]

    shapes = []
    interface = {"classes": ["plate"], "stride": 32, "fixed_shape": fixed_shape, "get_batch_size": lambda _: 3}
    return SimpleNamespace(
        compute_candidates=compute_candidates,
        map_batches=lambda function, items, _: map(function, items),
        shapes=shapes,
        **interface,
    )


@pytest.mark.parametrize(("window_px", "fixed_shape"), [(704, None), (1280, None), (0, (640, 640)), (4096, None)])
def test_every_object_is_detected_once_regardless_of_tile_boundaries(window_px, fixed_shape):
    rng, backend = np.random.default_rng(window_px), build_oracle_backend(fixed_shape)
    large = [1500, 700, 640, 400, 200, 170, 160, 150, 130]
    pixels, boxes = generate_scene(rng, (3100, 2300), large + rng.integers(8, 100, 300).tolist())
    pixels = np.where(pixels > 140, 255, 0).astype(np.uint8)  # so that no level merges two boxes
    predictor = Predictor(backend, 640, Tiling(1, 3, 320), window_px)
    for shift in ((0, 0), rng.integers(1, 300, 2)):
        shifted = np.pad(pixels, ((shift[1], 0), (shift[0], 0), (0, 0)))
        (detections,) = predictor([InputImage.from_pixels(shifted)], Thresholds(max_det=1000))
        expected = boxes + np.tile(shift, 2)
        assert (
            compute_errors_px(expected, detections.boxes) <= 0.03 * (expected[:, 2:] - expected[:, :2]).max(1)
        ).all()
        assert len(detections) == len(expected)
    assert max(map(max, backend.shapes)) <= (window_px or 640)


def test_a_dense_grid_is_counted_exactly_and_only_an_explicit_max_det_truncates(monkeypatch):
    monkeypatch.setattr("yolobatch.inference.predictor._MAX_DET_REFERENCE_PIXELS", 1 << 20)
    tile = np.pad(np.full((18, 18, 3), 255, np.uint8), ((0, 1), (0, 1), (0, 0)))
    image = InputImage.from_pixels(np.tile(tile, (40, 100, 1)))
    predictor = Predictor(build_oracle_backend(), 640, Tiling(1, 1, 320), 768)
    (scaled,), (fixed,) = (
        predictor([image], Thresholds(max_det=3000, scale_max_det=scale_max_det)) for scale_max_det in (True, False)
    )
    assert (len(scaled), scaled.capped, len(fixed), fixed.capped) == (4000, False, 3000, True)
    assert (scaled.boxes[:, 2:] - scaled.boxes[:, :2] == 18).all()


def test_anchors_are_fitted_at_the_tile_scale(tmp_path):
    source = write_scenes(tmp_path / "source", 4, (2000, 1200), lambda rng: rng.integers(11, 14, 40))
    arguments = ["anchors", "--data", source, "--out", tmp_path / "out", "--weights", "", "--cfg", "yolov5n"]
    assert "tiles of 320 px at scale 1: shrinking whole images to 640 px" in yolobatch(*arguments).assert_succeeded()
    assert np.min(read_json(tmp_path / "out/runs/exp/anchors.json")["anchors"]) >= 7
    assert "Training on whole images, though" in yolobatch(*arguments, "--tile", "off").assert_succeeded()
    assert np.max(read_json(tmp_path / "out/runs/exp/anchors.json")["anchors"]) < 5
    yolobatch(*arguments, "--tile", "off", "--tile-scale", 1).assert_refused("would have no effect")
