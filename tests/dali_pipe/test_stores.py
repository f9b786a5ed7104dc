"""Stores other than S3, against small servers that answer as theirs do."""

import http.server
import json
import threading
from urllib.parse import unquote

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry

from dali_pipe import Dataset, InputError
from dali_pipe.index.reader import Reader
from dali_pipe.storage import fs, hub
from tests.samples import write_shard


@pytest.fixture
def the_hub(tmp_path, monkeypatch):
    """One data set of three shards. Gives the requests, each with the bytes that it got, and main's commit."""
    content = write_shard(tmp_path / "0.tar", [bytes([number]) * 20_000 for number in range(50)]).read_bytes()
    requests, main = [], ["a" * 40]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path, status = unquote(self.path.partition("?")[0]), 200
            if "/resolve/" in path:
                first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
                body, status = content[int(first) : int(last or len(content)) + 1], 206
            elif path.endswith("/data"):
                files = ({"type": "file", "oid": "1", "size": len(content), "path": f"data/{n}.tar"} for n in range(3))
                body = json.dumps(list(files)).encode()
            elif "/tree/" in path:
                body = json.dumps([{"type": "directory", "oid": "2", "path": "data"}]).encode()
            else:
                body = json.dumps({"id": "me/set", "sha": main[0]}).encode()
            requests.append((path, len(body)))
            self.send_response(status), self.send_header("Content-Length", str(len(body))), self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hub, "commits", {})
        hub._filesystem.cache_clear()
        yield requests, main
        server.shutdown()
    hub._filesystem.cache_clear()


def test_a_read_from_the_hub_is_one_request_for_its_bytes_at_the_first_commit(the_hub, tokenizer, tmp_path):
    requests, main = the_hub
    dataset = Dataset("hf://datasets/me/set/data/*.tar", tokenizer, index_dir=tmp_path / "cache", workers=1)
    assert [part.file.path for part in dataset.parts] == [f"hf://datasets/me/set/data/{n}.tar" for n in range(3)]
    requests.clear()
    main[0], reader = "b" * 40, Reader(dataset)
    assert [bytes(reader.read_range(n, n + 1)[0][2]) for n in (3, 57)] == [b"\3" * 20_000, b"\7" * 20_000]
    assert requests == [(f"/datasets/me/set/resolve/{'a' * 40}/data/{n}.tar", 20_000) for n in range(2)]


class Azure(MemoryFileSystem):
    """As adlfs does, it leaves the account out of its names."""

    protocol, store, pseudo_dirs = "abfs", {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("abfs://").replace("@account.dfs.core.windows.net", ""))


class Forbidding(MemoryFileSystem):
    def info(self, path):
        raise OSError(f"Forbidden: {path}")  # gcsfs's words for 403


def test_a_glob_keeps_its_account_and_a_refusal_is_wrong_input(monkeypatch):
    for protocol, kind in (("abfs", Azure), ("gs", Forbidding)):
        monkeypatch.setitem(_registry, protocol, kind)
    Azure().pipe("/box/set/0.tar", b"1")
    start = "abfs://box@account.dfs.core.windows.net"
    assert fs.match(f"{start}/s*/*.tar") == [f"{start}/set/0.tar"]
    with pytest.raises(InputError, match="gs://data/a.tar: cannot be reached: Forbidden"):
        fs.stat("gs://data/a.tar")
