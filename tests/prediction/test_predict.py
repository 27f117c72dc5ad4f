import io
import shutil
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import yolobatch as api
from tests.classic import call_with_upstream
from tests.harness import COMMAND, get_shared_path, hash_files, read_json, serve_directory, yolobatch
from yolobatch.errors import UserError
from yolobatch.models.vendor import ASSETS

pytestmark = pytest.mark.slow

BUS = Image.open(ASSETS / "bus.jpg").resize((240, 320))


@pytest.fixture(scope="module")
def model():
    return api.load(get_shared_path("weights/yolov5n.pt"), img_size=320, precision="fp32")


def run_predict(source, out, *options):
    arguments = ["--weights", get_shared_path("weights/yolov5n.pt"), "--img-size", 320, "--precision", "fp32"]
    result = yolobatch("predict", "--source", source, "--out", out, *arguments, *options)
    return result, next(iter(sorted(Path(out).glob("runs/exp/predictions/*"))), None)


def run_upstream_detect(source, weights, out):
    from tests.benchmarks.peers import detect_upstream

    detect_upstream(source, weights, out, 320, False)


def test_detections_match_upstream_yolov5(tmp_path):
    (source := tmp_path / "source").mkdir()
    BUS.save(source / "bus.png")  # at the model's size, because the two tools resize images differently
    Image.open(ASSETS / "zidane.jpg").resize((320, 180)).save(source / "zidane.png")
    result, output_directory = run_predict(source, tmp_path / "out", "--save-conf")
    result.assert_succeeded()
    call_with_upstream(run_upstream_detect, source, get_shared_path("weights/yolov5n.pt"), tmp_path / "classic")
    for name in ("bus", "zidane"):
        actual, expected = (
            np.loadtxt(directory / f"labels/{name}.txt") for directory in (output_directory, tmp_path / "classic/exp")
        )
        assert len(actual) >= 2
        np.testing.assert_allclose(actual[:, [0, 5]], expected[::-1, [0, 5]], atol=1e-4)
        np.testing.assert_allclose(actual, expected[::-1], atol=1 / 180)  # it rounds to whole pixels


def test_a_directory_with_corrupt_rotated_and_colliding_files(tmp_path, model):
    (source := tmp_path / "source/deep").mkdir(parents=True)
    upright = BUS.resize((480, 640))
    upright.save(source / "a.png"), BUS.convert("L").save(source / "a.jpg")
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(source / "turned.png", exif=exif)
    (source / "cut.jpg").write_bytes((source / "a.jpg").read_bytes()[:3000])
    (source / "empty.mp4").touch()
    Image.new("RGB", (50, 40)).save(source / "blank.JPG")
    digests_before = hash_files(source)
    result, output_directory = run_predict(source.parent, tmp_path / "out", "--shards", 3)
    assert "Skipped deep/cut.jpg" in result.assert_succeeded() and hash_files(source) == digests_before

    index, detections = read_json(output_directory / "images.json"), read_json(output_directory / "detections.json")
    assert [row["file_name"] for row in index["skipped"]] == ["deep/cut.jpg", "deep/empty.mp4"]
    assert sorted(hash_files(output_directory / "labels")) == [
        f"deep/{stem}.txt" for stem in ("a.jpg", "a.png", "blank", "turned")
    ]
    assert (output_directory / "labels/deep/blank.txt").read_text() == ""
    assert (output_directory / "labels/deep/turned.txt").read_text() == (
        output_directory / "labels/deep/a.png.txt"
    ).read_text()
    assert Image.open(output_directory / "pictures/deep/turned.jpg").size == (480, 640)

    expected = model(upright)
    (image_id,) = (image["id"] for image in index["images"] if image["file_name"] == "deep/a.png")
    boxes = np.array([row["bbox"] for row in detections if row["image_id"] == image_id])
    np.testing.assert_allclose(np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]), expected.boxes, atol=0.01)
    text = np.loadtxt(output_directory / "labels/deep/a.png.txt")
    np.testing.assert_allclose(text[:, 1:3] * (480, 640), boxes[:, :2] + boxes[:, 2:] / 2, atol=0.01)
    x0, y0, _, y1 = expected.boxes[0].round().astype(int)
    drawn = np.asarray(Image.open(output_directory / "pictures/deep/a.png.jpg"), int) - np.asarray(upright)
    assert np.abs(drawn[y0:y1, x0]).mean() > 5 * np.abs(drawn[:40]).mean()

    assert "Up to date" in run_predict(source.parent, tmp_path / "out")[0].assert_succeeded()
    (source / "turned.png").unlink()
    run_predict(source.parent, tmp_path / "out", "--no-pictures")[0].assert_succeeded()
    assert not (output_directory / "labels/deep/turned.txt").exists() and not (output_directory / "pictures").exists()


