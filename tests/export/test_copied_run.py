import shutil

import pytest

from tests.harness import yolobatch

pytestmark = pytest.mark.slow


def test_a_run_copied_elsewhere_exports_without_its_dataset(finished, tmp_path):
    source, out = finished
    expected = (out / "runs/exp/export/model.onnx").read_bytes()
    shutil.copytree(out / "runs/exp", copied := tmp_path / "other/runs/copy")
    for directory in (source, out, copied / "export"):
        shutil.rmtree(directory)
    yolobatch("export", "--out", tmp_path / "other", "--name", "copy").assert_succeeded()
    assert (copied / "export/model.onnx").read_bytes() == expected

    copied.rename(standalone_run := tmp_path / "loose")
    yolobatch("export", "--weights", standalone_run, "--out", tmp_path / "third").assert_succeeded()
    assert (tmp_path / "third/runs/exp/export/model.onnx").read_bytes() == expected
