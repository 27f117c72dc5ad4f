"""The subprocess that runs a command for the Python API.

Its standard input is a file that contains the pickled call, and is overwritten with the pickled result.
"""

import os
import pickle
import signal
import sys
import traceback
from typing import Any

from yolobatch.api.reading import READERS
from yolobatch.api.results import Pending
from yolobatch.cli import COMMANDS
from yolobatch.cli.commands import run_pipeline_command
from yolobatch.cli.inherit import parse_run_path
from yolobatch.cli.resolve import resolve_config
from yolobatch.config.arguments import merge_config_file
from yolobatch.errors import Interrupted, Unreachable, UserError, redact_secrets
from yolobatch.runtime.console import enable_event_output, handle_exit_errors
from yolobatch.runtime.processes import set_parent_death_signal


def main() -> None:
    set_parent_death_signal(int(sys.argv[2]))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the caller may be ignoring it
    with os.fdopen(os.dup(0), "r+b") as exchange_file, handle_exit_errors():
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        enable_event_output()
        try:
            result = _run_command(*pickle.load(exchange_file))
        except (Exception, KeyboardInterrupt) as error:
            result = _sanitize_error(error)
        exchange_file.seek(0)
        pickle.dump(result, exchange_file)


def _run_command(command: str, cli_options: dict[str, Any]) -> object:
    resume = cli_options.pop("resume", False)
    resume = "" if resume is True else resume or None
    if "device" in cli_options:  # a GPU index or a torch.device
        cli_options["device"] = str(cli_options["device"])
    user_options = merge_config_file(cli_options)
    if submission_record := run_pipeline_command(COMMANDS[command], user_options, cli_options, resume):
        return Pending(submission_record.jobs, submission_record.log_folder)
    config = resolve_config(user_options if resume is None else user_options | parse_run_path(resume, user_options))
    return Pending({}, None) if config.dry_run else READERS[command](config)


def _sanitize_error(error: BaseException) -> Exception:
    """Return `error` with secrets redacted, as a type that unpickles without importing any dependency."""
    message = redact_secrets(str(error))
    if isinstance(error, Interrupted | KeyboardInterrupt):
        return Interrupted(message or "Stopped.")
    if isinstance(error, OSError) and error.errno and message == str(error):
        return OSError(error.errno, error.strerror, error.filename)
    for error_type in (UserError, Unreachable, OSError):
        if isinstance(error, error_type):
            return error_type(message)
    return RuntimeError(f"yolobatch failed:\n{redact_secrets(''.join(traceback.format_exception(error)))}")
