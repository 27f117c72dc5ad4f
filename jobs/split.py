from yolobatch.cli.step import main
from yolobatch.config.options import SplitOptions
from yolobatch.data.migrations.image_links import migrate_links
from yolobatch.data.splitting.split import split_dataset
from yolobatch.data.store.publish import format_dataset_summary, scan_dataset_in_background, write_version
from yolobatch.pipeline.job import Job
from yolobatch.report.audit import render_audit_page
from yolobatch.runtime.console import log


def run(job: Job[SplitOptions]) -> str:
    """Freeze class ids, assign splits, and write a dataset version with its audit."""
    migrate_links(job.workspace)
    with scan_dataset_in_background(job.options, job.workspace) as directory_scan:
        prepared = split_dataset(job.options, job.workspace, job.get_shard_count("convert"))
        dataset, change_summary = write_version(prepared, job.options, job.workspace, render_audit_page, directory_scan)
    log.info(f"{format_dataset_summary(prepared)}\n{change_summary}")
    return dataset.id


if __name__ == "__main__":
    main("split", run)
