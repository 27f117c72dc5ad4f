"""The files that steps write to a run directory, which may also contain the user's files."""

from collections.abc import Iterable

from yolobatch.pipeline.graph import STEPS, Step
from yolobatch.pipeline.pipeline import Pipeline
from yolobatch.pipeline.run_migration import list_legacy_outputs, predates_checksums
from yolobatch.workspace.layout import Workspace
from yolobatch.workspace.managed_directory import make_conflict_error

_RUN_STEPS = [step for step in STEPS.values() if step.scope == "run"]


def reject_unmanaged_outputs(steps: Iterable[Step], pipeline: Pipeline) -> None:
    """Raise UserError if `steps` would overwrite an unmanaged file.

    This check runs before any step. A file that appears later is backed up under OUT/kept before it is replaced.
    """
    if predates_checksums(workspace := pipeline.workspace):
        return
    names: set[str] = set()
    for step in (step for step in steps if step.scope == "run"):
        names.update(step.resolve_outputs(pipeline.options[step.name]) if step.resolve_outputs else step.shared_outputs)
    if unmanaged_files := workspace.run_files.find_unmanaged_files(names):
        raise make_conflict_error(workspace.run, unmanaged_files, "Move them elsewhere, or use a new --name.")


def initialize_run_checksums(workspace: Workspace) -> None:
    workspace.run_files.initialize_checksums(lambda: list_legacy_outputs(workspace, _collect_output_names(_RUN_STEPS)))


def list_output_files(steps: Iterable[Step], workspace: Workspace) -> list[str]:
    return workspace.run_files.list_files(sorted(_collect_output_names(steps)))


def discard_run(workspace: Workspace, *extra_names: str) -> None:
    """Delete the managed outputs and state of a child run or a replacement, and the files in `extra_names`."""
    if workspace.get_replacement().run_state.exists():
        discard_run(workspace.get_replacement())
    initialize_run_checksums(workspace)
    for step in _RUN_STEPS:  # markers first, so that a partly deleted run is never considered complete
        (workspace.run_state / step.name).remove()
    workspace.run_files.discard_files(
        [*list_output_files(_RUN_STEPS, workspace), *workspace.run_files.list_files(extra_names)]
    )
    for file in (*workspace.checkpoints, workspace.run_state):
        file.remove()
    workspace.run_files.remove_if_empty()


def _collect_output_names(steps: Iterable[Step]) -> set[str]:
    return {name for step in steps for name in step.shared_outputs}
