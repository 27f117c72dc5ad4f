"""What a program prints as it exits."""

import sys

from tests.cluster.site import run_process


def test_a_program_that_imported_triton_exits_silently():
    program = "from yolobatch.runtime.console import handle_exit_errors\nwith handle_exit_errors(): import triton"
    assert run_process(sys.executable, "-c", program).assert_succeeded() == ""
