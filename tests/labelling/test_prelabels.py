"""predict --label-format, --classes and --pick, and counts.csv."""

import csv
import io
import shutil

import cv2
import numpy as np
import pytest
import yaml
from globox import AnnotationSet
from PIL import Image

from tests.harness import hash_files, read_json, yolobatch
from tests.prediction.test_predict import BUS, run_predict
from yolobatch.data.formats.writers import WRITERS, LabelledImage, encode_label_files, make_unique_stems
from yolobatch.data.store.catalog import Dataset
from yolobatch.models.vendor import ASSETS
from yolobatch.prediction.active_learning import compute_selection_features, select_for_labelling
from yolobatch.prediction.counts import encode_counts_csv
from yolobatch.structures.instances import IgnoreFlag, Instances
from yolobatch.workspace.layout import Workspace

CLASSES = ["a <b> & 'c'", "007", "猫", "unused", "traffic light"]


def read_with_globox(directory, label_format):
    """Return each image's (class name, xyxy) rows, as parsed by globox."""
    names = dict(enumerate((directory / "classes.txt").read_text().splitlines()))
    if label_format == "yolo":
        copied = shutil.copytree(directory, directory.parent / "bare", ignore=shutil.ignore_patterns("classes.txt"))
        annotations = AnnotationSet.from_yolo_v5(copied, image_folder=copied).map_labels(
            {str(i): n for i, n in names.items()}
        )
    elif label_format in ("coco", "cvat"):
        annotations = getattr(AnnotationSet, f"from_{label_format}")(next(directory.glob("annotations.*")))
    else:
        annotations = {"voc": AnnotationSet.from_pascal_voc, "labelme": AnnotationSet.from_labelme}[label_format](
            directory
        )
    return {annotation.image_id: [(box.label, box.ltrb) for box in annotation.boxes] for annotation in annotations}


def read_with_prepare(directory, out):
    yolobatch("prepare", "--data", directory, "--out", out).assert_succeeded()
    dataset = Dataset(Workspace(str(out), "exp"), read_json(out / ".yolobatch/versions.json")["latest"])
    manifest = dataset.load_manifest()
    pairs = zip(dataset.read_provenance().paths, manifest.image_records, strict=True)
    return {path: [(manifest.classes[i.class_id], i.xyxy) for i in e.instances.drop_ignored()] for path, e in pairs}


def assert_same_labels(actual, expected):
    assert actual.keys() == expected.keys()
    for name, rows in expected.items():
        assert [label for label, _ in actual[name]] == [label for label, _ in rows]
        np.testing.assert_allclose([box for _, box in actual[name]], [box for _, box in rows], atol=0.01)


@pytest.mark.parametrize("label_format", WRITERS)
def test_every_format_round_trips_through_globox_and_prepare(label_format, tmp_path):
    (directory := tmp_path / "labelled").mkdir()
    rng, images = np.random.default_rng(0), []
    stems = make_unique_stems(
        ["a/x", "b/X", "classes", "train", ".hidden", "it's <é>", "v1.2", "long" * 100, "background"]
    )
    for index, stem in enumerate(stems):
        (width, height), count = rng.integers(50, 400, 2).tolist(), 0 if stem == "background" else index + 1
        Image.fromarray(rng.integers(0, 255, (height, width, 3), np.uint8)).save(directory / f"{stem}.jpg")
        xyxy = np.sort(rng.uniform(0, (width, height), (count, 2, 2)), axis=1).reshape(-1, 4)
        xyxy[:1] = 0, 0, width, height
        instances = Instances(xyxy, rng.choice([0, 1, 2, 4], count), np.zeros(count, int))
        images.append(LabelledImage(f"{stem}.jpg", width, height, instances))
    for name, data in encode_label_files(label_format, images, CLASSES):
        (directory / name).write_bytes(data)
    expected = {image.name: [(CLASSES[i.class_id], i.xyxy) for i in image.instances] for image in images}
    assert len(expected) == 9
    assert_same_labels(read_with_globox(directory, label_format), expected)
    assert_same_labels(read_with_prepare(directory, tmp_path / "out"), expected)
    assert yaml.safe_load((tmp_path / "out/dataset/data.yaml").read_text())["names"] == CLASSES


@pytest.mark.parametrize("label_format", sorted(WRITERS.keys() - {"yolo"}))
def test_a_difficult_box_or_a_crowd_is_still_not_trained_on(label_format, tmp_path):
    (directory := tmp_path / "labelled").mkdir()
    BUS.save(directory / "a.jpg")
    xyxy = np.array([(1, 1, 20 + flag, 20) for flag in IgnoreFlag], float)
    instances = Instances(xyxy, np.zeros(3, int), np.array(list(IgnoreFlag)))
    for name, data in encode_label_files(label_format, [LabelledImage("a.jpg", *BUS.size, instances)], ["a"]):
        (directory / name).write_bytes(data)
    assert_same_labels(read_with_prepare(directory, tmp_path / "out"), {"a.jpg": [("a", (1, 1, 20, 20))]})


def test_names_stay_text_in_a_spreadsheet():
    names = ["=1+1", "-x", "@a", "007", "1-2", "1e5", "7", "a,b", "猫"]
    data = encode_counts_csv(
        names, list(range(9)), [("+cmd.jpg", None, np.array([0, 8, 8])), ("a.mp4", 3, np.array([]))]
    )
    assert data.startswith(b"\xef\xbb\xbf")
    assert list(csv.reader(io.StringIO(data.decode("utf-8-sig")))) == [
        ["file_name", "frame_number", "'=1+1", "'-x", "'@a", "'007", "'1-2", "'1e5", "7", "a,b", "猫"],
        ["'+cmd.jpg", "", "1", *"0000000", "2"],
        ["a.mp4", "3", *"000000000"],
    ]


