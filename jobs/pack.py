from yolobatch.cli.step import main
from yolobatch.config.options import TileOptions
from yolobatch.data.store.pack import cache_shard_images
from yolobatch.data.store.tiling import choose_tiling, resolve_inference_tiling
from yolobatch.pipeline.graph import MODEL
from yolobatch.pipeline.job import Job


def run(job: Job[TileOptions]) -> None:
    """Resize the images of one shard that are not cached yet, and write them as one image cache shard."""
    options, tiling = job.options, None
    if MODEL not in job.completion_index.pipeline.pinned:
        tiling, _ = choose_tiling(job.dataset.load_manifest(), options)
    elif resolve_inference_tiling((weights := job.model.read_weights()).tiling, weights.img_size, options):
        return  # a tiled model is evaluated on the original image files
    cache_shard_images(job.dataset, options.img_size, job.shard, job.shards, tiling, job.resources.memory_mb)


if __name__ == "__main__":
    main("pack", run)
