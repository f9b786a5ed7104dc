"""Held-out samples stay held out, and a score that would mean nothing is refused."""

import json

import pytest

import trainer
from dali_pipe import InputError
from tests.families import write_composed
from tests.samples import checkpoint_folders, encode, metrics, picture, write_rows, write_shard
from tests.trainer.hooked import hooks, run_in


def rows(numbers, **columns):
    return [
        {"image": encode(picture(n)), "caption": f"thing {n}"} | {name: of(n) for name, of in columns.items()}
        for n in numbers
    ]


def keys(daliclip, *arguments):
    return [json.loads(line)["key"] for line in daliclip("inspect", *arguments, "--jsonl").out.splitlines()]


def validated(run, name="samples"):
    return metrics(run, "validation.jsonl")[-1].get(name)


def test_renamed_copies_are_left_out_and_counted(train, daliclip, tmp_path):
    data, run = write_rows(tmp_path / "a", rows(range(12))), tmp_path / "run"
    held_out = write_shard(tmp_path / "val.tar", [encode(picture(n)) for n in range(9, 15)], first=100)
    train("--val-data", held_out, data=data, steps=1)
    assert (validated(run), validated(run, "overlap")) == (3, 3)
    scores = daliclip("eval", "--model", run, "--data", held_out, "--json").json()
    assert (scores["samples"], scores["overlap"], scores["loss"]) == (3, 3, pytest.approx(validated(run, "loss")))
    assert daliclip("eval", "--model", run, "--data", held_out, "--json", "--keep-overlap").json()["samples"] == 6
    assert daliclip("eval", "--model", run, "--data", data, "--json").json()["samples"] == 12
    train("--val-data", held_out, "--keep-overlap", data=data, steps=1, run="kept")
    assert validated(tmp_path / "kept") == 6
    copy = write_rows(tmp_path / "b", rows(range(5)))
    assert "--keep-overlap" in train("--val-data", copy, data=data, run="other", expect=2).err


