"""Resolution of user options into a complete `Config`.

A command inherits the options that upstream steps have stored, unless the user overrides them. So `train` uses the
dataset as `prepare` created it, and `export` needs only `--out`.
"""

from collections.abc import Mapping
from typing import Any

from yolobatch.config.arguments import format_flag, format_option_value
from yolobatch.config.options import MODELS, Config, SourceOptions, get_option_default
from yolobatch.config.yaml_file import validate_model
from yolobatch.errors import redact_secrets
from yolobatch.models.weights.inputs import FILE_OPTIONS, InputStager
from yolobatch.pipeline.graph import DATASET, list_fingerprint_options
from yolobatch.pipeline.pipeline import Pipeline
from yolobatch.pipeline.settings import SerializedOptions
from yolobatch.runtime.console import log
from yolobatch.storage import Location, apply_storage_options
from yolobatch.workspace.layout import Workspace

DATASET_OPTIONS = list_fingerprint_options(DATASET)


def resolve_config(user_options: Mapping[str, Any], stored: SerializedOptions | None = None) -> Config:
    config = validate_model(Config, dict(user_options))
    apply_storage_options(config.storage_options)
    urls: dict[str, Any] = {
        name: Location.from_url(url).url for name in ("out", "source") if (url := getattr(config, name))
    }
    if config.data:
        urls["data"] = [Location.from_url(url).url for url in config.data]
    inherited = {
        name: value
        for name, value in (stored or {}).items()
        if name not in user_options and name in Config.model_fields
    }
    if config.data and stored and not _is_same_source(urls["data"], stored.get("data")):
        inherited = {name: value for name, value in inherited.items() if name not in SourceOptions.model_fields}
    if config.tile == "off":
        inherited = {name: value for name, value in inherited.items() if name not in ("tile_scale", "tile_size")}
    if "staged" in inherited:
        inherited["staged"] = {
            name: staged_name for name, staged_name in inherited["staged"].items() if name not in user_options
        }

    values = inherited | dict(user_options) | urls
    architecture = (values.get("cfg") or "").rpartition("/")[2].removesuffix(".yaml")
    if "weights" not in values and architecture in MODELS:
        values["weights"] = f"{architecture}.pt"
    return validate_model(Config, values)


def build_workspace(config: Config) -> Workspace:
    return Workspace(config.out, config.name, config.holdout)


def build_pipeline(target: str, config: Config) -> Pipeline:
    return Pipeline.from_values(target, build_workspace(config), dict(config))


def read_input_files(target: str, config: Config, inputs: InputStager) -> Config:
    """Validate the input files of the steps up to `target`. Return `config` with their names in OUT in `staged`."""
    file_options = FILE_OPTIONS & set(list_fingerprint_options(target, config.pinned)) - config.staged.keys()
    staged_names = {option: inputs.read_option_file(option, getattr(config, option)) for option in sorted(file_options)}
    return config.model_copy(
        update={"staged": config.staged | {option: name for option, name in staged_names.items() if name}}
    )


def log_inherited_options(config: Config, user_options: Mapping[str, Any]) -> None:
    values = {name: getattr(config, name) for name in DATASET_OPTIONS if name != "data" and name not in user_options}
    if non_default_flags := [
        f"{format_flag(name)} {format_option_value(value)}"
        for name, value in values.items()
        if value != get_option_default(name)
    ]:
        log.info(f"Using the dataset as prepared: {', '.join(non_default_flags)}.")


def _is_same_source(current_urls: list[str], stored_data: str | list[str] | None) -> bool:
    """Return whether the stored source options still apply: a stored source is reused, or was copied or moved."""
    stored_urls = [stored_data] if isinstance(stored_data, str) else stored_data or []
    names = {redact_secrets(url).rpartition("/")[2] for url in current_urls}
    missing_urls = [url for url in stored_urls if url.startswith("/") and not Location.from_url(url).exists()]
    return bool(missing_urls) or any(url.rpartition("/")[2] in names for url in stored_urls)
