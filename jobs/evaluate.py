from time import perf_counter

from yolobatch.cli.step import main
from yolobatch.config.options import EvaluateOptions
from yolobatch.data.store.tiling import resolve_inference_tiling
from yolobatch.evaluation.evaluate import evaluate
from yolobatch.pipeline.graph import MODEL
from yolobatch.pipeline.job import Job
from yolobatch.pipeline.training_images import read_weights_with_hashes
from yolobatch.report.run import StepDuration

from .report import write_report


def run(job: Job[EvaluateOptions]) -> None:
    """Evaluate the run's best weights, or a weights file."""
    workspace, started = job.workspace, perf_counter()
    holdout = job.dataset.read_provenance().sources if workspace.is_holdout else []
    report = workspace.run / "report.html"
    had_report, weights = report.exists() and not job.model.is_file, read_weights_with_hashes(job.model, workspace)
    weights.tiling = resolve_inference_tiling(weights.tiling, weights.img_size, job.options)
    fingerprint, on_cluster = job.completion_index.get_fingerprint(MODEL) or "", job.context.on_cluster
    # The report is removed before any metric changes, so that it never contradicts metrics.json, even after a kill.
    evaluate(weights, fingerprint, job.options, job.resources, job.dataset, holdout, on_cluster, report.remove)
    if had_report and not report.exists():  # a report that was not removed is the user's own file
        write_report(job, {"evaluate": StepDuration(job.context.queue_seconds, perf_counter() - started)})


if __name__ == "__main__":
    main("evaluate", run)
