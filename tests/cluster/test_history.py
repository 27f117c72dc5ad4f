import pytest

from tests.formats import make_jpeg
from tests.harness import yolobatch
from yolobatch.errors import Interrupted, UserError
from yolobatch.pipeline.executors.slurm.history import SubmissionRecord
from yolobatch.pipeline.executors.slurm.outcomes import (
    JobResult,
    get_job_result_directory,
    record_failure,
    write_job_result,
)
from yolobatch.training.distributed import PeerLostError

START = "submitit INFO (now) - Starting with JobEnvironment(job_id=6)"
REQUEUED = [START, "yolobatch: Training stopped and was saved.", "slurmstepd: error: *** JOB 6 ON a CANCELLED ***"]
TIMED_OUT = "[2025-06-01T12:00:00.123] error: *** JOB 6 ON a CANCELLED AT 2025-06-01T12:00:00 DUE TO TIME LIMIT ***"
STEP_CANCELLED = "slurmstepd: error: *** STEP 6.0 ON a CANCELLED ***"


@pytest.mark.parametrize(
    ("lines", "errors", "cause"),
    [
        (
            [*REQUEUED, START, STEP_CANCELLED, "srun: Force Terminated"],
            [UserError("no memory"), Interrupted("saved")],
            "no memory",
        ),
        ([START, STEP_CANCELLED], [UserError("no memory"), PeerLostError("another died")], "no memory"),
        ([START, STEP_CANCELLED], [PeerLostError("another died")], "another died"),
        ([START], [UserError("caf\udce9.xml is bad")], r"caf\udce9.xml is bad"),
        ([*REQUEUED, START, STEP_CANCELLED], [Interrupted("saved")], "saved"),
        ([*REQUEUED, START, "Traceback"], [KeyError(1)], "KeyError: 1"),
        ([START], [OSError("https://127.0.0.1/a?key=sesame")], "https://127.0.0.1/a?***"),
        (REQUEUED, [Interrupted("saved")], REQUEUED[-1]),
        ([START, TIMED_OUT, "Exception ignored at exit"], [], TIMED_OUT),
        ([*REQUEUED, START, "FATAL: no such image"], [], "FATAL: no such image"),
        ([START], [], "it left no message"),
    ],
)
def test_failure_reason_is_the_root_cause_of_the_last_attempt(tmp_path, lines, errors, cause):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/6_0_log.out").write_text("\n".join(lines))
    result_directory = get_job_result_directory(str(tmp_path), "6", "0")
    for node_index, error in enumerate(errors):
        with pytest.raises(type(error)), record_failure(result_directory / f"step-{node_index}.json"):
            raise error
    record = SubmissionRecord("train", {}, str(tmp_path), {"train": ["6"]}, started=1)
    assert record.find_failure_reason("train") == cause and not record.has_succeeded("train")
    write_job_result(result_directory / "batch.json", JobResult())
    assert record.has_succeeded("train")


def test_local_failure_with_a_lone_surrogate_is_recorded(tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "a.jpg").write_bytes(make_jpeg(0))
    (source / "a.json").write_text(
        '{"images": [{"id": 1, "file_name": "a.jpg"}], "categories": [{"id": 1, "name": "cat"}], '
        r'"annotations": [{"image_id": 1, "category_id": "\ud83d", "bbox": [1, 1, 9, 9]}]}'
    )
    yolobatch("prepare", "--data", source, "--out", tmp_path / "out").assert_refused("a.json", "category_id")
    assert r"category_id \ud83d" in yolobatch("status", "--out", tmp_path / "out").text
