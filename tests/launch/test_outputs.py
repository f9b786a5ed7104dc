"""No command destroys what the user has, and a full disk or a stop loses no work."""

import contextlib
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trainer
from tests.samples import checkpoint_folders, encode, metrics, picture, same_weights, write_jsonl, write_shard
from trainer.features import embedding_pass


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def shop(tmp_path, train, daliclip, monkeypatch):
    """A user's files, and some earlier outputs."""
    train(steps=1)
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("shop"), 8)
    Path("loose").mkdir()
    picture(0).save("loose/cat.png"), Path("loose/cat.txt").write_text("a cat")
    Path("t.csv").write_text("image,caption,label\nloose/cat.png,a cat,cat\n")
    Path("link.csv").symlink_to("t.csv"), os.link("t.csv", "hard.csv")
    np.savez("own.npz", images=np.zeros(3))
    daliclip(*"curate t.csv --min-side 8 --output keep.parquet".split())
    daliclip(*"embed --model run --data t.csv --output e.npz".split())


def test_no_output_replaces_an_input_or_a_file_of_the_users(shop, daliclip):
    before = contents(".")
    for command in (
        "curate t.csv --min-side 8 --output t.csv",
        "curate t.csv --min-side 8 --output ./shop/../link.csv",
        "curate t*.csv --min-side 8 --output hard.csv",
        "curate t.csv --min-side 8 --keys keep.parquet --output keep.parquet",
        "curate loose --min-side 8 --output loose/cat.txt",
        "curate t.csv --min-side 8 --output k.csv --sheet loose/cat.png",
        "eval --model run --data shop/pairs.jsonl --predictions t.csv",
        "eval --model run --data t.csv --picture shop/images/0.jpg",
        "eval --model run --data t.csv --predictions same.png --confusion same.png",
        "embed --model run --data t.csv --output own.npz",
        "embed --model run --data t.csv --output run/checkpoints/step-000000001/model.safetensors",
        "search e.npz --image keep.png --model run --sheet keep.png",
        "search e.npz cat --model run --sheet loose/cat.png",
        "inspect t.csv --sheet loose/cat.png",
        "status run --plot loose/cat.png",
        "benchmark search --output t.csv",
    ):
        assert command.split()[-1] in daliclip(*command.split(), expect=2).err
        assert contents(".") == before, command


def test_earlier_outputs_are_replaced_and_an_unnamed_sheet_spares_a_photo(shop, daliclip):
    photo = Path("loose/cat.png").read_bytes()
    for command in (
        "curate t.csv --min-side 8 --output loose/cat.csv",
        "curate t.csv --min-side 8 --output keep.parquet",
        "curate t.csv --min-side 8 --output keep.txt",
        "embed --model run --data t.csv --output e.npz",
        "eval --model run --data t.csv --predictions p.csv --confusion c.jpg",
    ):
        daliclip(*command.split()), daliclip(*command.split())
    assert Path("loose/cat.png").read_bytes() == photo and Image.open("loose/cat-sheet1.png").width > 1000
    assert not [*Path().glob("*-sheet*"), *Path().glob("loose/*sheet2*"), *Path().glob(".*"), *Path().glob("*.partial")]


@pytest.mark.parametrize("name", ["stalls/market.txt", "best", "resolved.yaml", "examples/val.png", "checkpoints/a.pt"])
def test_a_folder_that_has_a_runs_names_is_refused(train, tmp_path, name):
    (file := tmp_path / "run" / name).parent.mkdir(parents=True, exist_ok=True)
    file.write_text("mine"), (tmp_path / "run/lock").touch()
    assert name.partition("/")[0] in train(expect=2).err and file.read_text() == "mine"


def test_other_files_in_a_run_folder_stay(train, tmp_path):
    (tmp_path / "run/tensorboard").mkdir(parents=True), (tmp_path / "run/train.log").write_text("from tee\n")
    train(steps=1)
    (tmp_path / "run/stalls").mkdir(), (tmp_path / "run/stalls/notes.txt").write_text("mine")
    train("--new-schedule", steps=2)
    assert (tmp_path / "run/stalls/notes.txt").exists()


def test_a_finished_checkpoint_outlives_extensions(train, daliclip, tmp_path):
    train("--keep-last", 1, steps=2)
    daliclip("train", tmp_path / "run", "--steps", 5, "--checkpoint-every", 1)
    daliclip("train", tmp_path / "run", "--steps", 7)
    assert sorted(checkpoint_folders(tmp_path / "run")) == [2, 5, 7]


