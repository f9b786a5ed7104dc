import csv
import itertools
import json
import os

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from dali_pipe import Dataset, ImageTransform, InputError, Loader, Selection, SourceOptions, select
from dali_pipe.feed.feed import Feed
from dali_pipe.index.reader import Reader
from dali_pipe.storage.cache import Cache
from dali_pipe.storage.database import database
from tests.samples import encode, metrics, picture, same_weights, write_jsonl, write_shard, write_tar


def write_catalogue(folder, count=60):
    rows = [
        {
            "sku": f"{n:03d}",
            "image": f"{n // 2}.jpg",
            "caption": f"item {n}",
            "price": "NA" if n == 5 else n / 2,
            "family": f"f{n // 3}" * (n < 30),
        }
        for n in range(count)
    ]
    for number in range(count // 2):
        (folder / f"{number}.jpg").write_bytes(encode(picture(number)))
    with open(folder / "shop.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return folder / "shop.csv"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return write_catalogue(tmp_path_factory.mktemp("shop"))


@pytest.fixture
def chosen(shop, tokenizer):
    def keys(source=shop, group=None, **selection):
        dataset = Dataset(source, tokenizer, SourceOptions(id_column="sku", group_column=group))
        view = select(dataset, Selection(**selection), tokenizer)
        return [entry.texts().key for _, entries in view.entries(0, len(view)) for entry in entries]

    return keys


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("price > 2 AND price < 4", ["006", "007"]),
        ("price IS NULL OR sku = '007'", ["005", "007"]),
        ("Caption LIKE '%m 1_' AND family = 'f3'", ["010", "011"]),
        ("key IN ('001', '1')", ["001"]),
    ],
)
def test_where(chosen, condition, expected):
    assert chosen(where=condition) == expected


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("cost > 1", r"The columns are: .*price \(float64\)"),
        ("price > 99", "none of the 60"),
        ("price >", "--where"),
        ("sku IN (SELECT sku FROM read_csv('{}'))", "disabled"),
        ("true; COPY (SELECT 1) TO '{}'", "--where"),
    ],
)
def test_a_wrong_condition_is_refused_and_touches_no_file(chosen, shop, condition, message):
    before = shop.read_bytes()
    with pytest.raises(InputError, match=message):
        chosen(where=condition.format(shop))
    assert shop.read_bytes() == before


def test_keys_in_each_form(chosen, daliclip, shop, tmp_path):
    (tmp_path / "lines").write_text("\ufeff007\r\n\r\n002\r\n7\r\n")
    (tmp_path / "k.csv").write_text("note;SKU\nx;007\ny;002\n")
    pq.write_table(pa.table({"key": ["007", "002", "003"], "keep": [True, True, False]}), tmp_path / "k.parquet")
    for name in ("lines", "k.csv", "k.parquet"):
        assert chosen(keys=str(tmp_path / name)) == ["002", "007"]
    result = daliclip("inspect", shop, "--id-column", "sku", "--keys", tmp_path / "lines", "--jsonl")
    assert [json.loads(line)["key"] for line in result.out.splitlines()] == ["002", "007"]
    assert "1 key(s) match no sample, such as '7'" in result.err
    (tmp_path / "lines").write_text("003\n")
    assert chosen(keys=str(tmp_path / "lines")) == ["003"]
    assert "keys are like '0.jpg'" in daliclip("inspect", shop, "--keys", tmp_path / "lines", expect=2).err


def test_a_held_out_share_keeps_families_together_as_data_grows(chosen, tmp_path):
    def sides(count):
        source = write_catalogue(tmp_path, count)
        return [{*map(int, chosen(source, "family", val_split=0.3, held_out=side))} for side in (False, True)]

    (kept, held), (kept_later, held_later) = sides(60), sides(600)
    assert kept | held == set(range(60)) and not kept & held and kept < kept_later and held < held_later
    assert all((n in held) == (n // 6 * 6 in held) for n in range(30))  # images and families chain six rows
    assert all((n in held) == (n ^ 1 in held) for n in range(60)) and 0.22 < len(held_later) / 600 < 0.38


def test_max_samples_spreads_and_nests(chosen):
    few, more = chosen(max_samples=10), chosen(max_samples=20)
    assert len(few) == 10 and set(few) < set(more) and few == sorted(few) and few[-1] > "030"


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19)), min_size=1, max_size=25))
def test_components_are_scipys(edges):
    left, right = np.array(edges).T
    theirs = connected_components(coo_matrix((np.ones(len(edges)), (left, right)), (20, 20)))[1]
    with database(Cache.at(None), "", 0, 0) as tables:
        tables.load("links", "one BIGINT, other BIGINT", [{"one": left.copy(), "other": right.copy()}])
        tables.connect("FROM links")
        roots = dict(tables.run("FROM roots"))
    assert [roots.get(node, node) for node in range(20)] == [theirs.tolist().index(label) for label in theirs]


