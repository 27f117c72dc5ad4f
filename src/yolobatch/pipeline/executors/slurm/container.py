"""Running a step in a container image. Only an argument list and environment variables are passed to it."""

import csv
import io
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from msgspec import Struct

from yolobatch.config.options import Launch
from yolobatch.errors import UserError
from yolobatch.pipeline.executors.slurm.profile import Profile
from yolobatch.pipeline.executors.slurm.runtimes import RUNTIMES
from yolobatch.runtime.console import log

BUILT_IMAGE_VARIABLE = "YOLOBATCH_BUILT_IMAGE"  # the Makefile sets it to the SIF of `make sif`, if that exists

# These variables would make the container load the host's packages.
_HOST_VARIABLE_PATTERN = re.compile(r"PYTHON|LD_|VIRTUAL_ENV|CONDA_")


class Container(Struct):
    runtime: str
    image: str  # a path, or a reference with its scheme
    cache: str
    insecure: bool
    binds: list[str]
    options: list[str]
    pinned: str | None = None  # a file to which the pull job writes the SIF's path, so that all jobs use one image

    @property
    def needs_pull(self) -> bool:
        return RUNTIMES[self.runtime].runs_files and "://" in self.image


def resolve_container(launch: Launch, profile: Profile) -> Container | None:
    image = launch.image or profile.image or os.environ.get(BUILT_IMAGE_VARIABLE)
    if profile.runtime == "none" and launch.image not in (None, "none"):
        raise UserError(f"--image {image} was given, but the profile has `runtime: none`. Leave out one of the two.")
    if not image or "none" in (image, profile.runtime):
        return None
    path = Path(image).expanduser()
    is_file = "://" not in image and (image.endswith(".sif") or image[0] in "/.~")
    if is_file and not path.exists():
        raise UserError(
            f"The image {path} does not exist. Give a SIF, such as `make image sif` builds, or a reference."
        )
    runtime: str = profile.runtime
    if runtime == "auto":
        # A compute node may load Apptainer as a module, and Podman is often installed only on login nodes.
        loads_apptainer = re.search("apptainer|singularity", " ".join(profile.list_setup_lines()), re.IGNORECASE)
        installed_runtimes = (name for name in RUNTIMES if shutil.which(name))
        runtime = "apptainer" if is_file or loads_apptainer else next(installed_runtimes, "apptainer")
    if is_file and not RUNTIMES[runtime].runs_files:
        raise UserError(f"{runtime} cannot run the file {path}. Give a registry's reference, or use Apptainer.")
    image = str(path.resolve()) if is_file else RUNTIMES[runtime].normalize_reference(image)
    return Container(runtime, image, profile.image_cache, profile.insecure_registry, profile.binds, profile.run_options)


def pull_image(container: Container) -> str:
    """Pull the image reference and return its SIF's path. Apptainer caches by digest, so it converts an image once."""
    from filelock import FileLock

    cache = Path(os.path.expandvars(container.cache)).expanduser().resolve()
    cache.mkdir(parents=True, exist_ok=True)
    flags = ["--no-https", *container.options] if container.insecure else container.options
    command = [_find_runtime_program(container), "exec", *flags, container.image, "printenv", "SINGULARITY_NAME"]
    # Concurrent pulls corrupt a shared cache, and a pull can fill a small /tmp.
    with FileLock(cache / "lock"), tempfile.TemporaryDirectory(dir=cache) as temporary_directory:
        directories = {"CACHEDIR": str(cache), "TMPDIR": temporary_directory}
        prefix = Path(command[0]).name.upper()
        environment = build_job_environment(container) | {
            f"{prefix}_{name}": path for name, path in directories.items()
        }
        result = subprocess.run(command, env=environment, cwd="/", capture_output=True, text=True, check=False)
    files = [file for file in cache.glob("cache/*/*") if file.name == result.stdout.strip()]
    if result.returncode or not files:
        raise UserError(
            f"Could not pull and start {container.image}: {' '.join(result.stderr.strip().splitlines()[-1:])} "
            "If compute nodes are offline, set `pull: login` in the profile."
        )
    log.info(f"{container.image} is {files[0]}")
    return str(files[0])


def build_container_command(container: Container, directories: dict[str, bool], on_gpu: bool) -> list[str]:
    """Return the prefix of a command that runs in the image. `directories` maps mounts to whether they are writable."""
    directories = directories | {tempfile.gettempdir(): True}
    # Mount parents before their subdirectories, also if a symlink gives a directory two paths.
    ordered = sorted(directories, key=lambda directory: (Path(directory).resolve(), directories[directory]))
    mounts = [part for directory in ordered for part in ("--mount", _format_mount(directory, directories[directory]))]
    image = container.image
    if container.needs_pull:
        image = Path(container.pinned).read_text() if container.pinned else pull_image(container)
    flags = RUNTIMES[container.runtime].build_arguments(container.binds, on_gpu, container.insecure)
    return [_find_runtime_program(container), *flags, *mounts, *container.options, image]


def build_job_environment(container: Container | None) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not (container and _HOST_VARIABLE_PATTERN.match(name))}


def _format_mount(directory: str, writable: bool) -> str:
    """Return a `--mount` value. Every runtime parses it as CSV, so quoting preserves any path."""
    text = io.StringIO()
    csv.writer(text).writerow(
        ["type=bind", f"source={directory}", f"destination={directory}", *([] if writable else ["ro"])]
    )
    return text.getvalue().removesuffix("\r\n")


def _find_runtime_program(container: Container) -> str:
    if not (program := next(filter(None, map(shutil.which, RUNTIMES[container.runtime].programs)), None)):
        raise UserError(
            f"{container.runtime} was not found on {os.uname().nodename}. Load it under `setup` in the profile, "
            "or use the submitting environment, after `make setup`, with --image none."
        )
    return program
