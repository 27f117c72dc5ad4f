"""Train, evaluate and export a YOLOv5 detector from labelled images."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from yolobatch.api import evaluate, export, predict, prepare, run, train
    from yolobatch.errors import Interrupted, Unreachable, UserError
    from yolobatch.models.anchors.ratio import fit_anchors
    from yolobatch.prediction.model import load
    from yolobatch.runtime.console import Progress
    from yolobatch.structures.detections import Detections

__version__ = "0.3.0"

# Imported on first use, so that the command line starts without NumPy and torch.
_PUBLIC = {
    **dict.fromkeys(("prepare", "train", "run", "evaluate", "export", "predict"), "yolobatch.api"),
    **dict.fromkeys(("UserError", "Unreachable", "Interrupted"), "yolobatch.errors"),
    "Detections": "yolobatch.structures.detections",
    "Progress": "yolobatch.runtime.console",
    "fit_anchors": "yolobatch.models.anchors.ratio",
    "load": "yolobatch.prediction.model",
}
__all__ = [
    "Detections",
    "Interrupted",
    "Progress",
    "Unreachable",
    "UserError",
    "evaluate",
    "export",
    "fit_anchors",
    "load",
    "predict",
    "prepare",
    "run",
    "train",
]


def __getattr__(name: str) -> Any:
    if name in _PUBLIC:
        return getattr(importlib.import_module(_PUBLIC[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *_PUBLIC]
