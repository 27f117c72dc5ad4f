"""Resolution of a command's inputs: the dataset version, the model, and the stored options to inherit."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from yolobatch.cli.resolve import (
    DATASET_OPTIONS,
    build_pipeline,
    build_workspace,
    log_inherited_options,
    read_input_files,
    resolve_config,
)
from yolobatch.config.arguments import format_flag, format_option_value
from yolobatch.config.options import LEGACY_DEFAULTS, Config, get_option_default
from yolobatch.data.discovery.source import compute_listing_digest, list_source
from yolobatch.data.store.catalog import Dataset
from yolobatch.errors import UserError, redact_secrets
from yolobatch.models.weights.files import parse_weights, read_weights_file, resolve_weights_file
from yolobatch.models.weights.inputs import InputStager, ModelReference
from yolobatch.pipeline.completion import read_last_marker
from yolobatch.pipeline.graph import (
    DATASET,
    FOLDS,
    MODEL,
    STEPS,
    get_model_step,
    list_fingerprint_options,
    list_steps_up_to,
)
from yolobatch.pipeline.plan import find_source_conflicts, inspect_pipeline
from yolobatch.pipeline.run_metadata import RunMetadata, has_training_state, read_run_metadata
from yolobatch.pipeline.settings import SerializedOptions, diff_options, serialize_options
from yolobatch.pipeline.sweep_state import read_plan
from yolobatch.runtime.console import log
from yolobatch.storage import Location
from yolobatch.workspace.layout import Workspace

UserOptions = Mapping[str, Any]


def resolve_training_config(target: str, user_options: UserOptions, resume: bool, inputs: InputStager) -> Config:
    """Return the config of a command that trains.

    A new run uses the most recently prepared dataset. A run that has started keeps its dataset, unless `user_options`
    specify different data.
    """
    if resume:
        return _resolve_resume_config(target, user_options, inputs)
    config = resolve_config(user_options)
    workspace = build_workspace(config)
    stored_metadata = _read_stored_metadata(target, workspace)
    kept_metadata = stored_metadata if not config.overwrite else None
    source = kept_metadata or read_last_marker(DATASET, workspace)
    stored = {name: value for name, value in (source.settings if source else {}).items() if name in DATASET_OPTIONS}
    config = resolve_config(user_options, stored | _select_legacy_defaults(stored_metadata))
    log_inherited_options(config, user_options)
    if kept_metadata and _matches_stored_dataset(config, user_options, kept_metadata):
        config = _pin_step(config, DATASET, kept_metadata.dataset)
    config = _restore_staged_inputs(target, read_input_files(target, config, inputs), "data" in user_options)
    return apply_trained_scale(target, config)


def resolve_model_config(
    target: str, user_options: UserOptions, cli_options: UserOptions, inputs: InputStager
) -> Config:
    """Return the config of a command that uses a trained model: the run's, unless `cli_options` name a file.

    A config file's `weights` and `data` apply only to training. Data on the command line is a holdout: it is prepared
    separately, and the next training run does not use it.
    """
    user_options = {name: value for name, value in user_options.items() if name not in ("weights", "overwrite")}
    workspace, needs_dataset = (
        build_workspace(resolve_config(user_options)),
        STEPS[DATASET] in list_steps_up_to(target, [MODEL]),
    )
    file, stored_metadata = cli_options.get("weights"), None
    if not file and STEPS[target].scope == "source":  # prediction is allowed while training is in progress
        if not workspace.best_weights.exists():
            raise UserError(f"There are no weights in {workspace.run}. Check --out and --name, or give --weights.")
        file = workspace.best_weights.url
    if file:
        name, trained_size = inputs.read_model(file)
        model, dataset_marker = ModelReference.make_file_fingerprint(name), read_last_marker(DATASET, workspace)
        if dataset_marker:
            stored_metadata = RunMetadata(settings=dataset_marker.settings, dataset=dataset_marker.fingerprint)
        user_options = ({"img_size": trained_size} if trained_size else {}) | user_options
    else:
        crossval_pin = _find_crossval_pin(target, workspace, cli_options) if STEPS[target].takes_folds else None
        model, stored_metadata = (
            crossval_pin or _require_finished_model(target, workspace),
            _read_stored_metadata(FOLDS if crossval_pin else MODEL, workspace),
        )
        # The config file may have been edited for the next run since this one was trained.
        user_options = {
            name: value
            for name, value in user_options.items()
            if name in cli_options or name not in list_fingerprint_options(MODEL)
        }
    config = _pin_step(
        resolve_config(user_options, stored_metadata.settings if stored_metadata else None), MODEL, model
    )
    if not needs_dataset:
        return config
    if uses_folds := get_model_step(config.pinned) is STEPS[FOLDS]:
        config = _pin_step(config, "pack", model)  # the folds' predictions exist already
    if stored_metadata and (
        not cli_options.keys() & set(DATASET_OPTIONS) or _matches_stored_dataset(config, cli_options, stored_metadata)
    ):
        return _pin_step(config, DATASET, stored_metadata.dataset)
    if uses_folds:
        raise UserError(
            f"The cross-validation in {workspace.run} has predictions for its own dataset only. Leave out --data and "
            "its options, cross-validate the new data under another --name, or give --weights."
        )
    log_inherited_options(config, user_options)
    return config.model_copy(update={"holdout": True})


def apply_trained_scale(target: str, config: Config) -> Config:
    """Default to the image size, tile scale and tile size that `config.weights` were trained with."""
    if options := _get_trained_scale(target, config):
        flags = ", ".join(f"{format_flag(name)} {format_option_value(value)}" for name, value in options.items())
        log.info(f"Using {flags}, as {redact_secrets(config.weights)} was trained.")
    return config.model_copy(update=options)


def _get_trained_scale(target: str, config: Config) -> dict[str, Any]:
    """Return the scale options recorded in the weights that differ from the defaults.

    Weights files from other tools record none.
    """
    workspace, explicit_names, staged_name = (
        build_workspace(config),
        config.model_fields_set,
        config.staged.get("weights", ""),
    )
    if "img_size" in explicit_names or not staged_name.endswith(".weights"):
        return {}
    staged = workspace.inputs / staged_name
    file = staged if staged.exists() else resolve_weights_file(Location.from_url(config.weights))
    weights = parse_weights(read_weights_file(file), str(file))
    options: dict[str, Any] = {"img_size": weights.img_size}
    if weights.tiling and ("tile" not in explicit_names or config.is_tiling_requested):
        options |= {"tile_scale": weights.tiling.scale, "tile_size": weights.tiling.window}
    runs = workspace.get_replacement(target if STEPS[target].children else ""), workspace
    metadata = next(filter(None, (_read_stored_metadata(target, run) for run in runs)), None)
    if metadata and metadata.settings["staged"].get("weights") == staged_name:  # previous releases used the defaults
        options = {
            name: value for name, value in options.items() if metadata.settings.get(name) != get_option_default(name)
        }
    return {
        name: value
        for name, value in options.items()
        if name not in explicit_names and value not in (None, get_option_default(name))
    }


def _pin_step(config: Config, step: str, fingerprint: str) -> Config:
    return config.model_copy(update={"pinned": config.pinned | {step: fingerprint}})


def _read_stored_metadata(target: str, workspace: Workspace) -> RunMetadata | None:
    if STEPS[target].children:
        return read_plan(STEPS[target], workspace, RunMetadata)
    return read_run_metadata(workspace) if has_training_state(workspace) else None


def _select_legacy_defaults(metadata: RunMetadata | None) -> SerializedOptions:
    """Return the stored options that equal a previous release's default. A run keeps them when a default changes."""
    stored = metadata.settings if metadata else {}
    return {name: stored[name] for name, values in LEGACY_DEFAULTS.items() if stored.get(name) in values}


