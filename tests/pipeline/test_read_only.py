"""Read-only commands do not modify OUT."""

import shutil

import pytest

from tests.harness import TINY, yolobatch
from yolobatch.pipeline.lease import ExclusiveLease
from yolobatch.workspace.layout import Workspace

pytestmark = pytest.mark.slow


def get_change_times(directory):
    return {path: path.lstat().st_ctime_ns for path in [directory, *directory.rglob("*")]}


def test_read_only_commands_write_nothing(finished, tmp_path):
    source, out = finished
    with ExclusiveLease(Workspace(str(out), "exp"), "clean"):
        (lease_file,) = out.glob(".yolobatch/claims/*")
        stale_lease = lease_file.read_text().replace('"process":[', '"process":[1,0],"ignored":[')
    lease_file.write_text(stale_lease)
    shutil.copy(source / "JPEGImages/0001.jpg", source / "JPEGImages/0002.jpg")
    before = get_change_times(out.parent)
    training = ["--data", source, "--name", "b", *TINY]
    dry_runs = [
        *([command, *training] for command in ("run", "evolve", "crossval")),
        ["run", *training, "--cluster", "default"],
        ["prepare", "--data", source],
        ["evaluate", "--data", source],
        ["export", "--formats", "torchscript"],
        ["predict", "--source", source],
        ["review"],
        ["clean"],
        ["demo", "--name", "b"],
    ]
    for command in (["runs"], ["status"], ["logs"], *([*command, "--dry-run"] for command in dry_runs)):
        yolobatch(*command, "--out", out).assert_succeeded()
        assert get_change_times(out.parent) == before, command
    yolobatch("clean", "--out", out).assert_succeeded()
    assert not lease_file.exists()


def test_doctor_leaves_no_files(finished, tmp_path, monkeypatch):
    source, out = finished
    monkeypatch.setenv("PATH", "")  # without SLURM
    before = get_change_times(out)
    for directory in (out, tmp_path / "new/out"):
        yolobatch("doctor", "--data", source, "--out", directory, "--weights", out / "runs/exp").assert_succeeded()
    assert get_change_times(out) | {out: 0} == before | {out: 0} and not (tmp_path / "new").exists()
