import errno
import json
import os
import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest

from tests.harness import COMMAND, require_dependency, yolobatch
from tests.servers import wait_until
from yolobatch.pipeline import lease as leases
from yolobatch.storage import Location
from yolobatch.workspace.layout import Workspace


def test_lease_is_renewed_while_held_and_leaves_no_file_or_thread(tmp_path, monkeypatch):
    workspace, send_heartbeat = Workspace(str(tmp_path), "exp"), leases.ExclusiveLease._send_heartbeat
    monkeypatch.setattr(leases, "_HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(
        leases.ExclusiveLease, "_send_heartbeat", lambda lease: (send_heartbeat(lease), time.sleep(0.1))
    )  # delays the thread's exit
    threads = set(threading.enumerate())
    with leases.ExclusiveLease(workspace, "clean"):
        (file,) = tmp_path.rglob("claims/*.json")
        initial_content = file.read_bytes()
        wait_until(lambda: file.read_bytes() != initial_content)
    assert not set(threading.enumerate()) - threads and not file.exists()


@pytest.mark.parametrize("changes", [{"host": "elsewhere"}, {"pid_namespace": "container"}])
def test_lease_of_remote_process_is_held_until_heartbeat_stops(tmp_path, changes):
    with leases.ExclusiveLease(Workspace(str(tmp_path), "exp"), "clean"):
        (file,) = tmp_path.rglob("claims/*.json")
        lease = json.loads(file.read_text()) | changes | {"process": [2**22 + 1, 0]}
    file.write_text(json.dumps(lease | {"seen": time.time() + 3600}))
    yolobatch("clean", "--out", tmp_path).assert_refused("in progress on")
    file.write_text(json.dumps(lease | {"seen": 0}))
    yolobatch("clean", "--out", tmp_path).assert_succeeded()


def test_copy_is_locked_only_while_its_original_is_unreachable(tmp_path):
    original, copy = tmp_path / "original", tmp_path / "copy"
    with leases.ExclusiveLease(Workspace(str(original), "exp"), "clean"):
        shutil.copytree(original, copy)
        yolobatch("clean", "--out", copy).assert_succeeded()
        original.rename(tmp_path / "unmounted")
        yolobatch("clean", "--out", copy).assert_refused(f"started in {original}", "delete")


@pytest.mark.parametrize("has_inodes", [True, False])
def test_lease_on_a_full_disk_excludes_other_commands(shapes, tmp_path, monkeypatch, has_inodes):
    def raise_no_space(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    prepare = ["prepare", "--data", shapes, "--out", tmp_path, "--workers", 1]
    yolobatch(*prepare).assert_succeeded()
    monkeypatch.setattr(Location, "write", raise_no_space)
    if not has_inodes:
        monkeypatch.setattr(Path, "touch", raise_no_space)
    with leases.ExclusiveLease(Workspace(str(tmp_path), "exp"), "clean"):
        monkeypatch.undo()
        yolobatch(*prepare, "--split-seed", 1).assert_refused("The clean step is in progress")
    assert not list(tmp_path.glob(".yolobatch/claims/*"))
    with leases.ExclusiveLease(Workspace(str(tmp_path), "exp"), "clean"), monkeypatch.context() as patch:
        patch.setattr(Location, "write", raise_no_space)
        yolobatch("clean", "--out", tmp_path).assert_refused("in progress")


@pytest.mark.slow
def test_clean_frees_a_full_disk(finished, tmp_path):
    require_dependency(os.geteuid() == 0, "mounting a small disk needs root")
    script = """
        mount -t tmpfs -o size=120m none "$0"
        cp -r "$1" "$0/out"
        shift
        cat /dev/zero > "$0/filler" || true
        "$@" clean --out "$0/out"
        head -c 1000000 /dev/zero > "$0/more"
    """
    command = ["unshare", "--mount", "sh", "-ec", script, tmp_path, finished[1], *COMMAND]
    output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    assert "No space left" in output and "checkpoints of finished runs" in output
