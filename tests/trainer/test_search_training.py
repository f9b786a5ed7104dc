"""Training on click logs and negatives, from the table to the gradient."""

import json

import open_clip
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from dali_pipe import Dataset, Selection, SourceOptions, select
from tests.families import write_composed
from tests.samples import encode, metrics, picture, same_weights, undecodable_for_dali, weights, write_rows
from tests.search_logs import EVERYTHING, PRODUCTS, log_rows, with_everything, write_log
from tests.trainer.reference import assert_close, first_step, graded_loss, gradients
from trainer.store import checkpoint


@pytest.fixture
def rich_log(tmp_path):
    return write_log(tmp_path / "data", with_everything(log_rows()))


@pytest.mark.parametrize(("kind", "size", "widths"), [("clip", 32, [16]), ("siglip", 8, [4, 16])])
def test_raw_gradients_equal_the_formula_on_open_clips_model(tiny_weights, rich_log, tmp_path, kind, size, widths):
    flags = ["--loss", kind, "--negatives", 6, "--batch-size", size, "--global-batch-size", 32, "--matryoshka", *widths]
    run, _, found = first_step(tiny_weights, rich_log, tmp_path, *EVERYTHING, *map(str, flags))
    net, _, transform = open_clip.create_model_and_transforms(tiny_weights)
    net, tokenize, rows = net.double(), open_clip.get_tokenizer(tiny_weights), with_everything(log_rows())
    photos = [f"photos/{number}.jpg" for number in range(PRODUCTS + 4)]
    pixels = torch.stack([transform(Image.open(rich_log.parent / name)) for name in photos]).double()
    texts = sorted({text for row in rows for text in (row["query"], row["name"], *row["unlike"])})
    unit = dict(
        zip(photos + texts, [*net.encode_image(pixels, True), *net.encode_text(tokenize(texts), True)], strict=True)
    )
    titles, positives = {row["image"]: row["name"] for row in rows}, [row for row in rows if row["grade"]]
    mean = sum(row["grade"] for row in positives) / len(positives)
    grades = {(row["image"], (row["query"], row["like"])): row["grade"] / mean for row in positives}

    def places(own, negatives):
        return [own, *negatives, *[None] * (6 - len(negatives))]

    documents, queries = [], []
    for row in positives:
        query = row["query"], row["like"]
        zeros = [other["image"] for other in rows if (other["query"], other["like"]) == query and not other["grade"]]
        documents.append(places(row["image"], [of for of in row["wrong"] + zeros if (of, query) not in grades]))
        queries.append(places(query, [(of, "") for of in row["unlike"] if (row["image"], (of, "")) not in grades]))

    def document(name):
        return 0.7 * unit[name] + 0.3 * unit[titles[name]] if titles.get(name) else unit[name or photos[0]]

    vectors = [
        torch.stack([torch.stack([embed(name) for name in of]) for of in names])
        for embed, names in (
            (document, documents),
            (lambda of: sum(unit[part] for part in of or photos[:1] if part), queries),
        )
    ]
    terms = net.logit_scale.exp(), -10, documents, queries, grades
    cuts = ([F.normalize(side[..., :width], dim=-1) for side in vectors] for width in widths)
    (expected := sum(graded_loss(kind, *cut, *terms) for cut in cuts) / len(widths)).backward()
    assert found == pytest.approx(expected.item(), rel=1e-4)
    ours = {name: of.double() for name, of in gradients(run.stepper).items() if name != "logit_bias"}
    assert_close(ours, {name: tensor.grad for name, tensor in net.named_parameters()}, 1e-3)


@pytest.mark.parametrize("kind", ["multi-positive", "siglip"])
def test_ranks_and_accumulation_change_nothing(train, tiny_weights, rich_log, tmp_path, kind):
    flags = [
        *EVERYTHING,
        "--loss",
        kind,
        "--global-batch-size",
        8,
        "--optimizer",
        "sgd",
        "--lr",
        0.01,
        "--grad-clip",
        0,
    ]
    flags += ["--schedule", "constant", "--warmup", 0, "--matryoshka", 8, "--val-split", 0.3]
    train(*flags, model=tiny_weights, data=rich_log, steps=2, run="one")
    train(*flags, "--nproc", 2, "--batch-size", 2, model=tiny_weights, data=rich_log, steps=2, run="two")
    assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), 1e-4)
    for name, key in (("metrics.jsonl", "grad_norm"), ("validation.jsonl", "ndcg_10")):
        one, two = ([line[key] for line in metrics(tmp_path / run, name)] for run in ("one", "two"))
        assert two == pytest.approx(one, rel=1e-3)


