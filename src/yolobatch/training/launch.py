"""Launching and supervising the ranks of a node, so that they all stop together.

With several ranks, each is a child of this process, which uses no GPU and joins no process group. A rank that hangs in
a collective or in the group's teardown therefore cannot prevent it from reporting a failure and killing the others.
"""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import distributed

from yolobatch.config.options import JobContext, Resources
from yolobatch.errors import Interrupted, Unreachable, UserError, redact_secrets
from yolobatch.inference.devices import bind_thread
from yolobatch.runtime.console import log
from yolobatch.training.distributed import PeerLostError, RankContext, join_process_group

RankFunction = Callable[[RankContext, threading.Event], None]  # the event requests a checkpoint and a stop

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
# The timeout for a failed rank to report its error, after a peer has detected the failure.
_FAILURE_REPORT_SECONDS = 2
_TEARDOWN_SECONDS = 10


class _RankProcess(NamedTuple):
    rank: RankContext
    process: BaseProcess
    report_pipe: Connection  # carries the rank's log records, each acknowledged, and then its result
    control_pipe: Connection  # a message requests a stop; the rank exits when the pipe closes


def run_on_ranks(
    rank_function: RankFunction,
    devices: list[torch.device],
    resources: Resources,
    context: JobContext,
    temporary_directory: Path,
) -> None:
    """Call `rank_function` once for each of this node's devices."""
    first_rank, world_size = context.node_index * len(devices), context.nodes * len(devices)
    ranks = [RankContext(index, world_size, device) for index, device in enumerate(devices, first_rank)]
    with handle_stop_requests(context.stop_file) as stop:
        if world_size == 1:
            bind_thread(devices[0])
            rank_function(ranks[0], stop)
            return
        children: list[_RankProcess] = []
        try:
            for rank in ranks:
                children.append(_spawn_rank(rank_function, rank, resources, context, temporary_directory))
            _supervise_ranks(children, stop)
        finally:
            for child in children:
                child.process.kill()
            for child in children:
                child.process.join(_TEARDOWN_SECONDS)


@contextmanager
def handle_stop_requests(stop_file: str | None) -> Iterator[threading.Event]:
    """Yield an event that is set by any of `STOP_SIGNALS` or by the creation of `stop_file`.

    A second Ctrl-C raises `KeyboardInterrupt` immediately.
    """
    stop = threading.Event()

    def handle_signal(signal_number: int, _frame: Any) -> None:
        if signal_number == signal.SIGINT and stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    def poll_stop_file(file: Path) -> None:
        while not stop.wait(0.5):
            if file.name in os.listdir(file.parent):  # noqa: PTH208  NFS caches negative lookups
                stop.set()

    previous_handlers = {signal_number: signal.signal(signal_number, handle_signal) for signal_number in STOP_SIGNALS}
    if stop_file:
        threading.Thread(target=poll_stop_file, args=(Path(stop_file),), daemon=True).start()
    try:
        yield stop
    finally:
        stop.set()
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _spawn_rank(
    rank_function: RankFunction, rank: RankContext, resources: Resources, context: JobContext, temporary_directory: Path
) -> _RankProcess:
    spawn = multiprocessing.get_context("spawn")
    (report_pipe, child_report_pipe), (child_control_pipe, control_pipe) = spawn.Pipe(), spawn.Pipe(duplex=False)
    process = spawn.Process(
        target=_run_rank,
        args=(rank_function, rank, resources, context, temporary_directory, child_report_pipe, child_control_pipe),
    )
    # The child inherits the signal mask, so only this process handles a signal that is sent to the whole job. Starting
    # the resource tracker unblocks signals, so it is started first.
    resource_tracker.ensure_running()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    child_report_pipe.close()
    child_control_pipe.close()
    return _RankProcess(rank, process, report_pipe, control_pipe)


def _supervise_ranks(children: list[_RankProcess], stop: threading.Event) -> None:
    """Log the ranks' messages until all have exited or one has failed, and raise the first root-cause error."""
    running = {child.report_pipe: child for child in children}
    pending_error: Exception | None = None
    deadline, is_stop_sent = float("inf"), False
    while running and time.monotonic() < deadline:
        if stop.is_set() and not is_stop_sent:
            is_stop_sent = True
            for child in children:
                with suppress(OSError):  # the rank has exited, which its report pipe will show
                    child.control_pipe.send(None)
        ready = wait(list(running), timeout=0.05)
        for child in [child for report_pipe, child in running.items() if report_pipe in ready]:
            try:
                report = child.report_pipe.recv()
                if isinstance(report, tuple):
                    log.log(*report)
                    child.report_pipe.send(None)
                    continue
            except (EOFError, ConnectionError):
                raise _make_exit_error(child) from None
            del running[child.report_pipe]
            if isinstance(report, PeerLostError):
                deadline = min(deadline, time.monotonic() + _FAILURE_REPORT_SECONDS)
            elif report and not isinstance(report, Interrupted):
                raise report
            pending_error = report or pending_error
    if not isinstance(pending_error, PeerLostError):
        deadline = time.monotonic() + _TEARDOWN_SECONDS
        for child in children:
            child.process.join(max(0, deadline - time.monotonic()))
    if pending_error:
        raise pending_error


def _make_exit_error(child: _RankProcess) -> UserError:
    child.process.join(_FAILURE_REPORT_SECONDS)
    status = child.process.exitcode or 0
    description = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    hint = ", which is how a memory limit is enforced" if status == -signal.SIGKILL else ""
    return UserError(
        f"Rank {child.rank.rank}, on {child.rank.device}, {description}{hint}. "
        "The same command resumes from the last checkpoint."
    )


def _run_rank(
    rank_function: RankFunction,
    rank: RankContext,
    resources: Resources,
    context: JobContext,
    temporary_directory: Path,
    report_pipe: Connection,
    control_pipe: Connection,
) -> None:
    stop = threading.Event()
    threading.Thread(target=_watch_control_pipe, args=(control_pipe, stop), daemon=True).start()
    log.handlers[:], log.propagate = [_PipeLogHandler(report_pipe)], False
    log.setLevel(logging.INFO)
    result: Exception | None = None
    try:
        bind_thread(rank.device)
        join_process_group(rank, context.rendezvous, resources.rank_timeout, temporary_directory)
        rank_function(rank, stop)
    except (UserError, Unreachable, Interrupted, OSError) as error:
        result = error
    except Exception:
        result = RuntimeError(f"Rank {rank.rank} failed:\n{redact_secrets(traceback.format_exc())}")
    sys.stdout.flush()
    with suppress(OSError):
        report_pipe.send(result)
    # The teardown is itself a collective, so after a failure it would hang.
    if result is None or isinstance(result, Interrupted):
        distributed.destroy_process_group()
    os._exit(0)


def _watch_control_pipe(control_pipe: Connection, stop: threading.Event) -> None:
    with suppress(EOFError):
        while True:
            control_pipe.recv()
            stop.set()
    os._exit(1)  # the parent process was killed


class _PipeLogHandler(logging.Handler):
    def __init__(self, report_pipe: Connection) -> None:
        super().__init__()
        self._report_pipe = report_pipe

    def emit(self, record: logging.LogRecord) -> None:
        self._report_pipe.send((record.levelno, record.getMessage()))
        self._report_pipe.recv()  # blocks until the record is printed, so that a progress bar cannot interleave with it
