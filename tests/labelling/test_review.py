import copy
import random

import numpy as np
import pytest
from lxml import html

from tests.formats import format_voc_xml
from tests.harness import get_shared_path, hash_files, read_json, yolobatch
from tests.labelling.mistakes import compute_iou, inject_label_errors, read_voc_boxes
from tests.labelling.test_prelabels import read_with_globox
from yolobatch.data.store.manifest import ImageRecord
from yolobatch.demo import CLASSES, write_demo_dataset
from yolobatch.labelling import issues as module
from yolobatch.labelling.features import find_overlaps
from yolobatch.labelling.issues import LIKELY_THRESHOLD, find_label_issues
from yolobatch.storage import Location
from yolobatch.structures.tables import DetectionTable


def generate_scenes(count, rng):
    """Return labels, and the detections of an accurate model with low-confidence false positives."""
    labels, detections = {}, []
    for index in range(count):
        cells = rng.sample([(x, y) for x in (20, 170, 320) for y in (20, 170, 320)], rng.randint(0, 4))
        labels[index] = [(rng.randrange(3), x, y, x + rng.randint(40, 90), y + rng.randint(40, 90)) for x, y in cells]
        for class_id, *box in labels[index]:
            x0, y0, x1, y1 = (edge + rng.gauss(0, 2) for edge in box)
            for predicted_class, score in (
                (class_id, rng.uniform(0.5, 0.8)),
                ((class_id + 1) % 3, rng.uniform(0, 0.15)),
            ):
                detections.append((index + 1, x0, y0, x1 - x0, y1 - y0, score, predicted_class))
        detections.append((index + 1, rng.uniform(0, 400), rng.uniform(0, 400), 50, 50, rng.uniform(0, 0.2), 0))
    return labels, DetectionTable(np.array(detections))


def make_image_records(labels, ignored=()):
    rows = ([*ignored, *((*box, 0) for box in boxes)] for boxes in labels.values())
    return [
        ImageRecord(str(n), "train", 480, 480, "", np.array(boxes, "<f8").tobytes()) for n, boxes in enumerate(rows)
    ]


@pytest.mark.parametrize("seed", range(4))
def test_injected_errors_rank_first_with_the_expected_kind_and_suggestion(seed, monkeypatch):
    labels, detections = generate_scenes(200, rng := random.Random(seed))
    true_labels, injected = (
        copy.deepcopy(labels),
        inject_label_errors(labels, dict.fromkeys(labels, (480, 480)), range(3), 0.1, rng),
    )
    records = make_image_records(labels, ignored=[(0, 470, 470, 480, 480, 1)])
    issues = find_label_issues(records, map(DetectionTable, np.array_split(detections.rows[::-1], 3)))
    assert {issue.image_index: issue.kind for issue in issues[:20]} == {
        name: kind for name, (kind, _) in injected.items()
    }
    assert issues[20:21] == [] or issues[20].score < LIKELY_THRESHOLD < issues[15].score
    for _, _, index, label, suggestion in issues[:20]:
        box = suggestion.box if label is None else records[index].instances.xyxy[label]
        assert compute_iou(box, injected[index][1]) > 0.7
        if suggestion:
            assert any(
                true_class == suggestion.class_id and compute_iou(box, suggestion.box) > 0.7
                for true_class, *box in true_labels[index]
            )
    monkeypatch.setattr(module, "_CHUNK_ROWS", 50)
    assert {issue[1:] for issue in find_label_issues(records, [detections])} == {issue[1:] for issue in issues}


def test_no_issue_is_likely_with_correct_labels_no_detections_or_within_a_crowd():
    labels, detections = generate_scenes(100, random.Random(0))
    for table in (detections, detections[:0]):
        assert not [
            issue for issue in find_label_issues(make_image_records(labels), [table]) if issue.score >= LIKELY_THRESHOLD
        ]
    unlabelled_index = next(index for index, boxes in labels.items() if boxes)
    records = make_image_records(labels | {unlabelled_index: []})
    assert find_label_issues(records, [detections])[0][1:3] == ("missing", unlabelled_index)
    records[unlabelled_index] = make_image_records({0: []}, ignored=[(0, 0, 0, 480, 480, 2)])[0]
    assert unlabelled_index not in {issue.image_index for issue in find_label_issues(records, [detections])}
    for boxes in ([], [(0, 0, 0, 480, 480)]):  # in the second case, no spurious box can be simulated
        assert not [
            issue
            for issue in find_label_issues(make_image_records({0: boxes}), [detections[:0]])
            if issue.score >= LIKELY_THRESHOLD
        ]


