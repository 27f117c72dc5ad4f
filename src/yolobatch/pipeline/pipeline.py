"""The steps up to a target, bound to their options and to a workspace."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from yolobatch.config.options import Options
from yolobatch.pipeline.graph import STEPS, Step, list_fingerprint_options, list_steps_up_to
from yolobatch.pipeline.settings import SerializedOptions, serialize_options
from yolobatch.workspace.layout import Workspace


@dataclass(frozen=True)
class Pipeline:
    target: str
    workspace: Workspace
    options: Mapping[str, Any]  # by step name; each is an instance of that step's options class
    pinned: Mapping[str, str] = field(default_factory=dict)  # fingerprints of steps that are not rerun
    overwrite: bool = False

    @classmethod
    def from_values(cls, target: str, workspace: Workspace, values: Mapping[str, Any]) -> Self:
        """Create a pipeline from validated options, or from the result of another pipeline's `to_values`."""
        options = {step.name: _bind_options(step.options, values) for step in list_steps_up_to(target)}
        return cls(target, workspace, options, values.get("pinned", {}), values.get("overwrite", False))

    @property
    def step(self) -> Step:
        return STEPS[self.target]

    @property
    def steps(self) -> list[Step]:
        return list_steps_up_to(self.target, self.pinned)

    def with_target(self, target: str) -> Self:
        return replace(self, target=target)

    def pin_step(self, name: str, fingerprint: str) -> Self:
        return replace(self, pinned={**self.pinned, name: fingerprint})

    def to_values(self) -> dict[str, Any]:
        """Return the values from which `from_values` recreates this pipeline."""
        workspace_values = {
            "out": self.workspace.out.url,
            "name": self.workspace.name,
            "holdout": self.workspace.is_holdout,
        }
        option_values = {name: value for options in self.options.values() for name, value in options}
        return workspace_values | option_values | {"pinned": dict(self.pinned), "overwrite": self.overwrite}

    def to_serialized_options(self) -> SerializedOptions:
        """Return the serialized options of the target and all upstream steps, including pinned ones."""
        return serialize_options(self.to_values(), list_fingerprint_options(self.target))


def _bind_options(options_type: type[Options], values: Mapping[str, Any]) -> Options:
    return options_type.model_construct(**{name: values[name] for name in options_type.model_fields})
