"""Running the product as a user does, and finding what tests need from outside."""

import contextlib
import hashlib
import http.server
import io
import json
import os
import sys
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

from yolobatch.cli import main

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "yolobatch"]
TINY = ["--weights", "", "--cfg", "yolov5n", "--img-size", "64", "--epochs", "2", "--batch-size", "8", "--shards", "2"]


def require_dependency(present, reason):
    """Skip without something from outside; CI must have everything."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def get_shared_path(path):
    file = ROOT.parent / "shared" / path
    require_dependency(file.exists(), f"needs the public test data: put {path} in ../shared (see docs/development.md)")
    return file


@dataclass
class CommandResult:
    status: int
    text: str

    def assert_succeeded(self):
        assert self.status == 0, self.text
        return self.text

    def assert_refused(self, *words):
        assert self.status != 0, self.text
        assert "Traceback" not in self.text
        for word in words:
            assert str(word) in self.text


def yolobatch(*arguments):
    """The command line, in this process. An unexpected exception fails the test with its traceback."""
    printed, status = io.StringIO(), 0
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = 1 if isinstance(stop.code, str) else stop.code
            print(stop.code)
    return CommandResult(status, printed.getvalue())


def read_json(file):
    return json.loads(Path(file).read_bytes())


def run_pycocotools(run, detections=None, max_det=None):
    """At `max_det`, or else at the cap that the run's metrics.json states."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO(run / "ground_truth.json")
    evaluation = COCOeval(truth, truth.loadRes(detections or str(run / "detections.json")), "bbox")
    if not max_det and (run / "metrics.json").exists():
        max_det = read_json(run / "metrics.json").get("max_det")
    evaluation.params.maxDets[-1] = max_det or 100
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    precision = evaluation.eval["precision"][:, :, :, 0, -1]  # summarize() looks for this one at a cap of 100 only
    evaluation.stats[0] = precision[precision > -1].mean()
    return evaluation


def compute_pycocotools_map(run, detections=None, max_det=None):
    """mAP50 and mAP50-95."""
    return tuple(run_pycocotools(run, detections, max_det).stats[1::-1])


def hash_files(folder):
    """A digest of every file below a folder."""
    files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


@contextlib.contextmanager
def serve_directory(folder):
    """An HTTP server on loopback. Yields its URL and the list of paths that it is asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()
