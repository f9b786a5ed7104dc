import json
import os
import uuid
from pathlib import Path
from typing import NamedTuple

import fsspec
import pytest
import torch
from hypothesis import settings

from benchmarks.harness.s3_server import WEED, serving
from benchmarks.speed.s3_reads import Proxy
from dali_pipe.storage import fs
from launch import cli
from tests.samples import TINY_MODEL, with_weights, write_jsonl, write_model
from trainer.models.open_clip.files import clip_tokenizer

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure():
    """Each of xdist's workers keeps to cores of its own, where another's processes cannot starve its timeouts."""
    cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    if 1 < workers <= len(cores):
        own = cores[int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw")) % workers :: workers]
        os.sched_setaffinity(0, own)
        torch.set_num_threads(len(own))


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only the files that have such tests, since a GPU machine may lack what the others import."""
    if config.option.markexpr.startswith("gpu") and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text() or None
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["DALICLIP_INDEX_DIR"] = str(tmp_path_factory.mktemp("index"))


@pytest.fixture(scope="session")
def shared():
    if not os.environ.get("DALICLIP_TEST_DATA"):
        pytest.skip("DALICLIP_TEST_DATA is not set")
    return Path(os.environ["DALICLIP_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def tokenizer():
    return clip_tokenizer()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), TINY_MODEL)


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    return with_weights(write_model(tmp_path_factory.mktemp("weights"), TINY_MODEL))


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("pairs"), 50)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def daliclip(capsys):
    """Runs a command in this process, which spares importing torch again."""

    def run(*arguments, expect=0):
        capsys.readouterr()
        os.environ.pop("DALICLIP_STARTED", None)
        result = Result(cli.run([str(argument) for argument in arguments]), *capsys.readouterr())
        os.environ.pop("DALICLIP_STARTED", None)
        assert result.status == expect, result.err
        assert "Traceback" not in result.err
        return result

    return run


@pytest.fixture
def train(daliclip, tiny_model, pairs, tmp_path):
    """Trains the tiny model into tmp_path / run."""

    def run(*arguments, run="run", steps=6, model=tiny_model, data=pairs, expect=0):
        common = ["--model", model, "--train-data", data, "--output", tmp_path / run, "--steps", steps]
        quick = ["--batch-size", 8, "--log-every", 1, "--no-tensorboard", "--device", "cpu"]
        return daliclip("train", *common, *quick, *arguments, expect=expect)

    return run


@pytest.fixture(scope="module")
def s3_server():
    if not WEED:
        pytest.skip("needs SeaweedFS, which .ci/run installs")
    with serving() as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    name = f"test-{uuid.uuid4().hex[:8]}"
    fsspec.filesystem("s3").mkdir(name)
    return f"s3://{name}"


@pytest.fixture
def proxy(s3_server, bucket, monkeypatch):
    """Stands between daliclip and the server. botocore's own retries are off, so that ours show."""
    with Proxy(s3_server.endpoint) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.url)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setattr(fs, "RETRY_PAUSES", (0, 0))
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        yield running
    fsspec.get_filesystem_class("s3").clear_instance_cache()