def _matches_stored_dataset(config: Config, user_options: UserOptions, metadata: RunMetadata) -> bool:
    """Return whether `user_options` describe the dataset of `metadata`, and any source they name is unchanged."""
    option_names, workspace = [name for name in DATASET_OPTIONS if name in user_options], build_workspace(config)
    if diff_options(metadata.settings, serialize_options(dict(config), option_names), option_names):
        return False
    if "data" not in user_options:
        return True
    is_comparable = bool(metadata.source) and Dataset(workspace, metadata.dataset).exists()
    return is_comparable and metadata.source == compute_listing_digest(list_source(config, workspace))


def _find_crossval_pin(target: str, workspace: Workspace, cli_options: UserOptions) -> str | None:
    """Return the pin of the run's cross-validation, or None if a trained model is to be used instead."""
    if not (marker := read_last_marker(FOLDS, workspace)):
        if _read_stored_metadata(FOLDS, workspace) and not read_run_metadata(workspace):
            resume = f"yolobatch crossval --resume {shlex.quote(str(workspace.run))}"
            raise UserError(f"The cross-validation in {workspace.run} has not finished. To finish it:\n  {resume}")
        return None
    if ignored := sorted(
        cli_options.keys() & set(STEPS[target].option_names) & {*STEPS[FOLDS].option_names, "precision"}
    ):
        raise UserError(
            f"{format_flag(ignored[0])} would have no effect: the folds have made their predictions. Leave it out."
        )
    return f"{FOLDS}/{marker.fingerprint}"