def test_it_resumes_exactly(train, rich_log, tmp_path):
    train(*EVERYTHING, "--matryoshka", 4, "--checkpoint-every", 2, data=rich_log, steps=4)
    fork = ["--resume-from", tmp_path / "run/checkpoints/step-000000002"]
    train(*EVERYTHING, "--matryoshka", 4, *fork, data=rich_log, steps=4, run="again")
    assert same_weights(tmp_path / "run", tmp_path / "again")
    line = metrics(tmp_path / "run")[0]
    assert line["loss"] == pytest.approx((line["width_4_loss"] + line["width_16_loss"]) / 2)


def test_frozen_towers_give_negatives_from_their_cached_features(rich_log, tmp_path, monkeypatch):
    from trainer.jobs import assembly

    model, flags = write_composed(tmp_path), [*EVERYTHING, "--freeze", "media", "text", "--batch-size", "8"]
    run, (batch,), loss = first_step(model, rich_log, tmp_path, *flags)
    assert not batch.media.numel() and run.task.arrays["media"].samples == PRODUCTS + 4  # each image once
    monkeypatch.setattr(assembly, "store_frozen_towers", lambda task, data, sets, precision: sets)
    plain, (batch,), expected = first_step(model, rich_log, tmp_path, *flags)
    assert batch.media.numel() and loss == pytest.approx(expected, rel=1e-4)
    assert_close(gradients(run.stepper), gradients(plain.stepper), 1e-3)


def test_what_is_wrong_is_counted_and_named(train, tmp_path):
    rows = [row | {"negative_images": ["photos/16.jpg"]} for row in log_rows()]
    rows[0]["grade"], rows[1]["negative_images"], rows[3]["negative_images"] = "high", ["gone.jpg"], ["broken.jpg"]
    (table := write_log(tmp_path, [*rows, rows[4] | {"query": "nobody clicked", "grade": 0}])).with_name(
        "broken.jpg"
    ).write_bytes(undecodable_for_dali())
    train("--negatives", 5, "--batch-size", 32, data=table, steps=2)
    listed = {line["key"]: line["reason"] for line in metrics(tmp_path / "run", "bad_samples.jsonl")}
    assert listed.pop("photos/0.jpg") == "its grade is no number: 'high'" and "missing file" in listed.pop("gone.jpg")
    assert listed.keys() == {"broken.jpg", "nobody clicked"}
    last = metrics(tmp_path / "run")[-1]
    assert (last["bad_samples"], last["queries_without_positive"]) == (2, 1) and last["bad_negatives"] >= 4
    rows = [{"image": row["image"], "caption": row["query"], "negative_images": "gone.jpg"} for row in rows]
    assert "negative images are unusable" in train(data=write_log(tmp_path, rows), run="gone", expect=2).err


def test_a_split_holds_out_whole_queries_whatever_their_spelling(tokenizer, tmp_path):
    rows = log_rows() + [row | {"query": row["query"].upper() + "!"} for row in log_rows()]
    dataset = Dataset(write_log(tmp_path, rows), tokenizer, SourceOptions(group_column="query"))

    def queries(**chosen):
        return [rows[at]["query"].lower().strip("!") for at in select(dataset, Selection(**chosen), tokenizer).numbers]

    trained, held = (queries(val_split=0.3, held_out=side) for side in (False, True))
    assert len(trained) + len(held) == len(rows) and {*trained}.isdisjoint(held)
    assert all(queries(max_samples=40).count(query) in (0, (trained + held).count(query)) for query in {*trained})


def test_held_out_samples_are_no_negatives(tiny_model, tmp_path):
    names = [(f"photos/{number}.jpg", f"picture {number}") for number in range(PRODUCTS)]
    negatives = {"negative_images": [image for image, _ in names], "negative_captions": [text for _, text in names]}
    table = write_log(tmp_path, [{"image": image, "caption": text} | negatives for image, text in names])
    run, (batch,), _ = first_step(
        tiny_model, table, tmp_path, "--val-split", "0.4", "--negatives", "16", "--batch-size", "2"
    )
    assert run.data.size < PRODUCTS
    assert {
        int(count) for name in ("document_ids", "query_ids") for count in (batch.arrays[name][..., 0] >= 0).sum(1)
    } == {run.data.size}


def test_a_query_beside_a_title_is_a_question(daliclip, train, tmp_path):
    table = write_log(tmp_path, [row | {"title": row["name"]} for row in log_rows()])
    assert "'query' and 'title' could each be the caption" in daliclip("inspect", table, expect=2).err
    summary = daliclip("inspect", table, "--title-column", "title").out
    assert "captions in 'query', relevance in 'grade', title in 'title'" in summary and "grade: 0 to 3" in summary


