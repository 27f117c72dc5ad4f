"""Running a sweep's child runs in waves: the trials of a search, or the folds of a cross-validation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from yolobatch.config.options import JobContext, Resources
from yolobatch.pipeline.completion import CompletionIndex
from yolobatch.pipeline.graph import DATASET, MODEL
from yolobatch.pipeline.job import UNFINISHED, Job, execute_step
from yolobatch.pipeline.pipeline import Pipeline
from yolobatch.pipeline.replace import (
    get_replacement_pipeline,
    promote_replacement,
    start_replacement,
    sweep_needs_replacement,
)
from yolobatch.pipeline.sweep_state import get_result_file, write_pending_children
from yolobatch.workspace.layout import Workspace


def train_child(
    parent: Pipeline,
    child_workspace: Workspace,
    dataset: str,
    overrides: Mapping[str, Any],
    resources: Resources,
    context: JobContext,
) -> None:
    """Train a child run with the options of `parent` and `overrides`. It resumes like any other run."""
    pipeline = Pipeline.from_values(MODEL, child_workspace, parent.to_values() | dict(overrides)).pin_step(
        DATASET, dataset
    )
    for step in pipeline.steps:
        execute_step(pipeline.with_target(step.name), resources, context)


def run_waves(
    job: Job[Any],
    select: Callable[[CompletionIndex, Sequence[int]], list[int]],
    run_child: Callable[[CompletionIndex, int], None],
) -> str:
    """Run all waves in sequence or, in a cluster job, only one selection or the given child runs.

    `select` receives the indices of the child runs that have ended, and returns those of the next wave. Return
    UNFINISHED if the sweep is not complete.
    """
    context, step, workspace = job.context, job.completion_index.pipeline.step, job.workspace
    completion_index, children = job.completion_index, context.children
    if is_replacement := sweep_needs_replacement(completion_index):
        if not children:
            start_replacement(completion_index)
        completion_index = CompletionIndex(get_replacement_pipeline(completion_index.pipeline))
    while True:
        if not context.select:
            for child_index in children:
                if not get_result_file(step, completion_index.workspace, child_index).exists():
                    run_child(completion_index, child_index)
            if context.children:
                return UNFINISHED
        children = select(completion_index, children)
        write_pending_children(step, workspace, children)
        if not children:
            break
        if context.select:
            return UNFINISHED
    if is_replacement:
        promote_replacement(job.completion_index.pipeline)
    return ""
