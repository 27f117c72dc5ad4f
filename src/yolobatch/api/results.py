"""The result types of the Python API. Locations are returned as `str`: a path, or a URL if `out` is a URL."""

from dataclasses import dataclass, field
from typing import Any

from yolobatch.evaluation.export_summary import ExportedFile
from yolobatch.structures.detections import Detections


@dataclass(frozen=True)
class PreparedDataset:
    folder: str  # the directory of a standard YOLO dataset
    version: str  # such as v1
    classes: list[str]
    images: dict[str, int]  # image count by split
    audit: dict[str, Any] = field(repr=False)  # the contents of audit.json


@dataclass(frozen=True)
class Training:
    folder: str  # OUT/runs/NAME
    weights: str  # the path of the best weights
    epochs: int  # the number of completed epochs
    map50: float  # of the best weights, on the val split
    map50_95: float


@dataclass(frozen=True)
class ClassScores:
    """The metrics of one class. They are None if the class has no ground-truth boxes."""

    boxes: int
    map50: float | None
    map50_95: float | None
    precision: float | None
    recall: float | None


@dataclass(frozen=True)
class Evaluation:
    split: str
    images: int
    map50: float
    map50_95: float
    map50_95_interval: tuple[float, float] | None
    precision: float  # precision and recall are at the threshold `confidence`
    recall: float
    confidence: float
    per_class: dict[str, ClassScores]
    metrics: dict[str, Any] = field(repr=False)  # the contents of metrics.json


@dataclass(frozen=True)
class Exports:
    folder: str
    files: list[ExportedFile]  # as in export.json; empty if exported by a release that predates that file


@dataclass(frozen=True)
class FinishedRun:
    training: Training
    evaluation: Evaluation
    exports: Exports
    report: str


@dataclass(frozen=True)
class PredictedImage:
    name: str  # the path relative to the source
    frame: int | None  # the frame index, for a video
    width: int
    height: int
    detections: Detections


@dataclass(frozen=True)
class Predictions:
    folder: str
    images: list[PredictedImage] = field(repr=False)
    skipped: dict[str, str]  # the reason for skipping each unreadable file, by file name


@dataclass(frozen=True)
class Pending:
    """Unfinished work: submitted without `wait`, or only planned with `dry_run`."""

    jobs: dict[str, list[str]]  # SLURM job ids by step
    log_folder: str | None
