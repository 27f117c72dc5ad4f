"""Web and S3 servers that are slow, endless or unwilling."""

import contextlib
import http.server
import threading
import time
import traceback

import aiohttp
import fsspec
import pytest

from tests.harness import yolobatch
from yolobatch.errors import Unreachable, UserError
from yolobatch.storage import Location, remote

SECRET = "TOPSECRET"


@contextlib.contextmanager
def serve_responses(**methods):
    """A server on loopback that answers each method with a function of the request. HEAD succeeds, without a size."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # S3's client waits for 100 Continue

        def log_message(self, *_):
            pass

        def reply(self, status=200, body=b"", size=None):
            self.send_response(status)
            self.send_header("Connection", "close")
            if size is not None:
                self.send_header("Content-Length", str(size))
            self.end_headers()
            self.wfile.write(body)

    for method, answer in ({"HEAD": Handler.reply} | methods).items():
        setattr(Handler, f"do_{method}", answer)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def serve_mock_s3(monkeypatch, put):
    def read_and_answer(request):
        request.rfile.read(int(request.headers.get("Content-Length", 0)))
        code = put(request)
        body = f"<Error><Code>{code}</Code><Message>{code} for {SECRET}</Message></Error>".encode() if code else b""
        request.reply(400 if code else 200, body, len(body))

    with serve_responses(PUT=read_and_answer) as url:
        monkeypatch.setattr(fsspec.config, "conf", {"s3": {"endpoint_url": url, "key": "user", "secret": SECRET}})
        yield Location.from_url("s3://bucket")


def test_a_download_may_take_any_time_while_bytes_come(monkeypatch):
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.3))  # for its 5 minutes
    monkeypatch.setattr(remote, "SOCKET_TIMEOUT_SECONDS", 2)

    def trickle(request):
        request.reply(size=8)
        for _ in range(8):
            time.sleep(0.1)
            request.wfile.write(b"x")

    with serve_responses(GET=trickle) as url:
        assert Location.from_url(f"{url}/file").read() == b"x" * 8


def test_a_silent_server_is_given_up(monkeypatch):
    monkeypatch.setattr(remote, "SOCKET_TIMEOUT_SECONDS", 0.2)
    gave_up = threading.Event()
    with serve_responses(GET=lambda _: gave_up.wait(180)) as url:
        with pytest.raises(Unreachable, match="/file: it timed out"):
            Location.from_url(f"{url}/file").read()
        gave_up.set()


def test_a_transfer_that_breaks_late_is_tried_again(monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "RETRY_TIMEOUT_SECONDS", 0.1)
    bodies = [b"wh", b"who", b"whole"]

    def break_twice(request):
        time.sleep(0.2)
        request.reply(body=bodies.pop(0), size=5)

    with serve_responses(HEAD=lambda request: request.reply(size=5), GET=break_twice) as url:
        file = Location.from_url(f"{url}/file")
        assert file.exists() and file.fetch_local_file(tmp_path).read_bytes() == b"whole"


def test_a_reply_without_a_size_is_read_only_up_to_the_limit():
    sent_mb = []

    def flood(request):
        request.reply()
        with contextlib.suppress(ConnectionError):
            for _ in range(400):
                sent_mb.append(request.wfile.write(bytes(1 << 20)))

    with serve_responses(GET=flood) as url, pytest.raises(UserError, match="over the limit of 2 MB"):
        Location.from_url(f"{url}/file").read_with_limit(2 << 20)
    assert len(sent_mb) < 60  # the sockets' buffers take some


@pytest.mark.parametrize("head", [200, 403])
@pytest.mark.parametrize("option", ["--data", "--weights", "--config"])
def test_a_refused_signed_url_is_named_without_its_signature(tmp_path, shapes, option, head):
    with serve_responses(
        HEAD=lambda request: request.reply(head, size=9), GET=lambda request: request.reply(403)
    ) as url:
        given = {"--data": shapes, "--out": tmp_path, option: f"{url}/mine.tar?Signature={SECRET}"}
        outcome = yolobatch("anchors", *(part for pair in given.items() for part in pair))
    outcome.assert_refused(f"{url}/mine.tar", "403")
    assert SECRET not in outcome.text
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


@pytest.mark.parametrize("status", [403, 404, 503])
def test_a_program_gets_no_secret_in_its_traceback(status):
    with (
        serve_responses(GET=lambda request: request.reply(status)) as url,
        pytest.raises((OSError, Unreachable)) as caught,
    ):
        Location.from_url(f"{url.replace('//', f'//me:{SECRET}@')}/file?key={SECRET}").read()
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_an_upload_carries_no_checksum_that_other_servers_refuse(monkeypatch):
    monkeypatch.delenv("AWS_REQUEST_CHECKSUM_CALCULATION", raising=False)
    headers = []
    with serve_mock_s3(monkeypatch, lambda request: headers.extend(request.headers)) as bucket:
        (bucket / "file").write("text")
    assert headers and not [name for name in headers if "checksum" in name.lower() or "trailer" in name.lower()]


def test_a_failed_upload_names_the_users_file(monkeypatch):
    with serve_mock_s3(monkeypatch, lambda _: "AccessDenied") as bucket, pytest.raises(OSError) as caught:
        (bucket / "runs/best.pt").write("text")
    assert str(caught.value).startswith("Cannot write s3://bucket/runs/best.pt: AccessDenied for ***.")
