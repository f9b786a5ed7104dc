"""Files that the first release wrote. Never make these archives again: a new format gets one beside them.

format-1.tar.gz holds twelve of `tests.samples`' pictures, packed; that shard's index; step 2 of a four-step run on it,
with a moving average; and in expected.json what that release computed from them. format-1-tuned.tar.gz holds a base
model, and the same of a LoRA run and of a probe on it. format-1-rules.tar.gz, by the second release, holds half of a
run whose encoding, pixels, condition, split, positives and logit scale today's rules would all treat otherwise.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

import trainer
from dali_pipe import Dataset, Loader
from tests.samples import COLOURS, captions, encode, metrics, picture
from trainer.store.checkpoint import find_checkpoint


@pytest.fixture
def stored(tmp_path):
    for name in ("format-1.tar.gz", "format-1-tuned.tar.gz"):
        with tarfile.open(Path(__file__).with_name(name)) as archive:
            archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


def assert_whole(dataset, tokenizer):
    (batch,) = Loader(dataset, 12, train=False, device="cpu")
    assert [(info.key, info.captions, info.labels) for info in batch.info] == [
        (f"images/{number}.jpg", captions(number), [list(COLOURS)[number % 4]]) for number in range(12)
    ]
    assert batch.tokens.equal(tokenizer([captions(number)[0] for number in range(12)])) and not batch.bad
    assert batch.media.mean((2, 3))[:3].argmax(1).tolist() == [0, 1, 2]  # red, green, blue


def test_a_packed_shard_opens_with_its_own_tokens(stored, expected, tokenizer):
    tokenized = []

    class Watched(type(tokenizer)):
        def __call__(self, texts, context_length=None):
            tokenized.extend(texts)
            return super().__call__(texts, context_length)

    dataset = Dataset(stored / "packed", Watched(), index_dir=stored / "cache")
    assert_whole(dataset, tokenizer)
    assert dataset.fingerprint == expected["fingerprint"] and captions(0)[0] not in tokenized


def test_an_index_is_built_again_with_the_same_samples(stored, expected, tokenizer):
    first = Dataset(stored / "packed", tokenizer, index_dir=stored / "cache")
    place = first.index_of(first.parts[0])
    shutil.copy(stored / "shard.index", place)
    assert_whole(dataset := Dataset(stored / "packed", tokenizer, index_dir=stored / "cache"), tokenizer)
    assert dataset.fingerprint == expected["fingerprint"]


def test_a_checkpoint_gives_its_embeddings(stored, expected):
    model = trainer.load(stored / "run", device="cpu")
    torch.testing.assert_close(model.encode_text(captions(1)), torch.tensor(expected["text"]), atol=1e-5, rtol=0)
    image = model.encode_image(encode(picture(1), "PNG"))
    torch.testing.assert_close(image, torch.tensor(expected["image"]), atol=1e-2, rtol=0)


def test_a_checkpoint_resumes_with_all_its_state(stored, expected, daliclip):
    arguments = [word.format(stored) for word in expected["arguments"]]
    daliclip("train", *arguments, "--allow-change", "model", "pretrained")
    assert [line["step"] for line in metrics(stored / "run")] == [1, 2, 3, 4]
    assert [line["loss"] for line in metrics(stored / "run")] == pytest.approx(expected["losses"], abs=2e-3)
    last = find_checkpoint(stored / "run")
    for file, (name, values) in expected["tensors"].items():
        torch.testing.assert_close(last.tensors(file)[name], torch.tensor(values), rtol=2e-2, atol=1e-6)


@pytest.mark.parametrize("name", ["lora", "probe"])
def test_a_tuned_run_is_scored_and_resumed_as_that_release_did(stored, daliclip, name):
    expected, run = json.loads((stored / "tuned.json").read_text())[name], stored / name
    moved = ["--pretrained", stored / "base"] * (name == "lora")
    scores = daliclip("eval", "--model", run, *moved, "--data", stored / "packed", "--json").json()
    assert scores["loss"] == pytest.approx(expected["score"], abs=2e-3)
    daliclip("train", *(word.format(stored) for word in expected["arguments"]), "--allow-change", "model")
    assert [line["loss"] for line in metrics(run)] == pytest.approx(expected["losses"], abs=2e-3)
    tensor, values = expected["tensor"]
    torch.testing.assert_close(
        find_checkpoint(run).tensors("model")[tensor], torch.tensor(values), rtol=2e-2, atol=1e-3
    )


@pytest.fixture
def earlier(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1-rules.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return json.loads((tmp_path / "expected.json").read_text())


def test_a_run_keeps_the_samples_pixels_and_positives_that_it_began_with(earlier, tmp_path, daliclip):
    arguments = [word.format(tmp_path) for word in earlier["arguments"]]
    daliclip("train", *arguments, "--allow-change", "model", "--checkpoint-every", 1)
    shutil.rmtree(tmp_path / "run/checkpoints/step-000000004")
    daliclip("train", *arguments)  # from a checkpoint of this release
    assert [line["loss"] for line in metrics(tmp_path / "run")] == pytest.approx(earlier["losses"][2:], rel=1e-3)
    assert metrics(tmp_path / "run", "validation.jsonl")[-1]["samples"] == earlier["held_out"]


def test_verdicts_and_embeddings_open(earlier, tmp_path, daliclip):
    reading = ["--encoding", "cp1252", "--pixel-range", 0, 4095]
    listed = daliclip("inspect", tmp_path / "data/pairs.csv", "--keys", tmp_path / "keep.csv", "--jsonl", *reading).out
    kept = [
        line.partition(",")[0] for line in (tmp_path / "keep.csv").read_text().lower().splitlines() if ",true," in line
    ]
    assert [json.loads(line)["key"] for line in listed.splitlines()] == kept and 0 < len(kept) < 24
    query = ["--image", tmp_path / "data/1.png", "--model", tmp_path / "base", "--json", "--top", 2]
    assert {hit["key"] for hit in daliclip("search", tmp_path / "embeddings.npz", *query).json()} == {"1.png", "13.png"}
