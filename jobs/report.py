from dataclasses import replace
from typing import Any

from yolobatch.cli.step import main
from yolobatch.config.options import Options
from yolobatch.data.store.catalog import Dataset
from yolobatch.pipeline.completion import CompletionIndex, read_last_marker
from yolobatch.pipeline.graph import MODEL, list_steps_up_to
from yolobatch.pipeline.job import Job
from yolobatch.pipeline.run_metadata import read_run_metadata
from yolobatch.report.run import StepDuration, render_report_page


def run(job: Job[Options]) -> None:
    """Write the run's report."""
    write_report(job, {})


def write_report(job: Job[Any], unrecorded_durations: dict[str, StepDuration]) -> None:
    """Write the run's report.html. `unrecorded_durations` covers steps that have no completion marker yet."""
    workspace, durations = job.workspace, {}
    # Unpinned, so that the preparation steps' durations count only while their markers belong to this dataset.
    completion_index = CompletionIndex(replace(job.completion_index.pipeline, pinned={}))
    for step in list_steps_up_to("report")[:-1]:
        if step.is_shared:
            marker = completion_index.find_marker(step.name) if completion_index.find_marker(MODEL) else None
        else:
            marker = read_last_marker(step.name, workspace)
        if marker:
            durations[step.name] = StepDuration(marker.queue_seconds, marker.seconds)
    metadata = read_run_metadata(workspace)
    training_dataset = Dataset(workspace, metadata.dataset) if metadata else job.dataset
    (workspace.run / "report.html").write(
        render_report_page(job.dataset, training_dataset, durations | unrecorded_durations)
    )


if __name__ == "__main__":
    main("report", run)
