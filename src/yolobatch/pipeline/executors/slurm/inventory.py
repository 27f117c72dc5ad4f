"""A cluster's nodes, partitions and limits. All are optional: a site may disable accounting or restrict access."""

import getpass
import os
import re
from functools import cached_property
from typing import Any, NamedTuple

from yolobatch.pipeline.executors.slurm import queue

_MIG_SLICE = re.compile(r"\d+g\.\d+gb")


class Node(NamedTuple):
    cpus: int  # the maximum for one job
    memory_mb: int
    gpus_by_type: dict[str, int]

    def count_gpus(self, gpu_type: str | None = None) -> int:
        """Return the number of GPUs of `gpu_type` or, without one, of all GPUs other than MIG slices."""
        if gpu_type:
            return self.gpus_by_type.get(gpu_type.lower(), 0)
        return sum(count for name, count in self.gpus_by_type.items() if not _MIG_SLICE.search(name))


class SubmitLimit(NamedTuple):
    jobs: int
    squeue_filter: str  # squeue's filter for the jobs that count against it


class ClusterInventory:
    """Cached queries about one cluster. An `options` parameter holds the sbatch options of one job."""

    def __init__(self, cluster: str | None = None) -> None:
        self._cluster = cluster

    @cached_property
    def partitions(self) -> dict[str, dict[str, str]]:
        """The partitions by name, with the default partition first."""
        partitions = sorted(
            queue.query_scontrol("partition", cluster=self._cluster), key=lambda fields: fields.get("Default") != "YES"
        )
        return {partition["PartitionName"]: partition for partition in partitions if "PartitionName" in partition}

    def list_eligible_nodes(self, options: dict[str, Any]) -> list[Node]:
        """Return the nodes that match the job's partition and constraint."""
        nodes, constraint = [], _get_sbatch_option(options, "constraint")
        for partition in self._select_partitions(options):
            cpu_limit = _parse_integer(partition.get("MaxCPUsPerNode"))
            for node in self._nodes:
                is_member = partition["PartitionName"] in node.get("Partitions", "").split(",")
                if is_member and _has_features(node.get("AvailableFeatures", "").split(","), constraint):
                    cpus = _parse_integer(node.get("CPUEfctv") or node.get("CPUTot")) or 1
                    memory_mb = (_parse_integer(node.get("RealMemory")) or 0) - (
                        _parse_integer(node.get("MemSpecLimit")) or 0
                    )
                    nodes.append(Node(min(cpus, cpu_limit or cpus), memory_mb, _parse_gres(node.get("Gres", ""))))
        return nodes

    def get_default_memory_mb(self, options: dict[str, Any], cpus: int) -> int | None:
        """Return the memory of a job that requests none, or None if it is unlimited or unknown."""
        for settings in [*self._select_partitions(options)[:1], self._slurm_config]:
            if per_cpu := _parse_integer(settings.get("DefMemPerCPU")):
                return per_cpu * cpus
            if per_node := _parse_integer(settings.get("DefMemPerNode")):
                return per_node
        return None

    def get_max_array_size(self) -> int | None:
        return _parse_integer(self._slurm_config.get("MaxArraySize"))

    def find_submit_limit(self, options: dict[str, Any]) -> SubmitLimit | None:
        """Return the first submit limit that is set, in SLURM's order: partition QOS, job QOS, association."""
        if "limits" not in self._slurm_config.get("AccountingStorageEnforce", ""):
            return None
        partition = next(iter(self._select_partitions(options)), {})
        account = _get_sbatch_option(options, "account") or self._default_account
        partition_names = (partition.get("PartitionName"), "")
        rows = [
            row
            for partition_name in partition_names
            for row in self._associations
            if row[:2] == [account.lower(), partition_name]
        ]
        _, _, account_limit, default_qos, allowed_qos = rows[0] if rows else [""] * 5
        job_qos = (
            _get_sbatch_option(options, "qos")
            or default_qos
            or (allowed_qos if "," not in allowed_qos else "")
            or "normal"
        )
        partition_qos = partition.get("QoS", "")
        same_qos_partitions = ",".join(
            name for name, other in self.partitions.items() if other.get("QoS") == partition_qos
        )
        partition_limit, _ = self._qos.get(partition_qos, ("", ""))
        job_qos_limit, flags = self._qos.get(job_qos.lower(), ("", ""))
        limits = [(partition_limit, f"--partition={same_qos_partitions}"), (job_qos_limit, f"--qos={job_qos}")]
        if "OverPartQOS" in flags:
            limits.reverse()
        limits.append((account_limit, f"--account={account}"))
        return next((SubmitLimit(int(jobs), squeue_filter) for jobs, squeue_filter in limits if jobs.isdecimal()), None)

    def count_available_jobs(self, limit: SubmitLimit) -> int:
        """Return how many more jobs this user may queue under `limit`. Each array task counts as one job."""
        arguments = ["--noheader", "--all", "--array", f"--user={os.getuid()}", limit.squeue_filter, "--format=%i"]
        lines = queue.try_command("squeue", *arguments, cluster=self._cluster).splitlines()
        return limit.jobs - sum(line[:1].isdecimal() for line in lines)

    def _select_partitions(self, options: dict[str, Any]) -> list[dict[str, str]]:
        names = (
            requested.split(",")
            if (requested := _get_sbatch_option(options, "partition"))
            else list(self.partitions)[:1]
        )
        return [self.partitions[name] for name in names if name in self.partitions]

    @cached_property
    def _nodes(self) -> list[dict[str, str]]:
        return queue.query_scontrol("node", cluster=self._cluster)

    @cached_property
    def _slurm_config(self) -> dict[str, str]:
        text = queue.try_command("scontrol", "show", "config", cluster=self._cluster)
        return dict(re.findall(r"^(\w+) *= (.*)$", text, re.MULTILINE))

    @cached_property
    def _associations(self) -> list[list[str]]:
        filters = f"user={getpass.getuser()}", f"cluster={self._slurm_config.get('ClusterName')}"
        return _query_accounting(
            "association", *filters, columns=["account", "partition", "maxsubmit", "defaultqos", "qos"]
        )

    @cached_property
    def _default_account(self) -> str:
        return next((row[0] for row in _query_accounting("user", getpass.getuser(), columns=["defaultaccount"])), "")

    @cached_property
    def _qos(self) -> dict[str, tuple[str, str]]:
        rows = _query_accounting("qos", columns=["name", "maxsubmitjobsperuser", "flags"])
        return {name: (jobs, flags) for name, jobs, flags in rows}


