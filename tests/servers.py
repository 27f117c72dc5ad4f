"""Real servers on loopback."""

import os
import re
import select
import shutil
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil

from tests.harness import ROOT, require_dependency

S3_USER, S3_SECRET = "tester", "not-a-real-$ecret"
TOOLS = ROOT / ".tools/bin"


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    """Started by `with`. In between it can be stopped, and started again at the same address."""

    def __init__(self, command, environment):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._socket = probe.getsockname()
        self.address = f"127.0.0.1:{self._socket[1]}"
        self._command = [str(part).format(address=self.address) for part in command]
        self._environment = {name: value.format(address=self.address) for name, value in environment.items()}

    def start(self):
        self._process = subprocess.Popen(self._command, env=self._environment, stdout=subprocess.DEVNULL)
        wait_until(self._listening, 30)
        return self

    def stop(self, *_):
        self._process.kill()
        self._process.wait()

    def _listening(self):
        with socket.socket() as client:
            return client.connect_ex(self._socket) == 0

    __enter__, __exit__ = start, stop


def create_minio_server(folder):
    """With one empty bucket, called bucket."""
    program = shutil.which("minio", path=f"{TOOLS}:{os.environ['PATH']}")
    require_dependency(program, "MinIO is missing: micromamba create -p .tools -c conda-forge minio-server")
    (folder / "data/bucket").mkdir(parents=True)
    quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off", "HOME": str(folder)}
    keys = {"MINIO_ROOT_USER": S3_USER, "MINIO_ROOT_PASSWORD": S3_SECRET}
    return Server([program, "server", "--quiet", "--address", "{address}", folder / "data"], quiet | keys)


def build_s3_environment(server):
    keys = {"AWS_ACCESS_KEY_ID": S3_USER, "AWS_SECRET_ACCESS_KEY": S3_SECRET, "AWS_EC2_METADATA_DISABLED": "true"}
    return keys | {"AWS_ENDPOINT_URL": f"http://{server.address}"}


@contextmanager
def record_requests(address):
    """Yield a proxy on loopback for the HTTP server at `address`. Its `requests` lists each one's method and path."""
    requests = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(address.split(":")) as upstream, suppress(ConnectionError):
                while data := (sender := select.select([self.request, upstream], [], [])[0][0]).recv(1 << 16):
                    if match := re.match(rb"(GET|PUT|HEAD|POST|DELETE) /\S*", data):
                        requests.append(match[0].decode())
                    (self.request if sender is upstream else upstream).sendall(data)

    class Proxy(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 128

    with Proxy(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield SimpleNamespace(address=f"127.0.0.1:{proxy.server_address[1]}", requests=requests)
        finally:
            proxy.shutdown()


def create_registry_server(folder):
    require_dependency(program := shutil.which("docker-registry"), "needs a registry: apt-get install docker-registry")
    settings = f"version: 0.1\nlog: {{level: error}}\nstorage: {{filesystem: {{rootdirectory: {folder}/images}}}}"
    (folder / "registry.yaml").write_text(settings)
    return Server([program, "serve", folder / "registry.yaml"], {"REGISTRY_HTTP_ADDR": "{address}"})
