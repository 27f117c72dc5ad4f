from dataclasses import replace
from time import perf_counter

from yolobatch.cli.step import main
from yolobatch.config.options import ExportOptions
from yolobatch.data.store.catalog import Dataset, find_latest_dataset
from yolobatch.exporting.publish import export
from yolobatch.pipeline.completion import CompletionIndex
from yolobatch.pipeline.graph import DATASET, MODEL
from yolobatch.pipeline.job import Job
from yolobatch.pipeline.run_metadata import read_run_metadata
from yolobatch.pipeline.training_images import read_weights_with_hashes
from yolobatch.report.run import StepDuration
from yolobatch.runtime.resource_limits import count_usable_cores
from yolobatch.workspace.layout import read_json

from .report import write_report


def run(job: Job[ExportOptions]) -> None:
    """Export the run's best weights, and publish each file once its outputs match theirs on validation images."""
    workspace, started = job.workspace, perf_counter()
    weights, cores = read_weights_with_hashes(job.model, workspace), count_usable_cores(job.resources.cores)
    export(weights, job.options, cores, workspace, _find_export_dataset(job))
    if evaluated_dataset := _find_report_dataset(job):
        report_job = replace(
            job, completion_index=CompletionIndex(job.completion_index.pipeline.pin_step(DATASET, evaluated_dataset.id))
        )
        write_report(report_job, {"export": StepDuration(job.context.queue_seconds, perf_counter() - started)})


def _find_export_dataset(job: Job[ExportOptions]) -> Dataset | None:
    """Return the run's dataset or, for a weights file, the most recently prepared one."""
    if job.model.is_file:
        return find_latest_dataset(job.workspace)
    metadata = read_run_metadata(job.workspace)
    return dataset if metadata and (dataset := Dataset(job.workspace, metadata.dataset)).exists() else None


def _find_report_dataset(job: Job[ExportOptions]) -> Dataset | None:
    """Return the evaluated dataset if this step must rewrite the report. Within `run`, a later step writes it."""
    run = job.workspace.run
    required_files = (run / "report.html", run / "metrics.json", job.workspace.error_analysis)
    if (
        MODEL not in job.completion_index.pipeline.pinned
        or job.model.is_file
        or not all(file.exists() for file in required_files)
    ):
        return None
    if job.workspace.run_files.find_unmanaged_files(["report.html"]):
        return None
    dataset = Dataset(job.workspace, read_json(run / "metrics.json").get("dataset", "none"))
    return dataset if dataset.exists() else None


if __name__ == "__main__":
    main("export", run)
