"""Computing each step's SLURM resource request."""

import math
import os
import statistics
from collections import defaultdict
from typing import Any

from yolobatch.config.options import DeviceResources
from yolobatch.errors import UserError
from yolobatch.pipeline.executors.slurm.inventory import ClusterInventory, Node, SubmitLimit
from yolobatch.pipeline.executors.slurm.profile import Profile
from yolobatch.pipeline.graph import STEPS, Step

PULL = Step("pull", (), scope="dataset")  # runs outside the image, and writes nothing to OUT

_CPUS_PER_GPU = 8  # to decode images as fast as a GPU trains on them
_FALLBACK_CPU_COUNT = 4  # few GPU nodes have fewer
_PULL_CPUS, _PULL_MEMORY_MB = 8, 16384  # mksquashfs sizes its buffers by node memory, and may buffer the whole image


class RequestBuilder:
    def __init__(self, resources: DeviceResources, profile: Profile) -> None:
        self._profile, self._ranks = profile, resources.ranks
        self.cluster = profile.resolve_slurm_cluster()
        self._inventory = ClusterInventory(self.cluster)
        self.has_gpus = resources.device != "cpu" or resources.gpus is not None
        if self.has_gpus and resources.device == "cpu" and not profile.pretend_gpus:
            raise UserError("--gpus with --device cpu would hold GPUs without using them. Leave out one of the two.")
        self.count_nodes(STEPS["train"])  # rejects an uneven distribution of GPUs before any work

    def count_nodes(self, step: Step) -> int:
        if step.gpus != "all" or self._ranks == 1:
            return 1
        gpu_type = self._profile.resolve_resources(step.name).gpu_type
        per_node = self._profile.gpus_per_node or max(
            (node.count_gpus(gpu_type) for node in self._list_nodes(step)), default=0
        )
        nodes = math.ceil(self._ranks / (per_node or self._ranks))
        if self._ranks % nodes:
            raise UserError(
                f"{self._ranks} GPUs cannot be shared evenly by {nodes} nodes of {per_node}. "
                f"Ask for {nodes * math.ceil(self._ranks / nodes)}, or {(nodes - 1) * per_node}."
            )
        return nodes

    def count_gpus(self, step: Step) -> int:
        """Return the total number of GPUs of `step`, over all its nodes."""
        return {"none": 0, "one": 1, "all": self._ranks}[step.gpus] * self.has_gpus

    def build_sbatch_options(self, step: Step) -> dict[str, Any]:
        """Return the sbatch options of `step`, by long option name."""
        resources, gpus = self._profile.resolve_resources(step.name), self.count_gpus(step) // self.count_nodes(step)
        cpus = (resources.cpus or self._compute_default_cpus(step, gpus)) * max(gpus, 1)
        request: dict[str, Any] = {"nodes": self.count_nodes(step), "cpus-per-task": cpus}
        if gpus:
            type_prefix = f"{resources.gpu_type}:" if resources.gpu_type else ""
            request |= (
                {"gres": f"gpu:{type_prefix}{gpus}"}
                if resources.use_gres
                else {"gpus-per-node": f"{type_prefix}{gpus}"}
            )
        request |= self._get_profile_options(step)
        if step is PULL and (memory_mb := self._compute_pull_memory_mb(cpus)):
            request["mem"] = f"{memory_mb}M"
        return request

    def compute_array_width(self, steps: list[Step]) -> int:
        """Return the maximum number of tasks per array. With more shards, a task runs several in sequence."""
        steps_by_limit: dict[SubmitLimit, list[Step]] = defaultdict(list)
        profile_limit = SubmitLimit(jobs, "--all") if (jobs := self._profile.max_queued_jobs) else None
        for step in steps:
            if limit := profile_limit or self._inventory.find_submit_limit(self._get_profile_options(step)):
                steps_by_limit[limit].append(step)
        widths = [1000, self._inventory.get_max_array_size() or 1000]
        for limit, group in steps_by_limit.items():
            if (available_jobs := self._inventory.count_available_jobs(limit)) < len(group):
                raise UserError(
                    f"This needs {len(group)} jobs, and the site's limit of {limit.jobs} queued jobs allows "
                    f"{max(available_jobs, 0)}. Nothing was submitted. Wait for other jobs to end, or submit in "
                    "parts, each with --wait: `prepare`, `anchors`, `train`, then `run`."
                )
            if array_count := sum(step.array for step in group):
                widths.append((available_jobs - len(group)) // array_count + 1)
        return min(widths)

    def _get_profile_options(self, step: Step) -> dict[str, Any]:
        """Return the sbatch options that the profile specifies directly."""
        resources = self._profile.resolve_resources(step.name)
        options: dict[str, Any] = resources.model_dump(include={"partition", "account", "qos", "constraint", "time"})
        options["mem"] = resources.memory and resources.memory.upper().removesuffix("B")
        options |= {option: True if value == "true" else value for option, value in resources.sbatch.items()}
        return {option: value for option, value in options.items() if value not in (None, "false")}

    def _list_nodes(self, step: Step) -> list[Node]:
        return self._inventory.list_eligible_nodes(self._get_profile_options(step))

    def _compute_default_cpus(self, step: Step, gpus: int) -> int:
        """Return the default CPU count per GPU for `gpus` GPUs per node, or per job if `gpus` is 0."""
        if step is PULL:
            return _limit_to_median_cpus([node.cpus for node in self._list_nodes(step)], _PULL_CPUS)
        if not gpus:
            return 1 if step.gpus == "none" else _FALLBACK_CPU_COUNT
        # At most the node's CPUs per GPU, so that CPUs remain for the node's other GPUs.
        gpu_type = self._profile.resolve_resources(step.name).gpu_type
        eligible_nodes = [node for node in self._list_nodes(step) if node.count_gpus(gpu_type) >= gpus]
        cpus_per_gpu = [node.cpus // max(node.count_gpus(), node.count_gpus(gpu_type)) for node in eligible_nodes]
        return _limit_to_median_cpus(cpus_per_gpu, _CPUS_PER_GPU)

    def _compute_pull_memory_mb(self, cpus: int) -> int | None:
        """Return the pull job's memory, or None unless the default is too small: some sites reject memory requests."""
        options = self._get_profile_options(PULL)
        if options.keys() & {"mem", "mem-per-cpu"} or os.environ.keys() & {"SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU"}:
            return None
        memory_mb = min([_PULL_MEMORY_MB, *(node.memory_mb for node in self._list_nodes(PULL))])
        return (
            memory_mb if (self._inventory.get_default_memory_mb(options, cpus) or memory_mb) < memory_mb // 2 else None
        )


def _limit_to_median_cpus(cpus: list[int], max_cpus: int) -> int:
    """Return the median of `cpus`, at most `max_cpus`. With the minimum, a few small nodes would slow every job."""
    return max(1, min(max_cpus, statistics.median_low(cpus or [_FALLBACK_CPU_COUNT])))
