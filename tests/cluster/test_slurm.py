"""Submission to a real SLURM."""

import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.cluster.site import (
    DEV_PROFILE,
    HOST_PACKAGE_SETTINGS,
    get_status,
    list_queued_jobs,
    read_batch_script,
    run_cli,
    run_in_cluster,
    run_make,
    run_process,
    start_cluster,
    wait_for_ended_jobs,
    write_profile,
)
from tests.harness import TINY, get_shared_path, read_json
from tests.servers import wait_until
from yolobatch.demo import write_demo_dataset
from yolobatch.storage import Location

pytestmark = pytest.mark.slow


@run_in_cluster()
def test_submit_train_on_four_gpus_of_two_nodes_in_the_image(tmp_path, image, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)  # the ranks must detect the network interface
    run_make("sif", f"IMAGE={image}", f"SIF={tmp_path}/built.sif", "ENGINE=podman").assert_succeeded()
    cluster_variables = [
        f"CLUSTER={write_profile(tmp_path, **HOST_PACKAGE_SETTINGS, gpus_per_node=2)}",
        f"SIF={tmp_path}/built.sif",
    ]
    out = tmp_path / 'it\'s $HOME; "out"'
    make_variables = [*cluster_variables, f"DATA={get_shared_path('data/bccd')}", f"OUT={out}", "NAME=a b"]
    options = f"ARGS=--weights {get_shared_path('weights/yolov5n.pt')} --img-size 160 --epochs 3 --wait"
    output = run_make("submit-train", "GPUS=4", *make_variables, options).assert_succeeded()
    assert "ranks: 4 x CPU on 2 nodes" in output and "built.sif, with apptainer" in output
    assert read_json(out / "runs/a b/metrics.json")["map50"] > 0.3
    assert (out / "runs/a b/export/model.onnx").exists() and (out / "runs/a b/report.html").exists()

    jobs = wait_for_ended_jobs()
    assert {row["State"] for rows in jobs.values() for row in rows} == {"COMPLETED"}
    ids = {step: rows[0]["JobID"].partition("_")[0] for step, rows in jobs.items()}
    for step, rows in jobs.items():
        expected = [f"{ids[step]}_{shard}" for shard in range(4)] if step in ("convert", "pack") else [ids[step]]
        assert sorted(row["JobID"] for row in rows) == expected
    gpus = {step: match[1] for step, rows in jobs.items() if (match := re.search(r"gpu=(\d+)", rows[0]["AllocTRES"]))}
    assert gpus == {"train": "4", "evaluate": "1"}
    assert jobs["train"][0]["NNodes"] == "2" and "cpu=16" in jobs["train"][0]["AllocTRES"].split(",")

    def get_parent_steps(step):
        match = re.search(r"--dependency=afterok:(\S+)", read_batch_script(jobs[step][0]))
        return {name for name in ids if match and ids[name] in match[1].split(":")}

    assert {step: get_parent_steps(step) for step in ids} == {
        "index": set(),
        "convert": {"index"},
        "split": {"convert"},
        "anchors": {"split"},
        "pack": {"split"},
        "train": {"anchors", "pack"},
        "evaluate": {"train"},
        "export": {"train"},
        "report": {"evaluate", "export"},
    }
    status = get_status(out, "--name", "a b")
    assert {step["state"] for step in status["steps"].values()} == {"done"} and status["epoch"] == status["epochs"] == 3
    assert re.search(
        r"\[train\] [\d-]+ [\d:]+ Epoch 3/3", run_make("logs", f"OUT={out}", "NAME=a b").assert_succeeded()
    )

    source = ["--source", out / "dataset/images/val", "--shards", 2]
    assert (
        "array of 2"
        in run_cli(
            "predict", "--out", out, "--name", "a b", *source, "--cluster", DEV_PROFILE, "--wait"
        ).assert_succeeded()
    )
    assert len(list(out.glob("runs/a b/predictions/*/labels/*.txt"))) == 87

    # SLURM's signal also kills the process that mounts the image. During the first epoch, no checkpoint exists yet.
    write_demo_dataset(Location.from_url(tmp_path / "many"), count=600)
    common_options = ["--data", tmp_path / "many", "--out", tmp_path / "stopped", *TINY[:6]]
    run_cli("anchors", *common_options).assert_succeeded()
    run_process(sys.executable, "-m", "yolobatch.jobs.pack", *common_options).assert_succeeded()
    in_image = ["--cluster", write_profile(tmp_path, **HOST_PACKAGE_SETTINGS), "--image", tmp_path / "built.sif"]
    run_cli("train", *common_options, "--batch-size", 1, "--cores", 1, *in_image).assert_succeeded()
    wait_until((tmp_path / "stopped/runs/exp/train_batch.jpg").exists)
    running = list(psutil.process_iter(["cmdline", "name"], ad_value=""))
    training = max((p for p in running if "yolobatch.jobs.train" in p.info["cmdline"]), key=psutil.Process.create_time)
    cpu_seconds = training.cpu_times().user
    wait_until(lambda: training.cpu_times().user > cpu_seconds + 2)
    assert any(p.info["name"].startswith("squashfuse") for p in running)
    run_cli("cancel", "--out", tmp_path / "stopped").assert_succeeded()
    wait_until(lambda: not list_queued_jobs())
    logs = run_cli("logs", "--out", tmp_path / "stopped").assert_succeeded()
    assert "stopped and was saved in epoch 1" in logs and re.search(r"\d\d:\d\d:\d\d .*ranks: 1 x CPU", logs)


