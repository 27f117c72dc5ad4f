"""The command-line differences between container runtimes."""

import os
import re
import shutil

from yolobatch.runtime.resource_limits import list_allocated_gpus

_PODMAN_HELPERS = "/usr/libexec/podman:/usr/lib/podman:/usr/local/libexec/podman:/usr/local/lib/podman"
_FORWARDED_VARIABLE_PATTERN = re.compile(
    r"(AWS|AZURE|GOOGLE|GCSFS|FSSPEC|YOLOBATCH|NCCL|GLOO|OMP)_.*|HOME|TMPDIR|\w+_proxy", re.IGNORECASE
)


class Apptainer:
    runs_files = True  # an image reference must first be pulled into a SIF

    def __init__(self, *programs: str) -> None:
        self.programs = programs

    def normalize_reference(self, image: str) -> str:
        return image if "://" in image else f"docker://{image}"

    def build_arguments(self, binds: list[str], on_gpu: bool, insecure: bool) -> list[str]:
        return ["--quiet", "exec", *(["--nv"] if on_gpu else []), *(f"--bind={bind}" for bind in binds)]


class _Engine:
    runs_files = False
    programs: tuple[str, ...]

    def normalize_reference(self, image: str) -> str:
        return image.removeprefix("docker://")

    def build_arguments(self, binds: list[str], on_gpu: bool, insecure: bool) -> list[str]:
        flags = ["run", "--rm", "--network=host", "--ipc=host", f"--user={os.getuid()}:{os.getgid()}"]
        # An engine uses the node's GPU indices, not indices relative to the job's allocation.
        flags += self._build_engine_flags(list_allocated_gpus() if on_gpu else None, insecure)
        flags += [f"--volume={bind}" for bind in binds]
        # Pass only the variables' names, so that no value appears on the command line.
        return flags + [f"--env={name}" for name in sorted(os.environ) if _FORWARDED_VARIABLE_PATTERN.fullmatch(name)]

    def _build_engine_flags(self, gpus: list[str] | None, insecure: bool) -> list[str]:
        """Return the engine-specific flags. The step must not be PID 1, for which the kernel drops SIGTERM."""
        raise NotImplementedError


class Docker(_Engine):
    programs = ("docker",)

    def _build_engine_flags(self, gpus: list[str] | None, insecure: bool) -> list[str]:
        return [*_build_group_flags(), "--init", *([] if gpus is None else [f'--gpus="device={",".join(gpus)}"'])]


class Podman(_Engine):
    programs = ("podman",)

    def _build_engine_flags(self, gpus: list[str] | None, insecure: bool) -> list[str]:
        init = shutil.which("catatonit", path=f"{_PODMAN_HELPERS}:{os.environ.get('PATH', '')}")  # packaged separately
        flags = ["--init", f"--init-path={init}"] if init else ["--pid=host"]
        flags += _build_group_flags() if os.getuid() == 0 else ["--userns=keep-id", "--group-add=keep-groups"]
        if insecure:
            flags.append("--tls-verify=false")
        return flags + [f"--device=nvidia.com/gpu={gpu}" for gpu in gpus or []]


def _build_group_flags() -> list[str]:
    return [f"--group-add={group}" for group in os.getgroups()]


# In order of preference.
RUNTIMES: dict[str, Apptainer | _Engine] = {
    "apptainer": Apptainer("apptainer", "singularity"),
    "singularity": Apptainer("singularity", "apptainer"),
    "podman": Podman(),
    "docker": Docker(),
}
