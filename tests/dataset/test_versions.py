"""Dataset versioning: what is stable across versions, and how much work an incremental change requires."""

import os
import random
import re
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from tests.dataset.prepared import PreparedDataset as Published
from tests.dataset.steps import build_version, get_split_assignments, list_labelled_images
from tests.formats import (
    BOXES,
    encode_image,
    format_voc_xml,
    generate_image,
    make_dataset_files,
    make_jpeg,
    write_files,
)
from tests.harness import hash_files, yolobatch
from tests.servers import record_requests
from yolobatch.data.preparation import convert
from yolobatch.data.store import pack
from yolobatch.data.store.garbage_collection import list_unreferenced_files
from yolobatch.data.store.pack import CachedImages, cache_shard_images
from yolobatch.data.store.staging import stage_cache_shards
from yolobatch.storage import Location, compute_digest


def add_images(source, indices, boxes=BOXES):
    write_files(source, {f"images/p{index}.jpg": make_jpeg(index) for index in indices})
    return write_files(source, {f"Annotations/p{index}.xml": format_voc_xml(boxes) for index in indices})


def remove_image(source, index):
    (source / f"images/p{index}.jpg").unlink(), (source / f"Annotations/p{index}.xml").unlink()


def record_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(1) or function(*arguments))
    return calls


def read_cached_pixels(dataset, temporary_directory):
    manifest = dataset.load_manifest()
    images = CachedImages(manifest.image_records, stage_cache_shards(dataset, 64, temporary_directory, False), 64)
    return [images.read_pixels(index).tobytes() for index in range(len(images))]


