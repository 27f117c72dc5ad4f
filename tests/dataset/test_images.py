import fcntl
import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.dataset.prepared import prepare_dataset
from tests.formats import BOXES, SIZE, encode_image, format_voc_xml, generate_image, make_dataset_files, make_jpeg
from tests.servers import wait_until
from yolobatch.imaging import decoding as images
from yolobatch.imaging.decoding import decode_rgb, scale_pixels
from yolobatch.runtime.processes import create_worker_pool
from yolobatch.runtime.shared_memory_budget import SharedMemoryBudget

IMAGE = generate_image(0)
GREY_IMAGE = IMAGE.convert("L")


def prepare_with_image(tmp_path, data, **extra_files):
    return prepare_dataset(tmp_path, make_dataset_files() | {"images/p0.jpg": data} | extra_files)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (encode_image(IMAGE, "PNG"), IMAGE),
        (encode_image(IMAGE, "MPO", save_all=True, append_images=[generate_image(1)]), IMAGE),
        (encode_image(IMAGE, progressive=True), IMAGE),
        (encode_image(GREY_IMAGE), GREY_IMAGE),
        (encode_image(IMAGE.convert("CMYK")), IMAGE),
        (encode_image(IMAGE.quantize(), "PNG"), IMAGE.quantize()),
        (encode_image(IMAGE.convert("RGBA"), "PNG"), IMAGE),
        (encode_image(Image.fromarray(np.asarray(GREY_IMAGE).astype(np.uint16) * 257), "PNG"), GREY_IMAGE),
        (encode_image(IMAGE, "TIFF"), IMAGE),
        (encode_image(IMAGE, "WEBP", lossless=True), IMAGE),
        (encode_image(IMAGE, "BMP"), IMAGE),
        (make_jpeg(0)[:-2] + b"\0" * 30 + b"\xff\xd9", IMAGE),
    ],
    ids=range(12),
)
def test_images_are_read_by_content_as_8_bit_rgb(tmp_path, data, expected):
    result = prepare_with_image(tmp_path, data)
    file = result.images["p0"]
    assert result.boxes("p0") == BOXES
    for pixels in (decode_rgb(file.read_bytes(), 96), cv2.imread(str(file))[..., ::-1]):
        assert np.abs(pixels.astype(int) - np.asarray(expected.convert("RGB"))).mean() < 9


@pytest.mark.parametrize(
    "data", [make_jpeg(0)[:-2], make_jpeg(0) + b"camera notes"], ids=["no end marker", "trailing bytes"]
)
def test_a_jpeg_that_other_tools_would_rewrite_is_repaired_in_a_copy(tmp_path, data):
    file = prepare_with_image(tmp_path, data).images["p0"]
    original = tmp_path / "source/images/p0.jpg"
    assert not file.samefile(original) and original.read_bytes() == data
    assert file.read_bytes().endswith(b"\xff\xd9")
    np.testing.assert_array_equal(Image.open(file), Image.open(io.BytesIO(make_jpeg(0))))


def make_png_with_header_size(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return (
        encode_image(IMAGE, "PNG")[:12]
        + header
        + struct.pack(">I", zlib.crc32(header))
        + encode_image(IMAGE, "PNG")[33:]
    )


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b"", "unreadable image"),
        (b"<html>", "unreadable image"),
        (make_jpeg(0)[:-400], "unreadable image"),
        (make_jpeg(0)[:-400] + b"\xff\xd9", "unreadable image"),
        (encode_image(IMAGE, "PNG")[:-400], "unreadable image"),
        (make_png_with_header_size(23_000, 23_000), "over a limit"),
        (make_png_with_header_size(90_000, 90_000), "over a limit"),
        (
            make_jpeg(0).replace(struct.pack(">BHH", 8, 64, 96), struct.pack(">BHH", 8, 60_000, 60_000), 1),
            "over a limit",
        ),
    ],
    ids=range(8),
)
def test_an_invalid_image_is_excluded_and_its_boxes_are_counted(tmp_path, data, kind):
    result = prepare_with_image(tmp_path, data)
    assert result.kinds == {kind: 1} and result.audit["boxes"] == {"read": 20, "kept": 18, "dropped": 2}


@pytest.mark.parametrize("side", [301, 290, 77, 20])
@pytest.mark.parametrize(
    ("kind", "mode"), [("PNG", "RGB"), ("PNG", "P"), ("PNG", "L"), ("BMP", "RGB"), ("JPEG", "RGB")]
)
def test_a_large_image_is_scaled_in_bands_to_the_same_pixels(monkeypatch, kind, mode, side):
    noise = np.random.default_rng(0).integers(0, 256, (203, 301, 3), np.uint8)
    data = encode_image(Image.fromarray(noise).convert(mode), kind)
    unbanded = decode_rgb(data, side), scale_pixels(noise, side)
    monkeypatch.setattr(images, "_LARGE_PIXELS", 100)
    monkeypatch.setattr(images, "_BAND_PIXELS", 5000)
    for banded, expected in zip((decode_rgb(data, side), scale_pixels(noise, side)), unbanded, strict=True):
        np.testing.assert_allclose(banded, expected, atol=1)


def is_reservation_blocked(megabytes):
    lockf = fcntl.lockf
    fcntl.lockf = lambda file, flags, *lock_range: lockf(
        file, flags | fcntl.LOCK_NB * (flags != fcntl.LOCK_UN), *lock_range
    )
    try:
        with SharedMemoryBudget(1000).reserve_bytes(megabytes << 20):
            return False
    except BlockingIOError:
        return True


def reserve_until_released(megabytes, directory):
    with SharedMemoryBudget(1000).reserve_bytes(megabytes << 20):
        (directory / "reserved").touch()
        wait_until((directory / "released").exists)


def test_workers_share_the_memory_for_large_images(tmp_path):
    with create_worker_pool(2) as pool:
        reservation = pool.submit(reserve_until_released, 300, tmp_path)
        wait_until((tmp_path / "reserved").exists)
        is_blocked = list(pool.map(is_reservation_blocked, [10, 200, 400, 5000]))
        (tmp_path / "released").touch()
        reservation.result()
        assert is_blocked == [False, False, True, True] and not pool.submit(is_reservation_blocked, 5000).result()


def find_marker_box(image):
    """Return the xyxy bounding box of the white patch."""
    return image.convert("L").point(lambda value: 255 * (value > 128)).getbbox()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "frame"), [(n, "shown") for n in range(2, 9)] + [(n, "stored") for n in range(5, 9)]
)
def test_labels_match_the_pixels_in_every_decoder_for_each_exif_orientation(tmp_path, kind, orientation, frame):
    stored = Image.new("RGB", SIZE)
    stored.paste("white", (8, 16, 40, 24))
    exif = Image.Exif()
    exif[0x0112] = orientation
    displayed = ImageOps.exif_transpose(Image.open(io.BytesIO(encode_image(stored, "PNG", exif=exif))))
    annotated_image = displayed if frame == "shown" else stored
    xml = format_voc_xml([("cat", *find_marker_box(annotated_image))], annotated_image.size)
    result = prepare_with_image(tmp_path, encode_image(stored, kind, exif=exif), **{"Annotations/p0.xml": xml})

    file = result.images["p0"]
    for image in (Image.open(file), ImageOps.exif_transpose(Image.open(file)), Image.fromarray(cv2.imread(str(file)))):
        assert result.boxes("p0") == [("cat", *find_marker_box(image))] == [("cat", *find_marker_box(displayed))]
    assert ("orientation of the boxes unknown" in result.kinds) == (orientation < 5)
