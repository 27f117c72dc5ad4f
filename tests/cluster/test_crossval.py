"""Folds, and predictions for labelling, on a real SLURM."""

import shlex

import psutil
import pytest

from tests.cluster.site import (
    get_status,
    run_cli,
    run_in_cluster,
    run_make,
    run_process,
    wait_for_ended_jobs,
    write_profile,
)
from tests.cluster.test_interruptions import read_logged_epochs
from tests.harness import get_shared_path, hash_files, read_json
from tests.servers import wait_until

pytestmark = pytest.mark.slow


@run_in_cluster()
def test_three_folds_run_concurrently_survive_preemption_and_match_local_result(tmp_path, shapes):
    options = [
        "--weights",
        str(get_shared_path("weights/yolov5n.pt")),
        "--img-size",
        "64",
        "--epochs",
        "8",
        "--shards",
        "1",
    ]
    make_variables, run = [f"CLUSTER={write_profile(tmp_path, cpus=1)}", f"OUT={tmp_path}"], tmp_path / "runs/exp"
    run_make(
        "submit-crossval", *make_variables, f"DATA={shapes}", "FOLDS=3", f"ARGS={shlex.join(options)}"
    ).assert_succeeded()

    suspended = {}

    def suspend_training_folds():
        """Suspend each training fold, so that none finishes before SLURM acts. Return whether all are suspended."""
        for process in psutil.process_iter(["cmdline"], ad_value=""):
            arguments = process.info["cmdline"]
            if "yolobatch.jobs.crossval" in arguments and "--children" in arguments and "--select" not in arguments:
                fold = arguments[arguments.index("--children") + 1]
                if fold not in suspended and read_logged_epochs(run / f"folds/{fold}"):
                    suspended[fold] = process
                    process.suspend()
        return len(suspended) == 3

    wait_until(suspend_training_folds)
    status = get_status(tmp_path)
    assert status["steps"]["fold"]["state"] == "running" and [fold["done"] for fold in status["folds"]] == [False] * 3
    run_cli("clean", "--out", tmp_path).assert_refused("of run exp")
    run_process(
        "sbatch", "-p", "urgent", "-N", 2, "--exclusive", "-o", "/dev/null", "--wrap", "true"
    ).assert_succeeded()
    output = run_cli("logs", "--out", tmp_path, "--wait").assert_succeeded()
    assert "PREEMPTION" in output and "resuming at step" in output and "Pooled: mAP50" in output, output
    assert [row["State"] for row in wait_for_ended_jobs()["fold"]] == ["COMPLETED"] * 3

    run_cli("crossval", "--out", tmp_path, *options, "--folds", 3, "--name", "local", "--cores", 1).assert_succeeded()
    results = read_json(run / "crossval.json")
    assert results == read_json(tmp_path / "runs/local/crossval.json") and results["map50"] > 0
    assert hash_files(run / "folds/2/weights") == hash_files(tmp_path / "runs/local/folds/2/weights")

    predict = f"ARGS=--weights {run}/folds/0/weights/best.safetensors --pick 3 --label-format cvat --shards 2 --wait"
    assert (
        "array of 2"
        in run_make("submit-predict", *make_variables, f"SOURCE={shapes}/JPEGImages", predict).assert_succeeded()
    )
    assert len(list(run.glob("predictions/*/picked/*.jpg"))) == 3
