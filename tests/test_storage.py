import logging
import os
import subprocess
import sys

import fsspec
import pytest

from yolobatch.pipeline.executors.slurm.runtimes import RUNTIMES
from yolobatch.runtime.console import capture_messages
from yolobatch.storage import FileCopy, Location, apply_storage_options, local_files


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def folder(request, tmp_path):
    return Location.from_url(
        tmp_path if request.param == "disk" else f"{request.getfixturevalue('s3')}/{tmp_path.name}"
    )


def test_a_failed_write_leaves_the_old_file_whole(folder):
    file = folder / "a/file"
    file.write("old")
    with pytest.raises(KeyboardInterrupt), file.open_writer() as stream:
        stream.write(b"half of the new" * 10**6)
        raise KeyboardInterrupt
    assert file.read() == b"old"
    assert (folder / "a").list_names() == ["file"]


def test_a_write_clears_away_what_a_killed_one_left(tmp_path):
    program = "import os, sys; from yolobatch.storage import Location\n"
    program += "with Location.from_url(sys.argv[1]).open_writer(): os._exit(9)"
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "file"]).returncode == 9
    assert len(Location.from_url(tmp_path).list_names()) == 1
    Location.from_url(tmp_path / "file").write("whole")
    assert Location.from_url(tmp_path).list_names() == ["file"]


@pytest.mark.parametrize("statement", ["directory.write_files([('b', data)])", "(directory / 'b').write(data)"])
def test_a_write_that_runs_out_of_space_leaves_no_partial_file(tmp_path, statement):
    program = f"""
import resource, sys
from yolobatch.storage import Location
directory, data = Location.from_url(sys.argv[1]), bytes(50_000)
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
directory.write_files([("a", b"whole")])
{statement}
"""
    result = subprocess.run([sys.executable, "-B", "-c", program, tmp_path], capture_output=True, text=True)
    assert f"File too large: '{tmp_path}/b'" in result.stderr and Location.from_url(tmp_path).list_names() == ["a"]


@pytest.mark.parametrize("current_data", [b"as read", b"as REad", b"as read, and more", b"as"])
def test_a_reflink_has_the_bytes_that_were_read(tmp_path, monkeypatch, current_data):
    def emulate_reflink(descriptor, _request, source_descriptor):
        os.pwrite(descriptor, os.read(source_descriptor, 100), 0)

    monkeypatch.setattr(local_files.fcntl, "ioctl", emulate_reflink)
    (source := Location.from_url(tmp_path / "source")).write(current_data)
    source.parent.write_files([("copy", FileCopy(b"as read", source))])
    assert (tmp_path / "copy").read_bytes() == b"as read"


def test_remove_deletes_directories_that_outlive_their_files(tmp_path):
    root, filesystem = Location.from_url(f"memory://{tmp_path.name}"), fsspec.filesystem("memory")
    for name in ("a*/b/c", "a*/empty", "ab"):
        filesystem.makedirs(f"{root.path}/{name}")
    root.write_files([("a*/b/c/file", b""), ("ab/file", b"")])
    (root / "a*").remove()
    (root / "missing").remove()
    assert root.list_names() == ["ab"] and (root / "ab").list_names() == ["file"]


def test_gcsfs_gets_the_proxy_variables_and_its_own_and_shows_its_warnings(monkeypatch):
    arguments = {}
    monkeypatch.setattr(fsspec.config, "conf", {"gs": {"session_kwargs": {"read_bufsize": 1}}})
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url, **options: (arguments.update(options), url))
    Location.from_url("gs://bucket")
    assert arguments["session_kwargs"] == {"trust_env": True, "read_bufsize": 1}

    monkeypatch.setenv(name := "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    assert f"--env={name}" in RUNTIMES["docker"].build_arguments([], on_gpu=False, insecure=False)
    with capture_messages() as lines:
        logging.getLogger("gcsfs").warning("Set %s", name)
        logging.getLogger("gcsfs").error("A request failed")
    assert lines == [f"Set {name}"]


def test_overlapping_writes_leave_whole_files(folder):
    with (folder / "a").open_writer() as slow, (folder / "b").open_writer() as other:
        slow.write(b"slow"), other.write(b"other")
        (folder / "a").write("quick")
    assert (folder / "a").read() in (b"slow", b"quick") and (folder / "b").read() == b"other"
    assert folder.list_names() == ["a", "b"]


def test_storage_options_get_their_types_and_reach_child_processes(monkeypatch):
    monkeypatch.setattr(fsspec.config, "conf", {})
    monkeypatch.setenv("FSSPEC_SFTP", "")
    apply_storage_options({"sftp": {"password": "0123", "port": "22", "compress": "No", "more": {"anon": "TRUE"}}})
    child = subprocess.check_output(
        [sys.executable, "-c", "import fsspec; print(fsspec.config.conf['sftp'])"], text=True
    )
    assert child.strip() == str({"password": "0123", "port": 22, "compress": False, "more": {"anon": True}})


def test_names_are_never_patterns(folder):
    names = ["img[1].jpg", "img1.jpg", "a*/b?.txt", "ab/b c%20.txt"]
    for name in names:
        (folder / name).write(name)
    assert sorted(path for path, _ in folder.walk(lambda name: False)) == sorted(names)
    assert list(folder.map(lambda name: (folder / name).read().decode(), names * 20)) == names * 20
    (folder / "img[1].jpg").remove()
    (folder / "a*").remove()
    assert sorted(path for path, _ in folder.walk(lambda name: False)) == ["ab/b c%20.txt", "img1.jpg"]


def test_a_rewritten_file_has_another_stamp(folder):
    (folder / "file").write("one")
    before = (folder / "file").stat()
    (folder / "file").write("two")
    assert (folder / "file").stat() != before


def test_a_link_back_up_does_not_loop(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/file").touch()
    (tmp_path / "a/up").symlink_to(tmp_path)
    assert [path for path, _ in Location.from_url(tmp_path).walk(lambda name: False)] == ["a/file"]