def test_a_run_from_before_search_logs_resumes_on_its_samples(train, daliclip, tmp_path, monkeypatch):
    table = write_log(tmp_path, [row | {"title": row["name"]} for row in log_rows()])
    with monkeypatch.context() as patch:
        patch.setattr(SourceOptions, "finds_roles", False)
        patch.setenv("DALICLIP_INDEX_DIR", str(tmp_path / "old-cache"))
        train("--checkpoint-every", 2, "--val-split", 0.3, data=table, steps=4)
    state = json.loads((path := tmp_path / "run/checkpoints/step-000000002/state.json").read_text())
    del state["checksum"], state["pairs_only"]
    path.write_text(json.dumps(state | {"checksum": checkpoint._state_checksum(state)}))
    train("--resume-from", path.parent, "--val-split", 0.3, data=table, steps=4, run="again")
    assert same_weights(tmp_path / "run", tmp_path / "again")
    scores = daliclip("eval", "--model", tmp_path / "again", "--data", table, "--val-split", 0.3, "--json").json()
    assert scores["loss"] == pytest.approx(metrics(tmp_path / "run", "validation.jsonl")[-1]["loss"], rel=1e-4)


def test_other_forms_of_the_log_train_alike(train, daliclip, tiny_weights, tmp_path):
    rows = [row | {"other": f"{(int(row['sku']) + 1) % PRODUCTS:03d}", "unlike": ["a", "b"]} for row in log_rows()]
    table = write_log(tmp_path, rows)
    flags = ["--id-column", "sku", "--negative-media-column", "other", "--negative-caption-column", "unlike"]
    stored = [row | {"image": {"bytes": (tmp_path / row["image"]).read_bytes()}} for row in rows]
    pyarrow.parquet.write_table(pa.Table.from_pylist(stored), tmp_path / "log.parquet")
    sources = [
        table,
        write_rows(tmp_path, [row | {"grade": f"{row['grade']},0"} for row in rows]),
        tmp_path / "log.parquet",
    ]
    for at, source in enumerate(sources):
        train(*flags, data=source, steps=1, run=f"run{at}")
    assert len({metrics(tmp_path / f"run{at}")[0]["loss"] for at in range(3)}) == 1

    packing = ["pack", table, "--model", tiny_weights, "--output"]
    assert "would be lost" in daliclip(*packing, tmp_path / "refused", *flags, expect=2).err
    daliclip(*packing, tmp_path / "shards", *flags[:2], *flags[4:])
    train(*flags[:2], *flags[4:], data=table, steps=1, run="table")
    train(data=tmp_path / "shards", steps=1, run="packed")
    assert same_weights(tmp_path / "table", tmp_path / "packed")


def test_negative_images_may_be_bytes_in_parquet(tiny_model, tmp_path):
    images = [{"bytes": encode(picture(number)), "path": None} for number in range(8)]
    rows = [{"anchor": f"picture {at}", "positive": images[at], "negative": images[at + 4]} for at in range(4)]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), table := tmp_path / "triplets.parquet")
    flags = "--caption-column anchor --media-column positive --negative-media-column negative --batch-size 4".split()
    _, (batch,), _ = first_step(tiny_model, table, tmp_path, *flags)
    assert len(batch) == 4 and len(batch.media.flatten(1).unique(dim=0)) == 8


def test_an_own_loss_gets_the_relevant_rows(train, tmp_path):
    own = ["--loss", "py:examples.own_loss.info_nce"]
    assert "the 32 relevant rows" in train(*own, data=write_log(tmp_path), steps=1).err
    assert (
        "only the built-in" in train(*own, "--title-column", "name", data=tmp_path / "log.jsonl", run="b", expect=2).err
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--negatives 2", "has none"),
        ("--title-weight 0.2", "no titles"),
        ("--matryoshka 32", "have 16"),
        ("--relevance-column label", "'red'"),
    ],
)
def test_refusals(train, flags, cause):
    assert cause in train(*flags.split(), expect=2).err


def test_a_log_in_a_bucket(train, daliclip, tiny_weights, bucket, tmp_path):
    import fsspec

    write_log(tmp_path / "data")
    fsspec.filesystem("s3").put(f"{tmp_path}/data/", f"{bucket}/data/", recursive=True)
    daliclip(
        "mine",
        f"{bucket}/data/log.jsonl",
        "--model",
        tiny_weights,
        "--negatives",
        1,
        "--output",
        f"{bucket}/data/mined.jsonl",
    )
    train("--val-split", 0.3, data=f"{bucket}/data/mined.jsonl", model=tiny_weights, steps=1)
    daliclip("merge", tmp_path / "run", "--output", f"{bucket}/merged")
    assert daliclip("eval", "--model", f"{bucket}/merged", "--data", f"{bucket}/data/mined.jsonl", "--json").json()[
        "ndcg_10"
    ]
