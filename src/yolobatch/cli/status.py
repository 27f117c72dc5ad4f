"""The commands that inspect or cancel a run: `status`, `logs` and `cancel`."""

import json
import shutil
import statistics
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from yolobatch.cli.resolve import build_pipeline, build_workspace, resolve_config
from yolobatch.cli.runs import build_run_rows, format_run_table, list_runs, require_state
from yolobatch.config.options import Config, get_option_default
from yolobatch.errors import Unreachable, UserError
from yolobatch.evaluation.results import read_results
from yolobatch.pipeline import lease
from yolobatch.pipeline.completion import read_last_marker
from yolobatch.pipeline.executors.slurm import queue
from yolobatch.pipeline.executors.slurm.cancel import cancel_run
from yolobatch.pipeline.executors.slurm.history import SubmissionRecord, print_logs, read_submission_record
from yolobatch.pipeline.executors.slurm.profile import read_profile
from yolobatch.pipeline.graph import DATASET, MODEL, STEPS, list_steps_up_to
from yolobatch.pipeline.pipeline import Pipeline
from yolobatch.pipeline.replace import resolve_completion_index
from yolobatch.pipeline.run_metadata import read_run_metadata
from yolobatch.runtime.console import log
from yolobatch.sweeps.cross_validation.state import read_fold_progress
from yolobatch.workspace.layout import Workspace


def show_status(user_options: dict[str, Any], as_json: bool) -> None:
    workspace = _select_run(user_options)
    status = {
        "name": workspace.name,
        "steps": _build_step_rows(workspace, read_submission_record(workspace)),
        **_read_training_progress(workspace),
    }
    if folds := read_fold_progress(workspace):
        status["folds"] = folds
    if as_json:
        log.info(json.dumps(status, indent=2))
        return
    if "name" not in user_options and len(rows := build_run_rows(workspace)) > 1:
        log.info(f"{format_run_table(rows)}\n\nSteps of {workspace.name}; --name chooses another run:")
    for step in status["steps"]:
        shards = ", {done} of {total} shards done".format(**step["shards"]) if step["shards"] else ""
        job, reason_text = (
            f" as job {step['job']}" if step["job"] else "",
            f": {step['cause']}" if step["cause"] else "",
        )
        log.info(f"{step['step']:<9} {step['state']}{job}{shards}{reason_text}")
    for fold in folds:
        progress = f"epoch {fold['epoch']} of {fold['epochs']}"
        if fold["done"]:
            progress = f"done, mAP50 {fold['map50']:.3f}, mAP50-95 {fold['map50_95']:.3f}"
        log.info(f"Fold {fold['fold']}: {progress}")
    if status["epoch"]:
        metrics_text = (
            f": mAP50 {status['map50']:.3f}, mAP50-95 {status['map50_95']:.3f}" if status["map50"] is not None else ""
        )
        finished = any(step["step"] == MODEL and step["state"] == "done" for step in status["steps"])
        remaining_text = "" if finished else f"; about {timedelta(seconds=status['seconds_left'])} of training left"
        log.info(f"Epoch {status['epoch']} of {status['epochs']}{metrics_text}{remaining_text}")


def show_logs(user_options: dict[str, Any]) -> None:
    workspace = _select_run(user_options)
    if (submission_record := read_submission_record(workspace)) and submission_record.jobs:
        print_logs(submission_record, workspace, follow=resolve_config(user_options).wait)
    elif local_logs := [name for name in (workspace.run / "logs").list_names() if name.startswith("local-")]:
        log.info((workspace.run / f"logs/{local_logs[-1]}").read().decode().rstrip())
    else:
        log.info(f"Run {workspace.name} has no logs yet.")


def cancel_run_jobs(user_options: dict[str, Any]) -> None:
    workspace = build_workspace(config := resolve_config(user_options))
    cancelled, kept = list[str](), list[str]()
    if shutil.which("squeue") or config.name in lease.find_active_runs(workspace):
        cancelled, kept = cancel_run(
            config.name, workspace, read_profile(config.cluster or "default").resolve_slurm_cluster()
        )
    if cancelled:
        log.info(f"Cancelled jobs {', '.join(cancelled)}.")
    if kept:
        log.info(f"Jobs {', '.join(kept)} continue, because another run needs the dataset that they prepare.")
    if not (cancelled or kept):
        require_state(workspace)
        log.info(f"Run {config.name} has no jobs in the queue.")


