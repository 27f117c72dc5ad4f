"""A timeout that turns a hang into a failure. It is no measure of speed, so give it far more time than a test takes."""

import contextlib
import signal

import pytest


@contextlib.contextmanager
def fail_after(timeout_seconds):
    """For the main thread. pytest's failure is no `Exception`, so the code under test cannot catch it by accident."""
    previous_handler = signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"timed out after {timeout_seconds} s"))
    signal.alarm(timeout_seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous_handler)
