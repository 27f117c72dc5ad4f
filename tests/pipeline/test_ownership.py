"""Protection of the user's files in and around OUT, and the hints in conflict errors."""

import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.harness import COMMAND, TINY, hash_files, yolobatch
from tests.pipeline.test_staleness import edit_one_box
from tests.servers import has_ended, wait_until
from yolobatch.storage import Location, compute_digest
from yolobatch.training.trainer import Trainer
from yolobatch.workspace.layout import Workspace
from yolobatch.workspace.managed_directory import ManagedDirectory

EDITED_LABEL = "1 0.5 0.5 0.3 0.3\n"


@pytest.fixture
def source(shapes, tmp_path):
    return shutil.copytree(shapes, tmp_path / "source")


def run_prepare(source, out, *options):
    return yolobatch("prepare", "--data", source, "--out", out, "--shards", 1, *options)


def list_kept_files(out):
    return {str(Path(*file.relative_to(out).parts[2:])): file for file in out.glob("kept/**/*") if file.is_file()}


def delete_checksum_manifests(out):
    """Make OUT look as if a release without checksum manifests had written it."""
    for directory in list(out.rglob("receipts")):
        shutil.rmtree(directory)


@pytest.mark.parametrize("place", ["disk", "no receipts", pytest.param("s3", marks=pytest.mark.slow)])
def test_an_edited_label_stops_prepare_and_added_files_stay(source, tmp_path, place, request):
    out = Location.from_url(f"{request.getfixturevalue('s3')}/edited" if place == "s3" else tmp_path / "out")
    run_prepare(source, out.url).assert_succeeded()
    if place == "no receipts":
        delete_checksum_manifests(tmp_path / "out")
    name = (out / "dataset/labels/train").list_names()[0]
    label, added = out / f"dataset/labels/train/{name}", out / "dataset/images/train/mine.jpg"
    label.write(EDITED_LABEL), added.write("mine")
    before = dict((out / "dataset").walk(lambda _: False))
    run_prepare(source, out.url, "--val-fraction", 0.4).assert_refused(f"labels/train/{name}", "move these files")
    assert dict((out / "dataset").walk(lambda _: False)) == before

    label.remove()
    run_prepare(source, out.url, "--val-fraction", 0.4).assert_succeeded()
    run_prepare(source, tmp_path / "fresh", "--val-fraction", 0.4).assert_succeeded()
    assert added.read() == b"mine"
    added.remove()
    for directory in ("dataset/images", "dataset/labels"):
        actual, expected = (
            {path: (root / directory / path).read() for path, _ in (root / directory).walk(lambda _: False)}
            for root in (out, Location.from_url(tmp_path / "fresh"))
        )
        assert actual == expected and len(actual) == 24


@pytest.mark.parametrize("how", ["keeping its size and time", "in a folder that is moved in", "in a copy of OUT"])
def test_an_edit_is_detected_though_unchanged_labels_are_not_read(source, tmp_path, how):
    run_prepare(source, out := tmp_path / "out").assert_succeeded()
    directory, backup = out / "dataset/labels/train", tmp_path / "spare"
    label = next(file for file in shutil.copytree(directory, backup).iterdir() if file.read_bytes())
    label.write_bytes(edit := b"9" + label.read_bytes()[1:])
    shutil.copy(source / "JPEGImages/0001.jpg", source / "unused.png")
    run_prepare(source, out).assert_succeeded()
    if how == "in a folder that is moved in":
        directory.rename(tmp_path / "before"), backup.rename(directory)
    else:
        before = (directory / label.name).stat()
        (directory / label.name).write_bytes(edit)
        os.utime(directory / label.name, ns=(before.st_atime_ns, before.st_mtime_ns))
    if how == "in a copy of OUT":
        out = shutil.copytree(out, tmp_path / "copy")
    (source / "unused.png").unlink()
    run_prepare(source, out).assert_refused(f"labels/train/{label.name}")


