"""Ranking scores against trec_eval, small vectors, and mining."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import trainer
from dali_pipe.sources.judgements import read_judged
from dali_pipe.sources.roles import grade_of
from tests.samples import metrics, write_rows
from tests.search_logs import PRODUCTS, log_rows, with_everything, write_log
from trainer.evaluation import top_documents
from trainer.evaluation.search_scores import scores_of
from trainer.evaluation.top_documents import TopDocuments

NAMES = {"ndcg_10": "ndcg_cut_10", "mrr_10": "recip_rank", "recall_10": "recall_10"}


def trec_eval(grades, scores):
    """For each query that has a relevant document. MRR's depth is that of the run."""
    library = pytest.importorskip("pytrec_eval")
    run = {
        query: dict(sorted(of.items(), key=lambda hit: hit[::-1], reverse=True)[:10]) for query, of in scores.items()
    }
    judged = {query: of for query, of in grades.items() if any(of.values())}
    measures = {"ndcg_cut.10", "recall.10"}
    found, ranks = (
        library.RelevanceEvaluator(judged, of).evaluate(given)
        for of, given in ((measures, scores), ({"recip_rank"}, run))
    )
    return {ours: [(found[query] | ranks[query])[theirs] for query in judged] for ours, theirs in NAMES.items()}


@given(st.integers(0, 10**6), st.integers(1, 60), st.integers(1, 25))
def test_scores_equal_trec_evals_with_ties_and_repeated_documents(seed, rows, at_once):
    chance = np.random.default_rng(seed)
    queries, vectors = (torch.from_numpy(chance.integers(-2, 3, (count, 3))).float() for count in (4, rows))
    documents = chance.integers(0, 30, rows)
    grades = [{int(of): int(chance.integers(0, 4)) for of in chance.integers(0, 33, 20)} | {5: 1} for _ in queries]
    top = TopDocuments(queries, 10)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(top_documents, "_SCORES_AT_ONCE", 40)
        for at in range(0, rows, at_once):
            part = slice(at, at + at_once)
            top.add(vectors[part], documents[part], documents[part].astype(str).astype(object))
    scores = {
        str(at): {str(of): row[documents == of].max().item() for of in documents}
        for at, row in enumerate(queries @ vectors.T)
    }
    expected = trec_eval({str(at): {str(key): of[key] for key in of} for at, of in enumerate(grades)}, scores)
    assert {name: pytest.approx(values.tolist()) for name, values in scores_of(top.hits, grades).items()} == expected


def vectors_of(model, folder, rows, title_weight=0, dim=None):
    documents = {row["sku"]: model.encode_image(folder / row["image"])[0] for row in rows}
    for sku, title in {row["sku"]: row["name"] for row in rows if row["name"]}.items():
        documents[sku] = (1 - title_weight) * documents[sku] + title_weight * model.encode_text(title)[0]
    queries = {}
    for row in rows:
        parts = [model.encode_text(row["query"])[0]] * bool(row["query"])
        queries[row["query"]] = sum(
            parts + [model.encode_image(folder / like)[0] for like in filter(None, [row.get("like")])]
        )
    return ({name: F.normalize(of[:dim], dim=0) for name, of in side.items()} for side in (documents, queries))


def expected_scores(model, folder, rows, only=None, **options):
    (documents, queries), grades = vectors_of(trainer.load(model), folder, rows, **options), {}
    for row in rows:
        if only is None or row["query"] in only:
            grades.setdefault(row["query"], {})[row["sku"]] = row["grade"]
    scores = {query: {sku: float(of @ queries[query]) for sku, of in documents.items()} for query in grades}
    return {name: pytest.approx(np.mean(values)) for name, values in trec_eval(grades, scores).items()}


@pytest.mark.parametrize("flags", ["", "--dim 5 --title-column name --title-weight 0.3 --query-media-column like"])
def test_eval_of_a_log(daliclip, tiny_weights, tmp_path, flags):
    rows = with_everything(log_rows()) if flags else log_rows()
    table = write_log(tmp_path, [*rows, rows[0] | {"query": "unanswered", "grade": 0}, rows[0] | {"grade": "?"}])
    result = daliclip("eval", "--model", tiny_weights, "--data", table, "--json", "--batch-size", 5, *flags.split())
    options = {"dim": 5, "title_weight": 0.3} if flags else {}
    assert {name: result.json()[name] for name in NAMES} == expected_scores(tiny_weights, tmp_path, rows, **options)
    counts = [result.json()[name] for name in ("queries", "documents", "bad_samples", "queries_without_positive")]
    assert counts == [4 + PRODUCTS, PRODUCTS, 1, 1] and "'unanswered'" in result.err and "no number" in result.err


