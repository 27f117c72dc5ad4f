"""Leases on the directories of OUT, so that nothing is rebuilt while a queued or running job uses it.

Each command writes its lease before it reads the others, so of two concurrent commands at least one sees the other.
This requires no file locks, which object stores and some cluster filesystems lack. A lease expires when its process and
its jobs are known to have ended. Only a command that acquires a lease deletes expired lease files.
"""

import errno
import functools
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import psutil
from msgspec import Struct

from yolobatch.errors import Unreachable, UserError
from yolobatch.pipeline.completion import CompletionIndex, get_marker_directory, get_marker_file
from yolobatch.pipeline.executors.slurm import queue
from yolobatch.pipeline.executors.slurm.origin import Origin, compare_origin, get_origin
from yolobatch.pipeline.graph import MODEL, Step, get_model_step, list_fingerprint_options
from yolobatch.pipeline.pipeline import Pipeline
from yolobatch.pipeline.settings import SerializedOptions, diff_options, serialize_options
from yolobatch.runtime.forking import PeriodicTask
from yolobatch.storage import Location, compute_digest
from yolobatch.workspace.layout import Workspace

_HEARTBEAT_SECONDS = 20
_ALL_DIRECTORIES = "*"  # wildcard for a step's marker directory
_EMPTY_LEASE_SUFFIX = ".exclusive"  # an empty file whose name and modification time encode the lease
NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


class _LeasedStep(Struct):
    step: str
    writes: str  # the step's marker directory, relative to OUT
    reads: list[str]  # the marker directories of the step and of its upstream steps
    settings: SerializedOptions
    job_id: str | None = None
    marker_digest: str | None = None  # last step only: its marker's digest when the lease was acquired


class _LeaseRecord(Struct):
    run: str
    user_id: int
    host: str
    process: tuple[int, float] | None  # PID and start time; None after the lease is released
    work: list[_LeasedStep]
    seen: float = 0.0
    cluster: str | None = None  # the cluster that its jobs were submitted to
    cluster_name: str | None = None  # the submitting machine's default cluster
    pid_namespace: str | None = None  # the namespace in which `process` is valid
    origin: Origin | None = None


class _ActiveStep(NamedTuple):
    run: str
    work: _LeasedStep
    state: str
    hint: str = ""  # why the state is unknown, and how to resolve that

    def __str__(self) -> str:
        if self.state == queue.UNKNOWN:
            return f"claimed by job {self.work.job_id}"
        return f"{self.state} as job {self.work.job_id}" if self.work.job_id else self.state


def format_job_name(step: str) -> str:
    return f"yolobatch-{step}"


class _BaseLease:
    def __init__(self, work: list[_LeasedStep], workspace: Workspace) -> None:
        self._workspace = workspace
        self._file = workspace.state / f"claims/{uuid.uuid4().hex}.json"
        process = os.getpid(), psutil.Process().create_time()
        self._record = _LeaseRecord(workspace.name, os.getuid(), socket.gethostname(), process, work)
        self._record.pid_namespace = _get_pid_namespace()
        self._lock, self._heartbeat = threading.Lock(), PeriodicTask(self._send_heartbeat, _HEARTBEAT_SECONDS)

    def __enter__(self) -> Self:
        self._create_record()
        try:
            self._check_conflicts(list(_scan_leases(self._workspace, self._file)))
        except BaseException:
            self._file.remove()
            raise
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._record.process, self._record.work = None, [work for work in self._record.work if work.job_id]
        self._heartbeat.stop()
        self._write_record()

    def _create_record(self) -> None:
        self._file.parent.make_directory()
        self._record.origin = get_origin(self._workspace)
        self._write_record()

    def _check_conflicts(self, others: list[_ActiveStep]) -> None:
        _reject_conflicts(others, self._workspace)

    def _send_heartbeat(self) -> None:
        with suppress(OSError, Unreachable):  # the step itself reports a persistent storage outage
            self._write_record()

    def _write_record(self) -> None:
        with self._lock:
            self._record.seen = time.time()
            if self._record.work:
                self._file.write(msgspec.json.encode(self._record))
            else:
                self._file.remove()


class ExclusiveLease(_BaseLease):
    """A lease on all of OUT."""

    def __init__(self, workspace: Workspace, activity: str) -> None:
        super().__init__([_LeasedStep(activity, _ALL_DIRECTORIES, [], {"staged": {}})], workspace)

    def _create_record(self) -> None:
        """Write the lease file. On a full disk, use an empty file (no block) or a hard link (no inode either)."""
        try:
            super()._create_record()
        except OSError as error:
            if error.errno not in NO_SPACE_ERRNOS or not self._file.is_local:
                raise
            lease = self._record
            assert lease.process
            fields = lease.work[0].step, *lease.process, lease.pid_namespace, lease.host
            self._file = self._file.parent / f"{'+'.join(map(str, fields))}{_EMPTY_LEASE_SUFFIX}"
            try:
                Path(self._file.path).touch()
            except OSError:
                if not self._workspace.catalog.exists():
                    raise
                os.link(self._workspace.catalog.path, self._file.path)
            self._write_record()

    def _write_record(self) -> None:
        if self._record.work and self._file.name.endswith(_EMPTY_LEASE_SUFFIX):
            os.utime(self._file.path)
        else:
            super()._write_record()


