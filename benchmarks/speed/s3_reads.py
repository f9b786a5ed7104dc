"""Loose files read from an S3 server on loopback, through a proxy that adds delay or failures."""

import http.client
import http.server
import math
import os
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

import fsspec
import numpy as np

from benchmarks.harness.s3_server import serving
from dali_pipe import Dataset, InputError, StorageError
from dali_pipe.index.reader import Reader


class Proxy(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, upstream: str, address: str = "127.0.0.1") -> None:
        super().__init__((address, 0), _Forwarder)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)  # or megabytes would seem to have arrived
        self.upstream, self.url = upstream.removeprefix("http://"), f"http://{address}:{self.server_port}"
        self.before: Callable[[], object] = lambda: None  # runs for each request, and may wait
        self.fails: Callable[[str], bool] = lambda request: False  # answers HTTP 500 in the server's place
        # May give a status and S3's code for it, in the server's place. It sees the headers too.
        self.refuses: Callable[[str, Any], tuple[int, str] | None] = lambda request, headers: None
        self.bytes_a_second = math.inf  # at which it takes a body
        self.requests: list[str] = []
        self.bytes_sent = 0  # in the bodies of answers
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Clients get killed, and the server stopped, on purpose."""

    def __exit__(self, *details: Any) -> None:
        self.shutdown()
        self.server_close()


class _Forwarder(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: Proxy

    def forward(self) -> None:
        body, size = b"", int(self.headers.get("Content-Length", 0))
        while piece := self.rfile.read(min(size - len(body), 1 << 18)):
            body += piece
            time.sleep(len(piece) / self.server.bytes_a_second)
        request = f"{self.command} {self.path}"
        self.server.requests.append(request)
        self.server.before()
        headers: dict[str, str]
        if self.server.fails(request):
            status, headers, content = 500, {}, b""
        elif refusal := self.server.refuses(request, self.headers):
            explained = f"<Error><Code>{refusal[1]}</Code><Message>refused</Message></Error>".encode()
            status, headers, content = refusal[0], {}, explained * (self.command != "HEAD")
        else:
            connection = http.client.HTTPConnection(self.server.upstream)
            connection.request(self.command, self.path, body, dict(self.headers))
            answer = connection.getresponse()
            status, headers, content = answer.status, dict(answer.getheaders()), answer.read()
            connection.close()
        headers.pop("Transfer-Encoding", None)
        self.send_response_only(status)
        for name, value in ({"Content-Length": str(len(content))} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.server.bytes_sent += len(content)
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


def _tokenize(texts: list[str]) -> np.ndarray:
    return np.array([[1, 2, 0]] * len(texts))


def main() -> None:
    with serving() as server, Proxy(server.endpoint) as proxy, tempfile.TemporaryDirectory() as cache:
        os.environ.update(server.environment, AWS_ENDPOINT_URL=proxy.url)
        bucket, s3 = f"s3://reads-{uuid.uuid4().hex[:8]}", fsspec.filesystem("s3")
        s3.mkdir(bucket)
        s3.pipe({f"{bucket}/set/class/{number}.jpg": os.urandom(20_000) for number in range(256)})
        reader = Reader(Dataset(f"{bucket}/set", _tokenize, index_dir=cache))
        s3.invalidate_cache()  # the feed's process has never listed the folder
        proxy.before = lambda: time.sleep(0.05)
        for _ in range(4):
            proxy.requests.clear()
            started = time.perf_counter()
            reader.read_range(0, 256)
            print(
                f"256 files at 50 ms a request: {time.perf_counter() - started:.2f} s, {len(proxy.requests)} requests"
            )
        started = time.perf_counter()
        proxy.fails = lambda request: time.perf_counter() - started < 10
        try:
            outcome = f"{len(Dataset(f'{bucket}/set', _tokenize, index_dir=cache))} samples"
        except (InputError, StorageError) as error:
            outcome = repr(error)
        print(f"opening during 10 s of HTTP 500: {outcome} after {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    main()
