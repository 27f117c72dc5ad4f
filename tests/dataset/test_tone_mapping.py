"""High-bit-depth, transparent and multi-page images keep their content, and decode identically on every input path."""

import io
import struct

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.checkpoints import ANCHOR_BASED, build_small_weights
from tests.dataset.steps import build_version, prepare_in_process
from tests.formats import encode_image, generate_image, write_files
from yolobatch.errors import InvalidSampleError, UserError
from yolobatch.imaging.decoding import check_image
from yolobatch.imaging.input_images import read_input_image
from yolobatch.imaging.tone_mapping import ToneMap
from yolobatch.models.weights.files import parse_weights
from yolobatch.runtime.thread_memory_budget import MemoryBudget


def generate_pixels(seed, mode="L"):
    return np.asarray(generate_image(seed).convert(mode)).astype(float)


def encode_pixels(pixels, suffix=".png"):
    return cv2.imencode(suffix, pixels[..., ::-1] if pixels.ndim == 3 else pixels)[1].tobytes()


def make_source_files(images, suffix=".png"):
    files = {f"images/p{index}{suffix}": data for index, data in images.items()}
    return files | {f"labels/p{index}.txt": "0 0.5 0.5 0.4 0.4" for index in images} | {"classes.txt": "cat"}


def make_thermal_source(indices, offset=7400):
    return make_source_files(
        {index: encode_pixels((offset + generate_pixels(index)).astype(np.uint16)) for index in indices}
    )


def decode_with_tone_map(image, tone_map):
    return read_input_image(image, max, MemoryBudget(None), tone_map).pixels


def read_stored_pixels(dataset):
    records = dataset.load_manifest().image_records
    return {
        record.name[:-4]: np.asarray(Image.open(io.BytesIO(dataset.try_read_image(record))).convert("RGB"))
        for record in records
    }


@pytest.mark.parametrize(
    ("mode", "suffix", "dtype", "offset", "gain"),
    [
        ("L", ".png", np.uint16, 0, 16),
        ("RGB", ".png", np.uint16, 0, 16),
        ("L", ".tif", np.uint16, 7400, 1),
        ("RGB", ".tif", np.uint16, 300, 40),
        ("L", ".tif", np.int16, -1000, 8),
        ("L", ".tif", np.float32, 285, 0.1),
        ("RGB", ".tif", np.float32, 0, 0.001),
        ("L", ".pgm", np.uint16, 0, 4),
        ("RGB", ".ppm", np.uint16, 0, 4),
    ],
)
def test_one_tone_map_preserves_contrast_for_every_input_type(tmp_path, mode, suffix, dtype, offset, gain):
    scenes = {index: generate_pixels(index, mode) / (1 + index % 2) for index in range(6)}
    arrays = {index: (offset + gain * values).astype(dtype) for index, values in scenes.items()}
    directory = write_files(
        tmp_path / "source", make_source_files({n: encode_pixels(array, suffix) for n, array in arrays.items()}, suffix)
    )
    dataset = build_version(tmp_path / "out", directory)
    tone_map, pixels = dataset.load_manifest().tone_map, read_stored_pixels(dataset)
    source_pixels = np.array([np.broadcast_to(values.reshape(64, 96, -1), (64, 96, 3)) for values in scenes.values()])
    stored_pixels = np.array([pixels[f"p{index}"] for index in scenes])
    assert np.corrcoef(source_pixels.ravel(), stored_pixels.ravel())[0, 1] > 0.999 and np.ptp(stored_pixels) > 240
    file = directory / f"images/p1{suffix}"
    image_inputs = [
        file,
        file.read_bytes(),
        arrays[1],
        *([] if (mode, dtype) == ("RGB", np.float32) else [Image.open(file)]),
    ]
    for image_input in image_inputs:
        np.testing.assert_array_equal(decode_with_tone_map(image_input, tone_map), pixels["p1"])


def test_full_range_16_bit_images_keep_their_high_8_bits(tmp_path):
    dataset = build_version(
        tmp_path,
        write_files(
            tmp_path / "s",
            make_source_files({n: encode_pixels((generate_pixels(n) * 257).astype(np.uint16)) for n in range(4)}),
        ),
    )
    np.testing.assert_array_equal(read_stored_pixels(dataset)["p0"][..., 0], generate_pixels(0))


def test_dead_pixels_and_missing_data_barely_reduce_contrast():
    kelvin = (285 + generate_pixels(0) / 10).astype(np.float32)
    kelvin[:10], kelvin[20, 20], kelvin[30, 30] = -9999, np.nan, 1e6
    assert np.ptp(decode_with_tone_map(kelvin, None)[40:]) > 0.45 * 255 * np.ptp(generate_pixels(0)[40:]) / np.ptp(
        generate_pixels(0)[10:]
    )


def test_images_with_different_intensity_ranges_are_stretched_individually(tmp_path):
    dataset = build_version(
        tmp_path, write_files(tmp_path / "s", make_thermal_source(range(4)) | make_thermal_source(range(4, 8), 40_000))
    )
    assert dataset.load_manifest().tone_map.stretch and all(
        np.ptp(pixels) > 240 for pixels in read_stored_pixels(dataset).values()
    )


