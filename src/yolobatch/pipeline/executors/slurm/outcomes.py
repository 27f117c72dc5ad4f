"""Job results, which a job's processes write next to its log."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from yolobatch.errors import SecondaryError, Unreachable, UserError, escape_surrogates, redact_secrets


class JobResult(Struct):
    cause: str | None = None  # the failure reason; None if the job succeeded
    is_consequence: bool = False  # a secondary error, caused by a signal or by another node's failure


def get_job_result_directory(log_directory: str, job_id: str, array_task: str) -> Path:
    return Path(log_directory, f"outcomes/{job_id}_{array_task}")


def write_job_result(file: Path, result: JobResult) -> None:
    with suppress(OSError):  # a full disk may be the failure reason, which is then in the log
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(msgspec.json.encode(result))


def read_job_results(log_directory: str, job_id: str) -> list[JobResult]:
    """Return the results of every array task and node in the job's last attempt."""
    results = []
    for file in sorted(Path(log_directory, "outcomes").glob(f"{job_id}_*/*.json")):
        with suppress(msgspec.DecodeError, FileNotFoundError):  # it is being written, or the job was requeued
            results.append(msgspec.json.decode(file.read_bytes(), type=JobResult))
    return results


@contextmanager
def record_failure(file: Path | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_expected = isinstance(error, UserError | Unreachable | OSError | SecondaryError)
        failure_reason = str(error) if is_expected else f"{type(error).__name__}: {error}"
        if file:
            write_job_result(
                file, JobResult(escape_surrogates(redact_secrets(failure_reason)), isinstance(error, SecondaryError))
            )
        raise
