"""Running a function in a forked process, which inherits its inputs without serialization."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from yolobatch.errors import UserError
from yolobatch.runtime.forking import pause_periodic_tasks
from yolobatch.runtime.processes import set_parent_death_signal


@contextmanager
def run_in_subprocess[T](function: Callable[[], T], fork: bool) -> Iterator[Callable[[], T]]:
    """Start `function` in a forked process, and yield a callable that waits for its result.

    If `fork` is false or other threads are running, the callable runs `function` in this process instead.
    """
    (receiver, sender), parent_id = multiprocessing.Pipe(duplex=False), os.getpid()

    def run_child() -> None:
        set_parent_death_signal(parent_id)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent alone reports Ctrl-C
        receiver.close()
        try:
            response: tuple[Any, Exception | None] = function(), None
        except Exception as error:
            response = None, error
        with suppress(BrokenPipeError):  # the parent has already failed
            sender.send(response)

    def wait_for_result() -> T:
        try:
            value, error = receiver.recv()
        except EOFError:
            raise UserError("A process that writes the dataset was killed, perhaps for memory.") from None
        if error:
            raise error
        return value

    process = multiprocessing.get_context("fork").Process(target=run_child)
    with sender, pause_periodic_tasks() if fork else nullcontext(False) as can_fork:
        if can_fork:
            process.start()
    try:
        yield wait_for_result if can_fork else function
    finally:
        receiver.close()
        if can_fork:
            process.join()
