"""`yolobatch runs`: a table with one row per run in OUT."""

import json
from typing import Any

from yolobatch.cli.resolve import build_workspace, resolve_config
from yolobatch.data.store.catalog import Dataset
from yolobatch.errors import UserError
from yolobatch.evaluation.results import find_best_row, read_results
from yolobatch.pipeline.completion import read_last_marker
from yolobatch.pipeline.executors.slurm.history import read_submission_record
from yolobatch.pipeline.graph import MODEL
from yolobatch.pipeline.lease import find_active_runs
from yolobatch.pipeline.run_metadata import has_training_state, read_run_metadata
from yolobatch.pipeline.sweep_state import read_sweep_plans
from yolobatch.runtime.console import log
from yolobatch.workspace.layout import Workspace, read_json

# The first of these steps that has started determines a run's state.
_FINISHED_STATES = {MODEL: "finished", "crossval": "cross-validated", "evolve": "searched"}


def show_runs(user_options: dict[str, Any], as_json: bool) -> None:
    require_state(workspace := build_workspace(resolve_config(user_options)))
    rows = build_run_rows(workspace)
    log.info(
        json.dumps(rows, indent=2) if as_json else format_run_table(rows) if rows else f"{workspace.out} has no runs."
    )


def require_state(workspace: Workspace) -> None:
    if not (workspace.state.exists() or list_runs(workspace)):
        raise UserError(f"yolobatch has written nothing to {workspace.out}. Check --out.")


def list_runs(workspace: Workspace) -> list[Workspace]:
    """Return the runs that have a directory, or submitted jobs that have not created it yet."""
    submitted = {
        name.removesuffix(".json") for name in workspace.submission_record.parent.list_names() if name.endswith(".json")
    }
    candidates = [
        Workspace(workspace.out.url, name) for name in sorted({*(workspace.out / "runs").list_names(), *submitted})
    ]
    return [
        run
        for run in candidates
        if run.run_state.exists() or ((submission_record := read_submission_record(run)) and submission_record.jobs)
    ]


def build_run_rows(workspace: Workspace) -> list[dict[str, Any]]:
    active = find_active_runs(workspace)
    return [_build_row(run, active.get(run.name)) for run in list_runs(workspace)]


def format_run_table(rows: list[dict[str, Any]]) -> str:
    lines = [["Run", "State", "Dataset", "Epochs", "Best mAP50", "mAP50-95"]]
    for row in rows:
        metrics = ["" if row[name] is None else f"{row[name]:.3f}" for name in ("map50", "map50_95")]
        epochs = f"{row['epoch']}/{row['epochs']}" if row["epochs"] else ""
        lines.append([row["name"], row["state"], row["dataset"] or "", epochs, *metrics])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _build_row(run: Workspace, activity: str | None) -> dict[str, Any]:
    metadata, results = read_run_metadata(run), read_results(run.run / "results.csv")
    metadata_by_step: dict[str, Any] = {MODEL: metadata, **read_sweep_plans(run)}
    step = next((name for name in _FINISHED_STATES if metadata_by_step.get(name)), MODEL)
    dataset, best = (
        Dataset(run, metadata_by_step[step].dataset) if metadata_by_step[step] else None,
        _read_best_metrics(run, step, results),
    )
    return {
        "name": run.name,
        "state": activity or _get_run_state(run, step),
        "dataset": dataset.label if dataset and dataset.exists() else None,
        "epoch": len(results),
        "epochs": metadata.settings["epochs"] if metadata else None,
        **{name: float(best[name]) if best else None for name in ("map50", "map50_95")},
    }


def _read_best_metrics(run: Workspace, step: str, results: list[dict[str, str]]) -> dict[str, Any]:
    """Return the metrics of the best epoch or trial, of the pooled folds, or of an evaluated weights file."""
    if step == "crossval":
        return read_json(file) if (file := run.run / "crossval.json").exists() else {}
    if step == MODEL and not run.run_metadata.exists() and (file := run.run / "metrics.json").exists():
        return read_json(file)
    return dict(find_best_row(results or read_results(run.run / "evolve.csv")))


def _get_run_state(run: Workspace, step: str) -> str:
    if read_last_marker(step, run):
        return _FINISHED_STATES[step]
    if step != MODEL or has_training_state(run):
        return "stopped"
    return (
        "failed" if (submission_record := read_submission_record(run)) and submission_record.failures else "not trained"
    )
