"""The commands for setting up a new site: `init` and `doctor`."""

import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from yolobatch.cli.resolve import build_pipeline, build_workspace, read_input_files, resolve_config
from yolobatch.config.arguments import redact_options, to_json_values
from yolobatch.config.options import Config, JobContext, Launch, Resources, list_public_options
from yolobatch.data.discovery.source import check_source
from yolobatch.errors import Unreachable, UserError
from yolobatch.models.weights.inputs import InputStager
from yolobatch.pipeline.executors.slurm import queue
from yolobatch.pipeline.executors.slurm.history import print_logs
from yolobatch.pipeline.executors.slurm.inventory import ClusterInventory
from yolobatch.pipeline.executors.slurm.profile import Profile, read_profile
from yolobatch.pipeline.executors.slurm.request import RequestBuilder
from yolobatch.pipeline.executors.slurm.submit import Submission
from yolobatch.pipeline.graph import MODEL, list_steps_up_to
from yolobatch.pipeline.job import execute_step
from yolobatch.pipeline.lease import Lease
from yolobatch.pipeline.pipeline import Pipeline
from yolobatch.runtime.console import log
from yolobatch.storage import Location
from yolobatch.workspace.layout import Workspace

CONFIG_FILE, PROFILE_FILE = Path("yolobatch.yaml"), Path("cluster.yaml")


def write_config_files(user_options: dict[str, Any]) -> None:
    """Write the config file and the cluster profile to the working directory. Existing files are not overwritten."""
    inventory = ClusterInventory(Profile().resolve_slurm_cluster())
    partitions = {
        name: {node.count_gpus() for node in inventory.list_eligible_nodes({"partition": name})} - {0}
        for name, fields in inventory.partitions.items()
        if fields.get("Hidden") != "YES"
    }
    user_options = {"out": "out"} | ({"cluster": str(PROFILE_FILE)} if partitions else {}) | user_options
    values = redact_options(
        to_json_values(
            dict(resolve_config(user_options)) | {n: user_options[n] for n in ("data", "out") if n in user_options}
        )
    )
    lines = ["# Options for `yolobatch run --config yolobatch.yaml` and the make targets. Flags override them.\n"]
    for name, info in list_public_options().items():
        if name in values:
            lines.append(
                f"# {info.description}\n{'' if name in user_options else '# '}{_format_yaml_line(name, values[name])}\n"
            )
    files = {CONFIG_FILE: "\n".join(lines)} | ({PROFILE_FILE: _format_profile(partitions)} if partitions else {})
    for file, text in files.items():
        if file.exists():
            log.info(f"Kept {file}, which exists.")
        else:
            file.write_text(text, "utf-8")
            log.info(f"Wrote {file}.")
    if not partitions:
        log.info("SLURM did not respond, so there is no cluster profile.")
    log.info(f"Set `data` in it, then check with `yolobatch doctor --config {CONFIG_FILE}`.")


def _format_yaml_line(key: str, value: Any) -> str:
    return yaml.safe_dump({key: value}, default_flow_style=True, allow_unicode=True, width=10**6).strip()[1:-1]


def _format_profile(partitions: dict[str, set[int]]) -> str:
    """Return the YAML of a cluster profile. `partitions` maps each partition to its nodes' distinct GPU counts."""
    cpu_partition = next((name for name, gpus in partitions.items() if not gpus), next(iter(partitions)))
    gpu_partition = next((name for name, gpus in partitions.items() if gpus), cpu_partition)
    summary = ", ".join(f"{name} (up to {max(gpus, default=0)} GPUs a node)" for name, gpus in partitions.items())
    # With heterogeneous nodes, the GPU count depends on `gpu_type`, and is queried at each submission.
    gpus_per_node = min(partitions[gpu_partition]) if len(partitions[gpu_partition]) == 1 else None
    return f"""# This site's partitions: {summary}.
{_format_yaml_line("partition", cpu_partition)}
{_format_yaml_line("gpus_per_node", gpus_per_node)}
# account: my-project
# time: "01:00:00"
# memory: 8G
# image: registry.example.org/team/yolobatch:1
# setup: module load apptainer

steps:
  train:
    {_format_yaml_line("partition", gpu_partition)}
    # cpus: 8  # for each GPU; this is the default, as far as the nodes have them
    # memory: 64G
    # time: "12:00:00"  # training saves and requeues itself shortly before this
  evaluate:
    {_format_yaml_line("partition", gpu_partition)}
"""


