from yolobatch.cli.step import main
from yolobatch.config.batch_size import describe_useful_gpus
from yolobatch.config.options import TrainOptions
from yolobatch.data.store.tiling import count_samples_per_epoch
from yolobatch.models.spec import parse_spec
from yolobatch.pipeline.job import Job
from yolobatch.pipeline.run_metadata import has_training_state, read_run_metadata, write_run_metadata
from yolobatch.pipeline.tiling import read_run_tiling
from yolobatch.pipeline.training_images import collect_training_images
from yolobatch.runtime.console import log
from yolobatch.storage import compute_digest
from yolobatch.training.defaults import resolve_auto_options
from yolobatch.training.train import train


def run(job: Job[TrainOptions]) -> str:
    """Train or resume training, with one process per GPU."""
    workspace, is_main_node = job.workspace, job.context.node_index == 0
    metadata = read_run_metadata(workspace) if has_training_state(workspace) else None
    tiling, spec_file = read_run_tiling(workspace), workspace.run / "model.yaml"
    stored, ranks = metadata.settings if metadata else None, job.resources.ranks
    resolved_options = resolve_auto_options(
        job.options, stored, job.dataset, lambda: parse_spec(spec_file.read(), str(spec_file)), tiling, ranks
    )
    if is_main_node and not metadata and resolved_options["chosen_hyp"].get("fliplr") == 0:
        log.info("Images will not be mirrored: that makes these classes look like each other.")
    if is_main_node and not metadata:
        sample_count = count_samples_per_epoch(
            job.dataset.read_audit()["images"]["train"], job.options.img_size, tiling
        )
        if message := describe_useful_gpus(job.options, sample_count, ranks):
            log.info(message)
    if is_main_node:
        write_run_metadata(job.completion_index, resolved_options)
    options, training_image_hashes = (
        job.options.model_copy(update=resolved_options),
        collect_training_images(job.options, job.dataset),
    )
    train(options, job.resources, job.context, job.dataset, tiling, training_image_hashes)
    return compute_digest(workspace.best_weights.read()) if is_main_node else ""


if __name__ == "__main__":
    main("train", run)