def test_a_scan_reads_only_files_changed_since_the_directory_was_verified(tmp_path, monkeypatch):
    files, read_paths, compute_file_digest = (
        Workspace(Location.from_url(tmp_path), "exp").dataset_files,
        [],
        ManagedDirectory._compute_digest,
    )
    files.add_files({"labels/a.txt": b"a", "labels/b.txt": b"b"})
    (probe := tmp_path / "probe").touch()
    written_at = probe.stat().st_ctime_ns
    wait_until(lambda: probe.touch() or probe.stat().st_ctime_ns > written_at)  # a tick of the filesystem's clock
    files.mark_verified()
    (tmp_path / "dataset/labels/b.txt").write_bytes(b"c")
    monkeypatch.setattr(
        ManagedDirectory,
        "_compute_digest",
        lambda self, path: read_paths.append(path) or compute_file_digest(self, path),
    )
    scan = files.scan_files(["labels"])
    assert scan.digests == {
        "labels/a.txt": compute_digest(b"a"),
        "labels/b.txt": compute_digest(b"c"),
    } and read_paths == ["labels/b.txt"]


def test_images_follow_the_source_but_an_only_copy_is_not_deleted(source, tmp_path):
    run_prepare(source, out := tmp_path / "out").assert_succeeded()
    shutil.copyfile(source / "JPEGImages/0001.jpg", source / "JPEGImages/0000.jpg")
    (source / "JPEGImages/0002.jpg").unlink()
    run_prepare(source, out).assert_succeeded()
    assert not list(out.glob("dataset/*/*/0002.*")) and not list_kept_files(out)
    (image,) = out.glob("dataset/images/*/0005.jpg")
    image.write_text("retouched")
    edit_one_box(source)
    run_prepare(source, out).assert_refused("0005.jpg")
    assert image.read_text() == "retouched"


@pytest.mark.parametrize("receipts", [True, False])
def test_image_lists_are_updated_after_out_is_moved_unless_edited(source, tmp_path, receipts):
    run_prepare(source, tmp_path / "a").assert_succeeded()
    out = (tmp_path / "a").rename(tmp_path / "b")
    if not receipts:
        delete_checksum_manifests(out)
    (out / "dataset/val.txt").write_text("mine")
    assert "nothing to do" in run_prepare(source, out).assert_succeeded()
    listed = (out / "dataset/train.txt").read_text().splitlines()
    assert listed == sorted(map(str, out.glob("dataset/images/train/*")))
    assert (out / "dataset/val.txt").read_text() == "mine" and not list_kept_files(out)


def test_the_demo_dataset_is_not_written_among_the_users_images(source, tmp_path):
    (source / "JPEGImages/0000.jpg").write_bytes((source / "JPEGImages/0001.jpg").read_bytes())
    before = hash_files(source)
    yolobatch("prepare", "--demo", "--out", tmp_path).assert_refused("JPEGImages/0000.jpg", "as --data")
    yolobatch("prepare", "--demo", "--out", tmp_path, "--data", source).assert_succeeded()
    assert hash_files(source) == before


@pytest.mark.parametrize("links", ["folders", "files", "files that lead out again"])
def test_a_source_of_links_into_the_dataset_is_refused(source, tmp_path, links):
    run_prepare(source, out := tmp_path / "out").assert_succeeded()
    (second := tmp_path / "second").mkdir()
    for kind in ("images", "labels"):
        if links == "folders":
            (second / kind).symlink_to(out / f"dataset/{kind}/train")
        elif kind == "labels":
            shutil.copytree(out / "dataset/labels/train", second / kind)
        else:
            shutil.copytree(out / "dataset/images/train", second / kind, copy_function=os.symlink)
    for image in out.glob("dataset/images/*/*") if links.endswith("again") else ():
        image.unlink(), image.symlink_to(source / "JPEGImages" / image.name)
    before = hash_files(out / "dataset")
    run_prepare(second, out).assert_refused(
        "is a link to a file that this command would replace", "another --out", "cp -rL"
    )
    run_prepare(second, tmp_path / "another").assert_succeeded()
    assert hash_files(out / "dataset") == before
    subprocess.run(["cp", "-rL", second, tmp_path / "copies"], check=True)
    run_prepare(tmp_path / "copies", out).assert_succeeded()


