"""The code of an earlier commit, to run beside today's."""

import io
import subprocess
import zipfile

from tests.harness import ROOT, require_dependency

RELEASE, LAST_RELEASE = "8944ec7", "fa33799"


def check_out(commit, folder):
    """Its package can then be imported from `folder`/src."""
    archive = subprocess.run(["git", "archive", "--format=zip", commit], cwd=ROOT, capture_output=True)
    require_dependency(archive.returncode == 0, f"needs commit {commit}: clone with the history")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    (folder / "jobs").rename(folder / "src/yolobatch/jobs")
    return folder
