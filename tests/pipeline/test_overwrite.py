"""The conditions under which a trained model is replaced or preserved."""

import shlex
import shutil

import pytest
import yaml

from tests.harness import TINY, hash_files, read_json, yolobatch
from tests.pipeline.killing import KILLED, run_killed
from tests.pipeline.test_staleness import edit_one_box
from yolobatch.storage import Location

pytestmark = pytest.mark.slow


@pytest.fixture
def run(finished):
    return finished[1] / "runs/exp"


@pytest.fixture
def train(finished):
    return ["train", "--data", finished[0], "--out", finished[1], *TINY]


def hash_run_outputs(run):
    """Return the digests of the run's files, except those that a failed command adds."""
    return {
        path: digest
        for path, digest in hash_files(run).items()
        if not path.startswith((".yolobatch", "logs", "replace"))
    }


def test_a_late_validation_error_leaves_the_run_intact(train, run):
    before = hash_run_outputs(run)
    yolobatch(*train, "--overwrite", "--anchor-count", 7).assert_refused("7 anchors")
    yolobatch(*train, "--overwrite", "--freeze", 99).assert_refused("--freeze")
    assert hash_run_outputs(run) == before and "nothing to do" in yolobatch("run", *train[1:]).assert_succeeded()


def test_the_old_run_remains_usable_until_the_new_one_has_finished(train, run, finished):
    before, new_arguments = hash_run_outputs(run), [*train, "--seed", 1, "--anchors", "default"]
    assert "stays until" not in yolobatch(*new_arguments, "--name", "straight").assert_succeeded()
    assert run_killed([*new_arguments, "--overwrite"], "checkpoint-1", 2).status == KILLED
    assert (
        hash_run_outputs(run) == before
        and "nothing to do" in yolobatch("export", "--out", finished[1]).assert_succeeded()
    )

    assert "resuming at step 3" in yolobatch("train", "--resume", run).assert_succeeded()
    after, uninterrupted = hash_run_outputs(run), hash_run_outputs(run.parent / "straight")
    assert after.keys() == uninterrupted.keys() and not (run / "replacement").exists()
    assert all(after[path] == uninterrupted[path] for path in after if path.startswith(("weights", "model", "anchors")))
    assert "nothing to do" in yolobatch("train", "--config", run / "config.yaml").assert_succeeded()
    assert not (finished[1] / "kept").exists()


def test_a_run_starts_from_its_own_weights_once_wherever_it_is_killed(train, run, finished, tmp_path):
    shutil.copy(best := run / "weights/best.safetensors", tmp_path / "start")
    yolobatch(*train, "--epochs", 1, "--weights", tmp_path / "start", "--name", "straight").assert_succeeded()
    expected = hash_files(run.parent / "straight/weights")
    arguments = [*train, "--epochs", 1, "--weights", best, "--overwrite"]
    changes = 0
    while (result := run_killed(arguments, "exp/.yolobatch/report", changes)).status == KILLED:
        assert (
            best.read_bytes() == (tmp_path / "start").read_bytes() or hash_files(best.parent).items() & expected.items()
        )
        changes += 4
        if not (run / ".yolobatch/record.json").exists():
            yolobatch("export", "--out", finished[1]).assert_refused("repeat the --overwrite command")
    assert changes > 12 and "Epoch" not in result.assert_succeeded() and hash_files(best.parent) == expected
    assert "nothing to do" in yolobatch(*arguments).assert_succeeded()

    edit_one_box(finished[0])  # with new data, the same command starts from the current weights
    assert "Epoch 1/1" in yolobatch(*arguments).assert_succeeded()
    start = read_json(run / ".yolobatch/record.json")["settings"]["staged"]["weights"]
    assert hash_files(finished[1] / ".yolobatch/inputs")[start] == expected["best.safetensors"]


def test_refitting_anchors_keeps_the_model_and_an_edited_model_file_is_trained(train, run):
    before, options = hash_run_outputs(run), [*train[1:], "--anchors", "default", "--overwrite"]
    anchors = [*train[1 : train.index("--epochs")], *options[-3:]]
    assert str(run / "replacement/anchors.json") in yolobatch("anchors", *anchors).assert_succeeded()
    assert hash_run_outputs(run) == before
    spec = yaml.safe_load((file := run / "replacement/model.yaml").read_text())
    spec["anchors"][0][0] = 11.5
    file.write_text(edited := yaml.safe_dump(spec))
    yolobatch("train", *options, "--epochs", 1).assert_succeeded()
    assert (run / "model.yaml").read_text() == edited and b"11.5" in (run / "weights/best.safetensors").read_bytes()


