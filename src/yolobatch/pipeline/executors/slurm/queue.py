"""Running SLURM commands and querying jobs. As in sbatch, a `cluster` parameter selects a non-default cluster."""

import os
import re
import shutil
import subprocess
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import tenacity

from yolobatch.errors import Unreachable, UserError
from yolobatch.runtime.console import log

RETRY_TIMEOUT_SECONDS = 600  # how long commands to a busy or restarting controller are retried
_COMMAND_TIMEOUT_SECONDS = 120
UNKNOWN = "unknown"  # the state of a job that cannot be queried from this machine
TRANSIENT_ERROR_PATTERN = re.compile(
    "Socket timed out|Unable to contact slurm controller|Zero Bytes were transmitted|Transport endpoint|"
    "temporarily unavailable|in standby mode|Connection (refused|reset)"
)
# sbatch variables that must not override the name, logging, signals or resource layout of a job.
_RESERVED_VARIABLE_PATTERN = re.compile(
    r"SBATCH_(ARRAY_INX|EXPORT|GET_USER_ENV|JOB_NAME|INPUT|OUTPUT|ERROR|OPEN_MODE|(NO_)?REQUEUE|SIGNAL|WAIT|CONTAINER|"
    r"GRES|GPUS(_PER_\w+)?|CPUS_PER_GPU)"
)
_INHERITED_VARIABLE_PATTERN = re.compile(r"SLURMD?_(?!CONF|CLUSTERS|JWT).*|SUBMITIT_.*")


class QueuedJob(NamedTuple):
    """A job that has not ended. An array counts as one job."""

    id: str
    state: str
    name: str
    parents: list[str]  # the ids of its unsatisfied dependencies
    script: str


def require_slurm() -> None:
    for program in ("sbatch", "squeue", "srun"):
        if not shutil.which(program):
            raise UserError(
                f"{program} was not found, so nothing was submitted. Submit from a login node (perhaps after "
                "`module load slurm`), or work on this machine: use `yolobatch` without --cluster, in the config too."
            )


def list_user_jobs(user_id: int, cluster: str | None) -> list[QueuedJob]:
    jobs: dict[str, QueuedJob] = {}
    arguments = ["--noheader", "--all", f"--user={user_id}", "--format=%F\t%T\t%j\t%E\t%o"]
    for line in _run_with_retry("squeue", *arguments, cluster=cluster).split("\n"):
        if len(fields := line.split("\t", 4)) < 5:  # a cluster header, or the rest of a multi-line command
            continue
        job_id, state, name, dependencies, script = fields
        if job_id not in jobs or jobs[job_id].state != "running":
            jobs[job_id] = QueuedJob(job_id, state.lower(), name, re.findall(r":(\d+)", dependencies), script)
    return list(jobs.values())


def query_job_states(user_id: int, cluster: str | None, cluster_name: str | None) -> dict[tuple[str, str], str]:
    """Return the state of each job of `user_id`, keyed by id and name because SLURM reuses ids.

    Raise UserError or Unreachable if the states cannot be queried.
    """
    return {
        (job.id, job.name): job.state
        for job in list_user_jobs(user_id, resolve_cluster(user_id, cluster, cluster_name))
    }


def get_cluster_name() -> str | None:
    """Return the name of this machine's default cluster, or None if scontrol does not report it."""
    return _parse_config(try_command("scontrol", "show", "config")).get("ClusterName")


def resolve_cluster(user_id: int, cluster: str | None, cluster_name: str | None) -> str | None:
    """Return the `cluster` by which this machine reaches jobs that were submitted to `cluster` on `cluster_name`.

    Raises UserError if squeue would hide them.
    """
    config: dict[str, str] = {}
    with suppress(UserError):  # a site may restrict scontrol
        config = _parse_config(_run_with_retry("scontrol", "show", "config", cluster=cluster))
    if "jobs" in config.get("PrivateData", "") and os.getuid() not in (0, user_id):
        raise UserError(f"SLURM's PrivateData hides the jobs of user {user_id}")
    return cluster or (cluster_name if cluster_name != config.get("ClusterName") else None)


def _parse_config(text: str) -> dict[str, str]:
    return dict(re.findall(r"^(\w+) += (.*)$", text, re.MULTILINE))


def cancel_jobs(job_ids: list[str], cluster: str | None) -> None:
    if job_ids:
        _run_with_retry("scancel", *job_ids, cluster=cluster)


def requeue_current_job() -> None:
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    # An array's last task has the array's own id, and that would requeue every task.
    _run_with_retry("scontrol", "requeue", f"{array}_{task}" if array else os.environ["SLURM_JOB_ID"])


