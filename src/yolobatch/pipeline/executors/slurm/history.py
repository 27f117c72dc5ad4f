"""The record of a run's latest command, and its job logs, as used by `status`, `logs` and `--wait`."""

import os
import re
import time
from pathlib import Path

import msgspec
from msgspec import Struct, field

from yolobatch.pipeline.executors.slurm import queue
from yolobatch.pipeline.executors.slurm.origin import Origin, compare_origin, get_origin
from yolobatch.pipeline.executors.slurm.outcomes import JobResult, read_job_results
from yolobatch.pipeline.graph import STEPS
from yolobatch.pipeline.lease import format_job_name
from yolobatch.pipeline.pipeline import Pipeline
from yolobatch.pipeline.settings import SerializedOptions
from yolobatch.runtime.console import log
from yolobatch.storage import Location, compute_digest
from yolobatch.workspace.layout import Workspace

_SLURM_ERROR = re.compile(r"slurmstepd|\[\d{4}-[^\]]+\] error:")  # the second form is used since SLURM 25.05
_ATTEMPT = re.compile(rb"submitit .* Starting with JobEnvironment.*")  # a requeued job appends to its log


class SubmissionRecord(Struct):
    target: str
    settings: SerializedOptions
    log_folder: str | None = None  # None if the command ran locally
    jobs: dict[str, list[str]] = field(default_factory=dict)  # by step; a search adds some for each generation
    failures: dict[str, str] = field(default_factory=dict)  # error messages by step, for a command that ran locally
    user_id: int = field(default_factory=os.getuid)
    cluster: str | None = None
    started: float = 0.0  # 0 in the first format, whose jobs wrote no result files
    cancelled: bool = False  # if true, the run no longer needs the jobs that it shares with other runs
    cluster_name: str | None = None  # the submitting machine's default cluster
    origin: Origin | None = None  # the OUT that its jobs write to

    def write(self, workspace: Workspace) -> None:
        workspace.submission_record.write(msgspec.json.encode(self))

    def list_job_keys(self) -> set[tuple[str, str]]:
        """Return the id and name of each job."""
        return {(job_id, format_job_name(step)) for step, job_ids in self.jobs.items() for job_id in job_ids}

    def has_same_origin(self, workspace: Workspace, new_file: Location | None = None) -> bool:
        """Return whether there are jobs, and they write to this OUT rather than to one that it was copied from."""
        return bool(self.jobs) and compare_origin(self.origin, workspace, new_file) == "same"

    def query_active_jobs(self, workspace: Workspace) -> dict[str, tuple[str, str]]:
        """Return the id and state of each job that is still in the queue, by step name."""
        states = (
            queue.query_job_states(self.user_id, self.cluster, self.cluster_name)
            if self.has_same_origin(workspace)
            else {}
        )
        jobs = ((step, job_id) for step, job_ids in self.jobs.items() for job_id in job_ids)
        return {
            step: (job_id, state) for step, job_id in jobs if (state := states.get((job_id, format_job_name(step))))
        }

    def list_log_files(self, step: str) -> list[Path]:
        directory = Path(self.log_folder or "", step)
        return [file for job_id in self.jobs.get(step, []) for file in sorted(directory.glob(f"{job_id}_*log.out"))]

    def has_succeeded(self, step: str) -> bool:
        """Return whether the job of `step` succeeded. This is for jobs that write no completion marker."""
        return any(result.cause is None for result in self._read_step_results(step)) or not self.started

    def find_failure_reason(self, step: str) -> str | None:
        """Return why `step`, which is neither complete nor queued, failed. Return None if it never started."""
        if not (files := self.list_log_files(step)):
            return self.failures.get(step)
        failed = [result for result in self._read_step_results(step) if result.cause]
        if root_cause := next((result.cause for result in failed[::-1] if not result.is_consequence), None):
            return root_cause
        # SLURM reports its own actions on a job only in the job's log.
        lines = [line for file in files for line in parse_log_lines(_ATTEMPT.split(file.read_bytes())[-1])]
        slurm_errors = [line for line in lines if _SLURM_ERROR.match(line) and "*** STEP" not in line]
        return (slurm_errors or [str(result.cause) for result in failed] or lines or ["it left no message"])[-1]

    def _read_step_results(self, step: str) -> list[JobResult]:
        return [
            result
            for job_id in self.jobs.get(step, [])[-1:]
            for result in read_job_results(self.log_folder or "", job_id)
        ]


def create_submission_record(
    pipeline: Pipeline, shards: int | None, log_directory: Path | None = None
) -> SubmissionRecord:
    launch_options = {name: pipeline.to_values()[name] for name in ("pinned", "holdout", "overwrite")} | {
        "shards": shards
    }
    record = SubmissionRecord(pipeline.target, pipeline.to_serialized_options() | launch_options, started=time.time())
    if log_directory:
        record.log_folder, record.origin = str(log_directory), get_origin(pipeline.workspace)
    return record


def read_submission_record(workspace: Workspace) -> SubmissionRecord | None:
    """Return the run's submission record, or None.

    A log directory in the original OUT is remapped to this OUT, which may be a copy or another mount.
    """
    if not workspace.submission_record.exists():
        return None
    record = msgspec.json.decode(workspace.submission_record.read(), type=SubmissionRecord)
    logs = f"runs/{workspace.name}/logs"
    if record.origin and record.log_folder == f"{record.origin.path}/{logs}" and workspace.out.is_local:
        record.log_folder = (workspace.out / logs).path
    return record


def read_submission_records(workspace: Workspace) -> dict[str, SubmissionRecord]:
    """Return the submission records of all runs in OUT, by run name."""
    directory = workspace.submission_record.parent
    files = {name.removesuffix(".json"): directory / name for name in directory.list_names() if name.endswith(".json")}
    return {run: msgspec.json.decode(file.read(), type=SubmissionRecord) for run, file in files.items()}


def get_log_subdirectory(workspace: Workspace) -> str:
    """Return the name of the run's subdirectory of the profile's `log_folder`."""
    return (
        f"{re.sub(r'[^A-Za-z0-9_.-]', '_', workspace.run.name)[:40]}-{compute_digest(str(workspace.run).encode())[:12]}"
    )


def parse_log_lines(data: bytes) -> list[str]:
    return [line for line in data.decode(errors="replace").splitlines() if line and not line.startswith("submitit ")]


def print_logs(record: SubmissionRecord, workspace: Workspace, follow: bool) -> SubmissionRecord:
    """Print the jobs' logs, with `follow` until all jobs have ended. Return the latest submission record."""
    offsets: dict[Path, int] = {}
    started = time.monotonic()
    while True:
        is_active = follow and bool(record.query_active_jobs(workspace))
        if follow and not is_active and STEPS[record.target].children:  # its last job may have submitted more
            record = read_submission_record(workspace) or record
            is_active = bool(record.query_active_jobs(workspace))
        for step in record.jobs:
            for file in record.list_log_files(step):
                with file.open("rb") as stream:
                    stream.seek(offsets.get(file, 0))
                    complete_lines = b"".join(line for line in stream if line.endswith(b"\n"))
                offsets[file] = offsets.get(file, 0) + len(complete_lines)
                for line in parse_log_lines(complete_lines):
                    log.info(f"[{step}] {line}")
        if not is_active:
            return record
        time.sleep(min(10, 0.5 + (time.monotonic() - started) / 60))  # back off to limit scheduler load
