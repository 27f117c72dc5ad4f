"""Requests to remote storage, with retries during outages. Error messages name the file and redact secrets."""

import errno
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import fsspec
import tenacity
from fsspec.implementations.local import LocalFileSystem

from yolobatch.errors import Unreachable, UserError, redact_secrets

RETRY_TIMEOUT_SECONDS = 120  # from a request's first failure, for a service that has responded before
SOCKET_TIMEOUT_SECONDS = 60  # a request fails after this long without data from a web server
_MIN_ATTEMPTS = 3  # one attempt at a large transfer can take longer than an outage
_HTTP = ("http://", "https://")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "az": "az", "abfs": "az"}  # by protocol
_ACCESS_HINT = "Check the address and your access to it."

_reachable_services: set[str] = set()  # the protocols and web servers that have responded


class _WarningForwarder(logging.Handler):
    """gcsfs explains some failures only in a warning. Its errors repeat the exception, with a traceback."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            logging.getLogger("yolobatch").warning(record.getMessage())


logging.getLogger("gcsfs").addHandler(_WarningForwarder())


def apply_storage_options(options: dict[str, dict[str, Any]]) -> None:
    """Set fsspec's per-protocol `options` in this process and, via the environment, in child processes and jobs."""

    def convert_value(key: str, value: Any) -> Any:
        """Convert booleans and integers, which the YAML parser leaves as strings. Keys and passwords stay strings."""
        if isinstance(value, dict):
            return {name: convert_value(name, inner) for name, inner in value.items()}
        if isinstance(value, str) and value.lower() in ("true", "yes", "on", "false", "no", "off"):
            return value.lower() in ("true", "yes", "on")
        is_integer_option = re.search("port|timeout|size|retries|attempts|concurrency|connections", key)
        return int(value) if is_integer_option and str(value).isdecimal() else value

    for protocol, values in options.items():
        fsspec.config.conf.setdefault(protocol, {}).update(convert_value("", values))
        os.environ[f"FSSPEC_{protocol.upper()}"] = json.dumps(fsspec.config.conf[protocol])