@pytest.mark.parametrize("seed", range(5))
def test_the_sweep_finds_each_intersecting_pair_once(seed):
    rng = np.random.default_rng(seed)
    first, second = (rng.integers((1, 0, 0, 0, 0, 0, 0), (4, 9, 9, 6, 6, 1, 1), (60, 7)).astype(float) for _ in "ab")
    expected = {
        (i, j): compute_iou(*([*row[1:3], *(row[1:3] + row[3:5])] for row in (first_row, second_row)))
        for i, first_row in enumerate(first)
        for j, second_row in enumerate(second)
        if first_row[0] == second_row[0] and first_row[3:5].all() and second_row[3:5].all()
    }
    overlaps = find_overlaps(DetectionTable(first), DetectionTable(second))
    assert sorted(zip(*overlaps[:3], strict=True)) == [(*pair, value) for pair, value in expected.items() if value > 0]


@pytest.mark.slow
def test_a_review_of_a_crossval_finds_label_errors_and_its_export_corrects_them(tmp_path):
    source, out, run = tmp_path / "source", tmp_path / "out", tmp_path / "out/runs/exp"
    write_demo_dataset(Location.from_url(source), count=120)
    true_labels = {f"JPEGImages/{file.stem}.jpg": read_voc_boxes(file) for file in source.glob("Annotations/*")}
    labels, markup_name = copy.deepcopy(true_labels), "<i>&disc"
    injected = inject_label_errors(labels, dict.fromkeys(labels, (256, 192)), CLASSES, 0.1, random.Random(0))
    for path in injected:
        (source / f"Annotations/{path[-8:-4]}.xml").write_text(format_voc_xml(labels[path], (256, 192)))
    previous_hashes = hash_files(source)
    training = ["--cores", 1, "--weights", get_shared_path("weights/yolov5n.pt"), "--img-size", 64, "--epochs", 16]
    yolobatch(
        "crossval", "--data", source, "--out", out, *training, "--folds", 2, "--rename", f"disc={markup_name}"
    ).assert_succeeded()
    assert "biased" not in yolobatch("review", "--out", out, "--top", 20).assert_succeeded()

    issues = read_json(run / "review.json")["suspects"]
    assert [issue["score"] for issue in issues] == sorted((issue["score"] for issue in issues), reverse=True)
    true_positives = [issue for issue in issues[:20] if injected.get(issue["image"], [None])[0] == issue["kind"]]
    assert len(true_positives) >= 7 and all(
        compute_iou(issue["box"], injected[issue["image"]][1]) > 0.5 for issue in true_positives
    )
    page = html.parse(run / "review.html")
    figures = page.findall(".//figure")
    assert (
        len(figures) == min(20, len(issues))
        and not page.findall(".//i")
        and markup_name in page.getroot().text_content()
    )
    for figure, issue in zip(figures, issues, strict=False):
        assert (
            issue["image"] in figure.text_content()
            and issue["kind"] in figure.classes
            and figure.find(".//image") is not None
        )

    exported = read_with_globox(run / "review", "voc")
    assert exported.keys() == {issue["gathered_as"] for issue in issues[:20]}
    applied = [issue for issue in issues if issue["applied"]]
    assert applied and all(issue["score"] >= LIKELY_THRESHOLD for issue in applied)
    for issue in applied:
        boxes = {box: name for name, box in exported[issue["gathered_as"]]}
        box = issue["suggested_box"] if issue["kind"] == "misplaced" else issue["box"]
        assert boxes.get(tuple(box)) == issue["suggested_class"]
    for name in exported.keys() - {issue["gathered_as"] for issue in applied}:
        np.testing.assert_allclose(
            [b for _, b in exported[name]], [b[1:] for b in labels[f"JPEGImages/{name}"]], atol=0.01
        )

    assert "Up to date" in yolobatch("review", "--out", out, "--top", 20).assert_succeeded()
    yolobatch("review", "--out", out, "--img-size", 96).assert_refused("--img-size would have no effect")
    yolobatch("review", "--out", out, "--data", run / "review").assert_refused("its own dataset only")
    (run / "review/notes.txt").write_text("mine")
    yolobatch("review", "--out", out, "--label-format", "coco").assert_refused("notes.txt", "Move or rename")
    fixed = (run / "review").rename(tmp_path / "fixed")
    yolobatch("review", "--out", out, "--label-format", "coco", "--top", 20).assert_succeeded()
    assert read_with_globox(run / "review", "coco").keys() == exported.keys() and hash_files(source) == previous_hashes
    yolobatch(
        "prepare", "--data", source, "--data", fixed, "--out", out, "--rename", f"disc={markup_name}"
    ).assert_succeeded()
    assert sum(read_json(out / "dataset/audit.json")["images"].values()) == 120


@pytest.mark.slow
def test_a_review_of_an_ordinary_run_warns_that_it_is_biased(finished):
    _, out = finished
    assert "trained on 22 of the 24 images" in yolobatch("review", "--out", out).assert_succeeded()
    assert "This review is biased" in (out / "runs/exp/review.html").read_text()
    assert "review    done" in yolobatch("status", "--out", out).assert_succeeded()
    yolobatch("review", "--out", out, "--name", "b").assert_refused("There is no run")
