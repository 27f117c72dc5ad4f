"""Submitting a plan to SLURM, which then enforces the dependencies. No controller process keeps running."""

import io
import os
import re
import shlex
import sys
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import submitit

from yolobatch.config.arguments import deserialize_job_options, serialize_job_options
from yolobatch.config.options import Config, Launch, Resources
from yolobatch.errors import UserError
from yolobatch.models.weights.inputs import ModelReference
from yolobatch.pipeline.completion import CompletionIndex
from yolobatch.pipeline.executors.slurm import queue
from yolobatch.pipeline.executors.slurm.container import Container, pull_image, resolve_container
from yolobatch.pipeline.executors.slurm.history import (
    SubmissionRecord,
    create_submission_record,
    get_log_subdirectory,
    read_submission_record,
)
from yolobatch.pipeline.executors.slurm.profile import Profile
from yolobatch.pipeline.executors.slurm.request import PULL, RequestBuilder
from yolobatch.pipeline.executors.slurm.task import JobSpec, run_pull, run_step
from yolobatch.pipeline.graph import MODEL, STEPS, Step, list_steps_up_to
from yolobatch.pipeline.lease import Lease, format_job_name
from yolobatch.pipeline.pipeline import Pipeline
from yolobatch.pipeline.sweep_state import read_pending_children
from yolobatch.runtime.console import handle_exit_errors, log
from yolobatch.workspace.layout import Workspace


