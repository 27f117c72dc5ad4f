"""Parsers and validators of option values."""

import codecs
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from yolobatch.config.yaml_file import parse_yaml


def split_commas(value: Any) -> Any:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


def split_numbers(value: Any) -> Any:
    return re.findall(r"[^\s,]+", " ".join(map(str, value)) if isinstance(value, list) else str(value))


def to_lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def parse_single_size(value: Any) -> Any:
    if isinstance(value, list) and len(set(map(str, value))) != 1:
        raise ValueError("give one number, the longer side; it is used for training and testing alike")
    return value[0] if isinstance(value, list) else value


def ensure_list(value: Any) -> Any:
    return [value] if isinstance(value, str) and value else value or []


def split_pairs(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not all("=" in item for item in split_commas(value)):
        raise ValueError("write it as old=new,old=new")
    return dict(item.split("=", 1) for item in split_commas(value))


def parse_confidences(value: Any) -> float | dict[str, float] | str:
    """Parse a confidence threshold, thresholds by class name, or the path of a JSON file.

    A path is returned in absolute form. The file is not read until it is used.
    """
    if isinstance(value, os.PathLike) or (isinstance(value, str) and value.partition("?")[0].endswith(".json")):
        from yolobatch.storage import Location

        return Location.from_url(os.fspath(value)).url
    if isinstance(value, str) and "=" in value:
        pairs = [item.rpartition("=") for item in split_commas(value)]
        names = require_unique_names([name.strip() for name, _, _ in pairs])
        value = dict(zip(names, (threshold for _, _, threshold in pairs), strict=True))
    if isinstance(value, Mapping):
        return {str(name): _parse_confidence(threshold) for name, threshold in value.items()}
    return _parse_confidence(value)


def _parse_confidence(value: Any) -> float:
    with suppress(TypeError, ValueError):
        if 0 <= float(value) <= 1:
            return float(value)
    raise ValueError("give a number from 0 to 1, one for each class as in cat=0.3,dog=0.5, or a metrics.json")


def require_unique_names(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError("each name may appear once")
    return names


def validate_run_name(name: str) -> str:
    if name in ("", ".", "..") or re.search(r"[/\\\n]", name):
        raise ValueError("it names one directory under OUT/runs, so it cannot be empty or contain a slash")
    return name


def normalize_encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError("no such encoding; try gbk, cp1252 or shift_jis") from None


def validate_regex(pattern: str) -> str:
    try:
        return re.compile(pattern).pattern
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression ({error})") from None


def normalize_device(device: str) -> str:
    device = device.lower().replace(" ", "").removeprefix("cuda:")
    if not re.fullmatch(r"auto|cpu|cuda|\d+(,\d+)*", device):
        raise ValueError("use auto, cpu, cuda, or GPU indices such as 0,1")
    return device


def parse_gpu_indices(device: str) -> list[int]:
    return list(dict.fromkeys(map(int, re.findall(r"\d+", device))))


def parse_yaml_mapping(value: Any) -> Any:
    """Parse a mapping that the command line gives in YAML flow style: {a: b}."""
    return parse_yaml(value.encode(), "it") if isinstance(value, str) else value


Text = Annotated[str, AfterValidator(str.strip), Field(min_length=1)]
Names = Annotated[list[Text], BeforeValidator(split_commas), AfterValidator(require_unique_names)]


def parse_on_off(value: Any) -> Any:
    """Normalize `value` to lower case, and booleans to "on" or "off": YAML parses both words as booleans."""
    return {True: "on", False: "off"}[value] if isinstance(value, bool) else to_lower_case(value)