@pytest.mark.parametrize("given", ["folder", "file"])
def test_adapters_and_students_outlive_the_run_that_they_need(train, daliclip, tiny_model, pairs, tmp_path, given):
    train(run="base", steps=2)
    file = checkpoint_folders(tmp_path / "base")[2] / "model.safetensors"
    model, *weights = (tmp_path / "base",) if given == "folder" else (tiny_model, "--pretrained", file)
    taught = ["--teacher", model, *(["--teacher-pretrained", file] if weights else []), "--keep-every", 2]
    train("--lora-rank", 2, *weights, model=model, run="lora", steps=2)
    train("--lora-rank", 2, model=tmp_path / "lora", run="second", steps=2)
    train(*taught, run="student", steps=4)
    scores = daliclip("eval", "--model", tmp_path / "second", "--data", pairs, "--json").json()
    shutil.copytree(tmp_path / "student", tmp_path / "calm")
    for gone in ("base", "student/checkpoints/step-000000004"):
        shutil.rmtree(tmp_path / gone)
    train(run="base", steps=3)
    assert "computing" not in train(*taught, run="student", steps=4).err
    assert same_weights(tmp_path / "student", tmp_path / "calm")
    daliclip("train", tmp_path / "lora", "--steps", 3)
    shutil.rmtree(tmp_path / "lora")
    assert daliclip("eval", "--model", tmp_path / "second", "--data", pairs, "--json").json() == scores


def test_the_model_that_a_run_began_with_can_stay_the_best(train, daliclip, pairs, tmp_path):
    train("--lr", 3e-3, run="base", steps=20)
    held_out = write_shard(tmp_path / "v.tar", [encode(picture(number)) for number in range(100, 108)])
    train("--lr", 0.3, "--val-data", held_out, "--keep-last", 1, model=tmp_path / "base", steps=20)
    losses = {line["step"]: line["loss"] for line in metrics(tmp_path / "run", "validation.jsonl")}
    assert list(losses) == [0, 5, 10, 15, 20]
    best = daliclip("status", tmp_path / "run", "--json").json()["best_step"]
    assert best == min(losses, key=losses.get)
    train("--lr", 1e-30, "--val-data", held_out, "--keep-last", 1, model=tmp_path / "base", run="idle")
    assert same_weights(tmp_path / "idle/best", tmp_path / "base")
    assert sorted(checkpoint_folders(tmp_path / "idle")) == [0, 6]
    shutil.rmtree(checkpoint_folders(tmp_path / "idle")[6])  # as after an early crash, when any setting may change
    train("--val-data", held_out, "--global-batch-size", 16, run="idle")


@contextlib.contextmanager
def files_up_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_gets_one_message_and_the_same_command_then_works(train, daliclip, tmp_path):
    train(steps=1)
    data = write_shard(tmp_path / "0.tar", [encode(picture(number)) for number in range(600)])
    daliclip("index", data, "--model", tmp_path / "run")
    for limit, status, command in (
        (2000, 3, ["inspect", data, "--max-samples", 500, "--limit", 1]),
        (50_000, 3, ["curate", data, "--deduplicate", "--output", tmp_path / "k.csv"]),
        (2000, 3, ["embed", "--data", data, "--output", tmp_path / "a.npz"]),
        (50_000, 2, ["embed", "--data", data, "--output", tmp_path / "b.npz"]),
    ):
        with files_up_to(limit):
            assert "File too large" in daliclip(*command, "--model", tmp_path / "run", expect=status).err
        daliclip(*command, "--model", tmp_path / "run")


def test_a_stopped_embed_carries_on(train, daliclip, tmp_path, monkeypatch):
    train(steps=1)
    images = [encode(picture(number)) if number % 50 else b"junk" for number in range(600)]
    command = ["embed", "--model", tmp_path / "run", "--data", write_shard(tmp_path / "0.tar", images), "--output"]
    daliclip(*command, tmp_path / "calm.npz")
    embed, seen = embedding_pass.embed_documents, []

    def stopping_once(encoder, batch, evaluation):
        if len(seen) == 9 and not seen.append(0):
            raise KeyboardInterrupt
        seen.append(len(batch))
        return embed(encoder, batch, evaluation)

    monkeypatch.setattr(embedding_pass, "embed_documents", stopping_once)
    daliclip(*command, tmp_path / "e.npz", expect=130)
    assert (tmp_path / "e.npz.partial").is_dir() and not list(tmp_path.glob(".*"))
    daliclip(*command, tmp_path / "e.npz")
    calm, carried = (np.load(tmp_path / name) for name in ("calm.npz", "e.npz"))
    assert len(calm["key"]) == 588 and all(np.array_equal(calm[name], carried[name]) for name in calm)
    assert sum(seen) <= 588 + 64 and not (tmp_path / "e.npz.partial").exists()


def test_the_time_limit_holds_during_a_teachers_pass(train, tiny_model, tmp_path):
    train(run="teacher", steps=1)
    data = write_shard(tmp_path / "0.tar", [encode(picture(number)) for number in range(300)])
    settings = {"teacher": tmp_path / "teacher", "steps": 1, "time_limit": 1e-6, "device": "cpu"}
    config = trainer.TrainConfig(model=tiny_model, train_data=data, output=tmp_path / "run", **settings)
    outcomes = [trainer.train(config) for _ in range(3)]
    assert [own.status for own in outcomes] == [75, 75, 0] and "the teacher's media" in outcomes[0].message
