"""The commands as Python functions. The `yolobatch` package re-exports them."""

from typing import Any, Unpack, overload

from yolobatch.api.keywords import (
    EvaluateKeywords,
    ExportKeywords,
    PathText,
    PredictKeywords,
    PrepareKeywords,
    RunKeywords,
    TrainKeywords,
)
from yolobatch.api.process import call_command
from yolobatch.api.results import Evaluation, Exports, FinishedRun, Pending, Predictions, PreparedDataset, Training


@overload
def prepare(**options: Unpack[PrepareKeywords]) -> PreparedDataset: ...
@overload
def prepare(
    *, cluster: PathText | None = ..., wait: bool = ..., dry_run: bool = ..., **options: Unpack[PrepareKeywords]
) -> PreparedDataset | Pending: ...
def prepare(**options: Any) -> Any:
    """Convert and split the labelled images into OUT/dataset."""
    return call_command("prepare", options)


@overload
def train(**options: Unpack[TrainKeywords]) -> Training: ...
@overload
def train(
    *, cluster: PathText | None = ..., wait: bool = ..., dry_run: bool = ..., **options: Unpack[TrainKeywords]
) -> Training | Pending: ...
def train(**options: Any) -> Any:
    """Train, or resume training."""
    return call_command("train", options)


@overload
def run(**options: Unpack[RunKeywords]) -> FinishedRun: ...
@overload
def run(
    *, cluster: PathText | None = ..., wait: bool = ..., dry_run: bool = ..., **options: Unpack[RunKeywords]
) -> FinishedRun | Pending: ...
def run(**options: Any) -> Any:
    """Prepare, fit anchors, train, evaluate, export and report."""
    return call_command("run", options)


@overload
def evaluate(**options: Unpack[EvaluateKeywords]) -> Evaluation: ...
@overload
def evaluate(
    *, cluster: PathText | None = ..., wait: bool = ..., dry_run: bool = ..., **options: Unpack[EvaluateKeywords]
) -> Evaluation | Pending: ...
def evaluate(**options: Any) -> Any:
    """Evaluate a run or `weights`, on its dataset or on `data`."""
    return call_command("evaluate", options)


@overload
def export(**options: Unpack[ExportKeywords]) -> Exports: ...
@overload
def export(
    *, cluster: PathText | None = ..., wait: bool = ..., dry_run: bool = ..., **options: Unpack[ExportKeywords]
) -> Exports | Pending: ...
def export(**options: Any) -> Any:
    """Export a run's best weights, or `weights`."""
    return call_command("export", options)


@overload
def predict(**options: Unpack[PredictKeywords]) -> Predictions: ...
@overload
def predict(
    *, cluster: PathText | None = ..., wait: bool = ..., dry_run: bool = ..., **options: Unpack[PredictKeywords]
) -> Predictions | Pending: ...
def predict(**options: Any) -> Any:
    """Detect objects in the images and videos of `source`."""
    return call_command("predict", options)
