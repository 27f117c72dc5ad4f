"""Completion markers, and the index that determines from them which steps are up to date."""

import re
from collections import defaultdict

import msgspec
from msgspec import Struct

from yolobatch.config.options import get_option_default
from yolobatch.data.store.catalog import Dataset
from yolobatch.pipeline.graph import DATASET, STEPS, Step
from yolobatch.pipeline.pipeline import Pipeline
from yolobatch.pipeline.settings import SerializedOptions, diff_options, serialize_options
from yolobatch.storage import Location, compute_digest
from yolobatch.workspace.layout import STATE_DIRECTORY, Workspace, check_format_version, format_shard_name, read_json

MARKER_FORMAT = 1


class Marker(Struct):
    """The record that a step, or one shard of it, writes last."""

    settings: SerializedOptions  # the options of the step and of its upstream steps
    inputs: dict[str, str]  # the fingerprints of the steps in `Step.after`
    result: str  # the step function's return value, if any
    fingerprint: str
    seconds: float
    shards: int = 1
    queue_seconds: float = 0.0
    format: int = MARKER_FORMAT


def get_marker_directory(step: Step, workspace: Workspace) -> Location:
    """Return the marker directory of a step whose scope is "dataset" or "run"."""
    return (workspace.preparation if step.scope == "dataset" else workspace.run_state) / step.name


def get_marker_file(marker_directory: Location, shard: int = 0, shards: int = 1) -> Location:
    return marker_directory / f"{format_shard_name(shard, shards)}.done.json"


def read_marker(file: Location) -> Marker | None:
    try:
        fields = read_json(file)
        check_format_version(file, fields["format"], MARKER_FORMAT)
        return msgspec.convert(fields, Marker)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def read_last_marker(name: str, workspace: Workspace) -> Marker | None:
    """Return the latest marker of the non-array step `name`, regardless of its options."""
    return read_marker(get_marker_file(get_marker_directory(STEPS[name], workspace)))


class CompletionIndex:
    """The completion state of a pipeline's steps. It caches markers, so create a new one after running a step."""

    def __init__(self, pipeline: Pipeline, source_signature: str | None = None) -> None:
        self.pipeline, self.workspace = pipeline, pipeline.workspace
        self._source_signature = source_signature  # None: assume that the source is unchanged since it was listed
        self._marker_cache: dict[str, dict[int, dict[int, Marker]]] = {}

    def find_marker(self, name: str) -> Marker | None:
        """Return the marker of step `name` if it and its upstream steps are up to date, with any shard count."""
        complete = (
            markers for shards, markers in sorted(self._read_valid_markers(name).items()) if len(markers) == shards
        )
        return next((markers[0] for markers in complete), None)

    def get_fingerprint(self, name: str) -> str | None:
        """Return the fingerprint of step `name` if it is pinned or complete, otherwise None."""
        if name in self.pipeline.pinned:
            return self.pipeline.pinned[name]
        return marker.fingerprint if (marker := self.find_marker(name)) else None

    def get_dataset(self) -> Dataset | None:
        return Dataset(self.workspace, version) if (version := self.get_fingerprint(DATASET)) else None

    def list_pending_steps(self) -> list[Step]:
        """Return the steps that must run to bring the target up to date, in execution order."""
        required, pending = {self.pipeline.target}, []
        for step in reversed(self.pipeline.steps):
            if step.name in required and not self.find_marker(step.name):
                pending.append(step)
                required.update(step.inputs)
        return pending[::-1]

    def list_missing_shards(self, name: str, shards: int) -> list[int]:
        return [shard for shard in range(shards) if shard not in self._read_valid_markers(name).get(shards, {})]

    def resolve_marker_directory(self, step: Step) -> Location:
        """Return the marker directory of `step`, for any scope."""
        options = self.pipeline.options[step.name]
        if step.scope == "version":
            marker_directory = self.workspace.get_pack_marker_directory(
                options.img_size, self.get_fingerprint(DATASET) or "next"
            )
            # Runs with other options may execute concurrently.
            non_default_options = [
                f"{name}-{value}" for name, value in options if name != "img_size" and value != get_option_default(name)
            ]
            return marker_directory / "-".join(non_default_options) if non_default_options else marker_directory
        if step.scope == "source":
            return self.workspace.get_prediction_directory(options.source) / f"{STATE_DIRECTORY}/{step.name}"
        return get_marker_directory(step, self.workspace)

    def list_required_outputs(self, step: Step) -> list[Location]:
        """Return the outputs that must exist for `step` to be complete."""
        options, workspace = self.pipeline.options[step.name], self.workspace
        names = step.resolve_outputs(options) if step.resolve_outputs else step.outputs
        if step.is_shared:
            return [] if workspace.is_holdout else [workspace.out / name for name in names]
        directory = workspace.get_prediction_directory(options.source) if step.scope == "source" else workspace.run
        return [directory / name for name in names]

    def build_marker(self, step: Step, result: str, seconds: float, shards: int, queue_seconds: float) -> Marker:
        inputs, step_options = self._get_input_fingerprints(step), self._serialize_step_options(step)
        step_options |= step_options.pop("staged")
        fingerprint = (
            result
            if step.by_content
            else compute_digest(msgspec.json.encode([step_options, inputs, result], order="sorted"))
        )
        settings = self.pipeline.with_target(step.name).to_serialized_options()
        return Marker(settings, inputs, result, fingerprint, round(seconds, 3), shards, queue_seconds)

    def _serialize_step_options(self, step: Step) -> SerializedOptions:
        return serialize_options(dict(self.pipeline.options[step.name]), step.option_names)

    def _get_input_fingerprints(self, step: Step) -> dict[str, str]:
        return {name: fingerprint for name in step.after if (fingerprint := self.get_fingerprint(name))}

    def _read_valid_markers(self, name: str) -> dict[int, dict[int, Marker]]:
        """Return the up-to-date markers of step `name`, by shard count and shard index."""
        if name in self._marker_cache:
            return self._marker_cache[name]
        step = STEPS[name]
        valid = self._marker_cache[name] = defaultdict(dict)
        inputs, marker_directory, step_options = (
            self._get_input_fingerprints(step),
            self.resolve_marker_directory(step),
            self._serialize_step_options(step),
        )
        if len(inputs) < len(step.after) or not all(file.exists() for file in self.list_required_outputs(step)):
            return valid
        files = [
            match
            for file in marker_directory.list_names()
            if (match := re.fullmatch(r"(\d+)-of-(\d+)\.done\.json", file))
        ]
        for match, marker in zip(
            files, marker_directory.map(lambda match: read_marker(marker_directory / match[0]), files), strict=True
        ):
            if (
                not marker
                or inputs.items() - marker.inputs.items()
                or diff_options(marker.settings, step_options, step.option_names)
            ):
                continue
            if not step.lists_source or self._source_signature in (None, marker.result):
                valid[int(match[2])][int(match[1])] = marker
        return valid