def _select_run(user_options: dict[str, Any]) -> Workspace:
    """Return the named run. Without a name, return the default run or, failing that, the most recently launched."""
    require_state(workspace := build_workspace(resolve_config(user_options)))
    if "name" in user_options:
        return workspace
    runs = list_runs(workspace)
    if workspace.name in [run.name for run in runs]:
        return workspace
    runs_by_start_time = {
        submission_record.started: run for run in runs if (submission_record := read_submission_record(run))
    }
    return runs_by_start_time[max(runs_by_start_time)] if runs_by_start_time else workspace


def _build_step_rows(workspace: Workspace, submission_record: SubmissionRecord | None) -> list[dict[str, Any]]:
    # The queue is read first, so that a job that ends during this call is not reported as failed.
    active = lease.find_active_steps(workspace)
    if submission_record and all(state != queue.UNKNOWN for state, _ in active.values()):
        with suppress(UserError, Unreachable):  # no lease has an unknown state, so the jobs have ended
            active |= {
                step: (state, job_id)
                for step, (job_id, state) in submission_record.query_active_jobs(workspace).items()
            }
    config = _resolve_last_config(workspace, submission_record)
    pipeline = build_pipeline(submission_record.target if submission_record else "report", config)
    pending = {step.name for step in resolve_completion_index(pipeline).list_pending_steps()}
    if pipeline.step.is_shared and not (pending or active) and workspace.run_metadata.exists():
        return _build_step_rows(workspace, None)  # a successful `prepare` does not describe the run's state

    rows = []
    for name in _list_displayed_steps(pipeline, submission_record, active):
        completion_index = resolve_completion_index(pipeline.with_target(name)) if name in pending else None
        done = (
            (not completion_index or bool(completion_index.find_marker(name)))
            if name in STEPS
            else bool(submission_record and submission_record.has_succeeded(name))
        )
        if done and active.get(name, ("",))[0] == queue.UNKNOWN:
            del active[name]
        failure_reason = (
            submission_record.find_failure_reason(name)
            if submission_record and not done and name not in active
            else None
        )
        state, job_id = active.get(name) or ("done" if done else "failed" if failure_reason else "to do", None)
        shards = None
        if completion_index and STEPS[name].array and config.shards and not done:
            shards = {
                "done": config.shards - len(completion_index.list_missing_shards(name, config.shards)),
                "total": config.shards,
            }
        rows.append({"step": name, "state": state, "job": job_id, "shards": shards, "cause": failure_reason})
    return rows


def _resolve_last_config(workspace: Workspace, submission_record: SubmissionRecord | None) -> Config:
    """Return the config of the last command or, failing that, of the run's training or of the dataset preparation."""
    metadata, dataset_marker = read_run_metadata(workspace), read_last_marker(DATASET, workspace)
    run_options = metadata and metadata.settings | {"pinned": {DATASET: metadata.dataset}}
    stored = (
        submission_record.settings if submission_record else run_options or (dataset_marker and dataset_marker.settings)
    )
    return resolve_config({"out": workspace.out.url, "name": workspace.name}, stored or None)


def _list_displayed_steps(
    pipeline: Pipeline, submission_record: SubmissionRecord | None, active: Iterable[str]
) -> list[str]:
    """Return the step names to display, plus jobs that are not steps: one that precedes them all, and active ones."""
    # A pinned step counts as done, except for a pinned model, which may not have been produced by any step.
    trained_here = (
        MODEL in pipeline.pinned and read_last_marker(MODEL, pipeline.workspace) and pipeline.step.scope == "run"
    )
    steps = list_steps_up_to(pipeline.target, () if trained_here else {MODEL} & pipeline.pinned.keys())
    leading_jobs = [name for name in list(submission_record.jobs if submission_record else ())[:1] if name not in STEPS]
    trailing_jobs = [name for name in active if name not in STEPS and name not in leading_jobs]
    return [*leading_jobs, *(step.name for step in steps), *trailing_jobs]


def _read_training_progress(workspace: Workspace) -> dict[str, Any]:
    if workspace.get_replacement().run_metadata.exists():
        workspace = workspace.get_replacement()
    metadata, rows = (
        read_run_metadata(workspace) or read_submission_record(workspace),
        read_results(workspace.run / "results.csv"),
    )
    epochs = (metadata.settings if metadata else {}).get("epochs", get_option_default("epochs"))
    if not rows:
        return {"epoch": 0, "epochs": epochs, "map50": None, "map50_95": None, "seconds_left": None}
    metrics = {name: float(rows[-1][name]) if rows[-1][name] else None for name in ("map50", "map50_95")}
    seconds_per_epoch = statistics.median(float(row["seconds"]) for row in rows[-5:])
    return {
        "epoch": len(rows),
        "epochs": epochs,
        **metrics,
        "seconds_left": round(seconds_per_epoch * (epochs - len(rows))),
    }
