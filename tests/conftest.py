import json
import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

from launch import cli
from tests.samples import TINY_MODEL, write_jsonl, write_model
from trainer.models.open_clip.files import clip_tokenizer

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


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
