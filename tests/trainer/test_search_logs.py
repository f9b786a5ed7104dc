"""Search logs as people keep them: over several days, with gaps, and under other names."""

import csv
import json

import pytest

from dali_pipe import Dataset
from dali_pipe.sources.columns import unquote_list
from dali_pipe.sources.record import SourceOptions
from tests.samples import metrics, write_rows
from tests.search_logs import PRODUCTS, log_rows, with_everything, write_log


@pytest.fixture
def scores(daliclip, tiny_weights):
    return lambda data, *flags, model=tiny_weights: daliclip(
        "eval", "--model", model, "--data", data, "--json", *flags
    ).json()


@pytest.fixture
def mine(daliclip, tiny_weights, tmp_path):
    def mine(data, *flags, output=tmp_path / "mined.jsonl"):
        daliclip("mine", data, "--model", tiny_weights, "--negatives", 16, "--margin", 0, "--output", output, *flags)
        return list(map(json.loads, output.read_text().splitlines()))

    return mine


def relevant_negatives(mined):
    relevant = {(row["query"], row["image"].rpartition("/")[2]) for row in log_rows() if row["grade"]}
    pairs = [(row["caption"], image.rpartition("/")[2]) for row in mined for image in row["negative_images"]]
    assert pairs
    return relevant.intersection(pairs)


def test_a_photo_is_one_document_from_any_folder(scores, mine, tmp_path):
    whole = scores(write_log(tmp_path))
    for day in range(2):
        (tmp_path / f"day{day}").mkdir()
        rows = [row | {"image": f"../{row['image']}"} for row in log_rows()[day::2]]
        write_rows(tmp_path / f"day{day}", rows, "log.csv")
    days = tmp_path / "day{0..1}/log.csv"
    assert scores(days) == pytest.approx(whole) and not relevant_negatives(mine(days))


def test_a_selection_makes_no_relevant_pair_a_negative(mine, tmp_path):
    assert not relevant_negatives(mine(write_log(tmp_path), "--where", "grade >= 2"))


@pytest.mark.parametrize(
    ("names", "flags", "asked"),
    [
        ({"name": "text"}, [], "--caption-column"),
        ({"grade": "label"}, [], "--relevance-column"),
        ({"sku": "relevance"}, [], "--relevance-column"),
        ({}, ["--group-column", "sku"], "--id-column"),
    ],
)
def test_doubtful_columns_are_asked_about(daliclip, tiny_weights, tmp_path, names, flags, asked):
    log = write_log(tmp_path, [{names.get(name, name): cell for name, cell in row.items()} for row in log_rows()])
    assert asked in daliclip("eval", "--model", tiny_weights, "--data", log, *flags, expect=2).err


def test_a_row_without_its_id_makes_no_second_document(scores, tmp_path):
    rows = log_rows()
    found = scores(write_log(tmp_path, [*rows, rows[0] | {"sku": ""}]), "--id-column", "sku")
    assert found["bad_samples"] and found["documents"] == PRODUCTS


def test_a_mined_log_scores_like_its_source(scores, mine, tmp_path):
    rows = [*with_everything(log_rows()), {"query": "", "image": f"photos/{PRODUCTS}.jpg", "grade": None, "like": ""}]
    log, flags = write_log(tmp_path, rows), ["--query-media-column", "like"]
    mined = mine(log, *flags, output=(output := tmp_path / "elsewhere/mined.jsonl"))
    assert all("query_image" in row for row in mined) and scores(output)["documents"] == PRODUCTS + 1
    for share in (0.2, 0.5, 0.8):
        assert scores(output, "--val-split", share) == pytest.approx(scores(log, *flags, "--val-split", share))


def test_queries_that_were_trained_on_as_plain_pairs_are_left_out(train, scores, tiny_weights, tmp_path):
    pairs = [{"caption": row["query"], "image": row["image"]} for row in log_rows() if "picture" in row["query"]]
    train(data=write_log(tmp_path, pairs, "pairs.jsonl"), model=tiny_weights, steps=1)
    found = scores(write_log(tmp_path), model=tmp_path / "run")
    assert (found["queries"], found["overlap"]) == (4, PRODUCTS)


def test_eval_reads_the_runs_validation_set_with_its_titles(train, scores, tiny_weights, tmp_path):
    sides = [[row for row in log_rows() if ("picture" in row["query"]) == side] for side in (True, False)]
    log, held = write_log(tmp_path, sides[0]), write_log(tmp_path, sides[1], "held.jsonl")
    train("--title-column", "name", "--val-data", held, data=log, model=tiny_weights, steps=1)
    validated = metrics(tmp_path / "run", "validation.jsonl")[-1]["ndcg_10"]
    assert scores(held, model=tmp_path / "run")["ndcg_10"] == pytest.approx(validated)
    assert scores(held, "--title-column", "none", model=tmp_path / "run")["ndcg_10"] != pytest.approx(validated)


def test_a_log_with_pandas_index_and_capitals(scores, tokenizer, tmp_path):
    rows = [{"": at, "Negative Captions": "no"} | row for at, row in enumerate(log_rows())]
    whole, table = scores(write_log(tmp_path)), write_rows(tmp_path, rows)
    assert scores(table) == pytest.approx(whole) and "negatives" in Dataset(table, tokenizer).roles


def test_triplets_are_a_log(scores, tmp_path):
    write_log(tmp_path)
    with open(tmp_path / "triplets.csv", "w", newline="") as file:
        rows = ([f"query {at % 4}", f"photos/{at}.jpg", f"photos/{at + 1}.jpg"] for at in range(8))
        csv.writer(file).writerows([["anchor", "positive", "negative"], *rows])
    flags = "--caption-column anchor --media-column positive --negative-media-column negative"
    assert scores(tmp_path / "triplets.csv", *flags.split())["queries"] == 4


def test_numpys_lists_keep_their_items_apart():
    assert unquote_list("""['a b' "it's"\n 'c']""", SourceOptions()) == ["a b", "it's", "c"]
