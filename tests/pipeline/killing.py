"""Fault injection: run a command in a subprocess, and kill it at a selected file system write."""

import multiprocessing
import os
import signal
import sys
from functools import cache
from multiprocessing import forkserver

from tests.harness import CommandResult, yolobatch

KILLED = -signal.SIGKILL
_WRITE_EVENTS = ("os.rename", "os.remove", "os.link", "os.rmdir")

# The fork server imports torch but runs no computation, so its children start quickly and inherit no threads.
_CONTEXT = multiprocessing.get_context("forkserver")


@cache
def _start_forkserver():
    forkserver._forkserver._stop()  # `worker_pool` may have started one, which has not imported torch
    _CONTEXT.set_forkserver_preload(
        [__name__, "yolobatch.cli.commands", "torch._dynamo"]
        + [f"yolobatch.jobs.{step}" for step in ("train", "evaluate", "export", "predict", "report", "split", "pack")]
    )
    forkserver.ensure_running()


def run_killed(arguments, after="", changes=None):
    """Run the command, and kill it before the next write once it has made `changes` writes.

    Counting starts at the first write to a path that contains `after`. If `changes` is None, it is not killed.
    """
    _start_forkserver()
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(
        target=_run_with_kill_hook, args=([str(argument) for argument in arguments], after, changes, sender)
    )
    process.start()
    sender.close()
    try:
        result = receiver.recv()
    except EOFError:
        result = None
    process.join()
    assert result or process.exitcode == KILLED, f"{arguments} ended in a traceback"
    return result or CommandResult(KILLED, "")


def _run_with_kill_hook(arguments, after, changes, pipe):
    command_pid, write_events = os.getpid(), []

    def count_write(event, details):
        if event in _WRITE_EVENTS or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)):
            if write_events or after in f"{details[0]} {details[1]}":
                write_events.append(event)
            if len(write_events) > changes:
                os.kill(command_pid, signal.SIGKILL)

    if changes is not None:
        sys.addaudithook(count_write)
    result = yolobatch(*arguments)
    changes = float("inf")
    pipe.send(result)
