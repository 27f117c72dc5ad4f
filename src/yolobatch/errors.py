"""Failures that are reported as a message, without a traceback."""

import difflib
import re
from collections.abc import Iterable

EXIT_INTERRUPTED = 75  # EX_TEMPFAIL: progress was saved, and rerunning the command resumes it


class UserError(ValueError):
    """An error that the user can fix. The message names the file or value, and the fix."""


class Unreachable(Exception):
    """Storage is persistently unavailable.

    It is neither an OSError nor a UserError, because those may be handled as the failure of one file or trial.
    """


class SecondaryError(Exception):
    """An error whose root cause is a signal or another process's failure."""


class Interrupted(SecondaryError):
    """A step stopped on request, after saving its progress."""


class InvalidSampleError(Exception):
    """An image cannot be used. It is skipped, and processing continues with the other images."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


def format_suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence suggesting the closest match to `word` in `known`, or "" if there is none."""
    names_by_casefold = {name.casefold(): name for name in known}
    matches = difflib.get_close_matches(word.casefold(), names_by_casefold, n=1)
    return f" Did you mean {names_by_casefold[matches[0]]}?" if matches else ""


def escape_surrogates(text: str) -> str:
    """Escape the surrogates in `text`. UTF-8 cannot encode them, and file names or JSON may contain them."""
    return text.encode(errors="backslashreplace").decode()


def redact_secrets(text: str) -> str:
    """Redact the credentials and the query string of every URL in `text`, since either may be a secret."""
    text = re.sub(r"(https?://|://(?=[^/\s@]*:))[^/\s]+@", r"\1***@", text)
    return re.sub(r"(https?://[^\s?]*\?)[^\s'\"]+", r"\1***", text)


def describe_placeholder(data: bytes) -> str | None:
    """Return a description if `data` is empty or a Git LFS pointer, and otherwise None."""
    if data.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull`"
    return None if data.strip() else "the file is empty"
