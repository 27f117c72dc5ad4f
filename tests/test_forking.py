"""No process is forked while another thread runs."""

import os
import subprocess
import sys
import threading

import psutil
import pytest

from tests.servers import has_ended, wait_until
from yolobatch.runtime.forking import PeriodicTask, pause_periodic_tasks

# Python warns of a fork in a process with other threads, native ones included.
PREPARE_TWICE = """
import _thread, os, sys, threading, time
from yolobatch.cli import commands, main

os.register_at_fork(after_in_parent=lambda: print("forked", flush=True))
{start_thread}
for fraction in ("0.1", "0.3"):
    main(["prepare", "--data", sys.argv[1], "--out", sys.argv[2], "--val-fraction", fraction])
"""
THREAD_STARTS = {
    "none": "",
    "python": "threading.Thread(target=time.sleep, args=(600,), daemon=True).start()",
    "native": "_thread.start_new_thread(time.sleep, (600,))",  # which `threading` does not list
}


@pytest.mark.parametrize("thread_kind", THREAD_STARTS)
def test_prepare_forks_only_while_it_is_single_threaded(shapes, tmp_path, thread_kind):
    program = PREPARE_TWICE.format(start_thread=THREAD_STARTS[thread_kind])
    command = [sys.executable, "-W", "always", "-c", program, shapes, tmp_path]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    text = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, env=environment)
    assert "This is dataset v2" in text and "multi-threaded" not in text
    assert ("forked" in text) == (thread_kind == "none")


def test_a_periodic_task_has_no_thread_while_paused_and_then_resumes():
    calling_threads = []
    task = PeriodicTask(lambda: calling_threads.append(threading.current_thread()), 0.001)
    task.start()
    wait_until(lambda: calling_threads)
    with pause_periodic_tasks():
        assert not calling_threads[-1].is_alive()
    wait_until(lambda: calling_threads[-1].is_alive())
    task.stop()


def test_no_forkserver_worker_outlives_a_killed_command():
    program = f"""
import os, threading, time
from yolobatch.runtime.processes import create_worker_pool
{THREAD_STARTS["python"]}
pool = create_worker_pool(1)
print(pool.submit(os.getpid).result(), flush=True)
pool.submit(time.sleep, 600).result()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as command:
        worker = psutil.Process(int(command.stdout.readline()))
        assert worker.ppid() != command.pid
        descendants = psutil.Process(command.pid).children(recursive=True)
        command.kill()
    assert wait_until(lambda: all(map(has_ended, descendants)), 30)
