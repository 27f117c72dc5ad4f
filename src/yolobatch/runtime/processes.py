"""Worker processes that exit when the parent command does, for any reason."""

import ctypes
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor

from yolobatch.runtime.console import configure_logging
from yolobatch.runtime.forking import pause_periodic_tasks

_PR_SET_PDEATHSIG = 1
_PRELOADED_MODULES = ["yolobatch.jobs.convert", "yolobatch.jobs.pack"]  # so the workers share one memory budget, too


def create_worker_pool(processes: int) -> ProcessPoolExecutor:
    """Create a pool whose workers are forked from this process or, if it has other threads, from a fork server."""
    with pause_periodic_tasks() as can_fork:
        if can_fork:
            pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_worker, (os.getpid(),))
            pool.submit(int)  # the first task forks all workers
            return pool
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED_MODULES)
    return ProcessPoolExecutor(processes, context, _start_forkserver_worker, (dict(os.environ),))


def set_parent_death_signal(parent_id: int) -> None:
    """Have the kernel kill this process when the thread that started it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_id:  # it has ended already
        os._exit(1)


def _start_worker(parent_id: int) -> None:
    set_parent_death_signal(parent_id)
    configure_logging()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent alone reports Ctrl-C


def _start_forkserver_worker(environment: dict[str, str]) -> None:
    """Set the worker's `environment`, and make it exit with the parent command.

    The fork server keeps the environment that it started with, and runs as long as any worker does.
    """

    def exit_with_command() -> None:
        if command := multiprocessing.parent_process():
            command.join()
        os._exit(1)

    os.environ.clear()
    os.environ.update(environment)
    threading.Thread(target=exit_with_command, daemon=True).start()
    _start_worker(os.getppid())


def create_memory_file(name: str) -> int:
    """Return the descriptor of an anonymous in-memory file. Conda's Python builds lack os.memfd_create."""
    close_on_exec = 1
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), close_on_exec)) < 0:
        raise OSError(ctypes.get_errno(), f"Cannot create an in-memory file for {name}")
    return descriptor
