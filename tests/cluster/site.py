"""Helpers for tests that run in a real SLURM cluster, which slurm/devcluster starts for each test."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import yaml

from tests.harness import COMMAND, ROOT, CommandResult, require_dependency
from tests.servers import TOOLS, wait_until

DEV_PROFILE = ROOT / "slurm/profiles/dev.yaml"
# The slim image mounts this environment's packages.
SLIM_IMAGE, PACKAGES = "localhost/yolobatch-slim", str(Path(find_spec("torch").origin).parents[1])
HOST_PACKAGE_SETTINGS = {"binds": f"{PACKAGES}:{PACKAGES}:ro", "run_options": [f"--env=PYTHONPATH={PACKAGES}"]}

_IN_CLUSTER_VARIABLE = "YOLOBATCH_TEST_IN_CLUSTER"


def start_cluster(*command, **variables):
    require_dependency(
        os.geteuid() == 0, "needs root, for the daemons of SLURM: install the packages that .ci/run lists, and use sudo"
    )
    require_dependency(
        shutil.which("slurmctld", path="/usr/sbin"), "needs SLURM: see the packages that .ci/run installs"
    )
    environment = {name: value for name, value in os.environ.items() if not re.match("MAKE|MFLAGS|YB_", name)}
    variables |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:{TOOLS}"}
    return run_process(ROOT / "slurm/devcluster", *command, env=environment | variables)


def run_in_cluster(settings="", gpus="4 4"):
    """Return a decorator that runs a test in a nested pytest under devcluster. `settings` are slurm.conf lines."""

    def decorate(test):
        def run_nested_pytest(request, tmp_path):
            pytest = [sys.executable, "-m", "pytest", "-q", "-rs", f"--basetemp={tmp_path}", request.node.nodeid]
            variables = {"DEVCLUSTER_SETTINGS": settings, "DEVCLUSTER_GPUS": gpus, _IN_CLUSTER_VARIABLE: "1"}
            output = start_cluster(*pytest, **variables).assert_succeeded()
            require_dependency("1 passed" in output, output)

        return test if _IN_CLUSTER_VARIABLE in os.environ else run_nested_pytest

    return decorate


def run_process(*command, **options):
    options = {"cwd": ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    result = subprocess.run(list(map(str, command)), timeout=900, **options)
    return CommandResult(result.returncode, result.stdout)


def run_make(*arguments):
    return run_process("make", f"VENV={sys.prefix}", "--assume-old", f"{sys.prefix}/.installed", *arguments)


def run_cli(*arguments):
    return run_process(*COMMAND, *arguments)


def write_profile(directory, **overrides):
    (directory / "site.yaml").write_text(yaml.safe_dump(yaml.safe_load(DEV_PROFILE.read_text()) | overrides))
    return directory / "site.yaml"


def get_status(out, *options):
    status = json.loads(run_cli("status", "--out", out, "--json", *options).assert_succeeded())
    return status | {"steps": {step["step"]: step for step in status["steps"]}}


def list_queued_jobs(*options):
    return run_process("squeue", "--noheader", "--format=%F", *options).assert_succeeded().split()


def wait_for_ended_jobs():
    """Wait until all jobs have ended, and return their sacct records by step name."""

    def query_final_records():
        fields = "jobid,jobname,state,alloctres,nnodes,start,end"
        rows = list(
            csv.DictReader(run_process("sacct", "-XP", "-j", ids, "-o", fields).text.splitlines(), delimiter="|")
        )
        ended = [row for row in rows if re.match("COMPLETED|FAILED|CANCEL", row["State"])]
        return len(ended) >= len(list_queued_jobs("--states=all")) and rows

    wait_until(lambda: not list_queued_jobs())
    ids, jobs = ",".join(list_queued_jobs("--states=all")), {}
    for row in wait_until(query_final_records):
        jobs.setdefault(row["JobName"].removeprefix("yolobatch-"), []).append(row)
    return jobs


def read_batch_script(row):
    return run_process("sacct", "-B", "-j", row["JobID"].partition("_")[0]).assert_succeeded()
