"""Side arrays, as frozen towers and teachers use them, and small images early in a run."""

import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F

import trainer
from dali_pipe import Dataset, InputError, Selection, SideArray, SourceOptions, select
from dali_pipe.base.team import ALONE
from dali_pipe.feed.side_arrays import write_rows
from dali_pipe.loading import decoder, memory
from tests.samples import TINY_MODEL, encode, metrics, picture, same_weights, write_jsonl, write_model, write_shard
from tests.teams import on_ranks
from trainer import Callback, TrainConfig
from trainer.data.filling import fill, located, media_keys, stretch_by_stretch
from trainer.models.open_clip.files import clip_tokenizer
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


def numbered_rows(dataset, computed, views=0):
    """Rows that tell each sample's key, as many as its key's remainder by 3. Key 7 has none."""

    def make(samples):
        def compute(span, view):
            keys = [int(entry.texts().key) for _, of in samples.entries(span.start, span.stop) for entry in of]
            computed.extend(keys)
            return [
                np.array([[key, view + at / 4] for at in range(1 + key % 3)]) if key != 7 else "bad" for key in keys
            ]

        return stretch_by_stretch(compute)

    def on_rank(team=ALONE):
        array = SideArray(dataset.cache.folder / "arrays/numbered", 2, "<f4", per_caption=True, views=views)
        return fill(array, dataset, media_keys(dataset, team), make, team, "rows")

    return on_rank


def keys_in(array, view=0):
    contents = array.read(range(array.samples), [view] * array.samples)
    return [7 if row == "bad" else int(array.stack([row])[0, 0]) for row in contents]


def test_rows_read_back_and_damage_is_named(tmp_path, tokenizer):
    dataset = Dataset(write_shard(tmp_path / "0.tar", [b"x"] * 300), tokenizer, index_dir=tmp_path / "cache")
    array = numbered_rows(dataset, computed := [], views=2)()
    found = array.read([299, 7, 4], [1, 0, 0])
    assert found[1] == "bad" and array.stack(found[::2], [2, 1]).tolist() == [[299, 1.5], [4, 0.25]]
    content = (last := array.folder / f"{array.files[1]}.rows").read_bytes()
    last.write_bytes(content[:-1] + b"x")
    with pytest.raises(InputError, match=f"{last.name}: .*damaged"):
        array.read([299])
    last.write_bytes(content[:-1])
    assert keys_in(numbered_rows(dataset, computed, views=2)()) == list(range(300)) and computed[600:] == [
        *range(256, 300)
    ]


def test_rows_go_by_their_shard_whatever_the_set_tokenizer_or_selection(tmp_path, tokenizer):
    def rows(tokenizer=tokenizer, **selection):
        dataset = Dataset(tmp_path / "*.tar", tokenizer, index_dir=tmp_path / "cache")
        array = numbered_rows(select(dataset, Selection(**selection), tokenizer), computed := [])()
        return keys_in(array), computed

    write_shard(tmp_path / "1.tar", [b"x"] * 700, 1000)
    write_shard(tmp_path / "2.tar", [b"x"] * 300, 2000)
    first, second, added = range(1000, 1700), range(2000, 2300), range(600)
    nearly_all = [key for key in first if key % 10]
    assert rows(where="key::INT % 10 > 0 AND key < '2' OR key::INT > 2289") == (
        [*nearly_all, *second[-10:]],
        [*first, *second[-10:]],
    )
    assert rows() == ([*first, *second], [*second])
    write_shard(tmp_path / "0.tar", [b"x"] * 600)
    assert rows() == ([*added, *first, *second], [*added])
    assert rows(clip_tokenizer(32), where="key::INT % 97 = 0") == (
        [n for n in [*added, *first, *second] if n % 97 == 0],
        [],
    )


