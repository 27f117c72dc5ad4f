"""A run's inputs: the files that its options name, the model specification and the initial weights.

The process that starts the run validates each file and copies it into OUT. Jobs read only that copy, so they need no
network access and are unaffected if the original is edited or deleted while they are queued.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

from yolobatch.config.hyperparameters import Hyperparameters, parse_hyperparameters
from yolobatch.config.options import MODELS, ULTRALYTICS_MODELS, AnchorOptions, TrainOptions
from yolobatch.config.yaml_file import MAX_YAML_BYTES
from yolobatch.errors import UserError, format_suggestion
from yolobatch.models.anchors.files import parse_anchors
from yolobatch.models.spec import ModelSpec, load_builtin_spec, parse_spec
from yolobatch.models.weights.exports import RUNTIME_PACKAGES, detect_runtime
from yolobatch.models.weights.files import (
    MAX_WEIGHTS_BYTES,
    Weights,
    parse_weights,
    read_weights_file,
    resolve_weights_file,
)
from yolobatch.runtime.console import log
from yolobatch.storage import Location, compute_digest
from yolobatch.workspace.layout import Workspace

RELEASE_URL = "https://github.com/ultralytics/yolov5/releases/download/v7.0"
ULTRALYTICS_RELEASE_URL = "https://github.com/ultralytics/assets/releases/download/v8.4.0"

_PARSERS: dict[str, Callable[[bytes, str], object]] = {
    "weights": parse_weights,
    "cfg": parse_spec,
    "anchors": parse_anchors,
    "hyp": parse_hyperparameters,
}
FILE_OPTIONS = frozenset(_PARSERS)
_OFFICIAL_WEIGHTS = [f"{name}.pt" for name in MODELS]


def _is_builtin_config(cfg: str) -> bool:
    """Return True for a name such as `yolov5s`, or `yolov5s.yaml` or `models/yolov5s.yaml` if no such file exists."""
    return re.sub(r"^(\./)?models/|\.yaml$", "", cfg) in MODELS and not Path(cfg).is_file()


class ModelReference(NamedTuple):
    """The model to evaluate, export or predict with: a run's best weights, or a file staged in OUT."""

    file: Location
    is_file: bool

    @classmethod
    def from_fingerprint(cls, workspace: Workspace, fingerprint: str) -> Self:
        is_file = fingerprint.startswith("inputs/")
        return cls(workspace.state / fingerprint if is_file else workspace.best_weights, is_file)

    @staticmethod
    def make_file_fingerprint(staged_name: str) -> str:
        return f"inputs/{staged_name}"

    @property
    def runtime(self) -> str | None:
        """The name of the runtime package if the model is an export, otherwise None."""
        return RUNTIME_PACKAGES.get(self.file.name.rpartition(".")[2])

    def read_weights(self) -> Weights:
        return parse_weights(self.file.read(), str(self.file))


