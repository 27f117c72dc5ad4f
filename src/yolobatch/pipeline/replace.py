"""`--overwrite`: a run or a sweep is built in a subdirectory of the old one, and replaces it once it has finished."""

from collections.abc import Iterable
from dataclasses import replace

from yolobatch.errors import UserError
from yolobatch.pipeline.completion import CompletionIndex, get_marker_directory, get_marker_file
from yolobatch.pipeline.graph import STEPS, Step
from yolobatch.pipeline.outputs import discard_run, initialize_run_checksums, list_output_files
from yolobatch.pipeline.pipeline import Pipeline
from yolobatch.pipeline.run_metadata import RunMetadata, find_run_conflicts
from yolobatch.pipeline.settings import diff_options
from yolobatch.pipeline.sweep_state import (
    CHILD_HYP,
    discard_children,
    discard_sweep,
    get_child_workspace,
    list_children,
    read_plan,
)
from yolobatch.runtime.console import log
from yolobatch.storage import Location
from yolobatch.workspace.layout import Workspace

_MODEL_STEPS = STEPS["anchors"], STEPS["train"]
_DERIVED_STEPS = STEPS["report"], STEPS["export"], STEPS["evaluate"]
_REPLACING = "replacing"  # exists next to a sweep's plan while its files are being replaced


def needs_replacement(completion_index: CompletionIndex) -> bool:
    """Return whether the target builds a model, and has to do so in the replacement's directory."""
    pipeline = completion_index.pipeline
    may_replace = pipeline.step.builds_model and pipeline.overwrite
    return (
        may_replace
        and not completion_index.find_marker(pipeline.target)
        and bool(find_run_conflicts(completion_index, []))
    )


def sweep_needs_replacement(completion_index: CompletionIndex) -> bool:
    """Return whether the stored sweep has other options or data. Without --overwrite, that raises UserError."""
    if (reasons := _find_sweep_conflicts(completion_index)) and not completion_index.pipeline.overwrite:
        raise UserError(
            f"{completion_index.workspace.run} holds another {completion_index.pipeline.step.title}: "
            f"{'; '.join(reasons)}. Use a new --name to keep it, or --overwrite to replace it once the new one has "
            "finished."
        )
    return bool(reasons)


def get_replacement_pipeline(pipeline: Pipeline) -> Pipeline:
    sweep_name = pipeline.target if pipeline.step.children else ""
    return replace(pipeline, workspace=pipeline.workspace.get_replacement(sweep_name))


def resolve_completion_index(pipeline: Pipeline) -> CompletionIndex:
    """Return the completion index of the workspace that the target writes to, which may be a replacement."""
    index = CompletionIndex(pipeline)
    return resolve_completion_index(get_replacement_pipeline(pipeline)) if needs_replacement(index) else index


def start_replacement(completion_index: CompletionIndex) -> None:
    """Prepare the replacement's directory. `completion_index` is that of the run or sweep to replace."""
    replacement = get_replacement_pipeline(completion_index.pipeline)
    step, old, new = replacement.step, completion_index.workspace, replacement.workspace
    activity, title = ("Working", step.title) if step.children else ("Training", "model")
    log.info(f"{activity} in {new.run}. The {title} in {old.run} stays until that has finished.")
    if step.children:
        if not read_plan(step, new, RunMetadata) or _find_sweep_conflicts(CompletionIndex(replacement)):
            discard_sweep(step, new)  # left by a previous --overwrite
        initialize_run_checksums(new)
    elif completion_index.find_marker("anchors"):  # model.yaml may have been edited, so it is not regenerated
        initialize_run_checksums(new)
        get_marker_file(get_marker_directory(anchors := STEPS["anchors"], new)).remove()
        _sync_outputs(anchors, old, new)
        _copy_marker(anchors, old, new)


def promote_replacement(pipeline: Pipeline) -> None:
    """Copy the finished replacement over the pipeline's run or sweep, and delete it.

    During the copy the old one matches no command, so after a kill the same command repeats the promotion.
    """
    old, new = pipeline.workspace, get_replacement_pipeline(pipeline).workspace
    if pipeline.step.children:
        _promote_sweep(pipeline.step, new, old)
    else:
        _promote_model(new, old)


def _promote_model(new: Workspace, old: Workspace) -> None:
    initialize_run_checksums(old)
    for step in (*_DERIVED_STEPS, *reversed(_MODEL_STEPS)):
        get_marker_directory(step, old).remove()
    old.run_metadata.remove()
    old.run_files.discard_files(list_output_files(_DERIVED_STEPS, old))
    for step in _MODEL_STEPS:
        _sync_outputs(step, new, old)
    for checkpoint, target in zip(new.checkpoints, old.checkpoints, strict=True):
        target.remove()
        if checkpoint.exists():
            target.write(checkpoint.read())
    old.run_metadata.write(new.run_metadata.read())
    for step in _MODEL_STEPS:
        _copy_marker(step, new, old)
    discard_run(new)


def _promote_sweep(step: Step, new: Workspace, old: Workspace) -> None:
    old_state, new_state = get_marker_directory(step, old), get_marker_directory(step, new)
    (old_state / _REPLACING).write("")
    discard_children(step, old)
    for name, child in list_children(step, new).items():
        initialize_run_checksums(target := get_child_workspace(step, old, name))
        _copy_files(
            [*list_output_files(_MODEL_STEPS, child), *child.run_files.list_files([CHILD_HYP])], child.run, target.run
        )
    _copy_files(list_output_files([step], new), new.run, old.run)
    _copy_files((path for path, _ in new_state.walk(lambda name: name.startswith("."))), new_state, old_state)
    (old_state / _REPLACING).remove()
    discard_sweep(step, new)


def _find_sweep_conflicts(completion_index: CompletionIndex) -> list[str]:
    step, workspace = completion_index.pipeline.step, completion_index.workspace
    if (get_marker_directory(step, workspace) / _REPLACING).exists():
        return ["it was being replaced when that was stopped"]
    if not (plan := read_plan(step, workspace, RunMetadata)):
        return []
    fixed_options = [name for name in step.option_names if name not in step.extendable]
    reasons = diff_options(plan.settings, completion_index.pipeline.to_serialized_options(), fixed_options)
    if (dataset := completion_index.get_dataset()) and dataset.id != plan.dataset:
        reasons.append("the dataset has other images, boxes or splits")
    return reasons


def _copy_marker(step: Step, source: Workspace, target: Workspace) -> None:
    get_marker_file(get_marker_directory(step, target)).write(
        get_marker_file(get_marker_directory(step, source)).read()
    )


def _sync_outputs(step: Step, source: Workspace, target: Workspace) -> None:
    """Copy the outputs of `step` from `source` to `target`, and discard those that only `target` has.

    Identical files are not rewritten, so an edited file remains unmanaged. Weights are replaced atomically.
    """
    paths, existing_paths = list_output_files([step], source), set(list_output_files([step], target))
    identical_paths = {
        path for path in existing_paths.intersection(paths) if (target.run / path).read() == (source.run / path).read()
    }
    target.run_files.discard_files(path for path in existing_paths - identical_paths if not path.startswith("weights/"))
    _copy_files((path for path in paths if path not in identical_paths), source.run, target.run)


def _copy_files(paths: Iterable[str], source: Location, target: Location) -> None:
    for path in paths:
        (target / path).write((source / path).read())