def run_doctor(user_options: dict[str, Any]) -> None:
    """Check the prerequisites of a long run, and log the result of each check."""
    defaults = {"out": "out"} | ({"cluster": "default"} if shutil.which("sbatch") else {})
    config = resolve_config(defaults | user_options | {"name": "doctor"})
    with _make_temporary_out(out := build_workspace(config)) as temporary_out:
        _run_checks(config.model_copy(update={"out": temporary_out.url}), out)


@contextmanager
def _make_temporary_out(workspace: Workspace) -> Iterator[Location]:
    """Yield a temporary directory in OUT for the files that the checks write. On exit, restore OUT."""
    directory = workspace.out / f".doctor-{uuid.uuid4().hex[:12]}"
    parents = Path(directory.path).parents if directory.is_local else ()
    new_parents = [parent for parent in parents if not parent.exists()]
    try:
        yield directory
    finally:
        # Either a check has reported the error already, or another command has written to a parent directory.
        with suppress(UserError, Unreachable, OSError):
            directory.remove()
            for parent in new_parents:
                parent.rmdir()


def _run_checks(config: Config, real_workspace: Workspace) -> None:
    workspace = build_workspace(config)
    probe, resources, inputs = build_pipeline("probe", config), Resources.from_options(config), InputStager(workspace)
    profile = None if config.cluster is None else read_profile(config.cluster)
    checks: dict[str, Callable[[], object]] = {"Writing to OUT": lambda: _check_write_access(workspace)}
    if config.data:
        checks["Reading the source"] = lambda: check_source(config, real_workspace)
    checks["Starting weights"] = lambda: inputs.stage_files(
        read_input_files(MODEL, config, inputs).staged.get("weights")
    )
    if profile:
        checks["SLURM takes every step's request"] = lambda: _check_requests(resources, profile)
        checks["A short job"] = lambda: _run_probe_job(probe, resources, Launch.from_options(config), profile)
    else:
        checks["A training step on this machine"] = lambda: execute_step(
            probe, resources, JobContext.from_options(config)
        )
    failed = []
    for name, check in checks.items():
        try:
            check()
        except (UserError, Unreachable, OSError) as error:
            failed.append(name)
            log.info(f"FAILED  {name}: {error}")
        else:
            log.info(f"ok      {name}")
    if failed:
        raise UserError(f"{len(failed)} of {len(checks)} checks failed.")


def _check_write_access(workspace: Workspace) -> None:
    (file := workspace.state / "doctor").write("written")
    file.read()
    file.remove()


def _check_requests(resources: Resources, profile: Profile) -> None:
    queue.require_slurm()
    requests = RequestBuilder(resources, profile)
    for step in list_steps_up_to("report"):
        try:
            queue.validate_request(requests.build_sbatch_options(step))
        except UserError as error:
            raise UserError(f"{step.name}: {error}") from None


def _run_probe_job(probe: Pipeline, resources: Resources, launch: Launch, profile: Profile) -> None:
    queue.require_slurm()
    submission = Submission(probe, resources, launch, profile)
    log.info(submission.describe_environment())
    with Lease(probe.steps, probe, can_reuse_jobs=True) as lease:
        submission_record = submission.submit_steps(probe.steps, lease)
    try:
        print_logs(submission_record, probe.workspace, follow=True)
    except BaseException:  # the jobs' files are about to be deleted
        queue.cancel_jobs([job_id for job_id, _ in submission_record.list_job_keys()], submission_record.cluster)
        raise
    else:
        for step in submission_record.jobs:
            if not submission_record.has_succeeded(step):
                raise UserError(submission_record.find_failure_reason(step) or "it never started")
    finally:
        shutil.rmtree(submission.log_directory, ignore_errors=True)
