"""The README's first command, and the Makefile's plumbing."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.harness import ROOT, read_json

NETWORK_AUDIT_SCRIPT = """
import sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        print("NETWORK", event, arguments, flush=True)
        raise OSError("the demo must work offline")
sys.addaudithook(watch)
"""


def run_make(folder, *arguments, **environment):
    outer = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS", "YB_"))}
    command = ["make", "-f", ROOT / "Makefile", f"VENV={sys.prefix}", "--assume-old", f"{sys.prefix}/.installed"]
    return subprocess.check_output([*command, *arguments], cwd=folder, env=outer | environment, text=True)


@pytest.mark.slow
def test_the_demo_learns_offline_and_says_where_things_are(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NETWORK_AUDIT_SCRIPT)
    printed = run_make(tmp_path, "demo", PYTHONPATH=str(tmp_path))
    run = tmp_path / "out/demo/runs/exp"
    assert read_json(run / "metrics.json")["map50"] >= 0.8
    assert "NETWORK" not in printed
    for name in ("weights/best.safetensors", "export/model.onnx", "report.html"):
        assert str(run / name) in printed and (run / name).exists()


def test_make_uses_the_config_in_the_folder_and_says_so(tmp_path, shapes):
    (tmp_path / "yolobatch.yaml").write_text(f"data: {shapes}\nout: o\ncluster: site.yaml")
    (tmp_path / "site.yaml").write_text("partition: ours")
    printed = run_make(tmp_path, "submit-train", "GPUS=3", "ARGS=--dry-run")
    assert "using ./yolobatch.yaml" in printed and "--partition=ours" in printed and "--gpus-per-node=3" in printed


def test_make_passes_values_as_text(tmp_path, shapes):
    odd = "a b'\"; $(shell touch ran) `touch ran` $HOME #"
    shutil.copytree(shapes, tmp_path / odd)
    assert "array of 8" in run_make(tmp_path, "submit-convert", f"DATA={odd}", "ARGS=--dry-run")
    assert [path.name for path in tmp_path.iterdir()] == [odd]