def test_selection_prefers_uncertain_images_covers_the_rare_class_and_avoids_near_duplicates():
    rng = np.random.default_rng(0)
    scenes = [np.kron(rng.integers(20, 200, (4, 4, 3)), np.ones((8, 8, 1))) for _ in range(40)]

    def make_features(scene, scores, class_id=0):
        pixels = (scenes[scene] * rng.uniform(0.9, 1.1) + rng.normal(0, 2, (32, 32, 3))).clip(0, 255).astype(np.uint8)
        return compute_selection_features(pixels, np.array(scores), np.full(len(scores), class_id))

    duplicates, uncertain = (
        [make_features(0, [0.5] * 6) for _ in range(20)],
        [make_features(scene, [0.5] * 2) for scene in range(1, 11)],
    )
    confident, rare = [make_features(scene, [0.98] * 2) for scene in range(11, 38)], [make_features(38, [0.3], 1)]
    features = [*duplicates, *uncertain, *confident, *rare, make_features(39, [])]
    selected = select_for_labelling(features, 6, lambda index: index == 20)
    assert sum(index < 20 for index in selected) == 1 and 57 in selected
    assert sum(20 < index < 30 for index in selected) == 4
    assert sorted(select_for_labelling(features, 100, lambda _: False)) == list(range(59))
    assert select_for_labelling([make_features(0, [])], 1, lambda _: False) == [0]


@pytest.fixture
def source(tmp_path):
    (source := tmp_path / "source/deep").mkdir(parents=True)
    Image.open(ASSETS / "zidane.jpg").resize((320, 180)).save(source.parent / "a.jpg")
    exif = Image.Exif()
    exif[0x0112] = 6
    BUS.rotate(90, expand=True).save(source / "a.jpg", exif=exif)
    writer = cv2.VideoWriter(str(source / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 5, BUS.size)
    for index in range(4):
        writer.write(np.ascontiguousarray(np.asarray(BUS)[:, ::-1, ::-1]) * (index % 2))
    writer.release()
    return source.parent


@pytest.mark.slow
def test_prelabels_are_the_detections_and_data_reads_them_back(source, tmp_path):
    previous_hashes, options = hash_files(source), ["--label-format", "labelme", "--classes", "Bus,27", "--shards", 2]
    result, directory = run_predict(source, tmp_path / "out", *options)
    assert "To label:" in result.assert_succeeded() and not (directory / "labels").exists()
    index, expected = read_json(directory / "images.json"), {}
    for image in index["images"]:
        detections = [row for row in read_json(directory / "detections.json") if row["image_id"] == image["id"]]
        rows = [(index["categories"][row["category_id"]]["name"], *row["bbox"]) for row in detections]
        expected[image["gathered_as"]] = [(name, (x, y, x + w, y + h)) for name, x, y, w, h in rows]
        assert Image.open(directory / "prelabelled" / image["gathered_as"]).size == (image["width"], image["height"])
    assert len(expected) == 6 and {name for rows in expected.values() for name, _ in rows} == {"bus"}
    assert_same_labels(read_with_globox(directory / "prelabelled", "labelme"), expected)
    assert_same_labels(read_with_prepare(directory / "prelabelled", tmp_path / "again"), expected)
    counts = list(csv.DictReader((directory / "counts.csv").read_text().splitlines()))
    assert counts[3] == {"file_name": "deep/clip.avi", "frame_number": "1", "bus": "1", "tie": "0"}
    assert [int(row["bus"]) + int(row["tie"]) for row in counts] == [len(rows) for rows in expected.values()]

    for file in (directory / "prelabelled").glob("*.jpg"):
        file.write_bytes(b"a tool saved this in place")
    assert hash_files(source) == previous_hashes
    run_predict(source, tmp_path / "out", "--label-format", "voc")[0].assert_refused("prelabelled/", "Move or rename")
    run_predict(source, tmp_path / "out", "--classes", "buss")[0].assert_refused("--classes", "Did you mean bus?")
    run_predict(source, tmp_path / "out", *options, "--save-conf")[0].assert_refused("--save-conf")


@pytest.mark.slow
def test_selection_changes_no_detection_and_keeps_what_a_tool_has_saved(source, tmp_path):
    plain = run_predict(source, tmp_path / "plain", "--conf", "person=0.5")[1]
    result, directory = run_predict(source, tmp_path / "out", "--conf", "person=0.5", "--pick", 3)
    result.assert_succeeded()
    assert hash_files(directory / "labels") == hash_files(plain / "labels")
    assert read_json(directory / "detections.json") == read_json(plain / "detections.json")
    index = read_json(directory / "images.json")
    selected = [index["images"][image_id - 1] for image_id in index["picked"]]
    assert sorted(image["file_name"] for image in selected) == ["a.jpg", "deep/a.jpg", "deep/clip.avi"]
    assert read_with_prepare(directory / "picked", tmp_path / "again").keys() == {
        image["gathered_as"] for image in selected
    }

    (directory / "picked/a.xml").write_text("mine")
    run_predict(source, tmp_path / "out", "--pick", 2)[0].assert_refused("picked/a.xml")
    (directory / "picked").rename(tmp_path / "mine")
    run_predict(source, tmp_path / "out", "--conf", "person=0.5", "--pick", 3)[0].assert_succeeded()
    assert hash_files(directory / "picked").items() < hash_files(tmp_path / "mine").items()
