"""Side arrays, as frozen towers and teachers use them, and small images early in a run."""

import errno
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import trainer
from dali_pipe import InputError, SideArray
from dali_pipe.loading import decoder, memory
from tests.samples import TINY_MODEL, encode, metrics, picture, same_weights, write_jsonl, write_model, write_shard
from trainer import Callback, TrainConfig
from trainer.models.registry import resolve_model
from trainer.models.weights import fit_weights
from trainer.settings.config import ModelSettings


class Watch(Callback):
    def __init__(self):
        self.batches = []

    def on_step(self, run):
        self.batches += run.batches


def watched(tmp_path, run="watched", **settings):
    usual = {"steps": 6, "batch_size": 8, "device": "cpu", "tensorboard": False, "output": tmp_path / run}
    assert trainer.train(TrainConfig(**usual | settings), [watch := Watch()]).status == 0
    return watch.batches


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, pairs):
    """Of another width, image size and context than the tiny model."""
    folder = tmp_path_factory.mktemp("teacher")
    config = TINY_MODEL | {"embed_dim": 24, "vision_cfg": TINY_MODEL["vision_cfg"] | {"image_size": 48}}
    model = write_model(folder / "model", config, mean=[0.5] * 3)
    watched(folder, "run", model=model, train_data=pairs, steps=40, lr=3e-3, context_length=12)
    return folder / "run"


def losses(run):
    return [line["loss"] for line in metrics(run)]


def test_rows_read_back_and_damage_is_named(tmp_path):
    array = SideArray(tmp_path, 300, 2, "<f4", per_caption=True)
    rows = [np.full((1 + n % 3, 2), n) + np.arange(1 + n % 3)[:, None] / 4 for n in range(300)]
    array.write(0, 0, [*rows[:7], "empty file", *rows[8:256]])
    array.write(0, 1, rows[256:])
    found = array.read([299, 7, 4])
    assert found[1] == "empty file" and array.stack(found[::2], [2, 1]).tolist() == [[299.5] * 2, [4.25] * 2]
    content = array.path(0, 1).read_bytes()
    array.path(0, 1).write_bytes(content[:-1] + b"x")
    with pytest.raises(InputError, match="0-0001.rows: .*damaged"):
        array.read([299])
    array.path(0, 1).write_bytes(content[:-1])
    assert [array.has(*chunk) for chunk in array.chunks()] == [True, False]


@pytest.mark.parametrize("frozen", ["text", "media", "media text"])
def test_stored_towers_train_as_running_ones_would(train, teacher, tmp_path, monkeypatch, frozen):
    data = write_jsonl(tmp_path / "data", 20)
    (data.parent / "images/3.jpg").write_bytes(b"")
    options = ["--freeze", *frozen.split(), "--no-augment", "--lr", 1e-2, "--val-data", data, "--global-batch-size", 16]
    assert "outputs: computing" in train(*options, model=teacher, data=data, run="stored").err
    monkeypatch.setattr("trainer.jobs.frozen_towers._is_constant", lambda *_: False)
    train(*options, model=teacher, data=data)
    assert losses(tmp_path / "stored") == pytest.approx(losses(tmp_path / "run"), rel=1e-3)
    stored, plain = (metrics(tmp_path / run, "validation.jsonl")[0] for run in ("stored", "run"))
    assert stored.pop("set") == plain.pop("set")
    assert stored == pytest.approx(plain, rel=1e-4) and plain["bad_samples"] == 1
    assert metrics(tmp_path / "stored", "bad_samples.jsonl") == metrics(tmp_path / "run", "bad_samples.jsonl")


