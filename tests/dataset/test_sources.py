"""Several sources, formats and class lists in one dataset."""

import zipfile

import pytest

from tests.dataset.prepared import PreparedDataset, prepare_dataset, run_prepare
from tests.dataset.steps import build_version, get_split_assignments
from tests.formats import WRITERS, format_voc_xml, make_jpeg, write_files
from tests.harness import serve_directory, yolobatch

ROW = "0 0.25 0.25 0.25 0.25\n"


def make_source_files(kind, indices, name, prefix=""):
    labels = {f"p{index}": [(name, 12, 8, 36, 24)] for index in indices}
    files = {f"images/p{index}.jpg": make_jpeg(index) for index in indices} | WRITERS[kind](labels)
    return {prefix + path: data for path, data in files.items()}


def get_class_names(result, *stems):
    return [result.boxes(stem)[0][0] for stem in stems]


def test_sources_are_merged_by_class_name_and_the_later_one_takes_precedence(tmp_path):
    first = write_files(tmp_path / "first", make_source_files("voc", range(10), "zebra"))
    second = write_files(tmp_path / "second", make_source_files("yolo", range(9, 20), "ant"))
    third = write_files(tmp_path / "third", make_source_files("coco", [0, 20], "zebra"))
    command = ["prepare", "--out", tmp_path / "out", "--shards", 1, "--data", first]
    assert "This is dataset v1" in yolobatch(*command).assert_succeeded()
    previous = PreparedDataset(tmp_path / "out/dataset")
    output = yolobatch(*command, "--data", second, "--data", third).assert_succeeded()
    result = PreparedDataset(tmp_path / "out/dataset")
    assert "dataset v2. Since v1: 11 images added, 0 removed, 1 relabelled; new classes: ant." in output
    assert result.classes == ["zebra", "ant"] and get_class_names(result, "p8", "p9", "p20") == [
        "zebra",
        "ant",
        "zebra",
    ]
    assert previous.splits.items() <= result.splits.items() and len(result.named("val")) == 2
    assert {(finding["kind"], finding["file"], finding["other"]) for finding in result.audit["findings"]} == {
        ("labelled differently in two sources", "first/images/p9.jpg", "second/images/p9.jpg"),
        ("image in two sources", "first/images/p0.jpg", "third/images/p0.jpg"),
    }


@pytest.mark.parametrize("kinds", [("yolo", "yolo"), ("voc", "yolo"), ("coco", "voc"), ("labelme", "cvat")])
def test_directories_with_separate_formats_and_class_lists(tmp_path, kinds):
    result = prepare_dataset(
        tmp_path,
        make_source_files(kinds[0], range(6), "cat", "a/") | make_source_files(kinds[1], range(6, 11), "dog", "b/"),
    )
    assert len(result.images) == 11 and get_class_names(result, "p0", "p10") == ["cat", "dog"]


def test_directories_with_conflicting_class_lists(tmp_path):
    files = {
        f"{'ab'[n % 2]}/p{n}.{suffix}": data for n in range(8) for suffix, data in (("jpg", make_jpeg(n)), ("txt", ROW))
    }
    result = prepare_dataset(tmp_path, files | {"a/classes.txt": "cat\ndog\n", "b/classes.txt": "dog\ncat\n"})
    assert result.classes == ["cat", "dog"] and get_class_names(result, "p0", "p1") == ["cat", "dog"]


@pytest.mark.parametrize("texts", [3, 7])
def test_a_directory_with_both_yolo_and_voc_labels(tmp_path, texts):
    files = {f"p{n}.jpg": make_jpeg(n) for n in range(11)} | {f"p{n}.txt": ROW for n in range(texts)}
    files |= {f"p{n}.xml": format_voc_xml([("cat", 12, 8, 36, 24)]) for n in range(texts, 10)}
    result = prepare_dataset(tmp_path, files | {"classes.txt": "cat\n"})
    assert result.audit["boxes"]["kept"] == len(result.images) == 10 and result.kinds == {"no annotation": 1}


def test_conflicting_class_lists_are_fatal_only_for_a_format_that_needs_them(tmp_path):
    class_lists = {"voc.names": "cat\ndog\n", "exports/obj.names": "dog\ncat\n"}
    assert len(prepare_dataset(tmp_path / "a", make_source_files("voc", range(5), "cat") | class_lists).images) == 5
    run_prepare(tmp_path / "b", {"p.jpg": make_jpeg(0), "p.txt": ROW} | class_lists).assert_refused(
        "list different classes"
    )


def test_a_list_may_name_classes_that_differ_only_in_case(tmp_path):
    files = {f"images/p{n}.jpg": make_jpeg(n) for n in range(8)} | {
        f"labels/p{n}.txt": f"{n % 4}{ROW[1:]}" for n in range(8)
    }
    result = prepare_dataset(tmp_path, files | {"data.yaml": "names: [A, B, a, b]\n"})
    assert result.classes == get_class_names(result, "p0", "p1", "p2", "p3") == ["A", "B", "a", "b"]


def test_sources_with_and_without_a_predefined_split_are_merged(tmp_path):
    files = make_source_files("voc", range(6), "cat", "train/") | make_source_files("voc", range(6, 9), "cat", "val/")
    first, second = (
        write_files(tmp_path / "a", files),
        write_files(tmp_path / "b", make_source_files("yolo", range(9, 29), "cat")),
    )
    dataset = build_version(tmp_path / "out", first, second)
    assignments = get_split_assignments(dataset)
    assert [assignments[f"p{n}"] for n in range(9)] == ["train"] * 6 + ["val"] * 3 and dataset.has_predefined_split()
    assert sorted(assignments[f"p{n}"] for n in range(9, 29)) == ["train"] * 18 + ["val"] * 2


def test_provenance_records_the_source_with_secrets_redacted(tmp_path):
    (tmp_path / "served").mkdir()
    with zipfile.ZipFile(tmp_path / "served/more.zip", "w") as archive:
        for path, data in make_source_files("voc", [5], "cat").items():
            archive.writestr(path, data)
    first = write_files(tmp_path / "first", make_source_files("voc", range(5), "cat"))
    with serve_directory(tmp_path / "served") as (url, _):
        dataset = build_version(tmp_path / "out", first, f"{url}/more.zip?token=hunter2")
    provenance, image_index = dataset.read_provenance(), list(get_split_assignments(dataset)).index("p5")
    assert (provenance.sources[provenance.source_numbers[image_index]], provenance.paths[image_index]) == (
        f"{url}/more.zip?***",
        "images/p5.jpg",
    )
    assert not any(b"hunter2" in file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file())
