from yolobatch.cli.step import main
from yolobatch.config.options import SourceOptions
from yolobatch.data.discovery.index import build_index
from yolobatch.data.discovery.source import check_source, list_source
from yolobatch.data.migrations.image_links import migrate_links, validate_migration_space
from yolobatch.imaging.tone_mapping import AUTOMATIC_TONE_MAP
from yolobatch.pipeline.job import Job
from yolobatch.workspace.layout import Workspace

listing = list_source


def check(options: SourceOptions, workspace: Workspace) -> None:
    check_source(options, workspace)
    validate_migration_space(workspace)


def run(job: Job[SourceOptions]) -> str:
    """List the sources, pair annotations with images, and identify new files."""
    migrate_links(job.workspace)
    is_for_weights = job.workspace.is_holdout and job.model.file.exists()
    tone_map = job.model.read_weights().tone_map or AUTOMATIC_TONE_MAP if is_for_weights else None
    return build_index(job.options, job.workspace, job.listing, tone_map)


if __name__ == "__main__":
    main("index", run)