def write_beir(folder, rows):
    ids = {query: f"q{at}" for at, query in enumerate(dict.fromkeys(row["query"] for row in rows))}
    write_rows(
        folder,
        [*{row["sku"]: {"sku": row["sku"], "image": row["image"], "price": 1} for row in rows}.values()],
        "corpus.csv",
    )
    (folder / "queries.jsonl").write_text("".join(json.dumps({"_id": ids[of], "text": of}) + "\n" for of in ids))
    lines = (f"{ids[row['query']]}\t{row['sku']}\t{row['grade']}\n" for row in rows)
    (folder / "qrels.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(lines))
    return {
        "source": str(folder / "corpus.csv"),
        "queries": str(folder / "queries.jsonl"),
        "judgements": str(folder / "qrels.tsv"),
    }


def test_separate_files_in_eval_and_validation(train, daliclip, tiny_weights, tmp_path):
    rows = log_rows()
    files = write_beir(write_log(tmp_path, rows[:9]).parent, rows)
    flags = ["--data", files["source"], "--queries", files["queries"], "--judgements", files["judgements"], "--json"]
    assert "--id-column" in daliclip("eval", "--model", tiny_weights, *flags, expect=2).err
    scores = daliclip("eval", "--model", tiny_weights, *flags, "--id-column", "sku").json()
    assert {name: scores[name] for name in NAMES} == expected_scores(tiny_weights, tmp_path, rows)

    train(
        "--val-data", json.dumps(files | {"id_column": "sku"}), data=tmp_path / "log.jsonl", model=tiny_weights, steps=1
    )
    unseen = {row["query"] for row in rows} - {row["query"] for row in rows[:9] if row["grade"]}
    first = metrics(tmp_path / "run", "validation.jsonl")[0]
    assert {name: first[name] for name in NAMES} == expected_scores(tiny_weights, tmp_path, rows, unseen)
    assert first["overlap"] == 6


def test_held_out_queries_are_ranked_against_all_documents(train, daliclip, tiny_weights, tmp_path):
    titles = ["--title-column", "name", "--title-weight", 0.9]
    train("--val-split", 0.3, *titles, "--freeze", "media", data=write_log(tmp_path), model=tiny_weights, steps=5)
    first, last = metrics(tmp_path / "run", "validation.jsonl")
    assert first["documents"] == PRODUCTS and 0 < first["queries"] < 12
    scores = daliclip(
        "eval", "--model", tmp_path / "run", "--data", tmp_path / "log.jsonl", "--val-split", 0.3, "--json"
    ).json()
    assert scores["ndcg_10"] == pytest.approx(last["ndcg_10"]) and "overlap" not in scores
    (tmp_path / "copy.jsonl").write_bytes((tmp_path / "log.jsonl").read_bytes())
    scores = daliclip(
        "eval", "--model", tmp_path / "run", "--data", tmp_path / "copy.jsonl", *titles[:2], "--json"
    ).json()
    assert scores["ndcg_10"] == pytest.approx(last["ndcg_10"]) and scores["overlap"]
    assert (tmp_path / "run/best").resolve().name.endswith("05" if last["ndcg_10"] > first["ndcg_10"] else "00")


@pytest.mark.parametrize(
    ("queries", "judgements"),
    [
        ("1\tred, big\n2\tblue\n", "1 0 a 2\n1  Q0 b -1\n2 0 007 1\n"),
        (
            '\ufeffqid;query\r\n1;"red, big"\r\n2;blue\r\n;\r\n',
            "query_id,doc_id,relevance\n1,a,2.0\n1,b,0\n2,007,1\n1,a,1\n",
        ),
        ('[{"id": 1, "text": "red, big"}, {"id": 2, "text": "blue"}]', "1\ta\t2\n1\tb\t0\n2\t007\t1\n"),
    ],
)
def test_queries_and_judgements_as_people_save_them(tmp_path, queries, judgements):
    (tmp_path / "q").write_text(queries, "utf-8")
    (tmp_path / "j").write_text(judgements, "utf-16")
    judged = read_judged(str(tmp_path / "q"), str(tmp_path / "j"), None)
    assert {name: query.text for name, query in judged.queries.items()} == {"1": "red, big", "2": "blue"}
    assert judged.grades == {"1": {"a": 2, "b": 0}, "2": {"007": 1}} and not judged.bad


@given(st.one_of(st.text(), st.floats(), st.booleans(), st.none()))
def test_a_grade_is_a_finite_number_or_a_reason(cell):
    assert isinstance(grade := grade_of(cell), str) or 0 <= grade < 1e30
    assert [grade_of(of) for of in (" 2 ", "0,25", True)] == [2, 0.25, 1] and isinstance(grade_of("1,000"), str)


def test_small_vectors_and_tables_of_text(daliclip, tiny_weights, tmp_path):
    rows, model = log_rows(), ["--model", tiny_weights]
    documents, queries = vectors_of(trainer.load(tiny_weights), write_log(tmp_path).parent, rows, 0.5, 6)
    common = [*model, "--data", tmp_path / "log.jsonl", "--id-column", "sku", "--title-column", "name"]
    daliclip("embed", *common, "--dim", 6, "--output", tmp_path / "small.npz")
    daliclip("embed", *common, "--output", tmp_path / "whole.npz")
    np.testing.assert_allclose(
        np.load(tmp_path / "small.npz")["image"][::3], torch.stack([*documents.values()]), atol=1e-4
    )
    for file, flags in (("small.npz", []), ("whole.npz", ["--dim", 6])):
        (hit,) = daliclip("search", tmp_path / file, "red things", *model, "--top", 1, "--json", *flags).json()
        assert hit["score"] == pytest.approx(
            max(float(of @ queries["red things"]) for of in documents.values()), abs=1e-4
        )
    assert "have 16" in daliclip("embed", *common, "--dim", 17, "--output", tmp_path / "no.npz", expect=2).err

    table = write_rows(tmp_path, [{"id": at, "query": query} for at, query in enumerate(queries)], "queries.csv")
    for _ in range(2):  # it may replace its own
        daliclip("embed", *model, "--data", table, "--id-column", "id", "--dim", 6, "--output", tmp_path / "texts.npz")
    np.testing.assert_allclose(np.load(tmp_path / "texts.npz")["text"], torch.stack([*queries.values()]), atol=1e-5)
    assert daliclip("search", tmp_path / "texts.npz", "picture 0", *model, "--json").json()[0]["key"] == "1"
    odd = write_rows(tmp_path, [{"thumb": "photos/0.jpg", "text": "red"}], "odd.csv")
    assert "--media-column" in daliclip("embed", *model, "--data", odd, "--output", tmp_path / "no.npz", expect=2).err


@pytest.mark.parametrize("margin", [0, 0.5])
def test_mining_takes_the_hardest_below_the_margin(daliclip, tiny_weights, tmp_path, margin):
    rows, output = log_rows(), tmp_path / "mined.jsonl"
    flags = [
        "--model",
        tiny_weights,
        "--negatives",
        3,
        "--margin",
        margin,
        "--title-column",
        "name",
        "--output",
        output,
    ]
    daliclip("mine", write_log(tmp_path), *flags, *["--nproc", 2] * bool(margin))
    documents, queries = vectors_of(trainer.load(tiny_weights), tmp_path, rows, 0.5)
    documents = {f"photos/{int(sku)}.jpg": vector for sku, vector in documents.items()}
    relevant = {(row["image"], row["query"]) for row in rows if row["grade"]}
    for row, mined in zip(rows, metrics(tmp_path, "mined.jsonl"), strict=True):
        assert (mined["image"], mined["caption"], mined["relevance"]) == (row["image"], row["query"], row["grade"])
        score = float(documents[row["image"]] @ queries[row["query"]])
        for column, pairs in (
            ("negative_images", {of: (of, row["query"]) for of in documents}),
            ("negative_captions", {of: (row["image"], of) for of in queries}),
        ):
            scores = {
                name: float(documents[pair[0]] @ queries[pair[1]])
                for name, pair in pairs.items()
                if pair not in relevant
            }
            ceiling = score - margin * abs(score)
            if row["grade"] and all(abs(of - ceiling) > 1e-3 for of in scores.values()):  # the cache holds float16
                wanted = sorted((of for of in scores.values() if of < ceiling), reverse=True)[:3]
                assert [scores[name] for name in mined[column]] == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_train_reads_what_was_mined_from_shards(train, daliclip, tiny_weights, pairs, tmp_path, suffix):
    daliclip("pack", pairs, "--model", tiny_weights, "--output", tmp_path / "shards", "--group-column", "label")
    flags = [
        "--model",
        tiny_weights,
        "--negatives",
        2,
        "--where",
        "label != 'red'",
        "--output",
        tmp_path / f"mined.{suffix}",
    ]
    for _ in range(2):
        daliclip("mine", tmp_path / "shards", *flags)
    assert "2 negative image(s) and 2 negative caption(s)" in train(data=tmp_path / f"mined.{suffix}", steps=1).err
    for row in metrics(tmp_path, "mined.jsonl") if suffix == "jsonl" else ():
        assert not any(colour in text for text in row["negative_captions"] for colour in ("red", row["label"]))
    assert "is an input" in daliclip("mine", pairs, "--model", tiny_weights, "--output", pairs, expect=2).err
