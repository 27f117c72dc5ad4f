"""A sweep's stored state, next to its completion marker: its plan, and its child runs' results and workspaces."""

from yolobatch.pipeline.completion import get_marker_directory
from yolobatch.pipeline.graph import STEPS, Step
from yolobatch.pipeline.outputs import discard_run
from yolobatch.pipeline.run_metadata import RunMetadata, read_metadata
from yolobatch.storage import Location
from yolobatch.workspace.layout import Workspace, read_json, write_json

SWEEP_STEPS = [step for step in STEPS.values() if step.children]
CHILD_HYP = "hyp.yaml"  # in the directory of a child run that has its own hyperparameters

_PLAN, _PENDING = "plan.json", "pending.json"


def read_plan[Plan: RunMetadata](step: Step, workspace: Workspace, plan_type: type[Plan]) -> Plan | None:
    return read_metadata(get_marker_directory(step, workspace) / _PLAN, plan_type)


def write_plan(step: Step, workspace: Workspace, plan: RunMetadata) -> None:
    write_json(get_marker_directory(step, workspace) / _PLAN, plan)


def read_sweep_plans(workspace: Workspace) -> dict[str, RunMetadata]:
    """Return the metadata of the sweeps that have started in `workspace`, by step name."""
    return {step.name: plan for step in SWEEP_STEPS if (plan := read_plan(step, workspace, RunMetadata))}


def get_results_directory(step: Step, workspace: Workspace) -> Location:
    return get_marker_directory(step, workspace) / "outcomes"


def get_result_file(step: Step, workspace: Workspace, child_index: int) -> Location:
    """Return the result file that a child run writes last."""
    return get_results_directory(step, workspace) / f"{child_index}.json"


def read_pending_children(step: Step, workspace: Workspace) -> list[int]:
    """Return the indices of the child runs in the current wave."""
    return read_json(get_marker_directory(step, workspace) / _PENDING)


def write_pending_children(step: Step, workspace: Workspace, child_indices: list[int]) -> None:
    write_json(get_marker_directory(step, workspace) / _PENDING, child_indices)


def get_child_workspace(step: Step, parent: Workspace, name: str) -> Workspace:
    return Workspace(parent.out.url, f"{_get_children_root(step, parent).name}/{name}")


def list_children(step: Step, parent: Workspace) -> dict[str, Workspace]:
    """Return the workspaces of the child runs that have started, by name."""
    children = {
        name: get_child_workspace(step, parent, name) for name in _get_children_root(step, parent).run.list_names()
    }
    return {name: child for name, child in children.items() if child.run_state.exists()}


def discard_children(step: Step, parent: Workspace) -> None:
    get_results_directory(step, parent).remove()
    for child in list_children(step, parent).values():
        discard_run(child, CHILD_HYP)
    _get_children_root(step, parent).run_files.remove_if_empty()


def discard_sweep(step: Step, workspace: Workspace) -> None:
    """Delete the plan first, so that an interrupted deletion does not leave a sweep that could be resumed."""
    (get_marker_directory(step, workspace) / _PLAN).remove()
    discard_children(step, workspace)
    discard_run(workspace)


def _get_children_root(step: Step, parent: Workspace) -> Workspace:
    assert step.children
    return Workspace(parent.out.url, f"{parent.name}/{step.children.name}s")