def _query_accounting(*entity: str, columns: list[str]) -> list[list[str]]:
    text = queue.try_command("sacctmgr", "--noheader", "--parsable2", "show", *entity, f"format={','.join(columns)}")
    return [row for line in text.splitlines() if len(row := line.split("|")) == len(columns)]


def _get_sbatch_option(options: dict[str, Any], name: str) -> str:
    return options.get(name) or os.environ.get(f"SBATCH_{name.upper()}", "")


def _parse_integer(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None


def _parse_gres(gres: str) -> dict[str, int]:
    """Return GPU counts by type from a string such as gpu:a100:4(S:0-1),gpu:1g.5gb:7,tmp:100G."""
    counts: dict[str, int] = {}
    for resource in re.sub(r"\([^)]*\)", "", gres).lower().split(","):
        if match := re.fullmatch(r"gpu:(?:([^:]*):)?(\d+)", resource):
            counts[match[1] or ""] = counts.get(match[1] or "", 0) + int(match[2])
    return counts


def _has_features(features: list[str], constraint: str) -> bool:
    """Return whether `features` satisfy `constraint`. A constraint with brackets or counts is left to SLURM."""
    if not constraint or re.search(r"[\[(*!]", constraint):
        return True
    return any(set(re.split("[&,]", choice)) <= set(features) for choice in constraint.split("|"))