@run_in_cluster()
def test_gpu_job_without_cuda_fails_and_cancels_downstream_jobs(tmp_path):
    run_make("submit-train", "GPUS=8", f"OUT={tmp_path}", "ARGS=--wait").assert_refused(
        "using the demo dataset", "finds no CUDA"
    )
    jobs = wait_for_ended_jobs()
    states = {step: rows[0]["State"].split()[0] for step, rows in jobs.items()}
    assert (states["pack"], states["train"], jobs["train"][0]["NNodes"]) == ("COMPLETED", "FAILED", "2")
    assert {states[step] for step in ("evaluate", "export", "report")} == {"CANCELLED"}
    assert not re.search("--(time|partition|mem|wckey)", read_batch_script(jobs["train"][0]))
    steps = get_status(tmp_path)["steps"]
    assert [steps[step]["state"] for step in ("pack", "train", "report")] == ["done", "failed", "to do"]
    assert "finds no CUDA" in steps["train"]["cause"]


@run_in_cluster()
def test_submissions_reuse_queued_jobs_and_never_rebuild_their_inputs(tmp_path, shapes):
    common_options = ["--data", shapes, "--out", tmp_path / "out"]
    run_process("scontrol", "update", "partition=dev", "state=down").assert_succeeded()
    output = run_process(
        sys.executable, "-X", "importtime", "-m", "yolobatch", "prepare", *common_options, "--cluster", DEV_PROFILE
    ).assert_succeeded()
    assert "torch" not in output.split()
    too_large = write_profile(tmp_path, gpus_per_node=5)
    run_cli("run", *common_options, *TINY, "--cluster", too_large, "--gpus", 5, "--name", "big").assert_refused(
        "SLURM refused the train job"
    )
    run_cli("anchors", *common_options, *TINY[:6], "--cluster", DEV_PROFILE).assert_succeeded()
    run_cli("prepare", *common_options, "--val-fraction", 0.5).assert_refused("step of run exp is pending as job")
    assert re.search(r"anchors +pending as job \d+", run_cli("status", *common_options[2:]).assert_succeeded())
    run_process("scontrol", "update", "partition=dev", "state=up").assert_succeeded()
    run_cli("anchors", *common_options, *TINY[:6], "--cluster", DEV_PROFILE, "--wait").assert_succeeded()
    completed = {step: sum(row["State"] == "COMPLETED" for row in rows) for step, rows in wait_for_ended_jobs().items()}
    assert {step: count for step, count in completed.items() if count} == {
        "index": 1,
        "convert": 4,
        "split": 1,
        "anchors": 1,
    }


@run_in_cluster("MinJobAge=2 MaxArraySize=3")
def test_only_the_killed_shard_reruns_even_after_its_job_record_is_purged(tmp_path, shapes):
    (tmp_path / "doom").touch()
    kill = f'if [ "$SLURM_ARRAY_TASK_ID" = 1 ] && rm {tmp_path}/doom; then kill -KILL $$; fi'
    profile, out = write_profile(tmp_path, steps={"convert": {"setup": kill}}), tmp_path / "out"
    prepare = ["prepare", "--data", shapes, "--out", out, "--shards", 7, "--cluster", profile, "--wait"]
    first = run_cli(*prepare)
    first.assert_refused("array of 3", "The convert step")
    convert = get_status(out)["steps"]["convert"]
    assert (convert["state"], convert["shards"]) == ("failed", {"done": 5, "total": 7})

    failed = re.search(r"convert +job (\d+)", first.text)[1]
    wait_until(lambda: failed not in list_queued_jobs("--states=all"))
    split = f"{sys.executable} -m yolobatch.jobs.split --out {out}"
    orphan = run_process("sbatch", "--wait", f"--dependency=afterok:{failed}", "-o", tmp_path / "log", "--wrap", split)
    assert orphan.status != 0 and "split needs convert" in (tmp_path / "log").read_text()

    marker_mtimes = {file: file.stat().st_mtime_ns for file in out.glob(".yolobatch/convert/*.json")}
    assert "array of 2" in run_cli(*prepare).assert_succeeded()
    assert len(marker_mtimes) == 5 and all(
        file.stat().st_mtime_ns == mtime_ns for file, mtime_ns in marker_mtimes.items()
    )
    assert sum(read_json(out / "dataset/audit.json")["images"].values()) == 24


def test_devcluster_propagates_exit_status_and_cleans_up():
    script = 'sbatch -o /dev/null --wait --wrap true; echo "$SLURM_CONF"; readlink /proc/self/ns/pid; ss -Hltn; exit 7'
    result = start_cluster("bash", "-c", script)
    assert result.status == 7
    _, conf, namespace, *sockets = result.text.splitlines()
    assert not Path(conf).parent.exists()
    assert len(sockets) == 5 and all(line.split()[3].startswith("127.0.0.1:") for line in sockets)
    assert namespace not in subprocess.getoutput("readlink /proc/[0-9]*/ns/pid")
