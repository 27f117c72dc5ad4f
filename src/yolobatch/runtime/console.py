"""Console output: log messages, progress bars and the exit status."""

import atexit
import gc
import io
import itertools
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from yolobatch.errors import EXIT_INTERRUPTED, Interrupted, Unreachable, UserError, redact_secrets

log = logging.getLogger("yolobatch")

# Identifies the event pipe. A process that inherits the variable but not the pipe, as a job does, prints text.
_EVENT_PIPE_VARIABLE, _EVENT_PREFIX = "YOLOBATCH_EVENT_PIPE", "\x1e"
LOG_TIMESTAMPS_VARIABLE = "YOLOBATCH_LOG_TIMES"  # set in a job, whose log is read later


class Progress(NamedTuple):
    """A message or, if it has a total, the state of a progress bar with that label."""

    message: str
    is_warning: bool = False
    done: int | None = None
    total: int | None = None


def enable_event_output() -> None:
    """Make this process and its children print a line for `parse_event` instead of each message and progress bar."""
    os.environ[_EVENT_PIPE_VARIABLE] = _get_stdout_identity()


def parse_event(line: str) -> Progress:
    """Parse an event line. Any other line, such as a library's warning, is returned as a plain message."""
    if line.startswith(_EVENT_PREFIX):
        with suppress(ValueError):  # interleaved with another process's output
            return Progress(*json.loads(line[1:]))
    return Progress(redact_secrets(line.rstrip("\n")))


def _get_stdout_identity() -> str:
    status = os.fstat(1)
    return f"{os.uname().nodename}:{status.st_dev}:{status.st_ino}"


def _is_event_output_enabled() -> bool:
    return _EVENT_PIPE_VARIABLE in os.environ and os.environ[_EVENT_PIPE_VARIABLE] == _get_stdout_identity()


def _print_event(event: Progress) -> None:
    print(f"{_EVENT_PREFIX}{json.dumps(event)}\n", end="", flush=True)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = redact_secrets(record.getMessage())
        if _is_event_output_enabled():
            _print_event(Progress(message, record.levelno >= logging.WARNING))
        else:  # sys.stdout is looked up each time, because a live progress bar replaces it
            print(
                f"{time.strftime('%F %T')} {message}" if LOG_TIMESTAMPS_VARIABLE in os.environ else message, flush=True
            )


def configure_logging() -> None:
    log.handlers[:] = [_ConsoleHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False


def _skip_final_collections() -> None:
    """Skip garbage collection at exit, which takes 0.5 seconds once torch is loaded.

    Not if Triton is loaded: without the collection, its bindings print a leak report.
    """
    if "triton" not in sys.modules:
        gc.freeze()


@contextmanager
def handle_exit_errors() -> Iterator[None]:
    """Run a program's body, turning expected failures into one message and an exit status."""
    configure_logging()
    atexit.register(_skip_final_collections)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a job's locale may be unable to encode a class name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except BrokenPipeError:  # as when the output goes to `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, Unreachable, OSError) as error:
        sys.exit(f"yolobatch: {redact_secrets(str(error))}")
    except (Interrupted, KeyboardInterrupt) as interrupt:
        print(f"yolobatch: {str(interrupt) or 'Stopped.'} Run the same command again to continue.", file=sys.stderr)
        sys.exit(EXIT_INTERRUPTED)


@contextmanager
def show_progress_bar(label: str, total: int, done: int = 0, show: bool = True) -> Iterator[Callable[[], None]]:
    """Yield a function that advances a bar by one. Only a terminal gets a bar; logs stay plain."""
    if show and _is_event_output_enabled():
        counts = itertools.count(done)

        def report_progress() -> None:
            _print_event(Progress(label, done=next(counts), total=total))

        report_progress()
        yield report_progress
        return
    if not (show and sys.stdout.isatty()):
        yield lambda: None
        return
    import rich.progress

    with rich.progress.Progress(transient=True) as progress:
        task = progress.add_task(label, total=total, completed=done)
        yield lambda: progress.advance(task)


@contextmanager
def capture_messages() -> Iterator[list[str]]:
    """Yield a list that collects the messages logged within the block."""
    lines: list[str] = []

    def capture_record(record: logging.LogRecord) -> bool:
        lines.append(redact_secrets(record.getMessage()))
        return True

    log.addFilter(capture_record)
    try:
        yield lines
    finally:
        log.removeFilter(capture_record)