def test_no_symlink_in_out_redirects_a_write_to_the_source(source, tmp_path):
    (out := tmp_path / "out").mkdir(), (big := tmp_path / "big").mkdir(), (source / "inner").mkdir()
    before = hash_files(source)
    (out / "dataset").symlink_to(source / "inner")
    run_prepare(source, out).assert_refused("leads into --data", "Remove that link")
    (out / "dataset").unlink(), (out / "dataset").symlink_to(big)
    run_prepare(source, out).assert_succeeded()
    run_prepare(out / "dataset", out, "--resplit").assert_refused("Choose another --out")
    assert len(hash_files(big / "images")) == 24

    shutil.rmtree(big / "labels/val"), (big / "labels/val").symlink_to(source / "Annotations")
    run_prepare(source, out, "--resplit").assert_refused("labels/val is a link", "Remove the link")
    (big / "labels/val").unlink()
    run_prepare(source, out, "--resplit").assert_succeeded()
    assert hash_files(source) == before


def test_images_that_change_before_packing_are_packed_as_they_were_checked(source, tmp_path):
    run_prepare(source, out := tmp_path / "out").assert_succeeded()
    (replaced,) = out.glob("dataset/images/*/0004.jpg")
    replaced.write_text("retouched")
    shutil.copyfile(source / "JPEGImages/0001.jpg", source / "JPEGImages/0005.jpg")
    train = ["train", "--out", out, *TINY, "--freeze", 99]  # rejected after the pack step
    yolobatch(*train).assert_refused("--freeze")
    yolobatch(*train, "--data", source).assert_refused("0004.jpg", "move these files")
    replaced.rename(tmp_path / "elsewhere")
    yolobatch(*train, "--data", source).assert_refused("--freeze")


def test_an_image_edited_in_the_dataset_after_its_source_is_gone_is_not_deleted(source, tmp_path):
    run_prepare(source, out := tmp_path / "out").assert_succeeded()
    (source / "JPEGImages/0005.jpg").unlink()
    (image,) = out.glob("dataset/images/*/0005.jpg")
    image.write_text("retouched")
    run_prepare(source, out).assert_refused("0005.jpg")
    assert image.read_text() == "retouched"


@pytest.mark.parametrize(
    ("module", "function"), [("preparation.convert", "check_image"), ("store.publish", "_format_label_files")]
)
def test_no_worker_outlives_a_killed_command(source, tmp_path, module, function):
    program = f"""
import pathlib, time, yolobatch.cli, yolobatch.data.{module} as module
module.{function} = lambda *_: (pathlib.Path("working").touch(), time.sleep(600))
yolobatch.cli.main(["prepare", "--data", "source", "--out", "out"])
"""
    with subprocess.Popen([COMMAND[0], "-c", program], cwd=tmp_path) as command:
        wait_until((tmp_path / "working").exists)
        workers = psutil.Process(command.pid).children()
        command.kill()
    assert workers and wait_until(lambda: all(map(has_ended, workers)))


def test_a_file_truncated_by_a_kill_causes_no_conflict(tmp_path):
    files = Workspace(str(tmp_path), "exp").dataset_files
    with pytest.raises(KeyboardInterrupt), files.track_new_files({"labels/a.txt": "its digest"}):
        files.root.write_files([("labels/a.txt", b"")])
        raise KeyboardInterrupt
    files.remove_stale_files(["labels"], {}, "")
    assert not files.list_files(["labels"]) and list(list_kept_files(tmp_path)) == ["dataset/labels/a.txt"]


@pytest.mark.slow
def test_another_tools_run_directory_loses_no_file(source, tmp_path):
    run, conflicting_names = tmp_path / "out/runs/exp", ["results.csv", "config.yaml", "model.yaml", "metrics.json"]
    for name in (*conflicting_names, "export/model.engine", "weights/best.pt", "tensorboard/events.theirs"):
        (Location.from_url(run) / name).write("theirs")
    before, command = hash_files(run), ["run", "--data", source, "--out", tmp_path / "out", *TINY, "--epochs", 1]
    yolobatch(*command, "--overwrite").assert_refused(*conflicting_names, "Move them elsewhere")
    assert hash_files(run) == before
    for name in conflicting_names:
        (run / name).unlink(), before.pop(name)
    yolobatch(*command).assert_succeeded()
    yolobatch("train", *command[1:], "--seed", 1, "--overwrite").assert_succeeded()
    assert before.items() <= hash_files(run).items() and not (run / "export/model.onnx").exists()


