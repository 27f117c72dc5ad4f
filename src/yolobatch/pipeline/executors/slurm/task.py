"""The batch process on a compute node, outside the container: starts the step, and handles signals and requeueing."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from yolobatch import __version__
from yolobatch.config.arguments import VERSION_VARIABLE
from yolobatch.errors import Unreachable, UserError
from yolobatch.pipeline.executors.slurm import queue
from yolobatch.pipeline.executors.slurm.container import (
    Container,
    build_container_command,
    build_job_environment,
    pull_image,
)
from yolobatch.pipeline.executors.slurm.mounts import find_credential_paths, find_source_directories
from yolobatch.pipeline.executors.slurm.outcomes import (
    JobResult,
    get_job_result_directory,
    record_failure,
    write_job_result,
)
from yolobatch.runtime.console import LOG_TIMESTAMPS_VARIABLE, handle_exit_errors
from yolobatch.runtime.resource_limits import read_memory_limit_bytes


class JobSpec(Struct):
    step: str
    arguments: list[str]
    container: Container | None
    reads: list[str]  # local paths
    writes: list[str]
    log_folder: str
    on_gpu: bool
    trains: bool  # the step can save a checkpoint and stop
    nodes: int
    max_requeues: int
    uses_remote_storage: bool = False


def run_pull(container: Container, log_directory: str) -> None:
    result_file = _start_attempt(log_directory)
    with handle_exit_errors(), record_failure(result_file):
        assert container.pinned
        Path(container.pinned).write_text(pull_image(container))
    write_job_result(result_file, JobResult())


def _get_attempt_directory(log_directory: str) -> Path:
    job_id = os.environ.get("SLURM_ARRAY_JOB_ID") or os.environ["SLURM_JOB_ID"]
    return get_job_result_directory(log_directory, job_id, os.environ.get("SLURM_ARRAY_TASK_ID", "0"))


def _start_attempt(log_directory: str) -> Path:
    """Delete the previous attempt's results, and return the path of the batch process's result file."""
    shutil.rmtree(directory := _get_attempt_directory(log_directory), ignore_errors=True)
    return directory / "batch.json"


def run_step(task: JobSpec) -> None:
    """Run the step of `task` as a subprocess of the batch process.

    Failures raise SystemExit: submitit would record any other exception as the result of a job that SLURM may requeue.
    """
    restart_count, job_id = int(os.environ.get("SLURM_RESTART_COUNT", 0)), os.environ["SLURM_JOB_ID"]
    # A signal would also terminate srun and the process that mounts a SIF, so a stop file tells training to stop.
    stop_file = Path(task.log_folder, f"stop/{job_id}-{restart_count}")
    received_signals: set[int] = set()
    result_file = _start_attempt(task.log_folder)
    with handle_exit_errors(), record_failure(result_file):
        if restart_count > task.max_requeues:
            raise UserError(f"The {task.step} step has been requeued {restart_count} times. Submit again to go on.")
        if int(os.environ.get("SLURM_ARRAY_TASK_ID", 0)) == 0:
            task.arguments.append(f"--queue-seconds={queue.query_queue_seconds(job_id)}")
        if task.trains:
            stop_file.parent.mkdir(exist_ok=True)
            stop_file.unlink(missing_ok=True)
            task.arguments.append(f"--stop-file={stop_file}")
        command, environment = (
            _build_node_command(task) if task.nodes == 1 else (_build_srun_command(task), dict(os.environ))
        )
        child = subprocess.Popen(command, env=environment, cwd="/")

    def forward_signal(signal_number: int, _frame: Any) -> None:
        received_signals.add(signal_number)
        stop_file.touch() if task.trains else child.terminate()

    # submitit's handlers ignore SIGTERM, which is the only warning of a preemption.
    signal.signal(signal.SIGTERM, forward_signal)
    signal.signal(signal.SIGUSR2, forward_signal)
    status = child.wait()
    stop_file.unlink(missing_ok=True)
    if status == 0:
        write_job_result(result_file, JobResult())
        return
    if (
        failure_reason := _requeue_job(task, restart_count, received_signals)
        if received_signals
        else _describe_fatal_signal(task, status)
    ):
        print(f"yolobatch: {failure_reason}", flush=True)
        write_job_result(result_file, JobResult(failure_reason))
    sys.exit(status if status > 0 else 128 - status)


def _requeue_job(task: JobSpec, restart_count: int, received_signals: set[int]) -> str | None:
    """Requeue the job if its time limit is near. Return the failure reason if it cannot be requeued."""
    if signal.SIGTERM in received_signals:  # SLURM has already cancelled or requeued it
        return None
    if restart_count >= task.max_requeues:
        return f"out of time, after {restart_count} requeues. Submit again to go on."
    print("The time limit is near. Requeueing; the step goes on from where it stopped.", flush=True)
    try:
        queue.requeue_current_job()
    except (UserError, Unreachable, OSError) as error:
        if signal.SIGTERM not in received_signals:  # otherwise SLURM is requeueing it, and has also killed scontrol
            return f"out of time, and not requeued ({error}). Submit again to go on."
    return None


def _describe_fatal_signal(task: JobSpec, status: int) -> str | None:
    """Return the failure reason of a step that a signal killed, and that could not record one. Otherwise None."""
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
        hint = "That is how SLURM enforces the memory limit: raise `memory` in the profile, and submit again."
        return f"the {task.step} step was killed by SIGKILL. {hint}"
    return f"the {task.step} step was killed by {signal.Signals(-status).name}." if status < 0 else None


def _build_node_command(task: JobSpec) -> tuple[list[str], dict[str, str]]:
    cores = os.environ.get("SLURM_CPUS_PER_TASK", "1")
    result_file = _get_attempt_directory(task.log_folder) / f"step-{os.environ.get('SLURM_NODEID', 0)}.json"
    limits = [f"--outcome={result_file}", f"--cores={cores}"]
    if memory_bytes := read_memory_limit_bytes():  # a container may see neither SLURM's variables nor the job's cgroup
        limits.append(f"--memory-mb={memory_bytes >> 20}")
    os.environ.update({VERSION_VARIABLE: __version__, LOG_TIMESTAMPS_VARIABLE: "1"})
    python = [sys.executable]
    if task.container:
        directories = {directory: False for path in task.reads for directory in find_source_directories(Path(path))}
        directories |= dict.fromkeys(find_credential_paths() if task.uses_remote_storage else [], False)
        directories |= dict.fromkeys([*task.writes, task.log_folder], True)
        python = [*build_container_command(task.container, directories, task.on_gpu), "python"]
    environment = {"OMP_NUM_THREADS": cores} | build_job_environment(task.container)  # a site may not bind CPUs
    return [*python, "-u", "-m", f"yolobatch.jobs.{task.step}", *task.arguments, *limits], environment


def _build_srun_command(task: JobSpec) -> list[str]:
    with socket.socket() as probe:  # bound briefly, without listening, to find a free port
        probe.bind(("", 0))
        task.arguments.append(f"--rendezvous={queue.get_node_address()}:{probe.getsockname()[1]}")
    layout = [f"--ntasks={task.nodes}", "--ntasks-per-node=1", f"--cpus-per-task={os.environ['SLURM_CPUS_PER_TASK']}"]
    flags = ["--kill-on-bad-exit=1", "--wait=0", "--mpi=none", "--export=ALL"]
    return [
        "srun",
        *layout,
        *flags,
        sys.executable,
        "-m",
        "yolobatch.pipeline.executors.slurm.task",
        msgspec.json.encode(task).decode(),
    ]


if __name__ == "__main__":  # under srun, once on each node
    with handle_exit_errors():
        given = msgspec.json.decode(sys.argv[1], type=JobSpec)
        given.arguments += [f"--nodes={given.nodes}", f"--node-index={os.environ['SLURM_NODEID']}"]
        program, variables = _build_node_command(given)
        os.execve(program[0], program, variables)