class Submission:
    def __init__(self, pipeline: Pipeline, resources: Resources, launch: Launch, profile: Profile) -> None:
        self._pipeline, self._resources, self._launch, self._profile = pipeline, resources, launch, profile
        self._workspace = workspace = pipeline.workspace
        if (
            resources.device == "auto"
            and ModelReference.from_fingerprint(workspace, pipeline.pinned.get(MODEL, "")).runtime
        ):
            resources = resources.model_copy(update={"device": "cpu"})  # exported models run on the CPU
        self._requests = RequestBuilder(resources, profile)
        self.container: Container | None = resolve_container(launch, profile)
        # A job that was given GPUs must never fall back to the CPU.
        self._device = "cuda" if self._requests.has_gpus and not profile.pretend_gpus else "cpu"
        self._shards = launch.shards or profile.shards

        # sbatch interprets % and \ in a log path as patterns, and does not accept a newline.
        can_log_in_out = workspace.out.is_local and not re.search(r"[%\\\n]", workspace.run.path)
        external_directory = Path(profile.log_folder).expanduser().resolve() / get_log_subdirectory(workspace)
        self.log_directory = Path(workspace.run.path, "logs") if can_log_in_out else external_directory

    @property
    def has_pull_job(self) -> bool:
        """Whether a pull job precedes all steps."""
        return bool(self.container and self.container.needs_pull and self._profile.pull == "job")

    def describe_environment(self) -> str:
        if self.container:
            return f"Jobs run in {self.container.image}, with {self.container.runtime}."
        return f"There is no image, so jobs run in the submitting environment, {sys.prefix}."

    def describe_request(self, step: Step) -> str:
        array = f"array of {self._shards}, " if step.array else ""
        flags = " ".join(f"--{option}={value}" for option, value in self._requests.build_sbatch_options(step).items())
        return f"{array}{'after ' + ' and '.join(step.inputs) + ', ' if step.inputs else ''}{flags}"

    def submit_steps(self, steps: list[Step], lease: Lease) -> SubmissionRecord:
        """Submit `steps` and return the submission record. If one submission fails, cancel the others."""
        target = self._pipeline.step
        if target.children and self._requests.count_nodes(target.children) > 1:
            child = target.children.name
            raise UserError(f"A {child} trains on one node. Lower --gpus; the {child}s run side by side.")
        completion_index, jobs = CompletionIndex(self._pipeline), dict(lease.reused_jobs)
        new_steps = [step for step in steps if step.name not in jobs]
        record = None if new_steps else read_submission_record(self._workspace)
        if record and record.target == target.name and not record.cancelled:
            log.info(f"Already submitted: {', '.join(f'{step} as job {job}' for step, job in jobs.items())}.")
            return record
        width = self._requests.compute_array_width([PULL, *new_steps] if self.has_pull_job else new_steps)
        cluster = self._requests.cluster
        with _cancel_on_error(cluster) as submitted:
            pull_job_ids = self._provide_image(submitted) if new_steps else []
            for step in steps:
                if step not in new_steps:
                    log.info(f"{step.name:<9} job {jobs[step.name]} (already submitted)")
                    continue
                parents = [jobs[name] for name in _find_direct_parents(step, jobs, self._pipeline.pinned)]
                shards = list(range(self._shards)) if step.array else [0]
                if step.array and not parents:
                    shards = completion_index.list_missing_shards(step.name, len(shards))
                tasks = [self._build_job_spec(step, "--shard", *part) for part in _split_round_robin(shards, width)]
                if any(name in lease.reused_jobs for name in step.inputs) or not parents:
                    parents += pull_job_ids
                if step.children:
                    job_id = self._submit_selection([], "afterok", parents)
                else:
                    job_id = self._submit_job(step, run_step, [(task,) for task in tasks], "afterok", parents)
                submitted.append(job_id)
                lease.record_submission(step, jobs.setdefault(step.name, job_id), cluster)
                gpus, nodes = self._requests.count_gpus(step), self._requests.count_nodes(step)
                message_parts = [f"{step.name:<9} job {job_id}"]
                if step.array:
                    message_parts.append(f"array of {len(tasks)}")
                if gpus:
                    message_parts.append(f"{gpus} GPU, {nodes} nodes" if nodes > 1 else f"{gpus} GPU")
                log.info(", ".join(message_parts))
            record = create_submission_record(self._pipeline, self._shards, self.log_directory)
            record.cluster, record.cluster_name = cluster, lease.cluster_name
            record.jobs = ({PULL.name: pull_job_ids} if pull_job_ids else {}) | {
                name: [job_id] for name, job_id in jobs.items()
            }
            record.write(self._workspace)
        return record

    def submit_wave(self, child_indices: list[int]) -> None:
        """Submit the child runs `child_indices` as one array, and a selection job that follows even if they fail."""
        children, record = self._pipeline.step.children, read_submission_record(self._workspace)
        assert children
        steps = [children, self._pipeline.step]
        lease = Lease(steps, self._pipeline, can_reuse_jobs=False, succeeds=queue.get_current_job_id())
        with lease, _cancel_on_error(self._requests.cluster) as submitted:
            width = self._requests.compute_array_width(steps)
            tasks = [
                (self._build_job_spec(children, "--children", *part),)
                for part in _split_round_robin(child_indices, width)
            ]
            submitted.append(self._submit_job(children, run_step, tasks, "afterok", []))
            submitted.append(self._submit_selection(child_indices, "afterany", submitted[:1]))
            for step, job_id in zip(steps, submitted, strict=True):
                lease.record_submission(step, job_id, self._requests.cluster)
                if record:
                    record.jobs.setdefault(step.name, []).append(job_id)
            if record:
                record.write(self._workspace)
        log.info(f"{children.name.capitalize()}s {', '.join(map(str, child_indices))} are job {submitted[0]}.")

    def _provide_image(self, submitted: list[str]) -> list[str]:
        """Pull the image, or submit a job that does. Return the job ids that the first steps must depend on."""
        container = self.container
        if container and self.has_pull_job:
            container.pinned = str(self.log_directory / f"pull/{uuid.uuid4().hex}.image")
            submitted.append(self._submit_job(PULL, run_pull, [(container, str(self.log_directory))], "afterok", []))
            log.info(f"{PULL.name:<9} job {submitted[-1]}")
            return submitted[-1:]
        if container and container.needs_pull and self._profile.pull == "login":
            log.info(f"Pulling {container.image}.")
            container.image = pull_image(container)
        return []

    def _collect_options(self) -> dict[str, Any]:
        return self._pipeline.to_values() | dict(self._resources) | dict(self._launch)

    def _build_job_spec(self, step: Step, *arguments: object) -> JobSpec:
        values = self._collect_options() | {
            "device": self._device,
            "gpus": self._resources.ranks,
            "shards": self._shards,
        }
        resolved, secrets = serialize_job_options(values | {"on_cluster": True})
        os.environ.update(secrets)  # sbatch passes its environment on
        sources: Any = [values["source"]] if step.scope == "source" else values.get("data", [])
        return JobSpec(
            step=step.part_of or step.name,
            arguments=[*resolved, *map(str, arguments)],
            container=self.container,
            reads=[url for url in sources if url.startswith("/")],  # a URL may hold a secret, and needs no mount
            writes=[self._workspace.out.path] * self._workspace.out.is_local,
            log_folder=str(self.log_directory),
            on_gpu=self._device == "cuda" and step.gpus != "none",
            trains=step.gpus == "all",
            nodes=self._requests.count_nodes(step),
            max_requeues=self._profile.max_requeues,
            uses_remote_storage=any("://" in url for url in sources) or not self._workspace.out.is_local,
        )

    def _submit_selection(self, ended_children: list[int], condition: str, parents: list[str]) -> str:
        task = self._build_job_spec(
            self._pipeline.step, "--select", *(["--children", *ended_children] if ended_children else [])
        )
        arguments = task, serialize_job_options(self._collect_options())[0][1], self._profile, self.log_directory
        return self._submit_job(self._pipeline.step, run_selection, [arguments], condition, parents)

    def _submit_job(
        self,
        step: Step,
        function: Callable[..., None],
        calls: list[tuple[Any, ...]],
        condition: str,
        parents: list[str],
    ) -> str:
        request = {"requeue": True, "export": "ALL", "ntasks-per-node": 1} | self._requests.build_sbatch_options(step)
        if parents:
            request |= {"dependency": f"{condition}:{':'.join(parents)}", "kill-on-invalid-dep": "yes"}
        if step.gpus == "all":  # signal only the batch process, which forwards it
            request |= {"signal": f"B:USR2@{self._profile.warning_seconds}"}
        resources = self._profile.resolve_resources(step.name)
        executor = submitit.SlurmExecutor(self.log_directory / step.name, python=f"exec {shlex.quote(sys.executable)}")
        executor.update_parameters(
            job_name=format_job_name(step.name),
            time=None,  # submitit would request 5 minutes, and a wckey that some sites reject
            wckey=None,
            use_srun=False,
            stderr_to_stdout=True,
            array_parallelism=resources.array_parallelism,
            setup=resources.setup,
            additional_parameters=request,
        )
        try:
            # submitit repeats its stderr output in its exception.
            with (
                _hide_variables(queue.list_overriding_variables(request)),
                redirect_stderr(io.StringIO()),
                executor.batch(),
            ):
                jobs = [executor.submit(function, *arguments) for arguments in calls]
        except submitit.core.utils.FailedJobError as error:
            reason = " ".join(str(error).split())
            hint = "Adjust the cluster profile, or --gpus." if step.gpus == "all" else "Adjust the cluster profile."
            if re.search(r"Max\w*Submit|GrpSubmit", reason):
                hint = "The site limits queued jobs. Set `max_queued_jobs` in the profile, and arrays narrow to fit."
            elif queue.TRANSIENT_ERROR_PATTERN.search(reason):  # no retry: SLURM may have accepted the job
                hint = "SLURM's controller did not answer. Submit again."
            raise UserError(
                f"SLURM refused the {step.name} job ({self.describe_request(step)}), "
                f"so the jobs before it were cancelled: {reason} {hint}"
            ) from None
        return jobs[0].job_id.partition("_")[0]


