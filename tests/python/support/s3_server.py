"""A real S3 server on loopback, and a proxy in front of it that makes trouble."""

import contextlib
import http.client
import http.server
import json
import os
import socket
import subprocess
import threading
import time
from urllib.parse import parse_qs, urlsplit

HOST = "127.0.0.1"
KEY, SECRET = "dummy-access-key", "dummy-secret-key"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def wait_for(condition, limit_s=120):
    deadline = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.02)


class Seaweed:
    BUCKET = "runs"

    def __init__(self, folder):
        self.folder = folder
        names = [
            f"{part}.port{kind}"
            for part in ("s3", "master", "volume", "filer")
            for kind in ("", ".grpc")
        ]
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port = self.ports["s3.port"]
        # Unlike S3, it creates a bucket when an administrator writes to it.
        identities = [
            {"name": key, "actions": may, "credentials": [{"accessKey": key, "secretKey": SECRET}]}
            for key, may in {KEY: ["Read", "Write", "List"], "admin": ["Admin"]}.items()
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        self.process = None

    def client(self):
        import s3fs

        return s3fs.S3FileSystem(
            key="admin",
            secret=SECRET,
            endpoint_url=f"http://{HOST}:{self.port}",
            client_kwargs={"region_name": "us-east-1"},
            config_kwargs={"retries": {"total_max_attempts": 1}},
            use_listings_cache=False,
            # A forked child drops fsspec's cache, which takes a cached client's connections out of
            # the epoll set that it shares with this process.
            skip_instance_cache=True,
        )

    def start(self):
        options = {
            **self.ports,
            "dir": self.folder,
            "ip": HOST,
            "ip.bind": HOST,
            "s3.ip.bind": HOST,
            "master.telemetry": "false",
            "master.raftHashicorp": "true",  # Elects itself sooner.
            "master.electionTimeout": "500ms",
            "master.heartbeatInterval": "100ms",
            "master.volumeSizeLimitMB": 512,
            "volume.max": 16,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.iam": "false",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(
                ["weed", "-logtostderr", "server", *(f"-{k}={v}" for k, v in options.items())],
                cwd=self.folder,
                env={"PATH": os.environ["PATH"], "HOME": str(self.folder)},
                stdout=log,
                stderr=log,
            )
        client = self.client()
        wait_for(lambda: self._takes_data(client))

    def _takes_data(self, client):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            socket.create_connection((HOST, self.port)).close()
            if not client.exists(self.BUCKET):
                client.mkdir(self.BUCKET)
            client.pipe_file(f"{self.BUCKET}/ready", bytes(100_000))
        except Exception:
            return False
        return True

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()


class Request:
    def __init__(self, method, target, size, span):
        parts = urlsplit(target)
        query = parse_qs(parts.query, keep_blank_values=True)
        self.method, self.path, self.size = method, parts.path, size
        self.span = span and tuple(map(int, span.removeprefix("bytes=").split("-")))
        self.part = int(query.get("partNumber", [0])[0])
        self.completes = method == "POST" and "uploadId" in query
        self.publishes = self.completes or (method == "PUT" and not self.part)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, len(body), self.headers["Range"])
        self.server.requests.append(request)
        trouble = self.server.trouble(request)
        if isinstance(trouble, tuple):
            status, code = trouble
            text = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            self.reply(status, [("Content-Length", len(text))], text)
            return
        self.close_connection = trouble is not None
        if trouble == "refuse":
            return
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        with contextlib.closing(http.client.HTTPConnection(HOST, self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            data = response.read()
        if trouble == "stall":
            self.server.ending.wait()
        elif trouble != "drop reply":
            fields = [each for each in response.getheaders() if each[0] != "Transfer-Encoding"]
            if response.getheader("Content-Length") is None:
                fields.append(("Content-Length", len(data)))
            self.reply(
                response.status, fields, data[: len(data) // 2] if trouble == "cut" else data
            )

    def reply(self, status, fields, data):
        self.send_response_only(status)
        for name, value in fields:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *args):
        pass


class Proxy(http.server.ThreadingHTTPServer):
    """`trouble(request)` gives None, "refuse", "stall", "cut", "drop reply", or (status, code)."""

    def __init__(self, upstream):
        super().__init__((HOST, 0), _Handler)
        self.upstream = upstream
        self.requests = []
        self.ending = threading.Event()
        self.heal()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def heal(self):
        self.trouble = lambda request: None

    def handle_error(self, request, client_address):
        pass  # A killed server, or a client that gave up, just ends the connection.

    def close(self):
        self.ending.set()
        self.shutdown()
        self.server_close()
