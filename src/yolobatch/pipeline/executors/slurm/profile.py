"""Cluster profiles: a site's SLURM resources and container settings."""

import os
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from yolobatch.config.yaml_file import MAX_YAML_BYTES, parse_yaml, validate_model
from yolobatch.errors import UserError, format_suggestion
from yolobatch.pipeline.graph import STEPS
from yolobatch.storage import Location

Line = Annotated[str, Field(pattern=r"^[^\r\n]*$")]  # it becomes part of one #SBATCH line
Lines = Annotated[list[str], BeforeValidator(lambda lines: [lines] if isinstance(lines, str) else lines)]
_JOB_KINDS = ("pull", *STEPS, "trial", "fold")
# The step whose resources a job uses if the profile has none for it.
_FALLBACK_STEPS = {
    "trial": "train",
    "fold": "train",
    "predict": "evaluate",
    "review": "evaluate",
    "probe": "train",
}


class JobResources(BaseModel):
    """The resources that a job requests. Omitted fields use the site's defaults."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    constraint: Line | None = None
    time: Annotated[str, Field(pattern=r"^(\d+-)?\d+(:\d+){0,2}$")] | None = None  # in sbatch's format
    memory: Annotated[str, Field(pattern=r"^\d+([KMGTkmgt][Bb]?)?$")] | None = None
    cpus: int | None = Field(default=None, ge=1)  # for each GPU, in a step that has GPUs
    gpu_type: Line | None = None
    use_gres: bool = False  # request GPUs with --gres=gpu:N, not --gpus-per-node=N
    array_parallelism: int = Field(default=64, ge=1)
    setup: Lines = []
    sbatch: dict[Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")], Line] = {}  # any other option of sbatch


class Profile(JobResources):
    steps: dict[str, JobResources] = {}
    shards: int = Field(default=8, ge=1, le=1000)
    max_queued_jobs: int | None = Field(default=None, ge=1)
    gpus_per_node: int | None = Field(default=None, ge=1)
    pretend_gpus: bool = False  # the GPUs are only scheduled, and the ranks run on CPUs
    warning_seconds: int = Field(default=120, ge=1, le=65535)  # training saves this long before the time limit
    max_requeues: int = Field(default=20, ge=0)
    log_folder: str = "yolobatch-logs"  # on a shared disk; used when OUT cannot hold the logs

    image: str | None = None
    runtime: Literal["auto", "apptainer", "singularity", "docker", "podman", "none"] = "auto"
    pull: Literal["job", "login", "node"] = "job"
    image_cache: str = "~/.cache/yolobatch/images"  # shared, unless every node pulls for itself
    insecure_registry: bool = False
    binds: Lines = []
    run_options: Lines = []

    @model_validator(mode="after")
    def _validate_steps(self) -> Self:
        for name in self.steps.keys() - set(_JOB_KINDS):
            raise ValueError(
                f"steps.{name} is not a step.{format_suggestion(name, _JOB_KINDS)} "
                f"The steps are {', '.join(_JOB_KINDS)}"
            )
        if len({self.resolve_resources(step).sbatch.get("clusters") for step in _JOB_KINDS}) > 1:
            raise ValueError("a job cannot wait for one on another cluster; give `clusters` once, in the top `sbatch`")
        return self

    def resolve_slurm_cluster(self) -> str | None:
        """Return the cluster that sbatch will submit to, or None for this machine's default cluster."""
        profile_cluster = self.resolve_resources("train").sbatch.get("clusters")
        name = profile_cluster or os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS") or None
        if name and ("," in name or name == "all"):
            raise UserError(
                f"SLURM would spread the jobs over the clusters {name}, where they cannot wait for each other. "
                "Name one in the profile: `sbatch: {clusters: NAME}`."
            )
        return name

    def list_setup_lines(self) -> list[str]:
        return [line for resources in (self, *self.steps.values()) for line in resources.setup]

    def resolve_resources(self, step: str) -> JobResources:
        step_resources = self.steps.get(step) or self.steps.get(_FALLBACK_STEPS.get(step, step), JobResources())
        values = self.model_dump(include=set(JobResources.model_fields)) | step_resources.model_dump(exclude_unset=True)
        return JobResources.model_validate(
            values | {"setup": self.setup + step_resources.setup, "sbatch": self.sbatch | step_resources.sbatch}
        )


def read_profile(name: str) -> Profile:
    if name == "default":
        return Profile()
    file = Location.from_url(name)
    if file.get_kind() != "file":
        raise UserError(f"The cluster profile {file} does not exist. Give a YAML file, or `default` for none.")
    return validate_model(Profile, parse_yaml(file.read_with_limit(MAX_YAML_BYTES), str(file)), str(file))
