"""Identifying the outputs of a run that was written before checksum manifests were kept."""

import re

from yolobatch.workspace.layout import Workspace
from yolobatch.workspace.managed_directory import UNVERIFIED

# The files that those releases wrote in subdirectories of a run.
_LEGACY_NESTED_OUTPUTS = re.compile(
    r"export/(model\.(onnx|torchscript|pt)|ncnn/model\.(param|bin|h))|tensorboard/events\.out\.tfevents\.\d{6}"
)


def predates_checksums(workspace: Workspace) -> bool:
    return workspace.run_state.exists() and not workspace.run_files.has_checksums()


def list_legacy_outputs(workspace: Workspace, output_names: set[str]) -> dict[str, str]:
    """Return the run's initial checksum manifest: its existing files under `output_names`, as unverified."""
    names = output_names | {"hyp.yaml"}
    paths = workspace.run_files.list_files(names) if predates_checksums(workspace) else []
    return {path: UNVERIFIED for path in paths if path in names or _LEGACY_NESTED_OUTPUTS.fullmatch(path)}