def _reject_conflicts(others: list[_ActiveStep], workspace: Workspace) -> None:
    for other in others:
        run_suffix = "" if other.work.writes == _ALL_DIRECTORIES else f" of run {other.run}"
        raise UserError(
            f"The {other.work.step} step{run_suffix} is {other}, and this command would work on the same files in "
            f"{workspace.out}. {other.hint or 'Wait for it, or use another --out.'}"
        )


def require_no_leases(workspace: Workspace) -> None:
    """Raise the error that acquiring an ExclusiveLease would raise, without writing anything."""
    _reject_conflicts(list(_scan_leases(workspace)), workspace)


class Lease(_BaseLease):
    """A lease held while steps run locally or are submitted. Steps with a job id stay leased after its release."""

    def __init__(
        self, steps: list[Step], pipeline: Pipeline, can_reuse_jobs: bool, succeeds: str | None = None
    ) -> None:
        super().__init__(_build_leased_steps(steps, pipeline), pipeline.workspace)
        self.reused_jobs: dict[str, str] = {}  # step name to the id of a queued job with the same options
        self._values, self._can_reuse_jobs = pipeline.to_values(), can_reuse_jobs
        for work in self._record.work[-1:]:
            work.marker_digest = _get_marker_digest(work, pipeline.workspace)
        self._predecessor_job_id = succeeds  # the job that submits these steps as its continuation

    @functools.cached_property
    def cluster_name(self) -> str | None:
        return queue.get_cluster_name()

    def restrict_to_steps(self, steps: list[Step], pipeline: Pipeline) -> None:
        """Restrict the lease to the remaining `steps`."""
        self._record.work = _build_leased_steps(steps, pipeline)
        self._write_record()

    def record_submission(self, step: Step, job_id: str, cluster: str | None) -> None:
        self._record.cluster, self._record.cluster_name = cluster, self.cluster_name
        next(work for work in self._record.work if work.step == step.name).job_id = job_id
        self._write_record()

    def _check_conflicts(self, others: list[_ActiveStep]) -> None:
        others = [
            other
            for other in others
            if not (self._predecessor_job_id and other.work.job_id == self._predecessor_job_id)
        ]
        leased_steps = self._record.work
        reads = {_ALL_DIRECTORIES, *(directory for work in leased_steps for directory in work.reads)}
        for work in (other.work for other in others if self._can_reuse_jobs and not other.hint):
            names = work.settings.keys() & self._values.keys() - {"staged"}
            has_same_options = not diff_options(work.settings, serialize_options(self._values, names), names)
            if work.job_id and work.writes in reads and has_same_options:
                self.reused_jobs[work.step] = work.job_id

        def is_conflicting(other: _LeasedStep) -> bool:
            writes_required_directory = other.writes in reads and other.job_id not in self.reused_jobs.values()
            return writes_required_directory or any(
                work.step not in self.reused_jobs and work.writes in other.reads for work in leased_steps
            )

        super()._check_conflicts([other for other in others if is_conflicting(other.work)])


def find_active_steps(workspace: Workspace) -> dict[str, tuple[str, str | None]]:
    """Return the state and job id of each active step of this run or of its dataset, by step name."""
    relevant_steps = (
        active_step
        for active_step in _scan_leases(workspace)
        if active_step.run == workspace.name or "runs/" not in active_step.work.writes
    )
    return {active.work.step: (active.state, active.work.job_id) for active in relevant_steps}


def find_active_runs(workspace: Workspace) -> dict[str, str]:
    """Return the current step and state of each active run, by run name."""
    states: dict[str, str] = {}
    for active in _scan_leases(workspace):
        states.setdefault(active.run, f"{active.work.step} {active.state if active.work.job_id else 'running'}")
    return states


def find_run_jobs(run: str, workspace: Workspace) -> set[tuple[str, str]]:
    """Return the id and name of each job of `run` that has not ended."""
    relevant_steps = (active.work for active in _scan_leases(workspace) if active.run == run and not active.hint)
    return {(work.job_id, format_job_name(work.step)) for work in relevant_steps if work.job_id}


def _build_leased_steps(steps: list[Step], pipeline: Pipeline) -> list[_LeasedStep]:
    completion_index, work = CompletionIndex(pipeline), []
    for step in steps:
        step_pipeline = pipeline.with_target(step.part_of or step.name)
        directories = [
            completion_index.resolve_marker_directory(upstream_step).relative_to(pipeline.workspace.out) or ""
            for upstream_step in step_pipeline.steps
        ]
        if MODEL in step_pipeline.pinned and step.scope == "run":  # prevents a concurrent replacement of the model
            directories.insert(
                0,
                get_marker_directory(get_model_step(step_pipeline.pinned), step_pipeline.workspace).relative_to(
                    step_pipeline.workspace.out
                )
                or "",
            )
        work.append(
            _LeasedStep(
                step.name,
                directories[-1],
                directories,
                serialize_options(
                    step_pipeline.to_values(), list_fingerprint_options(step_pipeline.target, step_pipeline.pinned)
                ),
            )
        )
    return work


