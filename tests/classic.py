"""The classic YOLOv5 package, as an oracle and a peer. `make test` installs it beside the virtual environment's."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import MagicMock

import cloudpickle

from tests.harness import ROOT, require_dependency

UPSTREAM_DIRECTORY = Path(sys.prefix) / "classic"


def call_with_upstream(function, *arguments):
    """Call a function in a process that can import `yolov5`, which changes too much to share ours."""
    require_dependency(UPSTREAM_DIRECTORY.exists(), "needs the classic YOLOv5 package: run the tests with `make test`")
    return call_in_subprocess(function, *arguments)


def call_in_subprocess(function, *arguments, timeout=None):
    """Call a function in a new process that has no network."""
    cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "exchange")
        file.write_bytes(cloudpickle.dumps((function, arguments)))
        environment = {
            "PYTHONPATH": f"{UPSTREAM_DIRECTORY}:{ROOT}:{os.environ.get('PYTHONPATH', '')}",
            "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1",
            "YOLOV5_CONFIG_DIR": scratch,
            "YOLO_CONFIG_DIR": scratch,
            "YOLO_OFFLINE": "1",
            "YOLO_AUTOINSTALL": "false",
            "YOLOv5_AUTOINSTALL": "false",
        }
        command = [sys.executable, "-W", "ignore", "-m", "tests.classic", file]
        done = subprocess.run(
            command, env=os.environ | environment, cwd=scratch, capture_output=True, text=True, timeout=timeout
        )
        assert done.returncode == 0, done.stderr
        return pickle.loads(file.read_bytes())


def _block_network(event, arguments):
    if event == "socket.connect" and arguments[0].family == socket.AF_UNIX:  # how loader processes hand over batches
        return
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        raise OSError("the classic package gets no network")


if __name__ == "__main__":
    sys.addaudithook(_block_network)
    sys.modules.update({name: MagicMock() for name in ("git", "yolov5.utils.roboflow", "huggingface_hub")})
    exchange = Path(sys.argv[1])
    call, given = pickle.loads(exchange.read_bytes())
    exchange.write_bytes(pickle.dumps(call(*given)))