@pytest.mark.parametrize(("command", "result"), [("evaluate", "metrics.json"), ("export", "export/model.onnx")])
def test_evaluate_and_export_use_the_runs_dataset_and_never_retrain(finished, run, tmp_path, command, result):
    source, out = finished
    before = hash_run_outputs(run)
    (run / result).unlink()
    edit_one_box(source)
    assert run_killed(["prepare", "--data", source, "--out", out], "dataset/", 0).status == KILLED
    yolobatch("prepare", "--data", source, "--out", out).assert_succeeded()
    dataset = hash_files(out / "dataset")
    (tmp_path / "all.yaml").write_text(f"overwrite: true\ndata: {source}\nepochs: 1\nimg_size: 96")
    yolobatch(command, "--out", out, "--overwrite").assert_refused("--overwrite would have no effect")
    assert "Epoch" not in yolobatch(command, "--out", out, "--config", tmp_path / "all.yaml").assert_succeeded()
    unchanged_paths = [path for path in before if path.startswith(("weights", "export", "ground_truth", "detections"))]
    unchanged_paths.remove("export/export.json")  # it contains latencies
    assert (
        all(hash_run_outputs(run)[path] == before[path] for path in unchanged_paths)
        and hash_run_outputs(run).keys() >= before.keys()
    )
    assert hash_files(out / "dataset") == dataset


def test_export_does_not_train_an_unfinished_run_which_resumes_on_its_dataset(train, run, finished):
    source, out = finished
    assert run_killed([*train, "--name", "b"], "runs/b/.yolobatch/checkpoint-1", 2).status == KILLED
    edit_one_box(source)
    yolobatch("prepare", "--data", source, "--out", out).assert_succeeded()
    (stale := yolobatch(*train, "--name", "b")).assert_refused("prepared again", "yolobatch run --resume")
    (result := yolobatch("export", "--out", out, "--name", "b")).assert_refused("no finished model")
    shutil.rmtree(source)
    export_command, resume_command = (shlex.split(result.text.splitlines()[line])[1:] for line in (-1, -3))
    assert (
        "Epoch" not in yolobatch(*export_command).assert_succeeded()
        and (out / "runs/b-export/export/model.onnx").exists()
    )
    assert "resuming at step 3" in yolobatch(*resume_command).assert_succeeded()
    assert hash_files(out / "runs/b/weights") == hash_files(run / "weights")
    assert (
        "report    run here" in yolobatch(*shlex.split(stale.text.splitlines()[-1])[1:], "--dry-run").assert_succeeded()
    )


def test_on_an_object_store(shapes, s3):
    train = ["train", "--data", shapes, "--out", f"{s3}/replaced", *TINY, "--epochs", 1]
    run = Location.from_url(f"{s3}/replaced/runs/exp")
    yolobatch(*train).assert_succeeded()
    before = (run / "weights/best.safetensors").read()
    (run / "weights/best.pt").write("mine"), (run / "results.csv").write("mine")
    yolobatch(*train, "--seed", 1, "--overwrite").assert_refused("results.csv")
    (run / "results.csv").remove()
    assert "Kept" not in yolobatch(*train, "--seed", 1, "--overwrite").assert_succeeded()
    assert (run / "weights/best.safetensors").read() != before and (run / "weights/best.pt").read() == b"mine"
    assert "replacement" not in run.list_names()
    predict = ["predict", "--out", f"{s3}/replaced", "--source", shapes / "JPEGImages"]
    assert "Kept" not in yolobatch(*predict).assert_succeeded() + yolobatch(*predict, "--conf", 0.01).assert_succeeded()
    (run / "predictions" / (run / "predictions").list_names()[0] / "labels/0003.txt").write("mine")
    yolobatch(*predict).assert_refused("labels/0003.txt")


def test_a_run_with_deleted_checkpoints_is_not_retrained(train, run, finished):
    for file in (*run.glob(".yolobatch/checkpoint-*"), run / "weights/last.safetensors"):
        file.unlink()
    before = hash_files(run)
    yolobatch("export", "--out", finished[1]).assert_succeeded()
    yolobatch(*train).assert_refused("would be trained again", "--overwrite")
    assert hash_files(run) == before


def test_a_new_name_keeps_the_run(train, run):
    before = hash_files(run)
    yolobatch(*train, "--epochs", 1).assert_refused("Use a new --name")
    yolobatch(*train, "--epochs", 1, "--name", "new").assert_succeeded()
    assert hash_files(run) == before


def test_a_search_replaces_only_a_search(train, run, finished):
    before, search = hash_run_outputs(run), ["evolve", *train[1:], "--epochs", 1, "--generations", 1, "--population", 2]
    yolobatch(*search).assert_succeeded()
    yolobatch(*search, "--seed", 1).assert_refused("another search", "--overwrite")
    (run / "trials/000/notes.txt").write_text("mine"), (run / "trials/001/hyp.yaml").write_text("lr0: 0.5")
    (run / "hyp_evolve.yaml").write_text("lr0: 0.25")
    yolobatch(*search, "--seed", 1, "--overwrite").assert_refused("hyp_evolve.yaml", "Move them")
    (run / "hyp_evolve.yaml").unlink()
    assert "Kept hyp.yaml" in yolobatch(*search, "--seed", 1, "--overwrite").assert_succeeded()
    assert [file.read_text() for file in finished[1].glob("kept/*/runs/exp/trials/001/*")] == ["lr0: 0.5"]
    assert (run / "trials/000/notes.txt").exists() and before.items() <= hash_run_outputs(run).items()