def open_url(url: str) -> tuple[Any, str]:
    """Return the filesystem of `url` and the path within it."""
    # Other jobs write here too, so a cached listing would be stale.
    options: dict[str, Any] = {"use_listings_cache": False}
    protocol = url.partition("://")[0]
    if url.startswith(_HTTP):
        import aiohttp

        # aiohttp's default ends any request after 5 minutes. `trust_env` honours the site's proxy variables.
        timeout = aiohttp.ClientTimeout(
            total=None, sock_connect=SOCKET_TIMEOUT_SECONDS, sock_read=SOCKET_TIMEOUT_SECONDS
        )
        options["client_kwargs"] = {"trust_env": True, "timeout": timeout}
    elif _EXTRAS.get(protocol) == "gs":  # without `trust_env`, gcsfs ignores the proxy variables
        configured = (fsspec.config.conf.get(name, {}).get("session_kwargs", {}) for name in ("gs", "gcs"))
        options["session_kwargs"] = {"trust_env": True} | next(configured) | next(configured)
    # Since 1.36 botocore adds checksums that Ceph and other S3 servers reject.
    os.environ.setdefault("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    os.environ.setdefault("AWS_RESPONSE_CHECKSUM_VALIDATION", "when_required")
    try:
        fs, path = fsspec.url_to_fs(url, **options)
    except Exception as error:  # each client has its own exception types, and some connect at once
        reason = _describe_error(error, url)
        if isinstance(error, ImportError) and protocol in _EXTRAS:
            reason = f"its client is missing. In yolobatch's directory, run: pip install -e '.[{_EXTRAS[protocol]}]'"
        raise UserError(f"Cannot open {redact_secrets(url)}: {reason}") from None
    return (fs if type(fs) is LocalFileSystem else RetryingFileSystem(fs, url, path)), path


class RetryingFileSystem:
    """The subset of fsspec's interface that `Location` uses. Retries only services that have responded before.

    An incorrect address never responds, so it fails immediately.
    """

    def __init__(self, fs: Any, url: str, path: str) -> None:
        self._root = path.rstrip("/")
        self._fs, self._url, self._is_http = fs, url, url.startswith(_HTTP)
        self._service = "/".join(url.split("/")[: 3 if self._is_http else 1])

    def info(self, path: str) -> dict[str, Any]:
        def fetch_info() -> dict[str, Any]:
            try:
                return self._fs.info(path)
            except FileNotFoundError as error:
                # Over HTTP, fsspec reports denied access or an outage as a missing file.
                if self._is_http and error.__cause__ and _get_http_status(error.__cause__) not in (404, 410):
                    raise error.__cause__ from None
                raise

        return self._send_request("reach", path, fetch_info)

    def ls(self, path: str, detail: bool) -> Any:
        return self._send_request("list", path, partial(self._fs.ls, path, detail=detail))

    def find(self, path: str, detail: bool = False) -> Any:
        return self._send_request("list", path, partial(self._fs.find, path, detail=detail))

    def cat_file(self, path: str) -> bytes:
        return self._send_request("read", path, partial(self._fs.cat_file, path))

    def get_file(self, path: str, local_path: str, check_size: Callable[[int], None] = lambda _: None) -> None:
        """Download `path`. `check_size` receives the byte count so far, and aborts by raising UserError."""

        def download() -> None:
            progress = fsspec.Callback(hooks={"check": lambda _total, received: check_size(received)})
            self._fs.get_file(path, local_path, callback=progress)

        self._send_request("download", path, download)

    def put_file(self, local_path: str, path: str) -> None:
        self._send_request("write", path, partial(self._fs.put_file, local_path, path))

    def pipe_file(self, path: str, data: bytes) -> None:
        self._send_request("write", path, partial(self._fs.pipe_file, path, data))

    def rm_file(self, path: str) -> None:
        self._send_request("delete", path, partial(self._fs.rm_file, path))

    def remove_empty_directories(self, path: str) -> None:
        """Delete the directories at and below `path`, which outlive their files in a hierarchical namespace."""
        service = _EXTRAS.get(self._url.partition("://")[0])
        if service == "s3" or self.info(path)["type"] != "directory":  # S3 has only prefixes
            return
        # adlfs's `rmdir` deletes only containers. `rm(recursive=True)` would read `path` as a glob.
        remove_directory = self._fs.rm_file if service == "az" else self._fs.rmdir
        paths = self._send_request("list", path, partial(self._fs.find, path, withdirs=True))
        for directory in sorted({path, *(name.rstrip("/") for name in paths)}, reverse=True):
            with suppress(FileNotFoundError):
                self._send_request("delete", directory, partial(remove_directory, directory))

    def _send_request[T](self, verb: str, path: str, send: Callable[[], T]) -> T:
        failure_times: list[float] = []

        def should_stop(_: tenacity.RetryCallState) -> bool:
            failure_times.append(time.monotonic())
            timed_out = (
                len(failure_times) >= _MIN_ATTEMPTS and failure_times[-1] - failure_times[0] > RETRY_TIMEOUT_SECONDS
            )
            return timed_out or self._service not in _reachable_services

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            wait=tenacity.wait_random_exponential(0.5, 10),
            stop=should_stop,
            reraise=True,
        )
        try:
            response = retrying(send)
        except UserError:
            raise
        except Exception as error:
            if isinstance(error, FileNotFoundError):
                _reachable_services.add(self._service)
            # Not chained: the client's exception contains the unredacted URL.
            raise self._translate_error(error, f"Cannot {verb} {redact_secrets(self._build_url(path))}") from None
        _reachable_services.add(self._service)
        return response

    def _build_url(self, path: str) -> str:
        """Return the URL of `path` in the user's spelling if it is below their URL; fsspec turns az:// into abfs://."""
        if path.startswith(self._root):
            return self._url.rstrip("/") + path.removeprefix(self._root)
        return self._fs.unstrip_protocol(path)

    def _translate_error(self, error: Exception, prefix: str) -> Exception:
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError(f"{prefix}: there is no such file or bucket. {_ACCESS_HINT}")
        message = f"{prefix}: {_describe_error(error, self._url)}. {_ACCESS_HINT}"
        if _is_transient(error):
            return Unreachable(message)
        return NotADirectoryError(message) if isinstance(error, NotADirectoryError) else OSError(message)


def _is_transient(error: BaseException) -> bool:
    permanent_errors = (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError, NotImplementedError)
    if not isinstance(error, Exception) or isinstance(error, (*permanent_errors, UserError)):
        return False
    if status := _get_http_status(error):
        return status in (408, 429) or status >= 500
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # gcsfs's 403
        return False
    return getattr(error, "errno", 0) not in (errno.EINVAL, errno.ENOSPC, errno.EDQUOT)


def _get_http_status(error: BaseException) -> int | None:
    """Return the HTTP error status of an aiohttp, Azure or gcsfs exception, or None."""
    values = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((value for value in values if isinstance(value, int) and value >= 400), None)


def _describe_error(error: Exception, url: str) -> str:
    """Return the first line of `error` with secrets redacted, including those quoted outside a URL."""
    text = str(error).strip().partition("\n")[0].rstrip(".")
    text = text or ("it timed out" if isinstance(error, TimeoutError) else type(error).__name__)
    url_secrets = re.findall(r"://[^/:@]*:([^/]+)@", url) + re.findall(r"https?://[^?]*\?(.+)", url)
    for secret in [*url_secrets, *_find_secret_values(fsspec.config.conf)]:
        text = text.replace(secret, "***")
    return redact_secrets(text)


def _find_secret_values(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, dict):
            yield from _find_secret_values(value)
        elif value and isinstance(value, str) and re.search("key|secret|token|password|credential|_string", name):
            yield value