@pytest.mark.slow
def test_a_file_that_appears_during_training_is_kept(source, tmp_path, monkeypatch):
    end_epoch = Trainer._end_epoch

    def edit_and_end(self, epoch, metrics, writer):
        writer.wait_for_save()  # the previous epoch's files are written in the background
        (tmp_path / "out/runs/exp/results.csv").write_text(f"mine in {epoch}")
        end_epoch(self, epoch, metrics, writer)

    monkeypatch.setattr(Trainer, "_end_epoch", edit_and_end)
    assert (
        "Kept results.csv" in yolobatch("train", "--data", source, "--out", tmp_path / "out", *TINY).assert_succeeded()
    )
    texts = {file.read_text() for file in tmp_path.glob("out/kept/*/runs/exp/results.csv")}
    assert texts == {"mine in 1", "mine in 2"}


@pytest.mark.slow
def test_corrected_predictions_are_not_overwritten(finished, tmp_path):
    source, out = finished
    predict = ["predict", "--out", out, "--source", source / "JPEGImages"]
    yolobatch(*predict).assert_succeeded()
    (directory,) = out.glob("runs/exp/predictions/*")
    (directory / "labels/0003.txt").write_text(EDITED_LABEL), (directory / "labels/new.txt").write_text(EDITED_LABEL)
    shutil.copy(source / "JPEGImages/0000.jpg", source / "JPEGImages/new.jpg")
    before = hash_files(directory / "labels")
    yolobatch(*predict).assert_refused("labels/0003.txt", "labels/new.txt", "Move or rename that directory")
    directory.rename(tmp_path / "corrected")
    yolobatch(*predict).assert_succeeded()
    assert hash_files(tmp_path / "corrected/labels") == before and len(hash_files(directory / "labels")) == 25


@pytest.mark.slow
def test_a_source_that_changed_after_training_fails_no_export_or_report(finished):
    _, out = finished
    for image in out.glob("dataset/images/val/*"):
        image.write_bytes(b"")
    for name in ("export/model.onnx", "report.html"):
        (out / "runs/exp" / name).unlink()
    yolobatch("run", "--resume", out / "runs/exp").assert_succeeded()
    assert (out / "runs/exp/export/model.onnx").exists() and (out / "runs/exp/report.html").exists()


@pytest.mark.slow
def test_an_out_without_checksum_manifests_works_and_loses_no_file(up_to_date):
    source, out = up_to_date
    run, predict = ["--data", source, "--out", out, *TINY], ["predict", "--out", out, "--source", source / "JPEGImages"]
    yolobatch(*predict).assert_succeeded()
    delete_checksum_manifests(out)
    assert "nothing to do" in yolobatch("run", *run).assert_succeeded()
    (label,) = out.glob("runs/exp/predictions/*/labels/0003.txt")
    edited = [label, out / "dataset/data.yaml", out / "runs/exp/report.html", out / "runs/exp/export/model.onnx"]
    for file in edited:
        file.write_text(EDITED_LABEL)
    edit_one_box(source)
    yolobatch("train", *run, "--epochs", 1, "--overwrite").assert_succeeded()
    yolobatch(*predict).assert_succeeded()
    assert all(list_kept_files(out)[str(file.relative_to(out))].read_text() == EDITED_LABEL for file in edited)
    assert not [path for path in list_kept_files(out) if path.startswith(("dataset/images", "dataset/labels"))]

    before = hash_files(out / "kept")  # checksum manifests exist from here on
    yolobatch("train", *run, "--overwrite").assert_succeeded()
    yolobatch(*predict).assert_succeeded()
    assert hash_files(out / "kept") == before