def test_a_split_keeps_copies_together_and_eval_repeats_it(train, daliclip, tmp_path):
    table = write_rows(tmp_path, rows([n // 2 for n in range(80)], shop=lambda n: n // 4, size=lambda n: n))
    train("--val-split", 0.4, "--group-column", "shop", "--where", "size > 3", data=table, steps=1)
    scores = daliclip("eval", "--model", tmp_path / "run", "--data", table, "--val-split", 0.4, "--json").json()
    assert scores["samples"] == validated(tmp_path / "run") and scores["samples"] % 8 == 0 and "overlap" not in scores
    train("--val-split", 0.4, data=table, steps=1, run="plain")
    arguments = ["--model", tmp_path / "plain", "--data", table, "--val-split"]
    assert "overlap" not in daliclip("eval", *arguments, 0.4, "--json").json()
    assert "held out only 0.4" in daliclip("eval", *arguments, 0.5, expect=2).err


def test_splits_and_fields_outlive_packing(train, daliclip, tiny_weights, tmp_path):
    table = write_rows(tmp_path / "a", rows(range(30), split=lambda n: "test" if n < 6 else "train", size=lambda n: n))
    daliclip("pack", table, "--output", packed := tmp_path / "packed", "--shard-size", 7, "--shorter-side", 20)
    assert "#train" in train(data=packed, expect=2).err
    assert "#t" in train("--val-data", packed, expect=2).err
    assert "#t" in daliclip("eval", "--model", tiny_weights, "--data", table, expect=2).err
    assert keys(daliclip, f"{packed}#test", "--where", "size > 1") == keys(daliclip, f"{table}#test")[2:]
    for name, source in (("loose", table), ("shards", packed)):
        train("--val-split", 0.3, "--val-data", f"{table}#test", data=f"{source}#train", steps=1, run=name)
    sizes = [[line["samples"] for line in metrics(tmp_path / name, "validation.jsonl")] for name in ("loose", "shards")]
    assert sizes[0] == sizes[1]


def test_a_split_column_outranks_a_folders_name(daliclip, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet

    for folder, numbers in (("train", range(4)), ("test", range(4, 8))):
        (tmp_path / folder).mkdir()
        table = pa.Table.from_pylist(rows(numbers, split=lambda n: "test" if n in (3, 4) else "train"))
        pyarrow.parquet.write_table(table, tmp_path / folder / "0.parquet")
    listed = daliclip("inspect", f"{tmp_path}#test", "--jsonl").out.splitlines()
    assert sorted(json.loads(line)["captions"][0] for line in listed) == ["thing 3", "thing 4"]


def test_validation_takes_only_the_options_that_fit(train, tmp_path):
    data = write_rows(tmp_path / "a", rows(range(8), long=lambda n: f"żółta {n}"), encoding="cp1250")
    other = write_rows(tmp_path / "b", rows(range(8, 12)))
    shard = write_shard(tmp_path / "val.tar", [encode(picture(n)) for n in range(12, 15)])
    options = ["--caption-column", "long", "--encoding", "cp1250", "--media-root", tmp_path / "a"]
    train(*options, "--val-data", other, shard, data=data, steps=1)
    assert [line["samples"] for line in metrics(tmp_path / "run", "validation.jsonl")[:2]] == [4, 3]


def test_a_set_that_is_mostly_missing_gets_no_score(daliclip, tiny_weights, tmp_path):
    table = write_rows(tmp_path, rows(range(2)) + [{"image": f"{n}.jpg", "caption": "lost"} for n in range(98)])
    for command, *more in (["eval"], ["embed", "--output", tmp_path / "e.npz"]):
        arguments = [command, "--model", tiny_weights, "--data", table, *more]
        assert "98 of 100" in daliclip(*arguments, expect=2).err
        daliclip(*arguments, "--max-bad-share", 1)


def test_a_set_that_goes_missing_stops_the_run_with_its_steps(tmp_path):
    table = write_rows(tmp_path / "val", rows(range(20)))
    remove = hooks(on_step=lambda run: [file.unlink() for file in tmp_path.glob("val/*-1*.jpg")])
    outcome = run_in(tmp_path, remove, val_data=(str(table),), val_every=2)
    assert outcome.status == 2 and "11 of 20" in outcome.message and 2 in checkpoint_folders(tmp_path / "run")


def test_samples_counts_what_was_scored(daliclip, tiny_weights, tmp_path):
    table = write_rows(
        tmp_path, rows(range(6), caption=lambda n: f"thing {n}" * (n < 4), label=lambda n: "a" * (n < 2))
    )
    scores = daliclip("eval", "--model", tiny_weights, "--data", table, "--per-class", "--json").json()
    assert (scores["samples"], scores["unscored_samples"]) == (2, 4)
    assert daliclip("eval", "--model", tiny_weights, "--data", table, "--json").json()["samples"] == 4


def test_only_training_takes_random_weights(daliclip, tiny_model, pairs, tmp_path):
    for command in (
        ["eval", "--data", pairs],
        ["embed", "--data", pairs, "--output", tmp_path / "e.npz"],
        ["curate", pairs, "--keep-share", 0.5, "--output", tmp_path / "keep.csv"],
        ["search", pairs, "a query"],
    ):
        assert "random weights" in daliclip(*command, "--model", tiny_model, expect=2).err
    with pytest.raises(InputError, match="random projections"):
        trainer.load(write_composed(tmp_path))


def test_a_language_that_the_tokenizer_lacks_is_refused(train, daliclip, tmp_path):
    model = write_composed(tmp_path)
    chinese = write_rows(
        tmp_path / "zh", rows(range(100, 108), caption=lambda n: "一只红色的猫", label=lambda n: "猫狗"[n % 2])
    )
    assert "unknown tokens" in train(model=model, data=chinese, expect=2).err
    assert "unknown tokens" in train("--val-data", chinese, model=model, expect=2).err
    train(model=model, steps=1)
    assert "unknown tokens" in daliclip("eval", "--model", tmp_path / "run", "--data", chinese, expect=2).err
    with pytest.raises(InputError, match="unknown tokens"):
        trainer.load(tmp_path / "run").encode_text("一只红色的猫")


def test_predictions_cover_what_was_trained_on_and_scores_do_not(train, daliclip, tmp_path):
    labelled = {"label": lambda n: "ab"[n % 2]}
    train(data=(data := write_rows(tmp_path / "a", rows(range(8), **labelled))), steps=1)
    other, model = write_rows(tmp_path / "b", rows(range(4, 10), **labelled)), ["--model", tmp_path / "run"]
    scores = daliclip("eval", *model, "--data", other, "--predictions", tmp_path / "p.csv", "--json").json()
    assert (scores["samples"], scores["overlap"], len((tmp_path / "p.csv").read_text().splitlines())) == (2, 4, 7)
    assert "trained on all" in daliclip("eval", *model, "--data", data, "--val-split", 0.5, expect=2).err