def run_selection(task: JobSpec, resolved: str, profile: Profile, log_directory: Path) -> None:
    """On a compute node, select the next trials or folds, and submit them with the next selection job."""
    run_step(task)
    with handle_exit_errors():
        config = Config(**deserialize_job_options(resolved)).model_copy(update={"image": "none"})
        workspace = Workspace(config.out, config.name)
        if child_indices := read_pending_children(STEPS[task.step], workspace):
            submission = Submission(
                Pipeline.from_values(task.step, workspace, dict(config)),
                Resources.from_options(config),
                Launch.from_options(config),
                profile,
            )
            submission.container, submission.log_directory = task.container, log_directory
            submission.submit_wave(child_indices)


def _find_direct_parents(step: Step, queued: Collection[str], pinned: Collection[str]) -> list[str]:
    """Return the inputs of `step` that are `queued`, except those that another such input depends on."""
    names = [name for name in step.inputs if name in queued]
    implied = {upstream_step.name for name in names for upstream_step in list_steps_up_to(name, pinned)[:-1]}
    return [name for name in names if name not in implied]


def _split_round_robin(items: list[int], group_count: int) -> list[list[int]]:
    return [items[start::group_count] for start in range(min(group_count, len(items)))]


@contextmanager
def _cancel_on_error(cluster: str | None) -> Iterator[list[str]]:
    submitted: list[str] = []
    try:
        yield submitted
    except BaseException:
        queue.cancel_jobs(submitted, cluster)
        raise


@contextmanager
def _hide_variables(variables: list[str]) -> Iterator[None]:
    """Temporarily unset `variables`, because submitit passes this process's environment to sbatch."""
    hidden = {name: os.environ.pop(name) for name in variables}
    try:
        yield
    finally:
        os.environ.update(hidden)
