"""What someone who has only the README and a wheel would do."""

import os
import re
import shlex
import shutil
import site
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from tests import options_page
from tests.cluster.site import DEV_PROFILE, run_cli, run_in_cluster, run_process, write_profile
from tests.harness import COMMAND, ROOT, TINY, require_dependency, yolobatch
from yolobatch.config.options import Config


def extract_readme_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


@pytest.mark.slow
@run_in_cluster()
def test_the_readmes_commands_from_a_wheel(tmp_path, shapes):
    """`make demo` has a test of its own, and `make test` is what runs this. The rest get a tiny model's options."""
    ignored = shutil.ignore_patterns(".*", "out", "build", "*.egg-info", "__pycache__", "*.sif")
    source = shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored)
    pip, home = [sys.executable, "-m", "pip"], tmp_path / "elsewhere"
    run_process(
        *pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", "-w", tmp_path, source
    ).assert_succeeded()
    shutil.rmtree(source)
    run_process(sys.executable, "-m", "venv", "--without-pip", home / ".venv").assert_succeeded()
    install = ["--python", home / ".venv/bin/python", "install", "--no-deps", "--no-index"]
    run_process(*pip, *install, *tmp_path.glob("*.whl")).assert_succeeded()
    (packages,) = home.glob(".venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    shutil.copytree(shapes, home / "path/to/images")

    def run(command):
        return run_process("bash", "-ec", f". .venv/bin/activate\n{command}", cwd=home).assert_succeeded()

    assert str(packages) in run("python -c 'import yolobatch.jobs.index as step; print(step.__file__)'")
    lines = [line.partition(" #")[0].strip() for block in extract_readme_blocks("sh") for line in block.splitlines()]
    assert lines[:2] == ["make demo", "make test"]
    for line in lines[2:]:
        if line.startswith("make"):
            more = (
                f"CLUSTER={DEV_PROFILE} ARGS={shlex.quote(shlex.join([*TINY, '--wait']))}" if "submit" in line else ""
            )
            line = f"{line} -f {ROOT}/Makefile --assume-old .venv/.installed {more}"
        printed = run(f"{line} {shlex.join(TINY) if line.startswith('yolobatch run') else ''}")
    assert "report    done" in printed
    (home / "photo.jpg").write_bytes((shapes / "JPEGImages/0000.jpg").read_bytes())
    (example,) = extract_readme_blocks("python")
    assert "[" in run(f"python -c {shlex.quote(example)}")

    assert "Wrote cluster.yaml" in run("yolobatch init --data path/to/images --weights '' --device cpu")
    assert yaml.safe_load((home / "cluster.yaml").read_text())["gpus_per_node"] == 4
    assert run("yolobatch doctor --config yolobatch.yaml").count("ok  ") == 5
    assert "job" in run("yolobatch prepare --config yolobatch.yaml --out other --wait")


@pytest.mark.slow
@run_in_cluster()
def test_doctor_names_each_fault(tmp_path):
    site_file = write_profile(tmp_path, pretend_gpus=False, steps={"export": {"partition": "nowhere"}})
    outcome = run_cli("doctor", "--out", tmp_path / "o", "--cluster", site_file)
    outcome.assert_refused(
        "ok      Writing", "FAILED  Starting weights", "export: sbatch failed", "finds no CUDA", "3 of 4"
    )


def test_init_writes_every_option_at_its_default_and_overwrites_nothing(tmp_path, monkeypatch):
    from yolobatch.config.arguments import merge_config_file

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    assert "no cluster profile" in yolobatch("init", "--data", "a: b #c", "--classes", "no,猫").assert_succeeded()
    text = (file := tmp_path / "yolobatch.yaml").read_text()
    file.write_text(edited := re.sub(r"# (.*\n)\n", r"\1\n", text.partition("\n\n")[2] + "\n"))
    assert "\nepochs: 100\n" in edited
    assert Config(**merge_config_file({"config": str(file)})) == Config(data="a: b #c", out="out", classes="no,猫")
    assert "Kept" in yolobatch("init").assert_succeeded() and file.read_text() == edited


@pytest.mark.slow
def test_a_run_opens_no_connection_and_writes_only_where_it_should(tmp_path, shapes):
    require_dependency(shutil.which("strace"), "needs strace: apt-get install strace")
    own = {name: tmp_path / name for name in ("TMPDIR", "XDG_CACHE_HOME", "HOME")}
    for folder in own.values():
        folder.mkdir()
    environment = {"PATH": os.environ["PATH"], "PYTHONDONTWRITEBYTECODE": "1", **{k: str(v) for k, v in own.items()}}
    changing = (
        "creat,mkdir,mkdirat,rename,renameat,renameat2,unlink,unlinkat,rmdir,truncate,link,linkat,symlink,symlinkat"
    )
    watch = ["strace", "-f", "-qq", "-y", "--seccomp-bpf", "-o", tmp_path / "calls", "-e"]
    watch.append(f"trace=connect,sendto,open,openat,{changing}".replace(",", ",?"))
    options = ["--data", shapes, "--out", tmp_path / "o", *TINY, "--formats", "onnx,ncnn,torchscript"]
    run_process(*watch, *COMMAND, "run", *options, env=environment, cwd=own["HOME"]).assert_succeeded()

    calls = [call for call in (tmp_path / "calls").read_text().splitlines() if re.match(r"\d+ +\w+\(", call)]
    assert not [call for call in calls if "AF_INET" in call]
    written = set()
    for call in calls:
        name = re.match(r"\d+ +(\w+)", call)[1]
        if (name in changing.split(",") or re.search("O_WRONLY|O_RDWR", call)) and " = -1 " not in call:
            folder, path = re.findall(r'(?:<([^>]*)>, )?"([^"]*)"', call)[-1]  # of a link or rename, the new name
            written.add(Path(folder or own["TMPDIR"], path))
    allowed = [tmp_path / "o", own["TMPDIR"], own["XDG_CACHE_HOME"], "/dev", "/proc"]
    assert len(written) > 100 and not [path for path in written if not any(map(path.is_relative_to, allowed))]


def test_submitting_imports_only_the_launchers_packages():
    text = (ROOT / "pyproject.toml").read_text()
    names = [Requirement(line).name for line in tomllib.loads(text)["project"]["dependencies"]]
    of_steps = {name.lower() for name in names if f'"{name}' in text.partition("make launcher")[2].partition("\n]")[0]}
    program = "import sys; from yolobatch.cli import clean, commands, site, status; print(*sys.modules)"
    owners = packages_distributions()
    imported = {
        n.lower() for module in run_process(sys.executable, "-c", program).text.split() for n in owners.get(module, [])
    }
    assert "torch" in of_steps and "submitit" in imported and not imported & of_steps


def test_the_option_reference_is_that_of_the_code():
    assert options_page.FILE.read_text() == options_page.render_page(), "run: python -m tests.options_page"
