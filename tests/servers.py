"""A real S3 server, and a proxy that puts faults in front of it. Both listen on loopback alone."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from raycd.settings import Storage
from raycd.storage import Access
from tests.needs import need

KEY, SECRET = "raycd-test-key", "raycd-test-secret"
PUBLIC = "public"  # the one bucket that anybody may read
_TOOLS = Path(__file__).resolve().parents[1] / ".tools" / "bin"


def find_weed():
    return shutil.which("weed", path=f"{_TOOLS}{os.pathsep}{os.environ.get('PATH', '')}")


class S3:
    def __init__(self, endpoint):
        import s3fs

        self.endpoint = endpoint
        self.fs = s3fs.S3FileSystem(
            key=KEY, secret=SECRET, endpoint_url=endpoint, use_listings_cache=False
        )

    def bucket(self, public=False):
        """The URL of a fresh bucket, or of a fresh folder that needs no credentials to read."""
        name = f"test-{uuid.uuid4().hex[:12]}"
        if not (public and self.fs.exists(PUBLIC)):
            self.fs.mkdir(PUBLIC if public else name)
        return f"s3://{PUBLIC}/{name}" if public else f"s3://{name}"


@contextlib.contextmanager
def s3_server():
    """SeaweedFS, which refuses any credentials but KEY and SECRET."""
    identities = [
        {
            "name": "test",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin", "Read", "Write", "List", "Tagging"],
        },
        {"name": "anonymous", "actions": [f"Read:{PUBLIC}", f"List:{PUBLIC}"]},
    ]
    services = ("master", "volume", "filer", "s3")
    flags = [f"-{name}.port{grpc}" for name in services for grpc in ("", ".grpc")]
    ports = dict(zip(flags, _free_ports(len(flags)), strict=True))
    with tempfile.TemporaryDirectory(prefix="raycd-s3-") as folder:
        config, log = Path(folder, "identities.json"), Path(folder, "log")
        config.write_text(json.dumps({"identities": identities}))
        command = [
            find_weed(), "server", "-s3", f"-dir={folder}", f"-s3.config={config}",
            "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1",
            "-master.telemetry=false", "-s3.port.iceberg=0", "-volume.minFreeSpace=0",
            "-master.volumeSizeLimitMB=256", "-volume.max=2000", "-master.raftHashicorp",
            f"-filer.localSocket={folder}/filer.sock", f"-s3.localSocket={folder}/s3.sock",
            *(f"{flag}={port}" for flag, port in ports.items()),
        ]  # fmt: skip
        env = {**os.environ, "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # not seven for each bucket
        with log.open("w") as output:
            process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
        try:
            _wait_for(ports["-s3.port"], process, log)
            server = S3(f"http://127.0.0.1:{ports['-s3.port']}")
            # The port opens some seconds before there is a volume to write to.
            Access(Storage(), retries=12).retry(
                lambda: server.fs.pipe(f"{server.bucket()}/a", b"a")
            )
            yield server
        finally:
            process.kill()
            process.wait()


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def _wait_for(port, process, log):
    deadline = time.monotonic() + 90
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")


@dataclass(frozen=True)
class Fault:
    """What the proxy does to one request."""

    status: int | None = None  # answer with this, and do not pass the request on
    cut: bool = False  # pass it on, but hang up halfway through the answer
    hang: bool = False  # never answer
    delay: float = 0  # seconds to wait first
    body: bytes = b""  # answer 200 with this, and do not pass the request on


@dataclass
class Request:
    method: str
    path: str  # with its query
    range: str | None
    headers: dict = field(repr=False)
    status: int = 0
    bytes: int = 0  # of the answer's body, as sent
    body: object = field(default=b"", repr=False)  # the bytes of a POST


_CODES = {403: "AccessDenied", 404: "NoSuchKey", 429: "SlowDown", 503: "SlowDown"}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers.get("Range"), dict(self.headers))
        request.body = body if self.command == "POST" else b""
        with proxy.lock:
            proxy.log.append(request)
            fault = proxy.rule(request) or Fault()
        proxy.closing.wait(None if fault.hang else fault.delay)
        self.close_connection |= fault.hang or fault.cut
        if fault.hang:
            return
        if fault.body:
            status, headers, content = 200, [("Content-Type", "application/xml")], fault.body
        else:
            status, headers, content = self.refuse(fault.status) if fault.status else self.ask(body)
        if fault.cut and not content:
            return
        sent = content[: len(content) // 2] if fault.cut else content
        request.status, request.bytes = status, len(sent)
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        if self.command != "HEAD":
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(sent)

    def refuse(self, status):
        code = _CODES.get(status, "InternalError")
        xml = f'<?xml version="1.0"?><Error><Code>{code}</Code><Message>{code}</Message></Error>'
        if self.command == "HEAD":
            return status, [("Content-Length", "0")], b""
        return status, [("Content-Type", "application/xml")], xml.encode()

    def ask(self, body):
        # The Host header goes on unchanged, since it is part of the signature.
        with contextlib.closing(http.client.HTTPConnection(self.server.target)) as upstream:
            upstream.request(self.command, self.path, body or None, dict(self.headers))
            answer = upstream.getresponse()
            dropped = {"transfer-encoding", "connection"}
            dropped |= set() if self.command == "HEAD" else {"content-length"}
            headers = [pair for pair in answer.getheaders() if pair[0].lower() not in dropped]
            return answer.status, headers, answer.read()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


class Proxy(ThreadingHTTPServer):
    """Set `rule` to a function from a Request to a Fault or None. `log` lists the requests."""

    request_queue_size = 256

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = target.removeprefix("http://")
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.rule, self.log = lambda request: None, []
        self.lock, self.closing = threading.Lock(), threading.Event()

    def handle_error(self, request, client_address):
        """Clients that hang up are part of the tests."""


@contextlib.contextmanager
def proxy_server(target):
    """A proxy in front of the endpoint `target`."""
    with Proxy(target) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@pytest.fixture(scope="session")
def s3():
    need(find_weed(), "no S3 server: micromamba create -p .tools -c conda-forge seaweedfs")
    with s3_server() as server:
        yield server


@pytest.fixture(scope="session", autouse=True)
def early_s3(request):
    """For its first 15 s the server stalls writes to a new bucket, so other tests go meanwhile."""
    if find_weed() and any("s3" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("s3")


@pytest.fixture
def proxy(s3):
    with proxy_server(s3.endpoint) as server:
        yield server
