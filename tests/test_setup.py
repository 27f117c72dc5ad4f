"""`make setup` and `make image` with the real pip, on an index of empty wheels that are named as torch's are."""

import os
import re
import shutil
import sys
import zipfile

import pytest

from tests.cluster.site import run_process
from tests.harness import ROOT, require_dependency, serve_directory

PINS = dict(re.findall(r"^(torch\w*)==(.*)", (ROOT / "images/requirements.txt").read_text(), re.MULTILINE))
CUDA_12_PINS = {"torch": "2.14.1+cu126", "torchvision": "0.29.1+cu126"}
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = "import os, shutil\nbuild_editable = lambda to, *_, **__: os.path.basename(shutil.copy({!r}, to))"


def write_wheel(index, name, version, *requires):
    (index / name).mkdir(parents=True)
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    with zipfile.ZipFile(file := index / name / f"{stem}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{stem}.dist-info/METADATA", "\n".join(metadata))
        archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        archive.writestr(f"{stem}.dist-info/RECORD", "")
    return file


@pytest.fixture
def indexes(tmp_path):
    for index, pins, library in [("pypi", PINS, "nvidia-cudnn-cu13"), ("cu126", CUDA_12_PINS, "nvidia-cudnn-cu12")]:
        write_wheel(tmp_path / index, library, "9")
        for name, version in pins.items():
            write_wheel(tmp_path / index, name, version, library)
    with serve_directory(tmp_path) as (url, _):
        yield url


def run_make(folder, *arguments, **variables):
    outer = {name: value for name, value in os.environ.items() if not re.match("MAKE|MFLAGS|PIP_|PYTHON", name)}
    offline = {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1", "no_proxy": "127.0.0.1"}
    return run_process("make", "-f", ROOT / "Makefile", *arguments, cwd=folder, env=outer | offline | variables)


@pytest.mark.slow
def test_setup_switches_the_build_of_torch_and_keeps_the_choice(tmp_path, indexes):
    (tmp_path / "images").symlink_to(ROOT / "images")
    (tmp_path / "pyproject.toml").write_text(PROJECT)
    (tmp_path / "backend.py").write_text(BACKEND.format(str(write_wheel(tmp_path / "own", "project", "1", *PINS))))

    def setup(*arguments, index="cu126"):
        given = [f"PYTHON={sys.executable}", f"TORCH_INDEX={indexes}/{index}", *arguments]
        return run_make(tmp_path, "setup", *given, PIP_INDEX_URL=f"{indexes}/pypi", CUDA="/usr/local/cuda")

    def installed():
        folders = tmp_path.glob(".venv/lib/*/site-packages/*.dist-info")
        return {folder.stem for folder in folders if folder.name.startswith(("torch-", "nvidia"))}

    for_13 = {f"torch-{PINS['torch']}", "nvidia_cudnn_cu13-9"}
    for_12 = {f"torch-{CUDA_12_PINS['torch']}", "nvidia_cudnn_cu12-9"}
    assert setup().assert_succeeded() and installed() == for_13
    setup("CUDA=11").assert_refused("CUDA=13 or CUDA=12.6")
    setup("CUDA=12.6", index="missing").assert_refused("torch")
    assert installed() == for_13
    assert setup("CUDA=12.6").assert_succeeded() and installed() == for_12
    assert "pip" not in setup().assert_succeeded()
    assert setup("CUDA=13").assert_succeeded() and installed() == for_13


def test_setup_completes_a_launcher_and_submitting_does_not(tmp_path):
    (tmp_path / ".venv").mkdir()
    for file in ("pyproject.toml", ".venv/launcher.txt", ".venv/.installed"):
        (tmp_path / file).touch()
    assert "pip install" not in run_make(tmp_path, "--dry-run", "submit-train").assert_succeeded()
    assert "pip install" in run_make(tmp_path, "--dry-run", "setup").assert_succeeded()


@pytest.mark.slow
def test_the_image_for_cuda_12_has_none_of_the_pinned_build(tmp_path, indexes):
    base, tag = "localhost/yolobatch-slim", "localhost/yolobatch-test-cuda"
    require_dependency(
        shutil.which("podman") and not run_process("podman", "image", "exists", base).status,
        "run tests/cluster/slim-image",
    )
    for name in ("src", "jobs", "images"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.sif", "*.tar", "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".dockerignore"):
        shutil.copy(ROOT / name, tmp_path)
    pins = [f"{name}=={version}" for name, version in PINS.items()]
    (tmp_path / "images/requirements.txt").write_text("\n".join(["nvidia-cudnn-cu13==9", *pins, ""]))
    # The slim image has the system's packages already, so the stage that fetches them is left out.
    recipe = (tmp_path / "images/Dockerfile").read_text()
    recipe = re.sub(r"RUN apt-get .*?[^\\]\n", "USER root\n", recipe, flags=re.DOTALL)
    (tmp_path / "images/Dockerfile").write_text(recipe)

    choice = ["image", "CUDA=12.6", f"IMAGE={tag}", f"TORCH_INDEX={indexes}/cu126", "ENGINE=podman --runtime runc"]
    options = f"--pull-never --layers=false --network host --http-proxy=false --build-arg BASE_IMAGE={base}"
    printed = run_make(tmp_path, *choice, f"ARGS={options}").assert_succeeded()
    run_process("podman", "rmi", tag).assert_succeeded()
    added = f"nvidia-cudnn-cu12-9 torch-{CUDA_12_PINS['torch']} torchvision-{CUDA_12_PINS['torchvision']}"
    assert f"Successfully installed {added}" in printed and "cu13" not in printed