def _require_finished_model(target: str, workspace: Workspace) -> str:
    if read_run_metadata(workspace) is None:
        if read_run_metadata(workspace.get_replacement()):
            raise UserError(f"{workspace.run} is being replaced. If that was stopped, repeat the --overwrite command.")
        raise UserError(
            f"There is no run in {workspace.run}. Check --out and --name, give --weights, or train one with "
            "`yolobatch run`."
        )
    if (marker := read_last_marker(MODEL, workspace)) and workspace.best_weights.exists():
        return marker.fingerprint
    hint = f"To finish it:\n  yolobatch train --resume {shlex.quote(str(workspace.run))}"
    if workspace.best_weights.exists():
        arguments = [
            "--out",
            workspace.out,
            "--name",
            f"{workspace.name}-{target}",
            "--weights",
            workspace.best_weights,
        ]
        hint += f"\nTo {target} its best weights so far:\n  yolobatch {target} {shlex.join(map(str, arguments))}"
    raise UserError(f"{workspace.run} has no finished model. {hint}")


def _resolve_resume_config(target: str, user_options: UserOptions, inputs: InputStager) -> Config:
    """Return the config with the run's stored options and dataset. An unfinished `--overwrite` is resumed too."""
    run = build_workspace(resolve_config(user_options))
    if STEPS[MODEL] in list_steps_up_to(target) and has_training_state(run.get_replacement()):
        user_options, run = {**user_options, "overwrite": True}, run.get_replacement()
    elif STEPS[target].children and _read_stored_metadata(target, run.get_replacement(target)):
        user_options, run = {**user_options, "overwrite": True}, run.get_replacement(target)
    metadata = read_plan(STEPS[target], run, RunMetadata) if STEPS[target].children else read_run_metadata(run)
    if not metadata:
        if "data" in user_options:
            return resolve_training_config(target, user_options, False, inputs)
        raise UserError(
            f"{run.run} has no training to resume. To start from other weights, give --weights in place of --resume."
        )
    config = resolve_config(user_options, metadata.settings)
    overrides = {name: value for name, value in user_options.items() if name != "data"}
    if _matches_stored_dataset(config, overrides, metadata):
        config = _pin_step(resolve_config(overrides, metadata.settings), DATASET, metadata.dataset)
    return _restore_staged_inputs(target, read_input_files(target, config, inputs), "data" in user_options)


def parse_run_path(path: str, user_options: UserOptions) -> dict[str, str]:
    """Return the `out` and `name` options that the `path` of `--resume` denotes."""
    if match := re.fullmatch(r"(.*)/runs/([^/]+)(/weights/[^/]+)?", Location.from_url(path).url if path else ""):
        return {"out": match[1], "name": match[2]}
    if path or not user_options.get("out"):
        raise UserError("--resume needs the run's directory, OUT/runs/NAME, or else --out and --name.")
    return {}


def _restore_staged_inputs(target: str, config: Config, at_source: bool) -> Config:
    """Resolve input files in the run's own directory, such as its weights, that the run has since overwritten.

    Repeating the same command refers to the originally staged file, and so resumes or is up to date. If any other input
    differs too, the option refers to the file's current content.
    """
    workspace = build_workspace(config)
    files = {option: Location.from_url(getattr(config, option)) for option in config.staged}
    run_local_files = {
        option: file for option, file in files.items() if file.relative_to(workspace.run) and file.exists()
    }
    if not run_local_files:
        return config
    # With absolute paths, the run metadata identifies the same files from any working directory.
    original_config, config = (
        config,
        config.model_copy(update={option: file.url for option, file in run_local_files.items()}),
    )
    run = workspace if workspace.run_metadata.exists() else workspace.get_replacement()
    if not (metadata := read_run_metadata(run)):
        return config
    initial_staged = {
        option: metadata.settings["staged"][option]
        for option, file in run_local_files.items()
        if option in metadata.settings["staged"]
        and metadata.settings[option] in (str(file), getattr(original_config, option))
        and not workspace.run_files.find_unmanaged_files([file.relative_to(workspace.run) or ""])
    }
    initial_config = config.model_copy(update={"staged": config.staged | initial_staged})
    pipeline = build_pipeline(
        target, initial_config.model_copy(update={"name": run.name, **_get_trained_scale(target, initial_config)})
    )
    return config if find_source_conflicts(*inspect_pipeline(pipeline, at_source)) else initial_config
