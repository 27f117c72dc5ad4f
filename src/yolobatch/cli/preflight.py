"""Checks that run before any step, so that a command fails before dataset preparation or the wait for a GPU."""

import importlib.util
import shutil

from yolobatch.config.export_formats import EXPORT_FORMATS
from yolobatch.config.options import Resources
from yolobatch.errors import UserError
from yolobatch.models.weights.inputs import ModelReference
from yolobatch.pipeline.graph import MODEL, Step
from yolobatch.pipeline.pipeline import Pipeline


def check_gpus(resources: Resources) -> None:
    """Raise UserError if the requested GPUs are unavailable. torch is not imported if the CPU is certain to be used."""
    if not _is_installed("torch"):  # without torch, `require_packages` accepts only an exported model
        return
    if resources.device != "cpu" and (resources.device != "auto" or resources.gpus or shutil.which("nvidia-smi")):
        devices = importlib.import_module("yolobatch.inference.devices")
        devices.choose_devices(resources.device, resources.gpus, resources.ranks)


def require_packages(steps: list[Step], pipeline: Pipeline) -> None:
    runtime = ModelReference.from_fingerprint(pipeline.workspace, pipeline.pinned.get(MODEL, "")).runtime
    if runtime and steps and not _is_installed(runtime):
        raise UserError(f"This export needs the package {runtime}. docs/export.md says how to install it.")
    torch_steps = [step for step in steps if step.needs_torch and (not runtime or step.name == "export")]
    if torch_steps and not _is_installed("ultralytics"):
        raise UserError(
            "This environment has no torch: it holds the launcher alone, or what runs an ONNX or OpenVINO export. "
            "Give an --image or such an export, or install all of yolobatch."
        )
    for name in (name for step in steps for name in getattr(pipeline.options[step.name], "formats", [])):
        if not all(map(_is_installed, packages := EXPORT_FORMATS[name].packages)):
            raise UserError(
                f"--formats {name} needs {' and '.join(packages)}. Install yolobatch with its extra [{name}]."
            )


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
