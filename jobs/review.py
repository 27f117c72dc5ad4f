import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from yolobatch.cli.step import main
from yolobatch.config.options import ReviewOptions
from yolobatch.data.store.manifest import ImageRecord, Manifest
from yolobatch.data.store.tiling import resolve_inference_tiling
from yolobatch.evaluation.detections import map_class_ids, run_inference
from yolobatch.evaluation.selection import exclude_training_images, find_training_hashes
from yolobatch.labelling.corrections import serialize_label_issues, validate_no_user_edits, write_corrections
from yolobatch.labelling.issues import LIKELY_THRESHOLD, find_label_issues
from yolobatch.pipeline.graph import get_model_step
from yolobatch.pipeline.job import Job
from yolobatch.pipeline.training_images import read_weights_with_hashes
from yolobatch.report.review import render_review_page
from yolobatch.runtime.console import log
from yolobatch.structures.tables import DetectionTable
from yolobatch.sweeps.cross_validation.state import CROSSVAL, read_crossval_plan, read_detections
from yolobatch.workspace.layout import write_json

_CROSSVAL_HINT = "A model learns the mistakes in its own labels, and so hides many. A `yolobatch crossval` does not."


class _Predictions(NamedTuple):
    image_records: list[ImageRecord]
    parts: Iterable[DetectionTable]
    origin: str
    caveat: str | None


def run(job: Job[ReviewOptions]) -> None:
    """Rank likely label errors, using the detections of a cross-validation or of one model."""
    options, workspace, dataset = job.options, job.workspace, job.dataset
    manifest, uses_folds = (
        dataset.load_manifest(options.single_cls),
        get_model_step(job.completion_index.pipeline.pinned) is CROSSVAL,
    )
    validate_no_user_edits(directory := workspace.manage_review_files())
    with tempfile.TemporaryDirectory() as temporary_directory:
        records, chunks, origin, caveat = (
            _read_fold_predictions(job, manifest)
            if uses_folds
            else _predict_with_model(job, manifest, temporary_directory)
        )
        issues = find_label_issues(records, chunks)
    displayed_indices = [issue.image_index for issue in issues[: options.top]]
    exported_indices = list(dict.fromkeys(displayed_indices))
    names = write_corrections(
        issues, exported_indices, records, dataset, options.single_cls, options.label_format, directory
    )
    likely_count = sum(issue.score >= LIKELY_THRESHOLD for issue in issues)
    review: dict[str, Any] = {"dataset": dataset.id, "predictions": origin, "caveat": caveat, "images": len(records)}
    review |= {
        "likely": likely_count,
        "suspects": serialize_label_issues(issues, records, manifest.classes, dataset, names),
    }
    write_json(workspace.run / "review.json", review)
    (workspace.run / "review.html").write(
        render_review_page(review, [records[index] for index in displayed_indices], dataset)
    )
    log.info(
        f"By the {origin}: {len(issues)} suspects in {len(records)} images, {likely_count} of them likely mistakes."
    )
    if caveat:
        log.warning(caveat)


def _read_fold_predictions(job: Job[ReviewOptions], manifest: Manifest) -> _Predictions:
    plan = read_crossval_plan(job.workspace)
    assert plan
    chunks = (read_detections(job.workspace, fold) for fold in plan.folds)
    return _Predictions(plan.select_image_records(manifest), chunks, "crossval", None)


def _predict_with_model(job: Job[ReviewOptions], manifest: Manifest, temporary_directory: str) -> _Predictions:
    options, dataset, records = job.options, job.dataset, manifest.image_records
    weights = read_weights_with_hashes(job.model, job.workspace)
    weights.tiling = resolve_inference_tiling(weights.tiling, weights.img_size, options)
    class_ids, on_cluster = map_class_ids(weights, manifest.classes, options.single_cls), job.context.on_cluster
    result = run_inference(
        weights, class_ids, dataset, records, options.img_size, job.resources, on_cluster, Path(temporary_directory)
    )
    caveat = None
    if (training_hashes := find_training_hashes(weights, dataset, "all")) is None:
        caveat = f"These weights do not record whether they were trained on these images. {_CROSSVAL_HINT}"
    elif leaked_count := len(records) - len(
        exclude_training_images(records, manifest, dataset.read_groups(), training_hashes)
    ):
        caveat = (
            f"This review is biased: the model was trained on {leaked_count} of the {len(records)} images. "
            f"{_CROSSVAL_HINT}"
        )
    return _Predictions(records, result.multi_label_chunks, "model", caveat)


if __name__ == "__main__":
    main("review", run)