def validate_request(options: dict[str, Any]) -> None:
    """Raise UserError if SLURM would reject a job with `options`. No job is submitted."""
    flags = [f"--{option}" if value is True else f"--{option}={value}" for option, value in options.items()]
    _run_command("sbatch", "--test-only", *flags, "--wrap=true", hidden=list_overriding_variables(options))


def list_overriding_variables(options: dict[str, Any]) -> list[str]:
    """Return the environment variables to hide from sbatch, because they would override `#SBATCH` directives.

    Site defaults, such as SBATCH_ACCOUNT, are kept unless `options` sets the same option. A job submitted from another
    job would also inherit its memory limit, CPU count and restart count.
    """
    overriding = {f"SBATCH_{option.upper().replace('-', '_')}" for option in options}
    if "SBATCH_TIME" in overriding:
        overriding.add("SBATCH_TIMELIMIT")
    if overriding & {"SBATCH_MEM", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"}:  # mutually exclusive
        overriding |= {"SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"}
    if "SBATCH_CLUSTERS" in overriding:
        overriding.add("SLURM_CLUSTERS")
    return [
        name
        for name in os.environ
        if name in overriding or _RESERVED_VARIABLE_PATTERN.fullmatch(name) or _INHERITED_VARIABLE_PATTERN.match(name)
    ]


def get_current_job_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def get_node_address() -> str:
    """Return the network address of this node. Its SLURM node name need not resolve."""
    nodes = query_scontrol("node", os.environ["SLURMD_NODENAME"])
    return nodes[0].get("NodeAddr", os.uname().nodename) if nodes else os.uname().nodename


def query_queue_seconds(job_id: str) -> int:
    """Return the seconds between the eligible time and the start time of the running job `job_id`."""
    times = try_command("squeue", "--noheader", f"--job={job_id}", "--Format=EligibleTime,StartTime").split()[:2]
    return max(0, int(times[1]) - int(times[0])) if len(times) == 2 and "".join(times).isdecimal() else 0


def query_scontrol(*entity: str, cluster: str | None = None) -> list[dict[str, str]]:
    """Return the fields of `scontrol show` for each node or partition."""
    lines = try_command("scontrol", "--all", "--oneliner", "show", *entity, cluster=cluster).splitlines()
    # Free text, such as a node's Reason, comes last, so the first occurrence of a name is the actual field.
    return [dict(fields[::-1]) for line in lines if (fields := re.findall(r"(?:^| )(\w+)=(\S*)", line))]


def try_command(*command: str, cluster: str | None = None) -> str:
    """Return the output of an optional `command`, or "" on failure: a site may lack or restrict the program."""
    with suppress(UserError, Unreachable):
        return _run_command(*command, cluster=cluster, seconds=30)
    return ""


def _run_with_retry(*command: str, cluster: str | None = None) -> str:
    """Return the output of a required, idempotent `command`, retrying after transient errors."""

    def log_first_retry(attempt: tenacity.RetryCallState) -> None:
        if attempt.attempt_number == 1 and attempt.outcome:
            log.warning(f"{attempt.outcome.exception()}. Trying again for up to {RETRY_TIMEOUT_SECONDS // 60} minutes.")

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Unreachable),
        wait=tenacity.wait_exponential(max=30),
        stop=tenacity.stop_after_delay(RETRY_TIMEOUT_SECONDS),
        before_sleep=log_first_retry,
        reraise=True,
    )
    return retrying(_run_command, *command, cluster=cluster, seconds=_COMMAND_TIMEOUT_SECONDS)


def _run_command(
    *command: str, cluster: str | None = None, seconds: float | None = None, hidden: Collection[str] = ()
) -> str:
    ignored_prefixes = ("SQUEUE_", "SCANCEL_", "SCONTROL_")  # a user's filters, such as SQUEUE_STATES
    environment = {
        name: text for name, text in os.environ.items() if not name.startswith(ignored_prefixes) and name not in hidden
    }
    environment |= {"SLURM_TIME_FORMAT": "%s"} | ({"SLURM_CLUSTERS": cluster} if cluster else {})
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=environment, timeout=seconds, check=False
        )
    except FileNotFoundError:
        raise UserError(f"{command[0]} is not on PATH") from None
    except subprocess.TimeoutExpired:
        raise Unreachable(f"{command[0]} timed out after {seconds} s") from None
    if result.returncode:
        error_type = Unreachable if TRANSIENT_ERROR_PATTERN.search(result.stderr) else UserError
        raise error_type(f"{command[0]} failed: {' '.join(result.stderr.split())}")
    return result.stdout
