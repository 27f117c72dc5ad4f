"""The required parts of Ultralytics, imported without network access, automatic installs or global side effects."""

import os
import tempfile
from pathlib import Path

import PIL.Image
import torch

os.environ["YOLO_OFFLINE"] = "1"  # disables network lookups and analytics
os.environ["YOLO_AUTOINSTALL"] = "false"
os.environ.setdefault("YOLO_VERBOSE", "false")
os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))  # otherwise Ultralytics sets it to 1
if "YOLO_CONFIG_DIR" not in os.environ:
    # Ultralytics rewrites its settings file in place, a race condition for jobs that share a home directory.
    _config_directory = Path(tempfile.gettempdir()) / f"yolobatch-{os.getuid()}"
    _config_directory.mkdir(mode=0o700, exist_ok=True)
    os.environ["YOLO_CONFIG_DIR"] = str(_config_directory)

_open_image = PIL.Image.open

from ultralytics.nn.modules import C3, Bottleneck, Conv  # noqa: E402
from ultralytics.nn.tasks import DetectionModel, parse_model  # noqa: E402
from ultralytics.utils import ASSETS  # noqa: E402
from ultralytics.utils.metrics import bbox_iou  # noqa: E402
from ultralytics.utils.torch_utils import fuse_conv_and_bn, initialize_weights  # noqa: E402

PIL.Image.open = _open_image  # undoes Ultralytics' patch, which runs pip when a file is corrupt

__all__ = [
    "ASSETS",
    "C3",
    "Bottleneck",
    "Conv",
    "DetectionModel",
    "bbox_iou",
    "fuse_conv_and_bn",
    "initialize_weights",
    "parse_model",
]
