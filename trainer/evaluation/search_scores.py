"""The evaluator for graded queries: nDCG, MRR and recall at 10, as trec_eval defines them."""

import dataclasses
import itertools
import weakref
from typing import Any

import numpy as np
import torch

from dali_pipe.base.errors import InputError
from dali_pipe.feed.feed import BadSample
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.identity import document_id, stretches
from dali_pipe.index.index_file import name_to_id
from dali_pipe.selection.corpus import scored_media
from dali_pipe.sources.judgements import Judged, Query, read_judged
from dali_pipe.sources.roles import query_name
from trainer.data.relating import open_relations
from trainer.evaluation.documents import embed_documents, embed_queries
from trainer.evaluation.report import Evaluation, Report
from trainer.evaluation.standard_errors import with_error
from trainer.evaluation.top_documents import Hits, TopDocuments, best_of
from trainer.models.encoder import Encoder

DEPTH = 10
_DISCOUNTS = 1 / np.log2(np.arange(DEPTH) + 2)
_DOCUMENTS_AT_ONCE = 4096
_JUDGED: weakref.WeakKeyDictionary[Dataset, Judged] = weakref.WeakKeyDictionary()  # a run scores a set many times


def _of_table(evaluation: Evaluation) -> Judged:
    """Rows of one caption are one query."""
    dataset, judged = evaluation.dataset, Judged()
    relations = open_relations(dataset, evaluation.ranks) if "query media" in dataset.roles else None
    samples = (sample for stretch in stretches(dataset) for sample in stretch)
    for row, (part, entry) in zip(dataset.in_whole().tolist(), samples, strict=True):
        texts, roles, judged.rows = entry.texts(), entry.roles(), judged.rows + 1
        if reason := texts.problem or (roles.grade if texts.captions and isinstance(roles.grade, str) else None):
            judged.bad.append((part.file.path, texts.key, reason))
        for text in () if reason else texts.captions:
            media, name = None, (text, -1)
            if relations and roles.query_media:
                media = int(relations["query_rows"][row])
                name = text, int(relations["images"][media])
            judged.queries.setdefault(name, Query(text, media))
            judged.add(name, document_id(dataset, row, part, entry), float(roles.grade))
    return judged


def _of_files(dataset: Dataset) -> Judged:
    if dataset.selection:
        raise InputError(
            f"{dataset.sources[0]}: is the corpus of {dataset.sets[0].judgements}, and a selection from it would lose "
            "relevant documents. Score fewer queries, or write a smaller corpus with `daliclip pack`."
        )
    judged = read_judged(str(dataset.sets[0].queries), str(dataset.sets[0].judgements), dataset.options.encoding)
    for name, query in list(judged.queries.items()):
        if not query.media and name_to_id(query_name(query.text)) in dataset.left_out_queries:
            del judged.queries[name]
    known = np.sort(
        np.fromiter((name_to_id(entry.texts().key) for of in stretches(dataset) for _, entry in of), np.int64)
    )
    pairs = [(name, key) for name in judged.queries for key in judged.grades[name]]
    is_known = np.isin([name_to_id(key) for _, key in pairs], known)
    if pairs and not is_known.any():
        raise InputError(
            f"{dataset.sets[0].judgements}: names documents like {pairs[0][1]!r}, and those of {dataset.sources[0]} "
            f"have keys like {next(dataset.spread(1))[1].texts().key!r}. Name the column of their ids with --id-column."
        )
    missing = (pair for pair in itertools.compress(pairs, ~is_known) if judged.grades[pair[0]][pair[1]])
    judged.bad += [
        (str(dataset.sets[0].judgements), " ".join(pair), "its document is not in the corpus") for pair in missing
    ]
    judged.grades = {name: {-name_to_id(key): of for key, of in judged.grades[name].items()} for name in judged.queries}
    return judged