def test_the_tone_map_is_stable_as_the_dataset_grows_and_is_stored_per_version(tmp_path):
    directory, out = write_files(tmp_path / "source", make_thermal_source(range(8))), tmp_path / "out"
    first = build_version(out, directory)
    pixels, tone_map = read_stored_pixels(first), first.load_manifest().tone_map
    grown = build_version(
        out, write_files(directory, make_thermal_source(range(8, 16), 7430) | make_thermal_source([16], 30_000))
    )
    assert grown.load_manifest().tone_map == tone_map and (read_stored_pixels(grown)["p0"] == pixels["p0"]).all()
    assert "p16" not in read_stored_pixels(grown) and any(
        "would be blank" in finding["action"] for finding in grown.read_audit()["findings"]
    )

    wider = build_version(out, write_files(directory, make_thermal_source(range(16, 32), 7800)))
    assert wider.load_manifest().tone_map.high > 8000 and np.ptp(read_stored_pixels(wider)["p20"]) > 50
    assert (read_stored_pixels(first)["p0"] == pixels["p0"]).all() and (
        read_stored_pixels(wider)["p0"] != pixels["p0"]
    ).any()
    with pytest.raises(UserError, match="--data SOURCE"):
        wider.load_manifest().require_tone_map(tone_map)


def test_an_8_bit_dataset_has_no_tone_map(tmp_path):
    dataset = build_version(
        tmp_path,
        write_files(tmp_path / "s", make_source_files({n: encode_image(generate_image(n), "PNG") for n in range(3)})),
    )
    assert b"tone_map" not in (dataset.directory / "manifest.msgpack").read()


@pytest.mark.parametrize("keys", [{"low": 1}, {"low": 2, "high": 1}, {"low": 0, "high": float("inf")}, {"gamma": 2}])
def test_weights_with_an_invalid_tone_map_are_rejected(keys):
    weights = build_small_weights(ANCHOR_BASED)
    with pytest.raises(UserError, match=r"best\.pt"):
        parse_weights(weights.to_bytes(tone_map=keys), "best.pt")


def test_an_array_outside_the_tone_map_range_is_rejected():
    with pytest.raises(UserError, match="would be blank"):
        decode_with_tone_map(generate_pixels(0) / 255, ToneMap(7400, 7700))


@pytest.mark.parametrize("ink", [0, 114, 255])
@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "TIFF")])
def test_content_on_a_transparent_background_stays_visible(mode, kind, ink):
    image = Image.new("RGBA", (96, 64), (ink, ink, ink, 0))
    ImageDraw.Draw(image).rectangle((10, 10, 40, 40), (ink, ink, ink, 255))
    data = encode_image(image.convert(mode), kind)
    pixels = decode_with_tone_map(data, None).astype(int)
    assert (pixels[20, 20] == ink).all() and abs(pixels[0, 0, 0] - ink) > 100
    assert check_image(data).notes[0][0] == "transparency"
    for image_input in (Image.open(io.BytesIO(data)), np.asarray(image)):
        np.testing.assert_array_equal(decode_with_tone_map(image_input, None), pixels)


def encode_tiff(pixels, orientation=1, photometric=2, planar=1):
    """Return `pixels`, of shape (height, width, bands), as an uncompressed TIFF with any number of bands."""
    height, width, bands = pixels.shape
    tags = {256: width, 257: height, 258: 8 * pixels.itemsize, 259: 1, 262: photometric, 273: 8, 274: orientation}
    tags |= {277: bands, 278: height, 279: pixels.nbytes, 284: planar} | ({338: 0} if bands == 4 else {})
    ifd_entries = b"".join(struct.pack("<HHII", tag, 4 if tag == 279 else 3, 1, value) for tag, value in tags.items())
    return (
        b"II*\0"
        + struct.pack("<I", 8 + pixels.nbytes)
        + pixels.tobytes()
        + struct.pack("<H", len(tags))
        + ifd_entries
        + bytes(4)
    )


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize(("dtype", "gain"), [(np.uint8, 1), (np.uint16, 257)])
def test_a_fourth_band_is_dropped_with_a_finding(dtype, gain, orientation):
    data = encode_tiff((np.dstack([generate_pixels(0, "RGB"), generate_pixels(1)]) * gain).astype(dtype), orientation)
    assert ("bands dropped", "used the first 3 of 4") in check_image(data).notes
    expected = np.rot90(generate_pixels(0, "RGB"), {1: 0, 3: 2, 6: -1}[orientation])
    np.testing.assert_array_equal(decode_with_tone_map(data, None), expected)


@pytest.mark.parametrize(("bands", "layout"), [(6, {"photometric": 1}), (3, {"planar": 2})])
def test_an_unsupported_tiff_is_reported(bands, layout):
    with pytest.raises(InvalidSampleError, match=f"{bands} bands of 16 bits"):
        check_image(encode_tiff(np.ones((8, 8, bands), np.uint16), **layout))


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG"])
def test_dropped_pages_are_reported(tmp_path, kind):
    pages = encode_image(generate_image(0), kind, save_all=True, append_images=[generate_image(1)])
    assert prepare_in_process(
        tmp_path, make_source_files({0: pages, 1: encode_image(generate_image(2), "PNG")})
    ).kinds == {"pages dropped": 1}
