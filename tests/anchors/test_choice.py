"""Tests of the anchors step through the command line."""

import ast
import json
import re

import numpy as np
import pytest
import yaml
from lxml import etree

from tests.formats import format_voc_xml, make_jpeg, write_files
from tests.harness import read_json, yolobatch
from yolobatch.errors import UserError
from yolobatch.models.anchors.files import parse_anchors
from yolobatch.models.spec import COCO_ANCHORS, load_builtin_spec

CUSTOM_ANCHORS = [[5, 6], [8, 9.5], [12, 11], [20, 30], [40, 25], [45, 50], [90, 70], [100, 140], [200, 180]]


def choose_anchors_for_sizes(tmp_path, sizes, *options, val_size=(50, 50)):
    """Run `anchors` on 320x180 training images with one of `sizes` each. Training scales them by 2."""
    files = {"val/v.jpg": make_jpeg(99, (320, 180)), "val/v.xml": format_voc_xml([("a", 0, 0, *val_size)], None)}
    for index, size in enumerate(sizes):
        files |= {
            f"train/{index}.jpg": make_jpeg(index, (320, 180)),
            f"train/{index}.xml": format_voc_xml([("a", 0, 0, *size)], None),
        }
    result = yolobatch(
        "anchors", "--data", write_files(tmp_path / "source", files), "--out", tmp_path, "--shards", 1, *options
    )
    return result, tmp_path / "runs/exp"


def read_model_anchors(run_directory):
    return np.reshape(yaml.safe_load((run_directory / "model.yaml").read_text())["anchors"], (-1, 2)).tolist()


@pytest.mark.parametrize("method", ["ratio", "iou"])
def test_anchors_fit_training_boxes_scaled_by_max_side(tmp_path, method):
    result, run_directory = choose_anchors_for_sizes(
        tmp_path, [(30, 30)] * 3, "--anchors", "fitted", "--method", method, val_size=(170, 9)
    )
    result.assert_succeeded()
    record = read_json(run_directory / "anchors.json")
    assert record["anchors"] == read_model_anchors(run_directory) == [[60, 60]] * 9
    assert (record["fitness"], record["mean_iou"], record["best_possible_recall"], record["used"]) == (
        1,
        1,
        1,
        "fitted",
    )
    accuracy, anchors_line, ratios = (run_directory / "anchors.txt").read_text().splitlines()
    assert accuracy == "Best Accuracy = 100.00%" and ratios == f"Best Ratios = {[1.0] * 9}"
    assert ast.literal_eval(anchors_line.removeprefix("Best Anchors = ")) == record["anchors"]
    assert len(etree.parse(run_directory / "anchors.svg").findall(".//{*}svg")) == 2


def test_auto_keeps_default_anchors_with_high_recall_and_records_the_reason(tmp_path):
    _, run_directory = choose_anchors_for_sizes(tmp_path, [(30, 25), (16, 30), (70, 90)])
    record = read_json(run_directory / "anchors.json")
    assert record["used"] == "default" and "100.0%" in record["reason"]
    assert read_model_anchors(run_directory) == np.reshape(COCO_ANCHORS, (9, 2)).tolist() != record["anchors"]


def test_auto_replaces_anchors_with_low_recall_and_warns_of_tiny_boxes(tmp_path):
    result, run_directory = choose_anchors_for_sizes(tmp_path, [(200, 4), (3, 150), (1, 2), (30, 30)])
    record = read_json(run_directory / "anchors.json")
    assert (
        record["used"] == "fitted"
        and "25.0%" in record["reason"]
        and read_model_anchors(run_directory) == record["anchors"]
    )
    assert record["best_possible_recall"] == 1 and "1 of 4 boxes have a side under 3 px" in result.text
    _, run_directory = choose_anchors_for_sizes(tmp_path, [], "--anchors", "default")
    assert read_model_anchors(run_directory) == np.reshape(COCO_ANCHORS, (9, 2)).tolist()


def test_custom_anchor_count(tmp_path):
    _, run_directory = choose_anchors_for_sizes(tmp_path, [(30, 25), (16, 30)], "--anchor-count", 12)
    assert np.shape(yaml.safe_load((run_directory / "model.yaml").read_text())["anchors"]) == (3, 8)
    choose_anchors_for_sizes(tmp_path, [], "--anchor-count", 10)[0].assert_refused("10 anchors", "3 levels")


def test_anchors_from_a_file_are_sorted_by_area(tmp_path):
    (tmp_path / "mine").write_text(str(CUSTOM_ANCHORS[::-1]))
    assert (
        read_model_anchors(choose_anchors_for_sizes(tmp_path, [(30, 25)], "--anchors", tmp_path / "mine")[1])
        == CUSTOM_ANCHORS
    )


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"fitness": 0.9, "anchors": CUSTOM_ANCHORS, "default": {"anchors": COCO_ANCHORS}}, indent="\t"),
        json.dumps({"fitness": 0.9, "anchors": CUSTOM_ANCHORS}),
        f"Best Accuracy = 79.72%\r\nBest Anchors = {CUSTOM_ANCHORS}\r\nBest Ratios = [0.7, 0.8]",
        load_builtin_spec("yolov5s").replace_head(1, np.reshape(CUSTOM_ANCHORS, (3, 3, 2))).to_yaml(),
        "# from k-means, 9 anchors\n" + "\n".join(f"{width}, {height}" for width, height in CUSTOM_ANCHORS),
        "anchors = " + ",  ".join(f"{width},{height}" for width, height in CUSTOM_ANCHORS),
        str(np.array(CUSTOM_ANCHORS)),
    ],
    ids=range(7),
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_common_anchor_file_formats_are_parsed(text, encoding):
    assert parse_anchors(text.encode(encoding), "").tolist() == CUSTOM_ANCHORS


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "pairs"), ("1 2 3", "pairs"), ("9 nan", "positive"), ("#N/A 2\n3 4", "#N/A"), (".1 .2", "fractions")],
)
def test_invalid_anchor_file_error_names_the_file(text, cause):
    with pytest.raises(UserError, match=f"mine.*{re.escape(cause)}"):
        parse_anchors(text.encode(), "mine")