def test_rows_are_reused_until_anything_behind_them_changes(train, teacher, tmp_path, monkeypatch):
    data, runs = write_jsonl(tmp_path / "data", 12), iter(range(99))

    def computed(*more, model=teacher):
        options = ["--freeze", "media", "text", "--no-augment", "--index-dir", tmp_path / "cache", *more]
        said = train(*options, model=model, data=data, run=str(next(runs)), steps=1).err
        return [tower for tower in ("media", "text") if f"{tower} outputs: computing" in said]

    assert computed() == ["media", "text"] and computed("--seed", 1) == []
    assert computed("--interpolation", "bilinear") == ["media"]
    (data.parent / "images/0.jpg").write_bytes(encode(picture(77)))
    assert computed() == ["media"]
    train("--freeze", "media", model=teacher, data=data, run="other text", steps=1)
    assert computed(model=tmp_path / "other text") == ["text"]
    monkeypatch.setattr(
        "torch.nn.functional.gelu", lambda values, **_: F.relu(values)
    )  # the same weights under other code
    assert computed() == ["media", "text"]


def test_one_loader_serves_adjacent_chunks_and_a_lost_chunk_comes_back_the_same(train, teacher, tmp_path, monkeypatch):
    files = [b"" if number in (255, 300) else encode(picture(number)) for number in range(600)]
    options = ["--freeze", "media", "--no-augment", "--index-dir", tmp_path / "cache"]
    data, built, define = write_shard(tmp_path / "0.tar", files), [], decoder.define_pipeline
    monkeypatch.setattr(decoder, "define_pipeline", lambda *arguments: built.append(1) or define(*arguments))
    train(*options, model=teacher, data=data, steps=1)
    chunks = {path: path.read_bytes() for path in sorted((tmp_path / "cache").rglob("*.rows"))}
    assert len(chunks) == 3 and len(built) <= memory.DECODERS
    for path in list(chunks)[::2]:
        path.unlink()
    assert "computing 2 of 3" in train(*options, model=teacher, data=data, steps=1, run="again").err
    assert chunks == {path: path.read_bytes() for path in chunks}


def test_a_stored_tower_decodes_nothing(teacher, pairs, tmp_path):
    (batch,) = watched(tmp_path, model=teacher, train_data=pairs, freeze="media", augment=False, steps=1)
    assert batch.media.numel() == 0 and batch.arrays["media"].shape == (8, 24)


def test_a_full_disk_is_reported_and_the_next_start_carries_on(train, teacher, tmp_path, monkeypatch):
    options, write = ["--teacher", teacher, "--teacher-views", 2, "--index-dir", tmp_path / "cache"], SideArray.write

    def write_one(array, view, *rest):
        if view:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(array, view, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(SideArray, "write", write_one)
        assert "No space left on device. Make room" in train(*options, expect=3).err
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 9, 0))
        assert "GB are free" in train(*options, expect=3).err
        result = train("--freeze", "text", "--index-dir", tmp_path / "cache", model=teacher, run="frozen", steps=1)
        assert "runs in every step" in result.err
    assert "computing 1 of 2 chunks" in train(*options).err


def test_each_row_is_the_teachers_for_the_sample_and_caption_that_came(tiny_model, teacher, tokenizer, tmp_path):
    data = write_jsonl(tmp_path / "data", 10)
    (data.parent / "images/3.jpg").write_bytes(b"")
    model, seen = trainer.load(teacher, device="cpu"), set()
    for batch in watched(tmp_path, model=tiny_model, train_data=data, teacher=teacher, max_bad_share=1):
        texts = [
            tokenizer.decode(ids[1 : length - 1].tolist())
            for ids, length in zip(batch.tokens, batch.lengths, strict=True)
        ]
        images = [data.parent / f"images/{sample}.jpg" for sample in batch.samples]
        torch.testing.assert_close(batch.arrays["teacher_text"].float(), model.encode_text(texts), atol=2e-3, rtol=0)
        torch.testing.assert_close(batch.arrays["teacher_media"].float(), model.encode_image(images), atol=2e-3, rtol=0)
        seen |= set(texts)
    assert len(seen) > 10


