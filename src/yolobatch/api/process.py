"""Execution of a command in a subprocess.

A command changes process-wide state: the allocator, torch's threads and seed, signal handlers and storage options. It
also forks and holds GPU memory. None of that may persist in the calling notebook or server.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from yolobatch.cli import COMMANDS, list_command_options
from yolobatch.config.options import SHORT_NAMES
from yolobatch.errors import UserError, format_suggestion
from yolobatch.runtime.console import Progress, parse_event

_BOOTSTRAP_CODE = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from yolobatch.api.child import main; main()"
)


def list_command_keywords(command: str) -> set[str]:
    return list_command_options(command) | {"config", "progress"} | ({"resume"} if COMMANDS[command].trains else set())


def call_command(command: str, keywords: dict[str, Any]) -> Any:
    valid_keywords = list_command_keywords(command)
    full_names = {
        short: name for name, short in SHORT_NAMES.items() if name in valid_keywords and short not in valid_keywords
    }
    keywords = {full_names.get(name, name): value for name, value in keywords.items()}
    for name in keywords:
        if name not in valid_keywords:
            raise UserError(f"yolobatch.{command}() has no option {name}.{format_suggestion(name, valid_keywords)}")
    options = {name: _convert_paths(value) for name, value in keywords.items() if value is not None}
    progress = options.pop("progress", _print_message)
    with tempfile.TemporaryFile() as exchange_file:  # anonymous, because options may contain secrets
        pickle.dump((command, options), exchange_file)
        exchange_file.seek(0)
        with subprocess.Popen(
            [sys.executable, "-u", "-P", "-c", _BOOTSTRAP_CODE, json.dumps(sys.path, default=str), str(os.getpid())],
            stdin=exchange_file,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            process_group=0,  # so that the child receives SIGINT only once, forwarded by this process
        ) as child:
            _forward_events(child, progress)
        if status := child.returncode:
            hint = ", which is how a memory limit is enforced" if status == -signal.SIGKILL else ""
            description = (
                f"was killed by {signal.Signals(-status).name}{hint}" if status < 0 else f"exited with status {status}"
            )
            raise RuntimeError(f"The process of yolobatch.{command}() {description}. Repeat the call to resume.")
        exchange_file.seek(0)
        result = pickle.load(exchange_file)
    if isinstance(result, BaseException):
        raise result
    return result


def _forward_events(child: "subprocess.Popen[str]", progress: Callable[[Progress], object]) -> None:
    """Pass the events of `child` to `progress` until it exits.

    An exception in this function sends SIGINT to `child`, and is re-raised once `child` has saved its state and exited.
    """
    assert child.stdout
    first_error: BaseException | None = None
    while True:
        try:
            for line in child.stdout:
                if not first_error:
                    progress(parse_event(line))
            break
        except BaseException as error:
            first_error = first_error or error
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGINT)
    child.wait()
    if first_error:
        raise first_error


def _convert_paths(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_convert_paths(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _print_message(event: Progress) -> None:
    if event.total is None:
        print(event.message, flush=True)
