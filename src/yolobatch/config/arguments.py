"""Parsing of command-line options, and their serialization for jobs."""

import argparse
import json
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

from yolobatch.config.options import ALIASES, SHORT_NAMES, Config, get_option_group, list_public_options
from yolobatch.config.yaml_file import MAX_YAML_BYTES, parse_yaml, validate_model
from yolobatch.errors import UserError, format_suggestion, redact_secrets

# Passes options that contain secrets from the launcher to its jobs, so that no file or script stores them.
SECRETS_VARIABLE = "YOLOBATCH_SECRET_OPTIONS"
VERSION_VARIABLE = "YOLOBATCH_LAUNCHER_VERSION"  # the version of yolobatch that submitted the job

# argparse settings for compatibility with upstream YOLOv5's train.py.
_ARGPARSE_OVERRIDES: dict[str, dict[str, Any]] = {
    "cache_images": {"nargs": "?", "const": "ram"},
    "data": {"action": "append", "metavar": "SOURCE"},
    "freeze": {"nargs": "+"},
    "img_size": {"nargs": "+"},
    "children": {"nargs": "+"},
}


class Parser(argparse.ArgumentParser):
    """An argument parser for the named `options` and `--config`."""

    def __init__(self, prog: str, description: str, options: Collection[str]) -> None:
        super().__init__(prog, usage="%(prog)s --out OUT [options]", description=description)
        self.allow_abbrev = False
        self._names: list[str] = []
        self._groups: dict[str, Any] = {}
        self.add_argument("--config", metavar="FILE", help="YAML file of options; the command line takes precedence")
        self.add_options(options)

    def add_options(self, options: Collection[str]) -> None:
        public_options = list_public_options()
        for name, field in Config.model_fields.items():
            if name not in options:
                continue
            if (title := get_option_group(name)) not in self._groups:
                self._groups[title] = self.add_argument_group(title)
            group, help_text = self._groups[title], field.description or ""
            if field.annotation is bool:
                argument_settings: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
            else:
                argument_settings = {"metavar": name.rpartition("_")[2].upper()} | _ARGPARSE_OVERRIDES.get(name, {})
                help_text += (
                    f" (default: {format_option_value(field.default)})"
                    if field.default and not field.is_required()
                    else ""
                )
            aliases = [alias for alias, target in ALIASES.items() if target == name and alias != "bucket"]
            if (short := SHORT_NAMES.get(name)) and short not in options:
                aliases.append(short)
            group.add_argument(
                *map(format_flag, [name, *aliases]),
                help=help_text if name in public_options else argparse.SUPPRESS,
                **argument_settings,
            )
            if name == "optimizer":
                group.add_argument("--adam", dest=name, action="store_const", const="adam", help="--optimizer adam")
            if name == "out":
                group.add_argument(
                    "--bucket", dest=name, type=_normalize_bucket_url, metavar="NAME", help="--out gs://NAME"
                )
            self._names.append(name)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")

    def parse_options(self, argv: Sequence[str] | None) -> dict[str, Any]:
        """Return the options that `argv` sets. Raise UserError for an unknown or inapplicable option."""
        known, unknown = self.parse_known_args(argv)
        if unknown:
            flag = unknown[0].partition("=")[0]
            name = flag.removeprefix("--no-").removeprefix("--").replace("-", "_")
            if ALIASES.get(name, name) in list_public_options():
                raise UserError(
                    f"{flag} would have no effect on `{self.prog}`. Leave it out; --help lists the options."
                )
            known_flags = [format_flag(name) for name in self._names if name in list_public_options()]
            raise UserError(f"{flag} is not a known option.{format_suggestion(flag, known_flags)}")
        return {name: value for name, value in vars(known).items() if value is not None}


def merge_config_file(cli_options: dict[str, Any]) -> dict[str, Any]:
    """Return all user options: those of the `--config` file, overridden by `cli_options`."""
    user_options = dict(cli_options)
    if url := user_options.pop("config", None):
        from yolobatch.storage import Location

        file = Location.from_url(url)
        if file.get_kind() != "file":
            raise UserError(f"The config file {file} does not exist.")
        file_options: dict[str, Any] = {}
        for key, value in parse_yaml(file.read_with_limit(MAX_YAML_BYTES), str(file)).items():
            name = str(key).lstrip("-").replace("-", "_")
            if name == "bucket":
                if not value:  # as in every opt.yaml of train.py
                    continue
                value = _normalize_bucket_url(str(value))
            name = ALIASES.get(name, name)
            if name in file_options:
                raise UserError(f"{file}: {name} is given twice.")
            if name == "adam":
                name, value = "optimizer", "adam" if str(value).lower() in ("true", "yes", "on", "1") else "sgd"
            file_options[name] = value
        # Validated separately, so that the error message for an invalid value names this file.
        validate_model(
            Config,
            {"out": "-"} | {key: file_options[key] for key in file_options if key not in user_options},
            str(file),
        )
        user_options = file_options | user_options
    return user_options


def _normalize_bucket_url(bucket: str) -> str:
    """Return the URL of `bucket`. A name without a scheme refers to Google Cloud Storage, as in train.py."""
    return bucket if not bucket or "://" in bucket or bucket.startswith(("/", ".", "~")) else f"gs://{bucket}"


def serialize_job_options(values: Mapping[str, Any]) -> tuple[list[str], dict[str, str]]:
    """Return the arguments and environment variables that pass exactly the options `values` to a job."""
    json_values = to_json_values(values)
    public = redact_options(json_values)
    secret = {name: value for name, value in json_values.items() if value != public[name]}
    return ["--resolved", json.dumps(public)], {SECRETS_VARIABLE: json.dumps(secret)}


def to_json_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` after a JSON round trip, without `storage_options`. A single source in `data` is a string."""
    copied = json.loads(json.dumps({name: value for name, value in values.items() if name != "storage_options"}))
    if len(copied.get("data", "")) == 1:
        copied["data"] = copied["data"][0]
    return copied


def redact_options(values: dict[str, Any]) -> dict[str, Any]:
    def redact_value(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(redact_value, value))
        return redact_secrets(value) if isinstance(value, str) else value

    return {name: redact_value(value) for name, value in values.items()}


def deserialize_job_options(resolved: str | None) -> dict[str, Any]:
    return json.loads(resolved) | json.loads(os.environ.get(SECRETS_VARIABLE, "{}")) if resolved else {}


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_option_value(value: Any) -> str:
    """Format an option's `value` in command-line syntax."""
    if isinstance(value, dict):
        value = [f"{old}={new}" for old, new in value.items()]
    text = ",".join(map(str, value)) if isinstance(value, list) else "unset" if value is None else str(value)
    return text or "''"
