"""Site configurations, on a real SLURM cluster. Several cases share one cluster, because startup is slow."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.cluster.site import (
    list_queued_jobs,
    run_cli,
    run_in_cluster,
    run_process,
    wait_for_ended_jobs,
    write_profile,
)
from tests.harness import TINY, yolobatch
from tests.servers import build_s3_environment, create_minio_server, wait_until

pytestmark = pytest.mark.slow

# A job whose step is a shell command that receives the step's arguments.
MOCK_TASK_SCRIPT = """
import sys
from yolobatch.pipeline.executors.slurm import task

def command(given, real=task._build_node_command):
    arguments, environment = real(given)
    return ["sh", "-c", sys.argv[2], "sh", *arguments[4:]], environment

task._build_node_command = command
task.run_step(task.JobSpec("train", [], None, [], [], sys.argv[1], False, True, 1, 5))
"""


def pause_scheduling():
    run_process("scontrol", "update", "partition=dev", "state=down").assert_succeeded()


def query_squeue(fields, *options):
    return (
        run_process("squeue", "--noheader", "--array", f"--format={fields}", *options).assert_succeeded().splitlines()
    )


def cancel_all_jobs():
    run_process("scancel", "--user=root").assert_succeeded()
    wait_until(lambda: not list_queued_jobs())


@run_in_cluster("AccountingStorageEnforce=limits", gpus="a100:2 v100:8")
def test_requests_respect_nodes_submit_limits_and_environment(tmp_path, shapes, monkeypatch):
    pause_scheduling()

    def run_pipeline(name, *options, **overrides):
        profile = write_profile(tmp_path, **{"gpus_per_node": None} | overrides)
        return yolobatch("run", "--data", shapes, "--out", tmp_path / name, *TINY, "--cluster", profile, *options)

    def get_request(step, *options, **overrides):
        return re.search(
            rf"^{step} .*", run_pipeline("plan", "--dry-run", *options, **overrides).assert_succeeded(), re.MULTILINE
        )[0]

    # Each node has 16 CPUs.
    assert "--nodes=2 --cpus-per-task=16 --gpus-per-node=a100:2" in get_request("train", "--gpus", 4, gpu_type="a100")
    assert "--nodes=1 --cpus-per-task=8 --gpus-per-node=4" in get_request("train", "--gpus", 4)
    assert "--cpus-per-task=8 " in get_request("evaluate", gpu_type="a100")
    assert "--cpus-per-task=12 " in get_request("train", "--gpus", 4, cpus=3)
    assert "--cpus-per-task=8 " in get_request("pull", image="team/image") and "--mem" not in get_request(
        "pull", image="a/b"
    )
    assert "--mem=16384M" in get_request("pull", image="team/image", cpus=1)

    with monkeypatch.context() as patch:
        overriding = {"EXPORT": "NONE", "PARTITION": "urgent", "TIMELIMIT": "1", "JOB_NAME": "mine", "GRES": "gpu:1"}
        for name, value in (overriding | {"MEM_PER_NODE": "777"}).items():
            patch.setenv(f"SBATCH_{name}", value)
        patch.setenv("SCANCEL_PARTITION", "urgent")
        patch.setenv("A_SECRET", "sesame")
        run_pipeline("variables", setup=f"echo $A_SECRET > {tmp_path}/seen; exit 1").assert_succeeded()
        assert set(query_squeue("%P %l %m")) == {"dev 30:00 777M"}  # the profile specifies no memory
        assert query_squeue("%b", "--name=yolobatch-index") == ["N/A"]
        assert (
            "Cancelled jobs" in yolobatch("cancel", "--out", tmp_path / "variables").assert_succeeded()
            and not list_queued_jobs()
        )
        run_pipeline("variables", setup=f"echo $A_SECRET > {tmp_path}/seen; exit 1").assert_succeeded()
    run_process("scontrol", "update", "partition=dev", "state=up").assert_succeeded()
    wait_until(lambda: not list_queued_jobs())
    assert (tmp_path / "seen").read_text() == "sesame\n"
    pause_scheduling()

    def modify_accounting(*change):
        run_process("sacctmgr", "--immediate", *change).assert_succeeded()

    modify_accounting("modify", "user", "root", "set", "MaxSubmitJobs=3")  # a QOS's limit overrides it
    modify_accounting("modify", "qos", "normal", "set", "MaxSubmitJobsPerUser=13")
    assert (
        run_pipeline("limited", "--shards", 8).assert_succeeded().count("array of 3") == 2
        and len(query_squeue("%i")) == 13
    )
    run_pipeline("more").assert_refused("limit of 13 queued jobs allows 0", "Nothing was submitted")
    run_pipeline("more", max_queued_jobs=99).assert_refused("QOSMaxSubmitJobPerUserLimit", "`max_queued_jobs`")
    cancel_all_jobs()
    modify_accounting("add", "qos", "small", "MaxSubmitJobsPerUser=11")
    run_process("scontrol", "update", "partition=dev", "qos=small").assert_succeeded()
    assert run_pipeline("limited", "--shards", 8).assert_succeeded().count("array of 2") == 2
    cancel_all_jobs()

    # Simulate a login node whose default cluster is a different one.
    settings = Path(os.environ["SLURM_CONF"]).read_text().replace("ClusterName=dev", "ClusterName=other")
    settings = re.sub("(StateSaveLocation|SlurmctldPidFile)=.*", rf"\1={tmp_path}/\1", settings.replace("=682", "=692"))
    (tmp_path / "slurm.conf").write_text(f"{settings}\nSlurmctldPort=6999\n")
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
        run_process("/usr/sbin/slurmctld", stdout=None).assert_succeeded()  # exits with the temporary cluster
        assert "array of 2" in run_pipeline("elsewhere", "--shards", 8, sbatch={"clusters": "dev"}).assert_succeeded()
        assert re.search("train +pending", yolobatch("status", "--out", tmp_path / "elsewhere").assert_succeeded())
        assert (
            not list_queued_jobs()
            and "Cancelled jobs" in yolobatch("cancel", "--out", tmp_path / "elsewhere").assert_succeeded()
        )
    assert not list_queued_jobs()


@run_in_cluster()
def test_job_receives_its_memory_limit_and_requeues_only_itself(tmp_path):
    (tmp_path / "job.py").write_text(MOCK_TASK_SCRIPT)

    def submit_job(step, *options):
        (tmp_path / "job.sh").write_text(f"#!/bin/sh\nexec {sys.executable} {tmp_path}/job.py {tmp_path} '{step}'")
        log = ["--open-mode=append", f"--output={tmp_path}/%j.log"]
        return run_process("sbatch", "--parsable", *log, *options, tmp_path / "job.sh").assert_succeeded().strip()

    def read_job_log(job):
        return (tmp_path / f"{job}.log").read_text() if (tmp_path / f"{job}.log").exists() else ""

    job = submit_job('echo "$@"', "--gpus-per-node=2", "--mem-per-gpu=300M", "--wait")
    assert "--memory-mb=600" in read_job_log(job)

    wait_for_stop_script = (
        'sleep 0.3; echo started; until [ -e "${1#*=}" -o -e "${2#*=}" ]; do sleep 0.1; done; exit 75'
    )
    array, single = submit_job(wait_for_stop_script, "--array=0-1"), submit_job(wait_for_stop_script, "--no-requeue")
    wait_until(
        lambda: (
            len(query_squeue("%A", "--states=running")) == 3
            and all("started" in read_job_log(job) for job in query_squeue("%A"))
        )
    )
    assert query_squeue("%A", f"--job={array}_1") == [array]
    run_process("scancel", "--batch", "--signal=USR2", f"{array}_1", single).assert_succeeded()
    wait_until(lambda: query_squeue("%T", f"--job={array}_1") == ["PENDING"] and single not in list_queued_jobs())
    assert "Restarts=0" in run_process("scontrol", "show", "job", f"{array}_0").assert_succeeded()
    assert "not requeued" not in read_job_log(array)
    assert "yolobatch: out of time, and not requeued (scontrol failed" in read_job_log(single)


@run_in_cluster()
def test_cancel_keeps_jobs_of_other_runs_and_needs_no_storage(tmp_path, shapes, monkeypatch):
    pause_scheduling()
    profile, dataset_steps = (
        write_profile(tmp_path, log_folder=str(tmp_path / "logs")),
        {"index", "convert", "split", "pack"},
    )

    def submit_command(command, out, name):
        options = TINY[-2:] if command == "prepare" else TINY
        output = yolobatch(command, "--data", shapes, "--out", out, "--name", name, *options, "--cluster", profile)
        return dict(re.findall(r"^(\w+) +job (\d+)", output.assert_succeeded(), re.MULTILINE))

    def cancel_run(out, name):
        return yolobatch("cancel", "--out", out, "--name", name).assert_succeeded()

    out = tmp_path / "out"
    first, second, third = (
        submit_command("train", out, "a"),
        submit_command("train", out, "b"),
        submit_command("prepare", out, "c"),
    )
    assert all(first[step] == second[step] for step in dataset_steps) and third.items() <= first.items()
    assert "another run needs the dataset" in cancel_run(out, "a")
    assert set(list_queued_jobs()) == set(second.values())
    cancel_run(out, "b")
    assert set(list_queued_jobs()) == set(third.values())
    cancel_run(out, "c")
    assert not list_queued_jobs()

    first, second = submit_command("train", out, "a"), submit_command("train", out, "b")
    cancel_run(out, "b")
    assert set(list_queued_jobs()) == set(first.values())
    cancel_run(out, "a")

    with create_minio_server(tmp_path / "s3") as server:
        for name, value in (build_s3_environment(server) | {"AWS_MAX_ATTEMPTS": "1"}).items():
            monkeypatch.setenv(name, value)
        first, second = submit_command("train", "s3://bucket/out", "a"), submit_command("train", "s3://bucket/out", "b")
    assert "queue alone" in run_cli("cancel", "--out", "s3://bucket/out", "--name", "a").assert_succeeded()
    assert set(list_queued_jobs()) == set(second.values())


@run_in_cluster()
def test_doctor_requests_all_gpus_and_retries_a_busy_controller(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/squeue").write_text(
        f"""#!/bin/sh
        case "$*" in *%E*) mkdir {tmp_path}/failed 2>/dev/null &&
            echo "slurm_load_jobs error: Socket timed out on send/recv operation" >&2 && exit 1; esac
        exec {shutil.which("squeue")} "$@"
        """
    )
    (tmp_path / "bin/squeue").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    profile = write_profile(tmp_path, gpus_per_node=1, steps={"train": {"cpus": 2}})
    output = run_cli(
        "doctor", "--out", tmp_path / "o", "--weights", "", "--gpus", 2, "--cluster", profile
    ).assert_succeeded()
    assert "Socket timed out" in output and "ok      A short job" in output
    (probe,) = wait_for_ended_jobs()["probe"]
    assert probe["NNodes"] == "2" and {"cpu=4", "gres/gpu=2"} <= set(probe["AllocTRES"].split(","))
