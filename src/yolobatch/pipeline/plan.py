"""Planning which steps a command must run."""

import importlib
from types import ModuleType
from typing import NamedTuple

from yolobatch.data.discovery.source import Listing, compute_listing_digest, list_changed_files
from yolobatch.data.migrations.image_links import needs_link_migration
from yolobatch.errors import UserError
from yolobatch.pipeline.completion import CompletionIndex, get_marker_file
from yolobatch.pipeline.graph import DATASET, Step
from yolobatch.pipeline.outputs import reject_unmanaged_outputs
from yolobatch.pipeline.pipeline import Pipeline
from yolobatch.pipeline.run_metadata import find_run_conflicts, has_training_state, make_run_conflict_error


class ExecutionPlan(NamedTuple):
    pipeline: Pipeline
    steps: list[Step]
    listing: Listing | None  # of the source, if planning listed it


def import_step_module(step: Step) -> ModuleType:
    return importlib.import_module(f"yolobatch.jobs.{step.name}")


def inspect_pipeline(
    pipeline: Pipeline, at_source: bool, listing: Listing | None = None
) -> tuple[CompletionIndex, Listing | None]:
    """Return the completion index and the current source listing.

    The listing is None unless `at_source` is true and the first step has listed the source before.
    """
    first_step, completion_index = pipeline.steps[0], CompletionIndex(pipeline)
    if not (
        at_source
        and first_step.lists_source
        and get_marker_file(completion_index.resolve_marker_directory(first_step)).exists()
    ):
        return completion_index, None
    listing = listing or import_step_module(first_step).listing(pipeline.options[first_step.name], pipeline.workspace)
    # The index step migrates, so `prepare` must run it even if the source is unchanged.
    is_outdated = pipeline.step.scope == "dataset" and needs_link_migration(pipeline.workspace)
    return CompletionIndex(pipeline, "" if is_outdated else compute_listing_digest(listing)), listing


def make_plan(pipeline: Pipeline, at_source: bool) -> ExecutionPlan:
    """Return the missing or stale steps. Raise UserError, before any write, if they would invalidate a run.

    An up-to-date dataset is pinned, so that the next dataset preparation need not wait for these steps.
    """
    completion_index, listing = inspect_pipeline(pipeline, at_source)
    pending, workspace = completion_index.list_pending_steps(), pipeline.workspace
    for step in pending:
        if step.lists_source:
            import_step_module(step).check(pipeline.options[step.name], workspace)
    may_overwrite_training = (
        any(step.scope == "run" for step in pending) and has_training_state(workspace) and not pipeline.overwrite
    )
    if may_overwrite_training and (reasons := find_source_conflicts(completion_index, listing)):
        raise make_run_conflict_error(pipeline, reasons)
    reject_unmanaged_outputs(pending, pipeline)
    if (
        pending
        and any(DATASET in step.after for step in pipeline.steps)
        and (dataset := completion_index.get_dataset())
    ):
        if not dataset.exists():
            raise UserError(
                f"The dataset of {workspace.run} is not in {workspace.out}, as happens when a run is copied there. "
                "`evaluate --data SOURCE` scores it on other images, and `export` and `predict` need none."
            )
        pipeline = pipeline.pin_step(DATASET, dataset.id)
    return ExecutionPlan(pipeline, pending, listing)


def find_source_conflicts(completion_index: CompletionIndex, listing: Listing | None) -> list[str]:
    first_step, workspace = completion_index.pipeline.steps[0], completion_index.workspace
    if listing is None or first_step.scope != "dataset" or completion_index.find_marker(first_step.name):
        return find_run_conflicts(completion_index, [])
    return find_run_conflicts(
        completion_index, list_changed_files(completion_index.pipeline.options[first_step.name], workspace, listing)
    )