def test_an_epoch_of_a_selection_has_each_sample_once_on_any_ranks(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr("dali_pipe.feed.order.SMALL_SET", 0)
    for shard in range(3):
        numbers = range(200 * shard, 200 * shard + 200)
        write_tar(
            tmp_path / f"{shard}.tar",
            [
                own
                for n in numbers
                for own in (
                    (f"{n}.jpg", encode(picture(0, (8 + n, 8)))),
                    (f"{n}.json", json.dumps({"caption": "x", "n": n})),
                )
            ],
        )
    whole = Dataset(tmp_path, tokenizer)
    for part in whole.parts:  # as the first release left them
        whole.metadata_of(part, tokenizer).unlink()
    view = select(whole, Selection(where="n % 3 = 0 AND n < 282 OR n IN (410, 599)"), tokenizer)
    assert view.fingerprint != whole.fingerprint and len(Reader(view).read_range(0, len(view))) == 96

    def widths(ranks):
        plans = (
            Loader(view, 4 // ranks, ImageTransform(8), rank=rank, world_size=ranks, device="cpu").plan
            for rank in range(ranks)
        )
        steps = itertools.islice(zip(*(Feed(plan).batches(0) for plan in plans), strict=True), 24)
        return [width - 8 for step in steps for batch in step for width in batch.extents[:, 1].tolist()]

    assert widths(1) == widths(2) and sorted(widths(1)) == [*range(0, 282, 3), 410, 599]


@pytest.mark.parametrize("place", ["disk", "touched", "bucket"])
def test_a_selection_holds_none_of_the_bytes_between_its_samples(tmp_path, tokenizer, request, place):
    images = [bytes([number]) * (20_000 + number) for number in range(12)]
    shard = source = write_shard(tmp_path / "0.tar", images)
    if place == "bucket":
        source = f"{request.getfixturevalue('bucket')}/0.tar"
        proxy = request.getfixturevalue("proxy")
        fsspec.filesystem("s3").put(str(shard), source)
    view = select(Dataset(source, tokenizer), Selection(where="key::INT % 3 = 1"), tokenizer)
    if place == "touched":  # each read is then checked against the checksums
        os.utime(shard, (0, 0))
    requests = len(proxy.requests) if place == "bucket" else 0
    read = [data for *_, data in Reader(view).read_range(0, 4)]
    assert [data.obj for data in read] == read == images[1::3]
    assert place != "bucket" or len(proxy.requests) == requests + 1


def test_training_on_a_selection(train, daliclip, shop, tmp_path):
    options = [
        "--id-column",
        "sku",
        "--group-column",
        "family",
        "--val-split",
        0.3,
        "--where",
        "price > 1",
        "--keep-every",
        3,
    ]
    assert "warning" not in train(*options, data=shop).err
    train(*options, "--resume-from", tmp_path / "run/checkpoints/step-000000003", data=shop, run="fork")
    assert same_weights(tmp_path / "run", tmp_path / "fork")
    scores = daliclip("eval", "--model", tmp_path / "run", "--data", shop, *options[:-2], "--json").json()
    last = metrics(tmp_path / "run", "validation.jsonl")[-1]
    assert {name: scores[name] for name in last.keys() - {"step", "set"}} == pytest.approx(
        {name: last[name] for name in scores if name in last}
    ) and 5 < scores["samples"] < 30
    assert "other samples" in train(*options, "--where", "price > 4", data=shop, expect=2).err


def test_overlap_is_told_by_content(train, pairs, tmp_path):
    other = write_jsonl(tmp_path / "other", 6)
    for number in range(2, 6):
        (other.parent / f"images/{number}.jpg").write_bytes(encode(picture(100 + number)))
    assert "2 of its samples are trained on, and are left out" in train("--val-data", other, steps=1).err


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_curate_drops_swaps_copies_and_small_images(train, daliclip, tmp_path, kind):
    colours = ["red", "green", "blue", "yellow"]
    images = {f"={n}.jpg": picture(n, (128, 96)) for n in range(24)}
    rows = [(name, colours[n % 4]) for n, name in enumerate(images)]
    images |= {"copy.jpg": images["=0.jpg"].resize((64, 48), Image.Resampling.LANCZOS), "tiny.jpg": picture(99, (9, 9))}
    for name, image in images.items():
        (tmp_path / name).write_bytes(encode(image, quality=60 if name == "copy.jpg" else 95))
    (tmp_path / "clean.csv").write_text("image,caption\n" + "".join(f"{name},{text}\n" for name, text in rows))
    train("--lr", 3e-3, data=tmp_path / "clean.csv", steps=60)
    more = "copy.jpg,red\ntiny.jpg,yellow\ngone.jpg,red\n=1.jpg,red\n=2.jpg,yellow\n"
    (tmp_path / "noisy.csv").write_text((tmp_path / "clean.csv").read_text() + more)
    output, checks = tmp_path / f"kept.{kind}", ["--deduplicate", "--min-side", 16, "--keep-share", 24 / 26]
    result = daliclip("curate", tmp_path / "noisy.csv", "--output", output, "--model", tmp_path / "run", *checks)
    assert sorted(result.out.splitlines()[1:]) == ["duplicate: 1", "low score: 2", "too small: 1", "unusable: 1"]
    listed = daliclip("inspect", tmp_path / "noisy.csv", "--keys", output, "--jsonl").out.splitlines()
    assert [(line["key"], *line["captions"]) for line in map(json.loads, listed)] == rows
    assert Image.open(tmp_path / "kept.png").height > 900 and (kind != "csv" or "\n=" not in output.read_text())
    again = daliclip("curate", tmp_path / "noisy.csv", "--output", output, "--model", tmp_path / "run", *checks)
    assert "computing" not in again.err
