"""Malformed files yield a result or an error that names them, and the hint in each message works."""

import json
import re

import pytest

from tests.dataset.prepared import prepare_dataset, run_prepare
from tests.dataset.test_limits import run_with_limits
from tests.formats import BOXES, format_voc_xml, make_coco_files, make_dataset_files, make_jpeg, write_files
from yolobatch.config.yaml_file import parse_yaml
from yolobatch.errors import UserError


def make_nested_aliases(leaf, levels):
    """Return a YAML list whose aliases expand to 10**`levels` copies of `leaf`."""
    text = f"&a0 {leaf}"
    for level in range(levels):
        text = f"&a{level + 1} [{text}{f', *a{level}' * 9}]"
    return text


@pytest.mark.parametrize("option", ["--config", "--cluster", "--hyp", "--cfg", "--anchors", "--data"])
def test_nested_aliases_are_rejected_in_every_yaml(tmp_path, option):
    source = write_files(tmp_path / "source", make_dataset_files("yolo"))
    file = (source if option == "--data" else tmp_path) / "data.yaml"
    file.write_text(f"names: [cat, dog]\nanchors: {make_nested_aliases(1, 10)}\n")
    cli_options = {"--data": source, "--out": tmp_path / "out", "--weights": "", option: file}
    run_with_limits("train", *(argument for pair in cli_options.items() for argument in pair)).assert_refused(
        file, "limit of 100,000 values"
    )


@pytest.mark.parametrize(
    "value", [make_nested_aliases("x" * 10_000, 3), "[" * 5000, "[" + "1," * 2_000_000 + "]"], ids=lambda text: text[:6]
)
def test_yaml_has_a_limit_on_text_depth_and_values(value):
    with pytest.raises(UserError, match=r"a\.yaml .* past the limit"):
        parse_yaml(f"key: {value}".encode(), "a.yaml")


def test_aliases_and_escaped_emoji_are_read():
    assert parse_yaml(rb'{a: &x ["\ud83d\ude00"], b: *x}', "") == {"a": ["😀"], "b": ["😀"]}


@pytest.mark.parametrize(
    "line", ["nc: " + "9" * 5000, "kpt_shape: [%s, 3]" % ("9" * 5000), r'a: "\UFFFFFFFF"', "[a]: b"]
)
def test_a_malformed_data_yaml_is_reported(tmp_path, line):
    run_prepare(tmp_path, make_dataset_files("yolo") | {"data.yaml": f"train: images\n{line}\n"}).assert_refused(
        "data.yaml"
    )


@pytest.mark.parametrize("kind", ["labelme", "coco"])
def test_a_lone_surrogate_in_a_class_name_is_replaced(tmp_path, kind):
    files = make_dataset_files(kind)
    files |= {name: text.replace('"cat"', r'"cat\ud83d"') for name, text in files.items() if name.endswith(".json")}
    assert prepare_dataset(tmp_path, files).classes == ["cat?", "dog"]


def test_an_embedded_image_that_is_not_base64_is_excluded(tmp_path):
    files = make_dataset_files("labelme")
    files["images/z.json"] = json.dumps(json.loads(files["images/p0.json"]) | {"imagePath": "z", "imageData": "abc…"})
    (finding,) = prepare_dataset(tmp_path, files).audit["findings"]
    assert finding["file"] == "images/z.json" and "base64" in finding["action"]


def parse_hinted_options(text, pattern):
    return re.search(pattern, text)[0].split()


def test_the_keep_unlabelled_hint_appears_only_where_it_applies(tmp_path):
    files = make_dataset_files() | {
        "images/empty.jpg": make_jpeg(20),
        "a/twin.jpg": make_jpeg(21),
        "b/twin.jpg": make_jpeg(22),
    }
    findings = prepare_dataset(tmp_path, files | {"elsewhere/twin.xml": format_voc_xml()}).audit["findings"]
    (finding,) = [finding for finding in findings if "--keep-unlabelled" in finding["action"]]
    assert finding["file"] == "images/empty.jpg"
    assert prepare_dataset(tmp_path, {}, "--keep-unlabelled").images.keys() == {"empty", *(f"p{n}" for n in range(10))}


def test_the_format_hint_selects_the_other_annotations(tmp_path):
    first = prepare_dataset(
        tmp_path, make_dataset_files() | make_coco_files({f"p{n}": [("bird", *BOXES[0][1:])] for n in range(8)})
    )
    assert prepare_dataset(tmp_path, {}, *parse_hinted_options(first.text, r"--format \w+")).classes == ["bird"]


def test_the_encoding_hint_decodes_the_file(tmp_path):
    result = run_prepare(
        tmp_path,
        make_dataset_files() | {"Annotations/p0.xml": format_voc_xml([("红细胞", 1, 1, 30, 30)]).encode("gbk")},
    )
    result.assert_refused("p0.xml", "--encoding", "gbk")
    assert "红细胞" in prepare_dataset(tmp_path, {}, "--encoding", "gbk").classes


def test_the_resplit_hint_includes_unlisted_images(tmp_path):
    first = prepare_dataset(tmp_path, make_dataset_files() | {"train.txt": "p0\np1\n", "val.txt": "p2\n"})
    assert (
        len(first.images) == 3
        and len(prepare_dataset(tmp_path, {}, *parse_hinted_options(first.text, "--resplit")).images) == 10
    )


def test_the_images_hint_resolves_ambiguous_images(tmp_path):
    files = make_dataset_files() | {f"JPEGImages/p{n}.jpg": make_jpeg(20 + n) for n in range(10)}
    run_prepare(tmp_path, files).assert_refused("--images")
    assert len(prepare_dataset(tmp_path, {}, "--images", "images").images) == 10


def test_one_of_two_dataset_yamls_can_be_passed_as_data(tmp_path):
    files = make_dataset_files("yolo") | {"dataset.yaml": "train: images\nnames: [a, b]\n"}
    run_prepare(tmp_path, files).assert_refused("Give one as --data")
    assert prepare_dataset(tmp_path, {}, data="dataset.yaml").classes == ["a", "b"]
