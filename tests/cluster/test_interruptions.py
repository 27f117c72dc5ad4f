"""Time limits, preemption, node failure and cancellation, on a real SLURM cluster."""

import psutil
import pytest

from tests.cluster.site import get_status, list_queued_jobs, run_cli, run_in_cluster, run_process, write_profile
from tests.harness import TINY, hash_files
from tests.servers import wait_until

pytestmark = pytest.mark.slow

EPOCHS = 16


def read_logged_epochs(run):
    rows = (run / "results.csv").read_text().splitlines()[1:] if (run / "results.csv").exists() else []
    return [int(row.split(",")[0]) for row in rows]


@run_in_cluster()
def test_three_ranks_give_bit_identical_weights_after_slurm_interruptions(tmp_path, shapes):
    train = ["train", "--data", shapes, "--out", tmp_path, *TINY, "--epochs", EPOCHS, "--device", "cpu", "--gpus", 3]
    run_cli(*train, "--name", "straight", "--cores", 1).assert_succeeded()

    def submit_training(name, **overrides):
        run_cli(*train, "--name", name, "--cluster", write_profile(tmp_path, **overrides)).assert_succeeded()
        return tmp_path / f"runs/{name}"

    def suspend_after_next_epoch(run):
        """Suspend training after its next epoch, so that it cannot finish before SLURM acts."""
        epoch_count = len(read_logged_epochs(run))
        wait_until(lambda: len(read_logged_epochs(run)) > epoch_count)
        (process,) = (
            p for p in psutil.process_iter(["cmdline"], ad_value="") if "yolobatch.jobs.train" in p.info["cmdline"]
        )
        process.suspend()
        assert len(read_logged_epochs(run)) < EPOCHS
        return process

    def assert_resumed_identically(run, restarts):
        output = run_cli("logs", "--out", tmp_path, "--name", run.name, "--wait").assert_succeeded()
        assert output.count("resuming at step") == restarts, output
        assert hash_files(run / "weights") == hash_files(tmp_path / "runs/straight/weights")
        assert read_logged_epochs(run) == list(range(1, EPOCHS + 1))
        return output

    run = submit_training("time", steps={"train": {"cpus": 1, "time": "2"}}, warning_seconds=65)
    process = suspend_after_next_epoch(run)
    assert get_status(tmp_path, "--name", "time")["seconds_left"] > 0
    wait_until(lambda: list(run.glob("logs/stop/*")))
    # The requeued job keeps the new limit, so a slow machine does not reach it a second time.
    job_id = run_process("squeue", "--noheader", "--name=yolobatch-train", "--format=%i").text.strip()
    run_process("scontrol", "update", f"jobid={job_id}", "timelimit=30").assert_succeeded()
    process.resume()
    assert "The time limit is near" in assert_resumed_identically(run, restarts=1)

    run = submit_training("preempted", steps={"train": {"cpus": 1}})
    process = suspend_after_next_epoch(run)
    run_process(
        "sbatch", "-p", "urgent", "-N", 2, "--exclusive", "-o", "/dev/null", "--wrap", "true"
    ).assert_succeeded()
    process.wait(120)  # SLURM resumes a suspended job before it terminates it
    process = suspend_after_next_epoch(run)
    node = run_process("squeue", "--noheader", "--name=yolobatch-train", "--format=%N").text.strip()
    run_process("scontrol", "update", f"nodename={node}", "state=down", "reason=drill").assert_succeeded()
    process.wait(120)
    suspend_after_next_epoch(run)
    assert "Cancelled jobs" in run_cli("cancel", "--out", tmp_path, "--name", "preempted").assert_succeeded()
    wait_until(lambda: not list_queued_jobs())
    output = run_cli("logs", "--out", tmp_path, "--name", "preempted").assert_succeeded()
    assert "PREEMPTION" in output and output.count("resuming at step") == 2 and "stopped and was saved" in output
    assert_resumed_identically(submit_training("preempted", steps={"train": {"cpus": 1}}), restarts=1)


@run_in_cluster()
def test_requeues_are_bounded(tmp_path, shapes):
    train = ["train", "--data", shapes, "--out", tmp_path, *TINY, "--epochs", 10_000]
    run_cli(*train, "--cluster", write_profile(tmp_path, max_requeues=0)).assert_succeeded()
    wait_until(lambda: read_logged_epochs(tmp_path / "runs/exp"))
    run_process("scancel", "--batch", "--signal=USR2", "--name=yolobatch-train").assert_succeeded()
    wait_until(lambda: not list_queued_jobs())
    assert "out of time, after 0 requeues" in get_status(tmp_path)["steps"]["train"]["cause"]