def _rank(encoder: Encoder, queries: torch.Tensor, corpus: Evaluation) -> Hits:
    dataset, top = corpus.dataset, TopDocuments(queries, DEPTH)
    vectors: list[torch.Tensor] = []
    named: list[tuple[int, str]] = []
    for batch in itertools.chain(corpus.batches(), [None]):
        if batch:
            vectors.append(embed_documents(encoder, batch, corpus))
            first, usable = int(batch.samples[0]), {info.number: info.key for info in batch.info}
            stored = [(part, entry) for part, of in dataset.entries(first, max(usable) + 1) for entry in of]
            rows = dataset.in_whole(first, max(usable) + 1).tolist()
            named += [(document_id(dataset, rows[at - first], *stored[at - first]), key) for at, key in usable.items()]
        if named and (batch is None or len(named) >= _DOCUMENTS_AT_ONCE):
            documents, keys = zip(*named, strict=True)
            top.add(torch.cat(vectors), np.array(documents), np.array(keys, object))
            vectors, named = [], []
    return best_of(corpus.ranks.gather(top.hits), DEPTH)


def scores_of(hits: Hits, grades: list[dict[Any, float]]) -> dict[str, np.ndarray]:
    """For each query. The gain is the grade, and any grade above 0 is relevant."""
    gains = np.zeros((len(grades), DEPTH))
    pairs = zip(hits.queries.tolist(), hits.documents.tolist(), strict=True)
    gains[hits.queries, hits.places()] = [grades[query].get(document, 0) for query, document in pairs]
    ideal = np.array([sorted([*of.values(), *[0] * DEPTH], reverse=True)[:DEPTH] for of in grades])
    return {
        f"ndcg_{DEPTH}": gains @ _DISCOUNTS / (ideal @ _DISCOUNTS),
        f"mrr_{DEPTH}": (gains > 0).any(1) / ((gains > 0).argmax(1) + 1),
        f"recall_{DEPTH}": (gains > 0).sum(1) / [np.count_nonzero(list(of.values())) for of in grades],
    }


def search_scores(encoder: Encoder, evaluation: Evaluation) -> Report:
    dataset = evaluation.dataset
    if dataset not in _JUDGED:
        _JUDGED[dataset] = _of_files(dataset) if dataset.sets[0].queries else _of_table(evaluation)
    judged = _JUDGED[dataset]
    evaluation.judge_bad_samples(len(judged.bad), BadSample(*judged.bad[0]) if judged.bad else None, judged.rows)
    names = [name for name in judged.queries if any(judged.grades[name].values())]
    if not names:
        raise InputError(f"{dataset.sources[0]}: has no query with a relevant document. See --caption-column.")
    if lonely := [query for name, query in judged.queries.items() if not any(judged.grades[name].values())]:
        example = lonely[0].text or lonely[0].media
        evaluation.remark(f"left out {len(lonely):,} queries that have no relevant document, such as {example!r}")
    vectors, unusable = embed_queries(encoder, [judged.queries[name] for name in names], evaluation)
    if unusable:
        at, reason = next(iter(unusable.items()))
        example_query = BadSample(dataset.sources[0], str(names[at]), f"its query: {reason}")
        evaluation.judge_bad_samples(len(unusable), example_query, len(names))
    kept = [at for at in range(len(names)) if at not in unusable]

    corpus = dataclasses.replace(evaluation, dataset=scored_media(dataset, evaluation.ranks), remarks_on=dataset)
    scores = scores_of(_rank(encoder, vectors[kept], corpus), [judged.grades[names[at]] for at in kept])
    bad_documents = int(evaluation.ranks.sum([len(corpus.bad)])[0])
    metrics: dict[str, Any] = {name: value for score in scores.items() for name, value in with_error(*score).items()}
    metrics |= {"queries": len(kept), "documents": len(corpus.dataset) - bad_documents}
    metrics |= {
        "samples": judged.rows - len(judged.bad),
        "bad_samples": len(judged.bad) + len(unusable) + bad_documents,
    }
    others = {"queries_without_positive": len(lonely), "overlap": evaluation.overlap}
    return Report(metrics | {name: count for name, count in others.items() if count}, lead=f"ndcg_{DEPTH}")
