"""The state of a cross-validation in OUT: its plan and each fold's results. This module does not need torch."""

from collections.abc import Iterable
from typing import Any

from yolobatch.data.store.manifest import ImageRecord, Manifest
from yolobatch.evaluation.results import read_results
from yolobatch.pipeline.graph import FOLDS, STEPS
from yolobatch.pipeline.run_metadata import RunMetadata
from yolobatch.pipeline.sweep_state import get_child_workspace, get_result_file, get_results_directory, read_plan
from yolobatch.storage import Location
from yolobatch.structures.tables import DetectionTable
from yolobatch.sweeps.cross_validation.folds import NO_FOLD
from yolobatch.workspace.layout import Workspace, read_json, write_json

CROSSVAL = STEPS[FOLDS]


class CrossvalPlan(RunMetadata, kw_only=True):
    assigned: list[int]  # the fold of each image record in the dataset

    @property
    def folds(self) -> range:
        return range(self.settings["folds"])

    @property
    def image_indices(self) -> list[int]:
        """The indices of the image records that belong to a fold. An image's id is its index in this list plus 1."""
        return [index for index, fold in enumerate(self.assigned) if fold != NO_FOLD]

    def select_image_records(self, manifest: Manifest) -> list[ImageRecord]:
        return [manifest.image_records[index] for index in self.image_indices]

    def list_image_ids(self, fold: int) -> list[int]:
        return [image_id for image_id, index in enumerate(self.image_indices, 1) if self.assigned[index] == fold]


def read_crossval_plan(workspace: Workspace) -> CrossvalPlan | None:
    return read_plan(CROSSVAL, workspace, CrossvalPlan)


def get_fold_workspace(workspace: Workspace, fold: int) -> Workspace:
    return get_child_workspace(CROSSVAL, workspace, str(fold))


def write_fold_result(
    workspace: Workspace, fold: int, metrics: dict[str, Any], chunks: Iterable[DetectionTable]
) -> None:
    with _get_detections_file(workspace, fold).open_writer() as file:
        for chunk in chunks:
            file.write(chunk.to_bytes())
    write_json(get_result_file(CROSSVAL, workspace, fold), metrics)


def read_fold_metrics(workspace: Workspace, fold: int) -> dict[str, Any] | None:
    """Return the metrics of `fold`, or None if it has not finished."""
    return read_json(file) if (file := get_result_file(CROSSVAL, workspace, fold)).exists() else None


def read_detections(workspace: Workspace, fold: int) -> DetectionTable:
    return DetectionTable.from_bytes(_get_detections_file(workspace, fold).read())


def read_fold_progress(workspace: Workspace) -> list[dict[str, Any]]:
    """Return each fold's progress for `status`. During a replacement, report the new cross-validation."""
    if read_crossval_plan(replacement := workspace.get_replacement(CROSSVAL.name)):
        workspace = replacement
    if not (plan := read_crossval_plan(workspace)):
        return []
    rows = []
    for fold in plan.folds:
        metrics = read_fold_metrics(workspace, fold) or {}
        epoch = len(read_results(get_fold_workspace(workspace, fold).run / "results.csv"))
        row = {"fold": fold, "done": bool(metrics), "epoch": epoch, "epochs": plan.settings["epochs"]}
        rows.append(row | {name: metrics.get(name) for name in ("map50", "map50_95")})
    return rows


def _get_detections_file(workspace: Workspace, fold: int) -> Location:
    return get_results_directory(CROSSVAL, workspace) / f"{fold}.detections"