def test_a_video_from_a_url(tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 5, BUS.size)
    for index in range(7):
        writer.write(np.asarray(BUS)[..., ::-1] * (index % 2))
    writer.release()
    with serve_directory(tmp_path) as (url, _):
        result, output_directory = run_predict(f"{url}/clip.avi?key=sesame", tmp_path / "out")
    assert "sesame" not in result.assert_succeeded()
    assert [image["frame"] for image in read_json(output_directory / "images.json")["images"]] == list(range(7))
    assert [bool((output_directory / f"labels/clip.avi/{n:06d}.txt").read_text()) for n in range(7)] == [
        n % 2 for n in range(7)
    ]
    assert cv2.VideoCapture(str(output_directory / "pictures/clip.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 7
    assert not [file for file in (tmp_path / "out").rglob("*") if file.is_file() and b"sesame" in file.read_bytes()]


def test_the_python_api_accepts_every_image_type(model, tmp_path):
    BUS.save(tmp_path / "bus.png"), BUS.save(encoded := io.BytesIO(), "BMP")
    first, *others = model([tmp_path / "bus.png", str(tmp_path / "bus.png"), encoded.getvalue(), BUS, np.asarray(BUS)])
    assert {"bus", "person"} <= set(first.names) and list(first.scores) == sorted(first.scores, reverse=True)
    for other in [*others, model(BUS)]:
        np.testing.assert_allclose(other.boxes, first.boxes, atol=0.01)
    assert len(model(BUS, max_det=1)) == 1 and len(model(BUS, conf=0.999)) == 0
    for invalid_image, message in ((b"<html>", "cannot be read"), (np.zeros((3, 8, 8)), "uint8")):
        with pytest.raises(UserError, match=message):
            model(invalid_image)


def test_a_run_needs_nothing_but_its_weights_file(finished, tmp_path):
    source, out = finished
    options = ["--conf", 0.001, "--precision", "fp32"]  # bfloat16 would move scores across the threshold
    yolobatch("predict", "--out", out, "--source", source / "JPEGImages", *options).assert_succeeded()
    shutil.copy(out / "runs/exp/weights/best.safetensors", tmp_path / "alone")
    model = api.load(tmp_path / "alone", precision="fp32")
    assert (model.classes, model.img_size) == (["disc", "square", "triangle"], 64)
    (labels,) = out.glob("runs/exp/predictions/*/labels")
    assert len(model(source / "JPEGImages/0003.jpg", conf=0.001)) == len(np.loadtxt(labels / "0003.txt")) > 0

    yolobatch("predict", "--out", out).assert_refused("--source is required")
    yolobatch("predict", "--out", out, "--source", tmp_path / "no").assert_refused("does not exist")
    yolobatch("predict", "--out", out, "--source", source / "Annotations").assert_refused("no images or videos")
    yolobatch("predict", "--out", out, "--name", "b", "--source", source).assert_refused("no weights in")


def test_large_images_stay_within_the_memory_limit(tmp_path):
    (source := tmp_path / "source").mkdir()
    BUS.resize((6000, 6000)).save(source / "0.jpg")
    for index in range(1, 10):
        (source / f"{index}.jpg").hardlink_to(source / "0.jpg")
    options = [
        "--weights",
        get_shared_path("weights/yolov5n.pt"),
        "--img-size",
        "128",
        "--memory-mb",
        "1500",
        "--device",
        "cpu",
    ]
    command = [*COMMAND, "predict", "--source", source, "--out", tmp_path / "out", *options]
    # Launch from a small process, because a child's peak RSS starts at its parent's RSS.
    program = "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    program += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss >> 10)"
    assert int(subprocess.check_output([COMMAND[0], "-c", program, *command]).split()[-1]) < 1500
    (output_directory,) = tmp_path.glob("out/runs/exp/predictions/*")
    assert (
        len(set(hash_files(output_directory / "pictures").values())) == 1
        and len(np.loadtxt(output_directory / "labels/9.txt")) > 1
    )
    assert Image.open(output_directory / "pictures/9.jpg").size == (6000, 6000)
