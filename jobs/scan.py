from yolobatch.cli.step import main
from yolobatch.config.options import PredictOptions
from yolobatch.data.discovery.media import list_media
from yolobatch.errors import UserError
from yolobatch.inference.thresholds import resolve_thresholds
from yolobatch.pipeline.job import Job
from yolobatch.prediction.files import list_inputs, scan_source
from yolobatch.storage import Location
from yolobatch.workspace.layout import Workspace

listing = list_inputs


def check(options: PredictOptions, workspace: Workspace) -> None:
    if not options.source:
        raise UserError("--source is required: give an image, a video, or a directory of them.")
    if not Location.from_url(options.source).exists():
        list_media(options, workspace)  # raises the error for a missing source


def run(job: Job[PredictOptions]) -> str:
    """List the images and videos to predict on."""
    options = job.options
    if options.only_classes or not isinstance(options.conf, float):
        # Reject an unknown class before previous results are deleted.
        resolve_thresholds(options, job.model.read_weights().classes, None, options.only_classes)
    return scan_source(options, job.workspace)


if __name__ == "__main__":
    main("scan", run)