def _scan_leases(workspace: Workspace, caller_lease_file: Location | None = None) -> Iterator[_ActiveStep]:
    """Yield the steps that are or may be active. If `caller_lease_file` is given, delete expired leases."""
    directory, get_jobs, leases = workspace.state / "claims", functools.cache(_try_query_job_states), []
    for file in (
        directory / name for name in directory.list_names() if not caller_lease_file or name != caller_lease_file.name
    ):
        lease = _read_lease(file)
        is_alive = bool(lease and lease.process and _is_process_alive(lease))
        # The process may have submitted jobs and exited since the read. Query the queue last, to include those jobs.
        if lease := lease if is_alive else _read_lease(file):
            leases.append((file, lease, is_alive))
    for file, lease, is_alive in leases:
        relation = compare_origin(lease.origin, workspace, caller_lease_file)
        active = [] if relation == "copy" else _get_active_jobs(lease, file, workspace, get_jobs)
        if is_alive and lease.process and relation != "copy":
            state = f"in progress on {lease.host}, in process {lease.process[0]}"
            active += [_ActiveStep(lease.run, work, state) for work in lease.work if not work.job_id]
        if relation == "unknown" and lease.origin:
            hint = f"That was started in {lease.origin.path}. If this is a copy of that OUT, delete {file}."
            active = [active_step._replace(hint=hint) for active_step in active]
        if caller_lease_file and not active and not is_alive:
            file.remove()
        yield from active


def _read_lease(file: Location) -> _LeaseRecord | None:
    with suppress(FileNotFoundError):
        if file.name.endswith(".json"):
            return msgspec.json.decode(file.read(), type=_LeaseRecord)
        if file.name.endswith(_EMPTY_LEASE_SUFFIX) and file.is_local:
            activity, pid, start_time, namespace, host = file.name.removesuffix(_EMPTY_LEASE_SUFFIX).split("+", 4)
            work, heartbeat = (
                [_LeasedStep(activity, _ALL_DIRECTORIES, [], {"staged": {}})],
                Path(file.path).stat().st_mtime,
            )
            return _LeaseRecord("", 0, host, (int(pid), float(start_time)), work, heartbeat, pid_namespace=namespace)
    return None


def _try_query_job_states(
    user_id: int, cluster: str | None, cluster_name: str | None
) -> dict[tuple[str, str], str] | str:
    """Return the jobs' states, or the reason why they are unknown."""
    try:
        return queue.query_job_states(user_id, cluster, cluster_name)
    except (UserError, Unreachable) as error:
        return str(error)


def _get_active_jobs(
    lease: _LeaseRecord, file: Location, workspace: Workspace, get_jobs: Callable[..., dict[tuple[str, str], str] | str]
) -> list[_ActiveStep]:
    if not (submitted := [work for work in lease.work if work.job_id]):
        return []
    jobs = get_jobs(lease.user_id, lease.cluster, lease.cluster_name)
    if not isinstance(jobs, str):
        states = [jobs.get((work.job_id or "", format_job_name(work.step))) for work in submitted]
        return [_ActiveStep(lease.run, work, state) for work, state in zip(submitted, states, strict=True) if state]
    if _has_completed(lease.work[-1], file, workspace):
        return []
    hint = (
        f"Whether that job has ended is unknown ({jobs}). Run this command where squeue reaches the cluster or, if the "
        f"jobs have ended, delete {file}."
    )
    return [_ActiveStep(lease.run, work, queue.UNKNOWN, hint) for work in submitted]


def _has_completed(last_step: _LeasedStep, lease_file: Location, workspace: Workspace) -> bool:
    """Return whether `last_step`, which depends on the lease's other steps, has since written its marker."""
    if not (marker_digest := _get_marker_digest(last_step, workspace)):
        return False
    if last_step.marker_digest is not None:
        return marker_digest != last_step.marker_digest
    marker = get_marker_file(workspace.out / last_step.writes)  # earlier releases stored no digest
    return marker.is_local and Path(marker.path).stat().st_mtime > Path(lease_file.path).stat().st_mtime


def _get_marker_digest(work: _LeasedStep, workspace: Workspace) -> str:
    """Return the digest of the step's marker, or "" if it has none."""
    try:
        return compute_digest(get_marker_file(workspace.out / work.writes).read())
    except FileNotFoundError:
        return ""


def _get_pid_namespace() -> str:
    """Return an id of the PID namespace: containers and machines can share a host name but not their PIDs."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    return compute_digest(boot_id + bytes(Path("/proc/self/ns/pid").readlink()))[:16]


def _is_process_alive(lease: _LeaseRecord) -> bool:
    assert lease.process
    if lease.host != socket.gethostname() or lease.pid_namespace not in (None, _get_pid_namespace()):
        return time.time() - lease.seen < 4 * _HEARTBEAT_SECONDS
    try:
        process = psutil.Process(lease.process[0])
        return abs(process.create_time() - lease.process[1]) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:  # /proc may hide another user's process
        return psutil.pid_exists(lease.process[0])
