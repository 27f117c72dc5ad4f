import msgspec

from yolobatch.cli.step import main
from yolobatch.config.options import PredictOptions
from yolobatch.pipeline.job import Job
from yolobatch.prediction.files import get_shard_path, read_media_files
from yolobatch.prediction.predict import ShardPredictor


def run(job: Job[PredictOptions]) -> None:
    """Detect objects in one shard's images and videos."""
    directory = job.workspace.get_prediction_directory(job.options.source)
    predictor = ShardPredictor(job.model.read_weights(), job.options, job.resources, job.workspace)
    result = predictor.run(read_media_files(directory, job.shard, job.shards))
    get_shard_path(directory, job.shard, job.shards).write(msgspec.msgpack.encode(result))


if __name__ == "__main__":
    main("predict", run)