def test_views_are_replayed_exactly(teacher, tmp_path):
    data = write_jsonl(tmp_path / "data", 8)
    settings = {"teacher": teacher, "teacher_views": 3, "crop_scale": (0.2, 1), "flip": 0.5, "steps": 12}
    encoder, views = trainer.load(teacher, device="cpu").encoder, set()
    for batch in watched(tmp_path, model=teacher, train_data=data, **settings):
        expected = F.normalize(encoder.encode_media(encoder.normalise(batch.media)), dim=-1)
        torch.testing.assert_close(batch.arrays["teacher_media"].float(), expected, atol=2e-3, rtol=0)
        views |= {pixels.numpy().tobytes() for pixels in batch.media}
    assert 16 < len(views) <= 24


@pytest.mark.drill
def test_all_levers_resume_exactly_and_agree_on_two_ranks(train, daliclip, tiny_model, teacher, pairs, tmp_path):
    levers = ["--teacher", teacher, "--teacher-views", 2, "--optimizer", "muon", "--layer-decay", 0.8]
    levers += ["--early-image-size", 16, "--global-batch-size", 16, "--keep-every", 2]
    train(*levers)
    for step in (2, 4):  # before the images grow, and just as they do
        train(*levers, "--resume-from", tmp_path / f"run/checkpoints/step-{step:09d}", run=f"from-{step}")
        assert same_weights(tmp_path / "run", tmp_path / f"from-{step}")
    job = ["--model", tiny_model, "--train-data", pairs, "--output", tmp_path / "two", "--steps", 6, "--log-every", 1]
    job += ["--nproc", 2, "--device", "cpu", "--index-dir", tmp_path / "cache"]
    subprocess.run([sys.executable, "-m", "launch", "train", *map(str, job + levers)], check=True, timeout=300)
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "run"), rel=2e-3)
    assert daliclip("eval", "--model", tmp_path / "run", "--data", pairs, "--json").json()["samples"] == 50


def test_a_teacher_that_does_not_fit(train, teacher, tiny_model, tmp_path):
    assert "random weights" in train("--teacher", tiny_model, expect=2).err
    train(steps=1, run="blank", data="synthetic")
    assert "does not seem to fit" in train("--teacher", tmp_path / "blank", steps=1).err
    train("--new-schedule", steps=2, run="blank", data="synthetic")
    shutil.rmtree(tmp_path / "run/dependencies")  # the student's copy of what it began with
    assert "has other weights now" in train("--teacher", tmp_path / "blank", "--new-schedule", steps=2, expect=2).err
    assert "does not seem" not in train("--teacher", teacher, run="good", steps=1).err


def test_early_steps_see_the_same_samples_smaller(tiny_model, pairs, tmp_path):
    early = watched(tmp_path, model=tiny_model, train_data=pairs, steps=5, early_image_size=16)
    plain = watched(tmp_path, "plain", model=tiny_model, train_data=pairs, steps=5)
    assert [batch.media.shape[-1] for batch in early] == [16] * 4 + [32] and early[-1].media.equal(plain[-1].media)
    assert [batch.samples.tolist() for batch in early] == [batch.samples.tolist() for batch in plain]


@pytest.mark.parametrize("size", [16, 48])
def test_another_size_gives_what_a_resized_model_gives(tiny_model, size):
    encoder, resized = (resolve_model(ModelSettings(model=tiny_model, image_size=own)).build() for own in (None, size))
    resized.load_weights(fit_weights(encoder.weights(), resized.weights(), ""), "")
    images = torch.randn(2, 3, size, size)
    torch.testing.assert_close(encoder.encode_media(images), resized.encode_media(images), atol=1e-5, rtol=0)


def test_a_tower_that_cannot_shrink_is_refused(train, tmp_path):
    resnet = TINY_MODEL | {"vision_cfg": {"image_size": 64, "layers": [1, 1, 1, 1], "width": 4, "head_width": 32}}
    assert (
        "cannot take that size"
        in train("--early-image-size", 32, model=write_model(tmp_path / "m", resnet), expect=2).err
    )
    assert "Raise --early-image-size" in train("--early-image-size", 4, expect=2).err
