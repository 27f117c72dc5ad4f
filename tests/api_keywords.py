"""Writes the static types of the Python API's keywords from the options. `python -m tests.options_page` calls it."""

import subprocess
import sys
import typing
from types import NoneType, UnionType

from tests.harness import ROOT
from yolobatch.api.process import list_command_keywords
from yolobatch.config.options import Config

FILE = ROOT / "src/yolobatch/api/keywords.py"
COMMANDS = ("prepare", "train", "run", "evaluate", "export", "predict")
LAUNCH_OPTIONS = {"cluster", "wait", "dry_run"}  # these change the type of the result, so the signatures name them
HEADER = '''"""The keywords of each function. Written by `python -m tests.options_page`, from config/options.py."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from yolobatch.runtime.console import Progress

PathText = str | os.PathLike[str]
'''
# Where a keyword takes more than its option's own type.
TYPE_OVERRIDES = {
    **dict.fromkeys(["out", "source", "weights", "anchors"], "PathText"),
    **dict.fromkeys(["config", "cfg", "hyp", "image", "images", "annotations"], "PathText | None"),
    "data": "PathText | Sequence[PathText]",
    "conf": "float | Mapping[str, float] | PathText",
    "device": "str | int",
    "freeze": "int | Sequence[int]",
    "resume": "bool | PathText",
    "progress": "Callable[[Progress], object] | None",
}


def format_type(kind):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        return format_type(arguments[0])
    if origin is typing.Literal:
        return f"Literal{list(arguments)}"
    if origin in (typing.Union, UnionType):
        return " | ".join(map(format_type, arguments))
    if origin:
        name = {list: "Sequence", dict: "Mapping"}.get(origin, origin.__name__)
        return f"{name}[{', '.join(map(format_type, arguments))}]"
    return "None" if kind is NoneType else kind.__name__


def generate_source():
    keywords = {
        f"{command.capitalize()}Keywords": list_command_keywords(command) - LAUNCH_OPTIONS for command in COMMANDS
    }
    written, text = {"TypedDict": set()}, HEADER
    for title, names in {"_Keywords": set.intersection(*keywords.values()), **keywords}.items():
        base = max((base for base in written if written[base] <= names), key=lambda base: len(written[base]))
        written[title] = names
        text += f"class {title}({base}, total=False):\n"
        for name in sorted(names - written[base]):
            text += f"    {name}: {TYPE_OVERRIDES.get(name) or format_type(Config.model_fields[name].annotation)}\n"
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", FILE]
    return subprocess.check_output(formatter, input=text, text=True)