class InputStager:
    """Reads and validates the files that options name, and stages them in OUT."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._pending_files: dict[str, bytes] = {}  # by name in OUT
        self._model_name: str | None = None

    def stage_files(self, starting_weights: str | None) -> None:
        """Write the pending files to OUT. Official weights are downloaded only now, and only if a step loads them."""
        directory = self._workspace.inputs
        for name in (starting_weights, self._model_name):
            if name and name in _OFFICIAL_WEIGHTS and not (directory / name).exists():
                (directory / name).write(_download_weights(name))
        for name, data in self._pending_files.items():
            (directory / name).write(data)

    def read_model(self, value: str) -> tuple[str, int | None]:
        """Return the staged file name of the model `value`, and its training image size if known."""
        name = self._model_name = self.read_option_file("weights", value, allow_export=True)
        assert name
        if name in _OFFICIAL_WEIGHTS:
            return name, None
        return name, parse_weights(
            self._pending_files.get(name) or (self._workspace.inputs / name).read(), value
        ).img_size

    def read_option_file(self, option: str, value: str | None, allow_export: bool = False) -> str | None:
        """Read and validate the file that `value` names. Return its staged file name, or None if it names no file."""
        if not value or (option == "cfg" and _is_builtin_config(value)):
            return None
        if option == "anchors" and value in ("auto", "fitted", "default"):
            return None
        file = resolve_weights_file(Location.from_url(value)) if option == "weights" else Location.from_url(value)
        if file.get_kind() != "file":
            if option == "weights" and (official_name := f"{value.removesuffix('.pt')}.pt") in _OFFICIAL_WEIGHTS:
                return official_name
            names = {"weights": _OFFICIAL_WEIGHTS, "cfg": MODELS, "anchors": ["auto", "fitted", "default"]}
            raise UserError(
                f"--{option} {value}: there is no file {file}.{format_suggestion(value, names.get(option, []))}"
            )
        data = read_weights_file(file) if option == "weights" else file.read_with_limit(MAX_YAML_BYTES)
        runtime = detect_runtime(data) if option == "weights" else None
        if runtime and not allow_export:
            raise UserError(f"{file} is an export, which cannot be trained. Give --weights a .safetensors or .pt file.")
        name = f"{compute_digest(data)}.{runtime or option}"
        if not (self._workspace.inputs / name).exists():
            _PARSERS[option](data, str(file))
            self._pending_files[name] = data
        return name


def read_staged_file(options: AnchorOptions, workspace: Workspace, option: str) -> bytes | None:
    return (workspace.inputs / options.staged[option]).read() if option in options.staged else None


def load_initial_weights(options: AnchorOptions, workspace: Workspace) -> Weights | None:
    if options.weights == "":
        return None
    return parse_weights((workspace.inputs / options.staged["weights"]).read(), options.weights)


def resolve_model_spec(options: AnchorOptions, workspace: Workspace) -> ModelSpec:
    """Return the architecture and its default anchors, from `--cfg` or else from the weights."""
    if (official_name := options.staged.get("weights", "")) in _OFFICIAL_WEIGHTS:  # known without a download
        pretrained: ModelSpec | None = load_builtin_spec(official_name.removesuffix(".pt"))
    else:
        pretrained = weights.spec if (weights := load_initial_weights(options, workspace)) else None
    if not options.cfg:
        return pretrained or load_builtin_spec("yolov5s")
    data = read_staged_file(options, workspace, "cfg")
    spec = load_builtin_spec(Path(options.cfg).stem) if data is None else parse_spec(data, options.cfg)
    if pretrained and (pretrained.width_multiple, pretrained.depth_multiple) != (
        spec.width_multiple,
        spec.depth_multiple,
    ):
        raise UserError(
            f"--cfg {options.cfg} and --weights {options.weights} are models of different sizes, so most layers would "
            "start untrained. Leave out --cfg, give matching weights, or train from scratch with --weights ''."
        )
    return spec


def load_user_hyperparameters(options: TrainOptions, workspace: Workspace) -> Hyperparameters:
    data = read_staged_file(options, workspace, "hyp")
    return Hyperparameters() if data is None else parse_hyperparameters(data, options.hyp or "")


def get_cache_directory() -> Location:
    return Location.from_url(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "yolobatch"


def _download_weights(name: str) -> bytes:
    """Return the official weights `name`, downloading them into the user's cache directory on first use."""
    cached = get_cache_directory() / name
    if cached.exists():
        return cached.read()
    release = ULTRALYTICS_RELEASE_URL if name.removesuffix(".pt") in ULTRALYTICS_MODELS else RELEASE_URL
    url = f"{os.environ.get('YOLOBATCH_WEIGHTS_URL', release).rstrip('/')}/{name}"
    log.info(f"Downloading {url}")
    try:
        data = Location.from_url(url).read_with_limit(MAX_WEIGHTS_BYTES)
        parse_weights(data, "the reply")
    except Exception as error:  # the HTTP client has many exception types
        reason = "it is not a weights file" if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        raise UserError(
            f"Could not download {url} ({reason}). Fetch it on a machine with access and pass the file as "
            f"--weights PATH/{name}, or train from scratch with --weights ''."
        ) from None
    cached.write(data)
    return data
