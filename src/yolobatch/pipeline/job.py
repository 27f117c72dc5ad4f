"""Executing one step, or one shard of it. The same code runs locally, under SLURM and in a container."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from yolobatch.config.options import JobContext, Options, Resources
from yolobatch.data.discovery.source import Listing
from yolobatch.data.store.catalog import Dataset
from yolobatch.errors import UserError
from yolobatch.models.weights.inputs import ModelReference
from yolobatch.pipeline.completion import CompletionIndex, get_marker_file
from yolobatch.pipeline.graph import MODEL, list_steps_up_to
from yolobatch.pipeline.outputs import initialize_run_checksums
from yolobatch.pipeline.pipeline import Pipeline
from yolobatch.pipeline.plan import import_step_module, inspect_pipeline
from yolobatch.pipeline.replace import (
    get_replacement_pipeline,
    needs_replacement,
    promote_replacement,
    start_replacement,
)
from yolobatch.pipeline.run_metadata import find_run_conflicts, make_run_conflict_error
from yolobatch.workspace.layout import Workspace, write_json


@dataclass(frozen=True)
class Job[StepOptions: Options]:
    options: StepOptions
    resources: Resources
    context: JobContext
    completion_index: CompletionIndex
    shard: int
    shards: int
    listing: Listing | None  # the source listing, for a step with `lists_source`, if it is already available

    @property
    def workspace(self) -> Workspace:
        return self.completion_index.workspace

    @property
    def dataset(self) -> Dataset:
        dataset = self.completion_index.get_dataset()
        assert dataset
        return dataset

    @property
    def model(self) -> ModelReference:
        return ModelReference.from_fingerprint(self.workspace, self.completion_index.get_fingerprint(MODEL) or "")

    def get_shard_count(self, array_step: str) -> int:
        """Return the number of shards with which the upstream step `array_step` ran."""
        marker = self.completion_index.find_marker(array_step)
        assert marker
        return marker.shards


StepFunction = Callable[[Job[Any]], str | None]
UNFINISHED = "unfinished"  # returned by a step function that completed only part of its step


def execute_step(
    pipeline: Pipeline,
    resources: Resources,
    context: JobContext,
    shard: int = 0,
    shards: int = 1,
    work: StepFunction | None = None,
    listing: Listing | None = None,
) -> None:
    """Check the target's inputs, run it unless it is complete, and write its completion marker."""
    step, workspace, is_main_node = pipeline.step, pipeline.workspace, context.node_index == 0
    completion_index, listing = inspect_pipeline(pipeline, step.lists_source, listing)
    if needs_replacement(completion_index):
        completes_model = is_main_node and step.name == MODEL
        if completes_model:
            start_replacement(completion_index)
        execute_step(get_replacement_pipeline(pipeline), resources, context, shard, shards, work)
        if completes_model:
            promote_replacement(pipeline)
        return
    if completion_index.find_marker(step.name) or shard not in completion_index.list_missing_shards(step.name, shards):
        return
    # SLURM starts a job once its failed parent's record is purged, so a satisfied dependency does not imply success.
    upstream_names = {
        dependency.name for dependency in list_steps_up_to(step.name, pipeline.pinned, with_caches=False)[:-1]
    }
    for dependency in (
        dependency for dependency in pipeline.steps if dependency.name in upstream_names or dependency.name in step.uses
    ):
        is_left_to_main_node = dependency.scope == "run" and not is_main_node  # it may still be copying the anchors
        if not (is_left_to_main_node or completion_index.find_marker(dependency.name)):
            raise UserError(
                f"{step.name} needs {dependency.name}, which has not finished with these options in {workspace.out}. "
                f"Run python -m yolobatch.jobs.{dependency.name} first, or `yolobatch run` for all steps."
            )
    job = Job(pipeline.options[step.name], resources, context, completion_index, shard, shards, listing)
    with _raise_gc_threshold():
        work = work or import_step_module(step).run
    if not is_main_node:  # only the main node checks for conflicts and writes markers
        work(job)
        return
    if step.scope == "run":
        if reasons := find_run_conflicts(completion_index, []):
            raise make_run_conflict_error(pipeline, reasons)
        initialize_run_checksums(workspace)

    (file := get_marker_file(completion_index.resolve_marker_directory(step), shard, shards)).remove()
    started = perf_counter()
    with _raise_gc_threshold() if step.is_shared else nullcontext():
        result = work(job)
    if result != UNFINISHED:
        write_json(
            file,
            completion_index.build_marker(step, result or "", perf_counter() - started, shards, context.queue_seconds),
        )


@contextmanager
def _raise_gc_threshold() -> Iterator[None]:
    """Collect garbage less often: dataset steps and importing torch create many long-lived objects to rescan."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
