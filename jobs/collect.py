from yolobatch.cli.step import main
from yolobatch.config.options import PredictOptions
from yolobatch.pipeline.job import Job
from yolobatch.prediction.collect import collect_predictions


def run(job: Job[PredictOptions]) -> None:
    """Merge the shards' predictions into COCO files and counts, and export images for labelling."""
    collect_predictions(job.options, job.workspace, job.get_shard_count("predict"))


if __name__ == "__main__":
    main("collect", run)
