"""Cancelling one run's jobs. Dataset preparation jobs continue while another run needs them."""

import os
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from yolobatch.errors import Unreachable, UserError
from yolobatch.pipeline import lease
from yolobatch.pipeline.executors.slurm import queue
from yolobatch.pipeline.executors.slurm.history import SubmissionRecord, get_log_subdirectory, read_submission_records
from yolobatch.pipeline.executors.slurm.origin import create_probe_file
from yolobatch.pipeline.executors.slurm.request import PULL
from yolobatch.pipeline.graph import STEPS
from yolobatch.runtime.console import log
from yolobatch.workspace.layout import Workspace

_SHARED_JOB_NAMES = {lease.format_job_name(step.name) for step in [PULL, *STEPS.values()] if step.is_shared}


class Cancellation(NamedTuple):
    cancelled: list[str]
    kept: list[str]  # ids of jobs that other runs need


def cancel_run(name: str, workspace: Workspace, cluster: str | None) -> Cancellation:
    """Cancel the jobs of run `name`. Their script paths in SLURM's queue identify them, so no storage is required."""
    user_id, cancelled, recorded_jobs = os.getuid(), list[str](), set[tuple[str, str]]()
    log_directories = (f"{workspace.run.path}/logs/", f"/{get_log_subdirectory(workspace)}/")

    def is_run_job(job: queue.QueuedJob) -> bool:
        has_run_script = job.script.startswith(log_directories[0]) or log_directories[1] in job.script
        return (has_run_script and job.name.startswith(lease.format_job_name(""))) or (
            job.id,
            job.name,
        ) in recorded_jobs

    def cancel_jobs_except(select_kept_jobs: Callable[[list[queue.QueuedJob]], set[str]]) -> list[str]:
        """Cancel jobs until no new one appears, since a sweep may be submitting. Return the run's remaining jobs."""
        while True:
            jobs = queue.list_user_jobs(user_id, cluster)
            remaining_ids = {job.id for job in jobs if is_run_job(job)} - set(cancelled)
            if not (ids_to_cancel := sorted(remaining_ids - select_kept_jobs(jobs), key=int, reverse=True)):
                return sorted(remaining_ids, key=int)
            queue.cancel_jobs(ids_to_cancel, cluster)  # newest first, so that none starts when its parent ends
            cancelled.extend(ids_to_cancel)

    # Release the GPUs before any storage access, which may block.
    shared_ids = cancel_jobs_except(lambda jobs: {job.id for job in jobs if job.name in _SHARED_JOB_NAMES})
    other_records: list[SubmissionRecord] = []
    run_record = None
    try:
        records = read_submission_records(workspace)
        recorded_jobs |= lease.find_run_jobs(name, workspace)
        with create_probe_file(workspace) as probe:
            records = {run: record for run, record in records.items() if record.has_same_origin(workspace, probe)}
        run_record = records.pop(name, None)
        other_records = [record for record in records.values() if not record.cancelled]
        if run_record:
            recorded_jobs |= run_record.list_job_keys()
            run_record.cancelled = True
            run_record.write(workspace)
    except (UserError, Unreachable, OSError, msgspec.DecodeError) as error:
        if not (cancelled or shared_ids):
            raise UserError(f"The queue shows no job of run {name}, and its records are unavailable: {error}") from None
        log.warning(f"Going by SLURM's queue alone: {error}")
    if run_record:
        user_id = run_record.user_id
        cluster = queue.resolve_cluster(
            user_id, run_record.cluster or (None if run_record.cluster_name else cluster), run_record.cluster_name
        )

    def find_required_jobs(jobs: list[queue.QueuedJob]) -> set[str]:
        reused_jobs = {key for record in other_records for key in record.list_job_keys()}
        required_ids = {
            job.id for job in jobs if job.name.startswith(lease.format_job_name("")) and not is_run_job(job)
        }
        required_ids |= {job.id for job in jobs if (job.id, job.name) in reused_jobs and job.name in _SHARED_JOB_NAMES}
        while parent_ids := {parent for job in jobs if job.id in required_ids for parent in job.parents} - required_ids:
            required_ids |= parent_ids
        return required_ids

    kept = cancel_jobs_except(find_required_jobs)
    return Cancellation(sorted(cancelled, key=int), kept)
