"""Forking only while no other thread runs: the child would inherit that thread's locks, and could deadlock."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy  # noqa: F401  its import starts OpenBLAS's threads

_THREAD_EXIT_POLL_COUNT, _THREAD_EXIT_POLL_SECONDS = 20, 0.001


def _list_thread_ids() -> set[str]:
    """Return the ids of this process's threads, including native ones, such as torch's, that `threading` omits."""
    with suppress(FileNotFoundError):
        return set(os.listdir("/proc/self/task"))  # noqa: PTH208
    return set()


# OpenBLAS stops its own threads before a fork, in a pthread_atfork handler.
_BLAS_THREAD_IDS = _list_thread_ids()
_running_tasks: set["PeriodicTask"] = set()


class PeriodicTask:
    """Calls `function` every `interval_seconds` on a thread that `pause_periodic_tasks` can stop for a fork."""

    def __init__(self, function: Callable[[], None], interval_seconds: float) -> None:
        self._function, self._interval_seconds = function, interval_seconds
        self._next_call_time = time.monotonic() + interval_seconds

    def start(self) -> None:
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()
        _running_tasks.add(self)

    def stop(self) -> None:
        _running_tasks.discard(self)
        self._stop_event.set()
        self._thread.join()

    def _run_loop(self) -> None:
        while not self._stop_event.wait(self._next_call_time - time.monotonic()):
            self._function()
            self._next_call_time = time.monotonic() + self._interval_seconds


@contextmanager
def pause_periodic_tasks() -> Iterator[bool]:
    """Yields whether the process is now single-threaded, and so may fork within the block."""
    with ExitStack() as stack:
        for task in list(_running_tasks):
            task.stop()
            stack.callback(task.start)
        yield threading.active_count() == 1 and _has_no_native_threads()


def _has_no_native_threads() -> bool:
    for _ in range(_THREAD_EXIT_POLL_COUNT):  # the kernel still lists a thread for a moment after `join`
        if _list_thread_ids() - {str(threading.get_native_id())} <= _BLAS_THREAD_IDS:
            return True
        time.sleep(_THREAD_EXIT_POLL_SECONDS)
    return False
