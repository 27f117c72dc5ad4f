"""The Python functions, as a notebook or a script calls them."""

import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest

import yolobatch
from tests import api_keywords
from tests.cluster.site import DEV_PROFILE, run_in_cluster
from tests.harness import ROOT, get_shared_path, read_json
from yolobatch.api.results import Pending

TINY = {"weights": "", "cfg": "yolov5n", "img_size": 64, "epochs": 2, "batch_size": 8}


def test_the_keywords_are_those_of_the_options():
    assert api_keywords.FILE.read_text() == api_keywords.generate_source(), "run: python -m tests.options_page"


def test_mistakes_are_exceptions(tmp_path):
    with pytest.raises(yolobatch.UserError, match=r"train\(\) has no option epoch. Did you mean epochs"):
        yolobatch.train(out=tmp_path, epoch=3)
    with pytest.raises(yolobatch.UserError, match="has no option epochs"):
        yolobatch.export(out=tmp_path, epochs=3)
    with pytest.raises(yolobatch.UserError, match="--epochs cannot be 0"):
        yolobatch.train(out=tmp_path, epochs=0)
    with pytest.raises(yolobatch.UserError, match="There is no run"):
        yolobatch.evaluate(out=tmp_path)


def test_a_dry_run_changes_nothing(shapes, tmp_path, capsys):
    assert yolobatch.run(data=[shapes], out=tmp_path, dry_run=True, **TINY) == Pending({}, None)
    assert "train     run here" in capsys.readouterr().out and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_manuals_examples_run_and_pass_a_type_checker(shapes, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text("\n".join(blocks))
    shutil.copytree(shapes, tmp_path / "labelled")
    (tmp_path / "photos").mkdir()
    shutil.copy(next(shapes.rglob("*.jpg")), tmp_path / "photos/a.jpg")
    shutil.copy(get_shared_path("weights/yolov5n.pt"), tmp_path)
    script = "exec(open('example.py').read()); import sys; assert not {'torch', 'submitit'} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"{read_json(tmp_path / 'out/runs/small/metrics.json')['map50_95']} {tmp_path}/out/runs/small" in done.stdout
    assert "\na.jpg [" in done.stdout and "Refused: The test split has no boxes" in done.stdout

    wrong = "yolobatch.train(epochs='3')\nyolobatch.export(epochs=3)\nyolobatch.evaluate(cluster='a').map50\n"
    (tmp_path / "typed.py").write_text(wrong.join(["import yolobatch\n", "\n".join(blocks)]))
    checked = subprocess.run([sys.executable, "-m", "mypy", tmp_path / "typed.py"], cwd=ROOT, capture_output=True)
    assert re.findall(rb"typed.py:(\d+): error", checked.stdout) == [b"2", b"3", b"4"], checked.stdout


@pytest.mark.slow
def test_results_are_the_files_and_nothing_stays_in_the_process(up_to_date, capsys):
    def state():
        logger = logging.getLogger("yolobatch")
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return dict(os.environ), repr(fsspec.config.conf), handlers, list(logger.handlers)

    (source, out), before, events = up_to_date, state(), []
    threads = set(threading.enumerate())  # those of earlier tests may end at any time
    place = {"out": out, "progress": events.append, "storage_options": {"s3": {"key": "secret"}}}
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(yolobatch.run, data=source, **TINY, **place).result()
    metrics = read_json(out / "runs/exp/metrics.json")
    assert events[0] == yolobatch.Progress("Up to date: nothing to do.")
    assert (result.evaluation.metrics, result.training.epochs) == (metrics, 2)
    assert result.evaluation.per_class.keys() == metrics["per_class"].keys()
    assert [file.path for file in result.exports.files] == ["model.onnx"]

    weights = f"{result.exports.folder}/model.onnx"
    found = yolobatch.predict(weights=weights, source=source, conf=1e-5, max_det=3, pictures=False, **place)
    assert len(found.images) == 24 and (events[-1].message, events[-1].total) == (f"Results:  {found.folder}", None)
    assert [event.done for event in events if event.message == "Predict"] == list(range(25))
    assert any(event.is_warning and "reached the cap" in event.message for event in events)
    assert not set(threading.enumerate()) - threads
    assert state() == before and not capsys.readouterr().out
    one = yolobatch.load(weights)(source / found.images[5].name, conf=1e-5, max_det=3)
    assert found.images[5].detections.boxes == pytest.approx(one.boxes, abs=0.01) and len(one) == 3
    assert found.images[5].detections.names == one.names


@pytest.mark.slow
def test_an_exception_in_the_callback_saves_the_training(shapes, tmp_path):
    def stop(event):
        if event.message.startswith("Epoch") and event.done:
            raise KeyboardInterrupt

    options = TINY | {"data": shapes, "out": tmp_path, "epochs": 10_000, "patience": 0}
    with pytest.raises(KeyboardInterrupt):
        yolobatch.train(**options, progress=stop)
    messages = []
    with pytest.raises(KeyboardInterrupt):
        yolobatch.train(out=tmp_path, resume=True, progress=lambda event: (messages.append(event.message), stop(event)))
    assert any("resuming at step" in message for message in messages)


@pytest.mark.slow
@run_in_cluster()
def test_cluster_submits(shapes, tmp_path):
    pending = yolobatch.prepare(data=shapes, out=tmp_path / "out", cluster=DEV_PROFILE, shards=1)
    assert list(pending.jobs) == ["index", "convert", "split"] and Path(pending.log_folder).is_dir()
    prepared = yolobatch.prepare(data=shapes, out=tmp_path / "other", cluster=DEV_PROFILE, shards=1, wait=True)
    assert sum(prepared.images.values()) == 24
