import tempfile
from pathlib import Path

from yolobatch.cli.step import main
from yolobatch.config.options import SourceOptions
from yolobatch.data.discovery.source import check_source
from yolobatch.inference.devices import choose_devices
from yolobatch.pipeline.job import UNFINISHED, Job
from yolobatch.training.probe import probe_devices


def run(job: Job[SourceOptions]) -> str:
    """For `doctor`: access the storage from each node, pass a batch through a model on each GPU, and all-reduce."""
    options, resources, context = job.options, job.resources, job.context
    devices = choose_devices(resources.device, resources.gpus, resources.ranks // context.nodes)
    if options.data:
        check_source(options, job.workspace)
    (file := job.workspace.run_state / f"probe/written-{context.node_index}").write("")
    file.remove()
    with tempfile.TemporaryDirectory() as temporary_directory:
        probe_devices(devices, resources, context, Path(temporary_directory))
    return UNFINISHED  # so that it is never skipped


if __name__ == "__main__":
    main("probe", run)
