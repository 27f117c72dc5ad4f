import csv
import os
import shlex
import signal

import pytest
import yaml

from tests.cluster.site import list_queued_jobs, run_cli, run_in_cluster, run_make, wait_for_ended_jobs, write_profile
from tests.harness import get_shared_path, hash_files, yolobatch
from tests.servers import wait_until
from yolobatch.config.hyperparameters import Hyperparameters
from yolobatch.config.options import Config
from yolobatch.sweeps.hyperparameter_search.space import BOUNDS, build_search_space
from yolobatch.training.trainer import Trainer

COMMON_OPTIONS = "--img-size 64 --epochs 3 --batch-size 8 --shards 2 --val-fraction 0.25 --precision fp32".split()


def build_options():
    return ["--weights", str(get_shared_path("weights/yolov5n.pt")), *COMMON_OPTIONS]


def read_trials(run):
    return list(csv.DictReader((run / "evolve.csv").read_text().splitlines()))


@pytest.mark.slow
@run_in_cluster()
def test_a_search_on_slurm_survives_a_kill_and_a_cancel_and_equals_a_local_one(tmp_path, shapes):
    search = [*build_options(), "--generations", "3", "--population", "4"]
    site = write_profile(tmp_path, cpus=1, max_queued_jobs=12)
    submit = ["submit-evolve", f"CLUSTER={site}", f"DATA={shapes}", f"OUT={tmp_path}"]
    run_make(*submit, f"ARGS={shlex.join(search)}").assert_succeeded()
    run = tmp_path / "runs/exp"
    wait_until(lambda: list(run.glob("trials/00[4-7]/results.csv")))
    assert "Already submitted" in run_make(*submit, f"ARGS={shlex.join(search)}").assert_succeeded()
    run_cli("cancel", "--out", tmp_path).assert_succeeded()
    wait_until(lambda: not list_queued_jobs())
    assert len(read_trials(run)) < 12
    finished = hash_files(run / "trials/000")
    run_make(*submit, f"ARGS={shlex.join(search)} --wait").assert_succeeded()
    assert hash_files(run / "trials/000") == finished

    first = wait_for_ended_jobs()["trial"][:4]
    assert max(row["Start"] for row in first) < min(row["End"] for row in first)
    run_cli("evolve", "--data", shapes, "--out", tmp_path, *search, "--name", "local", "--cores", 1).assert_succeeded()
    assert len(read_trials(run)) == 12 and read_trials(run) == read_trials(tmp_path / "runs/local")
    assert len({row["fitness"] for row in read_trials(run)}) > 6

    kill = 'if [ "$SLURM_ARRAY_TASK_ID" = 1 ]; then kill -KILL $$; fi'
    site = write_profile(tmp_path, cpus=1, max_queued_jobs=4, steps={"trial": {"setup": kill}})
    run_make(*submit, f"ARGS={shlex.join(search)} --generations 4 --wait").assert_succeeded()
    assert [row["state"] == "failed" for row in read_trials(run)[12:]] == [False, True, False, True]  # two to a job


@pytest.mark.slow
def test_a_local_search_records_failures_resumes_and_extends(tmp_path, shapes, monkeypatch):
    # Which trials lag depends on rounding, and so on the number of threads.
    place, run = ["--data", shapes, "--out", tmp_path, *build_options(), "--cores", 1], tmp_path / "runs/exp"
    search = [*place, "--population", 3, "--frozen", "lrf", "--bounds", "{degrees: [0, 10], lr0: [0.024, 0.036]}"]
    original_step, started = Trainer.forward_backward_step, []

    def eventful(self, pictures, targets):
        if self.optimizer_step_count == 0:
            started.append(self)
        if (len(started), self.optimizer_step_count) == (3, 2):
            os.kill(os.getpid(), signal.SIGTERM)
        return original_step(self, pictures * (float("nan") if len(started) == 2 else 1), targets)

    monkeypatch.setattr(Trainer, "forward_backward_step", eventful)
    assert yolobatch("evolve", *search, "--generations", 1).status == 75
    printed = yolobatch("train", *search, "--evolve", 8).assert_succeeded()
    rows = read_trials(run)
    assert "Trial 0, of" not in printed and "resuming at step" in printed
    assert [row["state"] for row in rows[:3]] == ["finished", "failed", "finished"] and len(rows) == 9
    assert {(row["state"], row["epochs"]) for row in rows[3:]} == {("stopped", "1"), ("finished", "3")}
    assert "lrf" not in rows[0] and "shear" not in rows[0]
    assert all(0.024 <= float(row["lr0"]) <= 0.036 for row in rows) and 0 < float(rows[5]["degrees"]) <= 10
    assert (
        "<svg" in (run / "evolve.html").read_text() and "Up to date" in yolobatch("train", *search, "--evolve", 9).text
    )

    def fitness(name, *more):
        yolobatch("train", *place, "--name", name, *more).assert_succeeded()
        epochs = csv.DictReader((tmp_path / f"runs/{name}/results.csv").read_text().splitlines())
        return pytest.approx(max(0.1 * float(row["map50"]) + 0.9 * float(row["map50_95"]) for row in epochs), abs=1e-5)

    best = max((row for row in rows if row["state"] == "finished"), key=lambda row: float(row["fitness"]))
    assert yaml.safe_load((run / "hyp_evolve.yaml").read_text())["lr0"] == float(best["lr0"])
    assert float(rows[0]["fitness"]) == fitness("plain")
    assert float(best["fitness"]) == fitness("tuned", "--hyp", run / "hyp_evolve.yaml")
    yolobatch("evolve", *search, "--epochs", 4).assert_refused("another search", "--epochs was 3")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["--frozen", "mosiac"], "Did you mean mosaic?"),
        (["--bounds", "{lr0: [0.1, 0.01]}"], "[low, high]"),
        (["--bounds", "{mosaic: [0, 2]}"], "mosaic cannot be 2"),
        (["--bounds", "{lr0: 0.1}"], "--bounds cannot be"),
    ],
)
def test_a_mistake_in_the_space_is_named(shapes, tmp_path, given, message):
    yolobatch("evolve", "--data", shapes, "--out", tmp_path, *given).assert_refused(message)


def test_every_point_is_a_valid_set_of_hyperparameters_within_bounds():
    searched = build_search_space(Hyperparameters(), Config(out="-", optimizer="adam"), has_anchors=True)
    for coordinate in (-30, -1, 0, 0.3, 30):
        values = Hyperparameters(**{gene.name: gene.compute_value(coordinate) for gene in searched}).model_dump()
        assert all(low <= values[name] <= high for name, (low, high) in BOUNDS.items()) and values["lr0"] < 0.01
