"""Running a step on this machine."""

from concurrent.futures import as_completed
from concurrent.futures.process import BrokenProcessPool

from yolobatch.config.options import JobContext, Resources
from yolobatch.data.discovery.source import Listing
from yolobatch.errors import UserError
from yolobatch.pipeline.completion import CompletionIndex
from yolobatch.pipeline.job import execute_step
from yolobatch.pipeline.pipeline import Pipeline
from yolobatch.runtime.console import show_progress_bar
from yolobatch.runtime.processes import create_worker_pool
from yolobatch.runtime.resource_limits import count_usable_cores


def run_step_locally(
    pipeline: Pipeline, resources: Resources, shards: int | None, listing: Listing | None = None
) -> None:
    """Run only the pipeline's target. `listing` is the source listing, if planning produced one."""
    step, context = pipeline.step, JobContext.model_construct()
    if step.array and step.gpus == "none":
        _run_array(pipeline, resources, context, shards)
    elif step.array:  # one process saturates the device, or all cores
        for shard in range(shards or 1):
            execute_step(pipeline, resources, context, shard, shards or 1)
    else:
        execute_step(pipeline, resources, context, listing=listing)


def _run_array(pipeline: Pipeline, resources: Resources, context: JobContext, shards: int | None) -> None:
    name, completion_index = pipeline.target, CompletionIndex(pipeline)
    if completion_index.find_marker(name):
        return
    process_count = count_usable_cores(resources.workers or resources.cores)
    shards = shards or min(64, max(8, process_count))
    missing_shards = completion_index.list_missing_shards(name, shards)
    pool = create_worker_pool(min(process_count, len(missing_shards)))
    try:
        futures = [pool.submit(execute_step, pipeline, resources, context, shard, shards) for shard in missing_shards]
        with show_progress_bar(name.capitalize(), shards, shards - len(missing_shards)) as advance:
            for future in as_completed(futures):
                future.result()
                advance()
    except BrokenProcessPool:
        raise UserError(f"A {name} process was killed, perhaps for memory. Try fewer --workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)
