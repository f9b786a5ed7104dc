"""Secrets in URLs, open ports, the cache's modes, and code that comes with a model."""

import base64
import builtins
import http.server
import json
import threading
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dali_pipe.storage.credentials import redacted, without_secrets
from tests.drills.jobs import Job
from tests.launch.test_nodes import free_port
from tests.samples import TINY_MODEL, encode, picture, write_model, write_shard

WORD = st.text("abzAZ09-_.%+", max_size=8).map("Hush{}".format)


@given(
    st.sampled_from(["https://host", "http://10.0.0.1:80", "http://[::1]:80"]),
    st.one_of(st.just(""), WORD.map("{}@".format), WORD.map("me:{}@".format), WORD.map("me@a.org:{}@".format)),
    st.sampled_from(["/a.tar", "/a@2x/{0..9}.tar", "/year=1/a b.csv"]),
    st.one_of(st.just(""), WORD.map("?{}".format), WORD.map("?a=1&Signature={}/=".format)),
    st.sampled_from(["", "#train"]),
)
def test_user_info_and_query_go_and_nothing_else(origin, user, path, query, split):
    url, clean = origin.replace("://", f"://{user}") + path + query + split, origin + path + split
    assert without_secrets(f"val={url}::{url}") == f"val={clean}::{clean}"
    assert "Hush" not in redacted(f"403, url='{url.replace(' ', '%20')}': refused")


@pytest.mark.parametrize("text", ["s3://b/shard-?.tar", "abfs://box@account.dfs.core.windows.net/a", "hf://a/b@v1/c"])
def test_globs_containers_and_revisions_stay(text):
    assert without_secrets(text) == text


@pytest.fixture
def guarded(tmp_path):
    """The URL of shards that need a password and a signature."""
    content = write_shard(tmp_path / "0.tar", [encode(picture(number)) for number in range(16)]).read_bytes()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path, _, query = self.path.partition("?")
            if query != "Signature=Hush2" or self.headers["Authorization"] != f"Basic {login}":
                return self.send_error(403)
            if path not in ("/0.tar", "/1.tar"):
                return self.send_error(404)
            first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
            part = content[int(first) : int(last or len(content)) + 1]
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("Content-Length", str(len(part)))
            self.end_headers()
            self.wfile.write(part * (self.command == "GET"))

        do_HEAD, log_message = do_GET, lambda *_: None

    login = base64.b64encode(b"me:Hush1").decode()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://me:Hush1@127.0.0.1:{server.server_port}/{{0..1}}.tar?Signature=Hush2"
        server.shutdown()


def test_a_urls_secrets_reach_its_server_and_nothing_else(guarded, train, daliclip, tmp_path, monkeypatch):
    monkeypatch.setenv("DALICLIP_INDEX_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("sys.argv", ["daliclip", "train", "--train-data", guarded])
    said = [train(data=guarded, steps=2)]
    said += [daliclip("embed", "--model", tmp_path / "run", "--data", guarded, "--output", tmp_path / "e.npz")]
    said += [daliclip("inspect", guarded.replace("Hush2", "Hush3"), expect=2)]
    job = ["--model", "ViT-B-32", "--train-data", guarded, "--output", "s3://runs/a"]
    for scheduler in (["slurm"], ["kubernetes", "--image", "i"]):
        said += [daliclip("submit", "--dry-run", "--scheduler", *scheduler, "--", *job, expect=2)]
    assert "32 samples" in said[0].err and "403" in said[2].err and "DALICLIP_URLS" in said[-1].err
    assert "Hush" not in str(said)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"Hush" in path.read_bytes()]
    monkeypatch.setattr("dali_pipe.storage.credentials._known", {})
    monkeypatch.setenv("DALICLIP_URLS", guarded)
    daliclip("train", tmp_path / "run", "--steps", 3)


def test_one_machine_listens_only_on_loopback_and_kubeflow_names_its_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("PET_NNODES", "1"), monkeypatch.setenv("PET_NPROC_PER_NODE", "2")
    job, port = Job(tmp_path, 100_000), free_port()
    with job.started("run", "--metrics-port", str(port)) as process:
        job.wait_for_step("run", 2, process)
        sockets = [own for child in psutil.Process(process.pid).children(True) for own in child.net_connections("tcp")]
    listening = {own.laddr for own in sockets if own.status == "LISTEN"}
    assert len(job.metrics("run", "samples_per_s_rank")[0]) == 2 and ("127.0.0.1", port) in listening
    assert len(listening) > 3 and {own.ip for own in listening} == {"127.0.0.1"}


def test_only_its_owner_reads_the_cache(daliclip, pairs, tmp_path, monkeypatch):
    monkeypatch.delenv("DALICLIP_INDEX_DIR"), monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "daliclip").mkdir(0o755), (tmp_path / "given").mkdir(0o755)
    daliclip("index", pairs)
    daliclip("curate", pairs, "--min-side", 8, "--index-dir", tmp_path / "given", "--output", tmp_path / "k.csv")
    cached = [path for path in (tmp_path / "given").rglob("*") if path.is_file() and path.stat().st_size]
    assert len(cached) > 3 and not any(path.stat().st_mode & 0o077 for path in (*cached, tmp_path / "daliclip"))
    assert (tmp_path / "k.csv").stat().st_mode & 0o044


def test_an_onnx_export_holds_no_path(train, daliclip, tmp_path):
    train(steps=1)
    daliclip("export", tmp_path / "run", "--format", "onnx", "--output", tmp_path / "out")
    for place in (Path(__file__).parents[2] / "trainer", Path(torch.__file__).parent, tmp_path):
        assert not [file for file in (tmp_path / "out").iterdir() if bytes(place) in file.read_bytes()]


def test_a_models_own_code_is_never_offered_or_run(train, tmp_path, monkeypatch):
    monkeypatch.setattr(builtins, "input", lambda question: "y")
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "new", "auto_map": {"AutoConfig": "new.Config"}}))
    (folder / "new.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    asking = {"hf_tokenizer_name": str(folder), "tokenizer_kwargs": {"trust_remote_code": True}}
    config = TINY_MODEL | {"text_cfg": TINY_MODEL["text_cfg"] | asking}
    composed = f"timm:resnet18.a1_in1k+transformers:{folder}"
    for model in (f"transformers:{folder}", composed, write_model(tmp_path / "asking", config)):
        assert "code of its own" in train(model=model, expect=2).err
    assert not (tmp_path / "ran").exists()
