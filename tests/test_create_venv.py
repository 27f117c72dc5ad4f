"""How `make setup` and `make launcher` obtain their Python, with a PATH that holds only what each test puts there."""

import re
import shutil
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from tests.cluster.site import run_process
from tests.harness import ROOT, serve_directory
from tests.test_setup import write_wheel

VERSION = (ROOT / ".python-version").read_text().strip()
BASE_PYTHON = Path(sys.executable).resolve()
# Mock installers: each links the real interpreter into the directory that its option names, in its tool's layout.
INSTALLER = """until [ "$1" = {option} ]; do shift || exit; done
mkdir -p "$2/{layout}" && ln -s {python} "$2/{layout}/python{version}"
"""
UV = INSTALLER.format(option="--install-dir", layout="cpython/bin", python=BASE_PYTHON, version=VERSION)
CONDA = INSTALLER.format(option="--prefix", layout="bin", python=BASE_PYTHON, version=VERSION)


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def write_mock_python(path, version):
    """Write an interpreter that reports `version` to `-c` programs."""
    patch = f"import platform; platform.python_version = lambda: '{version}'"
    write_script(path, f'[ "$1" != -c ] || set -- -c "{patch}\n$2"\nexec {BASE_PYTHON} "$@"')


@pytest.fixture
def create_venv(tmp_path):
    write_mock_python(tmp_path / "bin/python3", "3.15.1")
    for name in "bash cp dirname ln mkdir mktemp mv realpath rm".split():
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    with serve_directory(tmp_path / "index") as (url, _):
        environment = {"PATH": f"{tmp_path}/bin", "PIP_CONFIG_FILE": "/dev/null", "PIP_INDEX_URL": url}
        environment |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_CACHE_DIR": "1"}
        yield lambda *arguments: run_process(ROOT / "scripts/create-venv", *arguments, cwd=tmp_path, env=environment)


def assert_has_pip(venv):
    assert f"(python {VERSION})" in run_process(venv / "bin/python", "-m", "pip", "--version").assert_succeeded()


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["uv", "micromamba", "uv from the index"])
def test_a_missing_python_is_installed_beside_the_environment(tmp_path, create_venv, installer):
    if installer == "uv from the index":
        script = zipfile.ZipInfo("uv-1.data/scripts/uv")
        script.external_attr = 0o100755 << 16
        with zipfile.ZipFile(write_wheel(tmp_path / "index", "uv", "1"), "a") as archive:
            archive.writestr(script, f"#!/bin/sh\n{UV}")
    else:
        write_script(tmp_path / "bin/uv", "exit 1")
        write_script(tmp_path / "bin" / installer, UV if installer == "uv" else CONDA)
    assert f"Installing it in {tmp_path}/.venv-python" in create_venv(".venv").assert_succeeded()
    assert_has_pip(tmp_path / ".venv")
    assert str(tmp_path / ".venv-python") in (tmp_path / ".venv/pyvenv.cfg").read_text()
    assert create_venv(".venv").assert_succeeded() == ""


@pytest.mark.slow
def test_an_outdated_environment_is_moved_only_once_python_is_available(tmp_path, create_venv):
    write_mock_python(tmp_path / ".venv/bin/python", "3.11.7")
    (tmp_path / ".venv/.cuda").write_text("12.6")
    (tmp_path / ".venv/.installed").touch()
    write_mock_python(tmp_path / f"bin/python{VERSION}", "3.14.1")
    failure = create_venv(".venv")
    failure.assert_refused(f"requires Python {VERSION}", "PYTHON=PATH", "install.log")
    assert len(failure.text.splitlines()) == 2 and (tmp_path / ".venv/.installed").exists()

    write_script(tmp_path / f"bin/python{VERSION}", f'exec {BASE_PYTHON} "$@"')
    output = create_venv(".venv").assert_succeeded()
    (backup,) = tmp_path.glob(".venv-backup.*")
    assert backup.name in output and "Installing" not in output and (backup / ".installed").exists()
    assert_has_pip(tmp_path / ".venv")
    assert (tmp_path / ".venv/.cuda").read_text() == "12.6" and not (tmp_path / ".venv/.installed").exists()


@pytest.mark.parametrize("version", ["3.6.15", "3.13.0", "3.14.1", "3.15.1"])
def test_an_unsupported_python_or_unmanaged_environment_is_refused(tmp_path, create_venv, version):
    write_mock_python(tmp_path / "other/bin/python", version)
    create_venv(".venv", "other/bin/python").assert_refused("PYTHON=other/bin/python", f"requires Python {VERSION}")
    create_venv("other", BASE_PYTHON).assert_refused(f"VENV=other is not a Python {VERSION} environment")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bin", "other"]


def test_every_build_file_names_the_same_python():
    specifier = SpecifierSet(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"])
    assert list(specifier.filter(f"3.{minor}.8" for minor in range(6, 20))) == [f"{VERSION}.8"]
    for file in ("images/Dockerfile", "setup.py"):
        assert set(re.findall(r"python[: ]?(3\.\d+)", (ROOT / file).read_text(), re.IGNORECASE)) == {VERSION}


def test_installing_on_an_older_python_fails_before_the_dependencies():
    program = "import runpy, setuptools, sys; sys.version_info = (3, 11, 7); runpy.run_path('setup.py')"
    command = [sys.executable, "-c", program, "--name"]
    run_process(*command, env={}).assert_refused(f"requires Python {VERSION}")
    assert "yolobatch" in run_process(*command, env={"PIP_IGNORE_REQUIRES_PYTHON": "1"}).assert_succeeded().split()