def test_a_batch_opens_no_file_again(tmp_path, tokenizer, monkeypatch):
    dataset = Dataset(write_shard(tmp_path / "0.tar", [b"x"] * 2000), tokenizer, index_dir=tmp_path / "cache")
    array, opened, really_open = numbered_rows(dataset, [])(), [], os.open
    monkeypatch.setattr(os, "open", lambda *arguments: opened.append(arguments[0]) or really_open(*arguments))
    for samples in np.random.default_rng(0).integers(8, 2000, (5, 100)):
        assert array.stack(array.read(samples))[:, 0].tolist() == samples.tolist()
    assert len(opened) == len(array.files) == 8


def test_nodes_without_a_shared_disk_compute_each_row_once(tmp_path, tokenizer):
    shard, computed = write_shard(tmp_path / "0.tar", [b"x"] * 1500), []

    def job(*nodes):
        def work(team):
            dataset = Dataset(shard, tokenizer, index_dir=tmp_path / nodes[team.rank], team=team)
            return keys_in(numbered_rows(dataset, computed)(team))

        return on_ranks(len(nodes), work)

    assert job("a", "a", "b") + job("new", "b") == [list(range(1500))] * 5 and sorted(computed) == list(range(1500))


def test_one_nodes_stale_rows_serve_no_other(tmp_path, tokenizer):
    shard = write_shard(tmp_path / "0.tar", [b"x"])

    def job(value, *nodes):
        def work(team):
            dataset = Dataset(shard, tokenizer, index_dir=tmp_path / nodes[team.rank], team=team)
            array = located("media", lambda: (SideArray(tmp_path, 1, "<f4"), "model", np.array([value])), dataset, team)
            compute = stretch_by_stretch(lambda *_: [np.array([value])])
            return array.stack(fill(array, dataset, ["key"], lambda _: compute, team, "").read([0])).item()

        return on_ranks(len(nodes), work)

    assert job(1.0, "b") + job(2.0, "a", "b") + job(2.0, "b") == [1, 2, 2, 2]


def test_two_columns_of_one_size_have_their_own_rows(tmp_path, tokenizer):
    pq.write_table(pa.table({"one": [b"abc"], "two": [b"xyz"], "caption": ["a"]}), table := tmp_path / "0.parquet")
    one, two = (media_keys(Dataset(table, tokenizer, SourceOptions(media_column=of)), ALONE) for of in ("one", "two"))
    assert one != two


def test_students_with_other_tokenizers_share_a_teachers_rows(train, teacher, tmp_path):
    options = ["--teacher", teacher, "--index-dir", tmp_path / "cache"]
    assert train(*options, steps=1).err.count("outputs: computing") == 2
    assert train(*options, "--context-length", 9, steps=1, run="other").err.count("using the rows stored") == 2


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
    for path in sorted(chunks, key=lambda path: len(chunks[path]))[:2]:
        path.unlink()
    assert "computing 344 of 600" in train(*options, model=teacher, data=data, steps=1, run="again").err
    assert chunks == {path: path.read_bytes() for path in chunks}


def test_a_stored_tower_decodes_nothing(teacher, pairs, tmp_path):
    (batch,) = watched(tmp_path, model=teacher, train_data=pairs, freeze="media", augment=False, steps=1)
    assert batch.media.numel() == 0 and batch.arrays["media"].shape == (8, 24)


def test_a_full_disk_is_reported_and_the_next_start_carries_on(train, teacher, tmp_path, monkeypatch):
    options, written = ["--teacher", teacher, "--teacher-views", 2, "--index-dir", tmp_path / "cache"], []

    def write_one(*arguments):
        if written:
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(write_rows(*arguments))

    with monkeypatch.context() as patch:
        patch.setattr("trainer.data.row_store.write_rows", write_one)
        assert "No space left on device. Make room" in train(*options, expect=3).err
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 9, 0))
        assert "0.0 kB are free" in train(*options, expect=3).err
        result = train("--freeze", "text", "--index-dir", tmp_path / "cache", model=teacher, run="frozen", steps=1)
        assert "runs in every step" in result.err
    assert "computing 50 of 100 samples" in train(*options).err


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
