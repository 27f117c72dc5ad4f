from yolobatch.cli.step import main
from yolobatch.config.options import SourceOptions
from yolobatch.data.preparation.convert import convert_shard
from yolobatch.pipeline.job import Job


def run(job: Job[SourceOptions]) -> None:
    """Read one shard's annotations and validate its images."""
    convert_shard(job.options, job.workspace, job.shard, job.shards, job.resources.memory_mb)


if __name__ == "__main__":
    main("convert", run)
