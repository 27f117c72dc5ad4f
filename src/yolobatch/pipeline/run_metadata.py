"""A run's training options and dataset, which protect it from an accidental overwrite or change of data."""

import re
import shlex
from dataclasses import replace

from msgspec import Struct, convert

from yolobatch.config.yaml_file import dump_yaml
from yolobatch.data.formats.pairing import get_stem
from yolobatch.data.records import SPLITS
from yolobatch.errors import UserError
from yolobatch.models.weights.inputs import ModelReference
from yolobatch.pipeline.completion import CompletionIndex, read_last_marker
from yolobatch.pipeline.graph import DATASET, MODEL, STEPS, list_fingerprint_options, list_steps_up_to
from yolobatch.pipeline.pipeline import Pipeline
from yolobatch.pipeline.settings import SerializedOptions, diff_options
from yolobatch.storage import Location
from yolobatch.workspace.layout import REPLACEMENT, Workspace, check_format_version, read_json, write_json

METADATA_FORMAT = 1


class RunMetadata(Struct, kw_only=True):
    """The options and dataset that a training run or a sweep started with. A sweep's plan extends it."""

    settings: SerializedOptions
    dataset: str  # the dataset version's id
    source: str = ""  # the signature of the source files, if known
    format: int = METADATA_FORMAT


def read_metadata[Metadata: RunMetadata](file: Location, metadata_type: type[Metadata]) -> Metadata | None:
    """Read a `record.json` or a `plan.json`. Return None if `file` does not exist."""
    if not file.exists():
        return None
    fields = read_json(file)
    check_format_version(file, fields["format"], METADATA_FORMAT)
    return convert(fields, metadata_type)


def read_run_metadata(workspace: Workspace) -> RunMetadata | None:
    return read_metadata(workspace.run_metadata, RunMetadata)


def write_run_metadata(completion_index: CompletionIndex, resolved_options: SerializedOptions) -> None:
    """Write the run's metadata, `config.yaml` and `split.txt`.

    `resolved_options` holds the values that training selected for options that were left unspecified.
    """
    workspace, dataset, previous = (
        completion_index.workspace,
        completion_index.get_dataset(),
        read_run_metadata(completion_index.workspace),
    )
    assert dataset
    source = get_source_signature(completion_index) or (
        previous.source if previous and previous.dataset == dataset.id else ""
    )
    settings = completion_index.pipeline.to_serialized_options() | resolved_options
    write_json(workspace.run_metadata, RunMetadata(settings=settings, dataset=dataset.id, source=source))
    options = {name: value for name, value in settings.items() if name != "staged"}
    workspace_values = {"out": str(workspace.out), "name": re.sub(f"/{REPLACEMENT}[^/]*", "", workspace.name)}
    (workspace.run / "config.yaml").write(dump_yaml(workspace_values | options))
    manifest = dataset.load_manifest()
    names = (
        (split, name)
        for split in SPLITS
        for name in sorted(image_record.name for image_record in manifest.select_split(split))
    )
    (workspace.run / "split.txt").write("".join(f"{split} {get_stem(name)}\n" for split, name in names))


def get_source_signature(completion_index: CompletionIndex) -> str:
    """Return the signature of the dataset's source files, or "" unless it is the most recently prepared dataset."""
    latest = CompletionIndex(replace(completion_index.pipeline, pinned={}))
    listing_marker = latest.find_marker(list_steps_up_to(DATASET)[0].name)
    return (
        listing_marker.result
        if listing_marker and latest.get_fingerprint(DATASET) == completion_index.get_fingerprint(DATASET)
        else ""
    )


def has_training_state(workspace: Workspace) -> bool:
    """Return whether the run has a checkpoint or weights. Without them, it needs no overwrite protection."""
    return any(file.exists() for file in (*workspace.checkpoints, workspace.best_weights, workspace.last_weights))


def find_run_conflicts(completion_index: CompletionIndex, changed_files: list[str]) -> list[str]:
    """Return the reasons why updating the target would invalidate the training in the run directory."""
    pipeline, workspace = completion_index.pipeline, completion_index.workspace
    model_steps = [step for step in pipeline.steps if step.builds_model]
    if not has_training_state(workspace):
        return []
    if _is_model_file(pipeline):
        return ["its results would be replaced by those of --weights (leave that out to use the run)"]
    if not model_steps:
        return []
    if not (metadata := read_run_metadata(workspace)):
        return ["there is no record of how it was trained"]
    current = pipeline.to_serialized_options()
    conflicts = diff_options(metadata.settings, current, model_steps[-1].option_names)
    if STEPS[MODEL] in model_steps and _needs_retraining(completion_index):
        conflicts.append("its checkpoints and some of its results were deleted, so it would be trained again")
    if (version := completion_index.get_fingerprint(DATASET)) == metadata.dataset:
        return conflicts
    conflicts += diff_options(
        metadata.settings, current, [name for name in list_fingerprint_options(DATASET) if name != "data"]
    )
    if changed_files:
        suffix = f", and {len(changed_files) - 3} more files" if len(changed_files) > 3 else ""
        conflicts.append(f"the dataset is stale: {', '.join(changed_files[:3])}{suffix}")
    elif version:
        conflicts.append("the dataset has been prepared again, with other images, boxes or splits")
    return conflicts


def make_run_conflict_error(pipeline: Pipeline, reasons: list[str]) -> UserError:
    run = pipeline.workspace.run
    hint = "Use a new --name to keep it, or --overwrite to replace it once the new training has finished."
    if _is_model_file(pipeline):
        hint = "Use a new --name."
    elif pipeline.workspace.run_metadata.exists() and not read_last_marker(MODEL, pipeline.workspace):
        hint += f" To finish it as it began, on its own data:\n  yolobatch run --resume {shlex.quote(str(run))}"
    reason_lines = "".join(f"\n  - {reason}" for reason in reasons)
    return UserError(f"{run} holds a trained model that this command does not match:{reason_lines}\n{hint}")


def _is_model_file(pipeline: Pipeline) -> bool:
    return ModelReference.from_fingerprint(pipeline.workspace, pipeline.pinned.get(MODEL, "")).is_file


def _needs_retraining(completion_index: CompletionIndex) -> bool:
    """Return whether a completed training lacks an output, and has no checkpoint to restore it from."""
    if any(file.exists() for file in completion_index.workspace.checkpoints) or not read_last_marker(
        MODEL, completion_index.workspace
    ):
        return False
    return not all(file.exists() for file in completion_index.list_required_outputs(STEPS[MODEL]))
