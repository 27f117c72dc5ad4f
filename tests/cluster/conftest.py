import shutil

import pytest

from tests.cluster.site import SLIM_IMAGE, run_process
from tests.harness import ROOT, require_dependency


@pytest.fixture
def image(tmp_path, monkeypatch):
    require_dependency(
        shutil.which("apptainer"), "needs Apptainer: micromamba create -p .tools -c conda-forge apptainer"
    )
    built = shutil.which("podman") and run_process("podman", "image", "exists", SLIM_IMAGE).status == 0
    require_dependency(built, "needs podman and the slim image: run tests/cluster/slim-image")
    run_process(ROOT / "tests/cluster/slim-image").assert_succeeded()  # rebuilds it from the current source
    monkeypatch.setenv("APPTAINER_USERNS", "1")  # root may lack the capabilities for the other mode
    monkeypatch.setenv("APPTAINER_CACHEDIR", str(tmp_path / "apptainer"))
    return SLIM_IMAGE
