"""The CPU, memory and GPU limits of a job. On a cluster, the machine's totals include other users' jobs."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROC = Path("/proc/self")
_UNLIMITED = 1 << 62  # cgroups v1 represent "unlimited" as a number above this


def count_usable_cores(limit: int | None) -> int:
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, limit or allowed)


def get_usable_memory_bytes(limit_mb: int | None) -> int:
    import psutil

    return min(filter(None, [psutil.virtual_memory().available, (limit_mb or 0) << 20, read_memory_limit_bytes()]))


def read_memory_limit_bytes() -> int | None:
    """Return the lowest SLURM or cgroup memory limit, which this process shares with the rest of its job."""
    limits = [_read_slurm_memory_mb() << 20, *_read_cgroup_limits_bytes()]
    return min((limit for limit in limits if 0 < limit < _UNLIMITED), default=None)


def list_allocated_gpus() -> list[str]:
    """Return the node-level indices of the GPUs that SLURM allocated to this job on this node."""
    gpu_list = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")
    return gpu_list.split(",") if gpu_list else []


def _read_slurm_memory_mb() -> int:
    """Return SLURM's memory limit, or 0 if it is unset. A site may enforce it by polling, without a cgroup."""

    def read_int(name: str) -> int:
        return int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0

    per_gpu_total_mb = read_int("MEM_PER_GPU") * (read_int("GPUS_ON_NODE") or len(list_allocated_gpus()))
    return read_int("MEM_PER_NODE") or per_gpu_total_mb or read_int("MEM_PER_CPU") * (read_int("CPUS_ON_NODE") or 1)


def _read_cgroup_limits_bytes() -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and its ancestors.

    SLURM sets the limit on the job's cgroup, and runs the task two or three levels below it.
    """
    for directory, root, name in _find_memory_cgroups():
        for group in (directory, *directory.parents):
            with suppress(OSError, ValueError):  # no such file at this level, or "max"
                if group.is_relative_to(root):
                    yield int((group / name).read_text())


def _find_memory_cgroups() -> Iterator[tuple[Path, Path, str]]:
    """Yield this process's cgroup directory, its mount point and the limit's file name, for cgroups v1 and v2."""
    try:
        groups, mounts = ((_PROC / name).read_text(errors="replace").splitlines() for name in ("cgroup", "mountinfo"))
    except OSError:
        return
    cgroup_paths = {
        controller: Path(path)
        for _, controllers, path in (line.split(":", 2) for line in groups)
        for controller in controllers.split(",")
    }
    for mount in mounts:
        _, _, _, mount_root, mount_point, *_, filesystem, _, options = mount.split(" ")
        if filesystem == "cgroup2":
            path, name = cgroup_paths.get(""), "memory.max"
        elif filesystem == "cgroup" and "memory" in options.split(","):
            path, name = cgroup_paths.get("memory"), "memory.limit_in_bytes"
        else:
            continue
        # A container mounts only its subtree of the cgroup hierarchy.
        relative_path = path.relative_to(mount_root) if path and path.is_relative_to(mount_root) else ""
        yield Path(mount_point, relative_path), Path(mount_point), name