@pytest.mark.parametrize("seed", range(4))
def test_incremental_versions_match_a_fresh_build_and_no_image_changes_split(tmp_path, seed):
    rng, kind = random.Random(seed), ("voc", "yolo", "coco", "cvat")[seed]
    source, labels, encoded_images, split_by_digest, classes = tmp_path / "source", {}, {}, {}, []

    def generate_boxes(step):
        return [(rng.choice("zmca"[: 1 + step // 2]), 1, 1, rng.randint(9, 70), 30) for _ in range(rng.randint(1, 3))]

    for step in range(8):
        for _ in range(rng.randint(1, 6) if step else 12):
            action = rng.choice(["add", "add", "relabel", "retouch", "remove"]) if len(labels) > 11 else "add"
            stem = f"p{rng.randrange(40)}" if action == "add" else rng.choice(sorted(labels))
            if action == "remove":
                del labels[stem]
            elif action == "retouch":
                encoded_images[stem] = encode_image(generate_image(int(stem[1:])), quality=rng.randint(40, 70))
            else:
                labels[stem] = generate_boxes(step)
                encoded_images.setdefault(stem, make_jpeg(int(stem[1:])))
        files = make_dataset_files(kind, labels) | {f"images/{stem}.jpg": encoded_images[stem] for stem in labels}
        files = {path: data.encode() if isinstance(data, str) else data for path, data in files.items()}
        for file in [file for file in source.rglob("*") if file.is_file()]:
            if files.get(str(file.relative_to(source))) != file.read_bytes():
                file.unlink()
        write_files(source, {path: data for path, data in files.items() if not (source / path).exists()})

        grown = build_version(tmp_path / "out", source, shards=rng.randint(1, 3), val_fraction=0.2, test_fraction=0.1)
        assert list_labelled_images(grown) == list_labelled_images(build_version(tmp_path / f"fresh{step}", source))
        published, manifest = Published(tmp_path / "out/dataset"), grown.load_manifest()
        assert published.splits == get_split_assignments(grown)
        for record in manifest.image_records:
            stem = record.name.partition(".")[0]
            assert compute_digest(published.images[stem].read_bytes()) == record.digest
            assert [(name, *map(round, xyxy)) for name, *xyxy in published.boxes(stem)] == list(
                dict.fromkeys(labels[stem])
            )
            assert split_by_digest.setdefault(record.digest, record.split) == record.split
        assert all(manifest.classes.index(name) == classes.index(name) for name in set(classes) & set(manifest.classes))
        classes = manifest.classes


@pytest.mark.parametrize("place", ["disk", pytest.param("s3", marks=pytest.mark.slow)])
def test_only_new_images_are_decoded_and_cached(tmp_path, monkeypatch, place, request):
    out = f"{request.getfixturevalue('s3')}/grown" if place == "s3" else tmp_path / "out"
    source = add_images(tmp_path / "source", range(20))
    first = build_version(out, source)
    cache_shard_images(first, 64, 0, 1)
    check_calls, decode_calls = (
        record_calls(monkeypatch, convert, "check_image"),
        record_calls(monkeypatch, pack, "decode_rgb"),
    )
    add_images(source, [20, 21]), write_files(source, {"Annotations/p0.xml": format_voc_xml(BOXES[:1])})
    second = build_version(out, source, shards=3)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda shard: cache_shard_images(second, 64, shard, 3), range(3)))
    assert len(check_calls) == len(decode_calls) == 2 and (first.label, second.label) == ("v1", "v2")
    assert set(read_cached_pixels(first, tmp_path)) < set(read_cached_pixels(second, tmp_path))
    assert len(stage_cache_shards(first, 64, tmp_path, False)) == 1

    moved = shutil.copytree(source, tmp_path / "moved", copy_function=shutil.copyfile)
    assert build_version(out, moved).id == second.id and len(check_calls) == 2


@pytest.mark.slow
def test_s3_request_count_is_proportional_to_the_change(tmp_path, monkeypatch, s3):
    source, second_source = add_images(tmp_path / "source", range(30)), add_images(tmp_path / "delivery", [30, 31])
    with record_requests(os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")) as proxy:
        monkeypatch.setattr(fsspec.config, "conf", {"s3": {"endpoint_url": f"http://{proxy.address}"}})

        def count_image_and_label_requests(*sources):
            proxy.requests.clear()
            build_version(f"{s3}/counted", *sources)
            return Counter(line.split()[0] for line in proxy.requests if re.search("/(images|labels)/", line))

        # The stored image, the published image and its label file.
        assert count_image_and_label_requests(source) == {"PUT": 3 * 30}
        assert count_image_and_label_requests(source, second_source) == {"PUT": 3 * 2}
        assert count_image_and_label_requests(add_images(source, [32]), second_source) == {"PUT": 3}
        assert count_image_and_label_requests(source.rename(tmp_path / "moved"), second_source) == {}


def test_an_annotation_edit_that_preserves_size_and_mtime_is_detected(shapes, tmp_path):
    source = shutil.copytree(shapes, tmp_path / "source")
    yolobatch("prepare", "--data", source, "--out", tmp_path / "out").assert_succeeded()
    file = next(file for file in sorted(source.glob("Annotations/*")) if "disc" in file.read_text())
    original_stat = file.stat()
    file.write_text(file.read_text().replace("disc", "ring"))
    os.utime(file, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert "1 relabelled" in yolobatch("prepare", "--data", source, "--out", tmp_path / "out").assert_succeeded()


def test_the_published_dataset_is_updated_incrementally(tmp_path):
    source, out = add_images(tmp_path / "source", range(10)), tmp_path / "out"
    build_version(out, source)
    previous_listing = dict((Location.from_url(out) / "dataset/labels").walk(lambda _: False))
    build_version(out, add_images(source, [10]))
    assert previous_listing.items() < dict((Location.from_url(out) / "dataset/labels").walk(lambda _: False)).items()


def test_a_version_outlives_the_files_that_its_source_links_to(tmp_path):
    source = shutil.copytree(add_images(tmp_path / "real", range(3)), tmp_path / "source", copy_function=os.symlink)
    dataset = build_version(tmp_path / "out", source)
    shutil.rmtree(tmp_path / "real"), shutil.rmtree(tmp_path / "out/dataset")
    assert {dataset.try_read_image(record) for record in dataset.load_manifest().image_records} == set(
        map(make_jpeg, range(3))
    )


def test_a_version_outlives_its_source_and_clean_removes_only_unreferenced_files(tmp_path):
    source, out = add_images(tmp_path / "source", range(10)), tmp_path / "out"
    write_files(source, {"images/p0.jpg": make_jpeg(0)[:-2]})  # a missing end marker requires a repair
    first = build_version(out, source)
    second = build_version(out, add_images(tmp_path / "second", range(10, 20)))
    cache_shard_images(second, 64, 0, 1)
    build_version(out, add_images(tmp_path / "holdout", [40]), holdout=True)
    third = build_version(out, add_images(tmp_path / "third", range(20, 30)))
    shutil.rmtree(source), shutil.rmtree(out / "dataset")
    cache_shard_images(first, 64, 0, 1)
    expected = read_cached_pixels(first, tmp_path)
    for location in list_unreferenced_files(first.workspace, [first.id]):
        location.remove()
    state = out / ".yolobatch"
    assert len(list(state.glob("images/*/*"))) == 20 and len(list(state.glob("pack/64/*"))) == 2
    assert not second.exists() and not (state / "holdouts").exists() and read_cached_pixels(first, tmp_path) == expected
    assert all(
        dataset.try_read_image(record) for dataset in (first, third) for record in dataset.load_manifest().image_records
    )
    assert not list_unreferenced_files(first.workspace, [first.id]) and third.label == "v3"


def test_new_images_follow_the_split_fractions_and_join_their_near_duplicates(tmp_path):
    source, out = add_images(tmp_path / "source", range(20)), tmp_path / "out"
    first = get_split_assignments(build_version(out, source, val_fraction=0.25))
    for index in range(20, 40):
        grown = build_version(out, add_images(source, [index]), val_fraction=0.25)
    assert (
        first.items() <= get_split_assignments(grown).items()
        and list(get_split_assignments(grown).values()).count("val") == 10
    )
    assert not grown.read_groups() and not grown.has_predefined_split()

    for index in range(40):
        write_files(source, {f"images/c{index}.jpg": encode_image(generate_image(index), quality=40)})
        write_files(source, {f"Annotations/c{index}.xml": format_voc_xml()})
    copied = build_version(out, source, val_fraction=0.25)
    assignments, groups = get_split_assignments(copied), copied.read_groups()
    assert all(
        assignments[f"c{n}"] == assignments[f"p{n}"] and groups[f"c{n}.jpg"] == groups[f"p{n}.jpg"] for n in range(40)
    )
    assert len(set(groups.values())) == 40
    assert get_split_assignments(build_version(out, source, val_fraction=0.25, split_seed=1)) != assignments
    assert build_version(out, source, val_fraction=0.25).id == copied.id


def test_a_reencoded_or_temporarily_removed_image_keeps_its_split(tmp_path):
    source, out = add_images(tmp_path / "source", range(20)), tmp_path / "out"
    first = get_split_assignments(build_version(out, source))
    remove_image(source, 0), build_version(out, source), add_images(source, [0])
    assert get_split_assignments(build_version(out, source)) == first
    write_files(
        source, {f"images/p{index}.jpg": encode_image(generate_image(index), quality=50) for index in range(20)}
    )
    assert get_split_assignments(build_version(out, source)) == first


def test_a_holdout_changes_nothing_and_shares_the_splits(tmp_path):
    out, rename = tmp_path / "out", {BOXES[0][0]: "renamed"}
    training_dataset = build_version(out, add_images(tmp_path / "source", range(30)), rename=rename)
    directories = ("dataset", ".yolobatch/splits", ".yolobatch/split")
    previous_state = (
        [hash_files(out / directory) for directory in directories],
        training_dataset.workspace.catalog.read(),
    )

    corrected = build_version(
        out, add_images(tmp_path / "corrected", range(5, 32), BOXES[:1]), holdout=True, rename=rename
    )
    assert all(
        get_split_assignments(training_dataset).get(stem, split) == split
        for stem, split in get_split_assignments(corrected).items()
    )
    tiny = build_version(out, add_images(tmp_path / "tiny", [50], [("other", 1, 1, 9, 9)]), holdout=True, rename=rename)
    cache_shard_images(tiny, 64, 0, 1)
    assert (
        corrected.has_predefined_split()
        and not tiny.has_predefined_split()
        and len(read_cached_pixels(tiny, tmp_path)) == 1
    )
    assert (
        [hash_files(out / directory) for directory in directories],
        training_dataset.workspace.catalog.read(),
    ) == previous_state
