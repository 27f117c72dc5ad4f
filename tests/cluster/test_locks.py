"""Leases are held until their jobs are known to have ended, and apply to one OUT only."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from tests.cluster.site import list_queued_jobs, run_in_cluster, run_process, write_profile
from tests.cluster.test_sites import pause_scheduling
from tests.harness import TINY, hash_files, yolobatch
from tests.servers import wait_until
from yolobatch.pipeline.executors.slurm import queue

pytestmark = pytest.mark.slow


def submit_jobs(source, output_directory, profile, name="exp"):
    options = ["--data", source, "--out", output_directory, "--name", name, "--cluster", profile]
    return set(re.findall(r" job (\d+)", yolobatch("train", *options, *TINY).assert_succeeded()))


@run_in_cluster()
def test_lease_is_held_while_queue_state_is_unknown(tmp_path, shapes, monkeypatch):
    pause_scheduling()
    submit_jobs(shapes, out := tmp_path / "out", write_profile(tmp_path))
    original_hashes, path = hash_files(out), os.environ["PATH"]
    (tmp_path / "bin").mkdir()
    monkeypatch.setattr(queue, "RETRY_TIMEOUT_SECONDS", 0)

    def assert_locked(reason):
        assert "index unknown" in yolobatch("runs", "--out", out).assert_succeeded()
        assert re.search("train +unknown as job", yolobatch("status", "--out", out).assert_succeeded())
        for command in (["clean"], ["clean", "--dry-run"], ["prepare", "--data", shapes]):
            yolobatch(*command, "--out", out).assert_refused(reason, "delete", "claims/")
        assert hash_files(out) == original_hashes

    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert_locked("squeue is not on PATH")
        yolobatch("cancel", "--out", out).assert_refused("squeue is not on PATH")
        patch.setenv("PATH", f"{tmp_path}/bin:{path}")
        for script, reason in [("echo broken >&2; exit 1", "broken"), ("exec sleep 60", "timed out")]:
            (tmp_path / "bin/squeue").write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / "bin/squeue").chmod(0o755)
            if reason == "timed out":
                patch.setattr(queue, "_COMMAND_TIMEOUT_SECONDS", 0.1)
            assert_locked(reason)

    # Simulate a login node whose default cluster is a different one, with an empty queue.
    settings = Path(os.environ["SLURM_CONF"]).read_text().replace("ClusterName=dev", "ClusterName=other")
    settings = re.sub("(StateSaveLocation|SlurmctldPidFile)=.*", rf"\1={tmp_path}/\1", settings.replace("=682", "=692"))
    (tmp_path / "slurm.conf").write_text(f"{settings}\nSlurmctldPort=6999\n")
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
        run_process("/usr/sbin/slurmctld", stdout=None).assert_succeeded()  # exits with the temporary cluster
        assert not list_queued_jobs()
        yolobatch("clean", "--out", out).assert_refused("pending as job")
        assert "Cancelled jobs" in yolobatch("cancel", "--out", out).assert_succeeded()
    wait_until(lambda: not list_queued_jobs())
    yolobatch("clean", "--out", out).assert_succeeded()
    assert not list(out.glob(".yolobatch/claims/*"))

    # Completed jobs are detected without squeue, in both the current and the legacy lease format.
    run_process("scontrol", "update", "partition=dev", "state=up").assert_succeeded()
    yolobatch(
        "prepare", "--data", shapes, "--out", out, "--shards", 1, "--cluster", write_profile(tmp_path), "--wait"
    ).assert_succeeded()
    monkeypatch.setenv("PATH", "")
    yolobatch("clean", "--out", out, "--dry-run").assert_succeeded()
    (lease_file,) = out.glob(".yolobatch/claims/*")
    lease, original_mtime = json.loads(lease_file.read_text()), lease_file.stat().st_mtime
    del lease["origin"], lease["cluster_name"], lease["pid_namespace"], lease["work"][-1]["marker_digest"]
    lease_file.write_text(json.dumps(lease))
    yolobatch("clean", "--out", out).assert_refused("unknown")
    os.utime(lease_file, (original_mtime, original_mtime))
    yolobatch("clean", "--out", out).assert_succeeded()


@run_in_cluster()
def test_jobs_are_controlled_from_another_mount_but_not_from_a_copy(tmp_path, shapes):
    pause_scheduling()
    out, profile, mount = tmp_path / "out", write_profile(tmp_path), tmp_path / "mount"
    original_jobs = submit_jobs(shapes, out, profile)
    copy = shutil.copytree(out, tmp_path / "copy")
    assert "no jobs" in yolobatch("cancel", "--out", copy).assert_succeeded()
    assert "pending" not in yolobatch("status", "--out", copy).assert_succeeded()
    assert not submit_jobs(shapes, copy, profile) & original_jobs
    assert "Cancelled jobs" in yolobatch("cancel", "--out", copy).assert_succeeded()
    assert set(list_queued_jobs()) == original_jobs

    mount.mkdir()
    run_process("mount", "--bind", out, mount).assert_succeeded()  # in the cluster's own mount namespace
    yolobatch("clean", "--out", mount).assert_refused("pending as job")
    assert submit_jobs(shapes, mount, profile, "b") & original_jobs
    yolobatch("cancel", "--out", mount, "--name", "b").assert_succeeded()
    assert set(list_queued_jobs()) == original_jobs

    # Simulate a mount with different inode numbers.
    for file in [*out.glob(".yolobatch/claims/*"), out / ".yolobatch/history/exp.json"]:
        file.write_text(file.read_text().replace('"inodes":[', '"inodes":[0,'))
    yolobatch("clean", "--out", mount).assert_refused("pending as job")
    assert "Cancelled jobs" in yolobatch("cancel", "--out", mount).assert_succeeded() and not list_queued_jobs()
