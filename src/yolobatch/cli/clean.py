"""`yolobatch clean`: deletes files that no run needs. It deletes only internal state, never a result."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from yolobatch.cli.resolve import build_workspace, resolve_config
from yolobatch.cli.runs import list_runs, require_state
from yolobatch.data.migrations.single_dataset import migrate_workspace
from yolobatch.data.store.garbage_collection import list_unreferenced_files
from yolobatch.pipeline.completion import read_last_marker
from yolobatch.pipeline.graph import DATASET, MODEL, STEPS
from yolobatch.pipeline.lease import NO_SPACE_ERRNOS, ExclusiveLease, require_no_leases
from yolobatch.pipeline.run_metadata import read_run_metadata
from yolobatch.pipeline.sweep_state import SWEEP_STEPS, read_sweep_plans
from yolobatch.runtime.console import log
from yolobatch.storage import Location, compute_digest
from yolobatch.workspace.layout import Workspace


def clean_workspace(user_options: dict[str, Any]) -> None:
    config = resolve_config(user_options)
    require_state(workspace := build_workspace(config))
    with nullcontext() if config.dry_run else ExclusiveLease(workspace, "clean"):
        if config.dry_run:
            require_no_leases(workspace)
        else:
            _migrate_if_space_allows(workspace)
        sizes: dict[str, int] = defaultdict(int)
        for kind, location in list(_find_unused_files(workspace)):
            sizes[kind] += _measure_size_bytes(location)
            if not config.dry_run:
                location.remove()
    for kind, size in sizes.items():
        log.info(f"{size / 1e6:>10,.1f} MB  {kind}")
    total = f"{'Would free' if config.dry_run else 'Freed'} {sum(sizes.values()) / 1e6:,.1f} MB."
    log.info(total if sizes else "There is nothing to free.")


def _migrate_if_space_allows(workspace: Workspace) -> None:
    try:
        migrate_workspace(workspace)
    except OSError as error:
        if error.errno not in NO_SPACE_ERRNOS:
            raise
        log.warning(f"{workspace.out} has no space for its migration. Run `clean` again after this, to free more.")


def _find_unused_files(workspace: Workspace) -> Iterator[tuple[str, Location]]:
    runs, replaceable_steps = list_runs(workspace), ["", *(step.name for step in SWEEP_STEPS)]
    runs += [run.get_replacement(step) for run in runs for step in replaceable_steps]
    run_metadata = [
        stored for run in runs for stored in (read_run_metadata(run), *read_sweep_plans(run).values()) if stored
    ]
    for run in filter(_has_all_results, runs):
        yield from (("checkpoints of finished runs", file) for file in run.checkpoints if file.exists())

    versions = {stored.dataset for stored in run_metadata}
    if latest := read_last_marker(DATASET, workspace):
        versions.add(latest.fingerprint)
    yield from (
        ("datasets and packs that no run uses", location) for location in list_unreferenced_files(workspace, versions)
    )

    stored_settings = [metadata.settings for metadata in run_metadata]
    stored_settings += [marker.settings for run in runs if (marker := read_last_marker("anchors", run))]
    referenced_names = {staged_name for settings in stored_settings for staged_name in settings["staged"].values()}
    for name in set(workspace.inputs.list_names()) - referenced_names:
        yield "copies of weights and other files that no run started from", workspace.inputs / name


def _has_all_results(run: Workspace) -> bool:
    """Return whether all training outputs exist and the best weights match the completion marker.

    A checkpoint can restore a deleted or corrupted output, so it is kept unless this holds.
    """
    marker = read_last_marker(MODEL, run)
    if not marker or not all((run.run / name).exists() for name in STEPS[MODEL].outputs):
        return False
    return compute_digest(run.best_weights.read()) == marker.fingerprint


def _measure_size_bytes(location: Location) -> int:
    if location.get_kind() == "directory":
        return sum(stat.size for _, stat in location.walk(lambda _: False))
    return location.stat().size
