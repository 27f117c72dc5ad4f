"""The command line of a single step: `python -m yolobatch.jobs.NAME`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yolobatch import __version__
from yolobatch.cli.inherit import apply_trained_scale, resolve_model_config
from yolobatch.cli.resolve import build_pipeline, build_workspace, read_input_files, resolve_config
from yolobatch.config.arguments import VERSION_VARIABLE, Parser, deserialize_job_options, merge_config_file
from yolobatch.config.options import Config, JobContext, Resources
from yolobatch.data.migrations.single_dataset import migrate_workspace
from yolobatch.errors import UserError
from yolobatch.models.weights.inputs import InputStager
from yolobatch.pipeline.completion import CompletionIndex, get_marker_file, read_last_marker, read_marker
from yolobatch.pipeline.executors.slurm.outcomes import record_failure
from yolobatch.pipeline.graph import DATASET, MODEL, STEPS, Step, list_steps_up_to
from yolobatch.pipeline.job import StepFunction, execute_step
from yolobatch.pipeline.run_metadata import read_run_metadata
from yolobatch.runtime.console import handle_exit_errors


def main(name: str, step_function: StepFunction, argv: Sequence[str] | None = None) -> None:
    with handle_exit_errors():
        # Every step accepts all options, so that the same arguments can be passed to each, like a config file.
        parser = Parser(f"python -m yolobatch.jobs.{name}", step_function.__doc__ or "", Config.model_fields)
        parser.add_argument(
            "--shard", type=int, nargs="+", help="zero-based shard indices of an array step (default: all)"
        )
        parser.add_argument("--resolved", metavar="JSON", help="all options, as serialized by the launcher")
        parser.add_argument("--outcome", type=Path, metavar="FILE", help="file to write the failure reason to")
        cli_options = parser.parse_options(argv)
        with record_failure(cli_options.pop("outcome", None)):
            _run_step(name, step_function, cli_options)


def _run_step(name: str, step_function: StepFunction, cli_options: dict[str, Any]) -> None:
    if (launcher_version := os.environ.get(VERSION_VARIABLE, __version__)) != __version__:
        raise UserError(
            f"This job runs yolobatch {__version__}, but {launcher_version} submitted it. Build the image again with "
            "`make image sif`, or submit with the image's version."
        )
    selected_shards, resolved = (
        cli_options.pop("shard", None),
        deserialize_job_options(cli_options.pop("resolved", None)),
    )
    step, user_options = STEPS[name], resolved | merge_config_file(cli_options)
    config = resolve_config(user_options)
    if not resolved:
        migrate_workspace(build_workspace(config))
        inputs = InputStager(build_workspace(config))
        config = _inherit_upstream_options(step, user_options, cli_options, inputs)
        # `pack` has no --weights option, but must resize the images to the scale that the run will use.
        config = read_input_files(
            "anchors" if step.scope == "version" and "weights" in user_options else name, config, inputs
        )
        config = apply_trained_scale(name, config)
        inputs.stage_files(config.staged.get("weights") if step.gpus == "all" or step.children else None)
    shard_count = (config.shards or 1) if step.array else 1
    for shard in selected_shards or range(shard_count):
        if not 0 <= shard < shard_count:
            raise UserError(
                f"--shard {shard} is not among this step's {shard_count}; they count from 0 up to --shards."
            )
        execute_step(
            build_pipeline(name, config),
            Resources.from_options(config),
            JobContext.from_options(config),
            shard,
            shard_count,
            step_function,
        )


def _inherit_upstream_options(
    step: Step, user_options: dict[str, Any], cli_options: dict[str, Any], inputs: InputStager
) -> Config:
    """Return the config for `step`, with defaults from the options that the nearest upstream step has stored."""
    config = resolve_config(user_options)
    workspace = build_workspace(config)
    if step.takes_folds:
        return resolve_model_config(step.name, user_options, cli_options, inputs)
    if step.scope == "source":
        completion_index = CompletionIndex(build_pipeline(step.name, config))
        first_step = list_steps_up_to(step.name, [MODEL])[0]
        if step is first_step or not (
            marker := read_marker(get_marker_file(completion_index.resolve_marker_directory(first_step)))
        ):
            return resolve_model_config(step.name, user_options, cli_options, inputs)
        return resolve_config(user_options | {"pinned": marker.inputs}, marker.settings)
    for upstream_step in list_steps_up_to(step.name)[-2::-1]:
        if not upstream_step.array and (marker := read_last_marker(upstream_step.name, workspace)):
            metadata = read_run_metadata(workspace) if STEPS[MODEL] in list_steps_up_to(step.name)[:-1] else None
            return resolve_config(
                user_options | ({"pinned": {DATASET: metadata.dataset}} if metadata else {}), marker.settings
            )
    return config
