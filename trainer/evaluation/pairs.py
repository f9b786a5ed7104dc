"""Scoring a two-tower model on a set, with every evaluator that finds something in it to score against."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dali_pipe.base.errors import InputError
from trainer.evaluation.embedded import Embedded, Scored, scored_samples
from trainer.evaluation.embedding import gather_rows
from trainer.evaluation.report import Evaluation, Report
from trainer.evaluation.retrieval import retrieval
from trainer.evaluation.search_scores import search_scores
from trainer.evaluation.zero_shot import zero_shot
from trainer.losses.loss import Term
from trainer.models.encoder import Encoder

EVALUATORS: dict[str, Callable[[Embedded], Report | None]] = {"retrieval": retrieval, "zero-shot": zero_shot}


@torch.no_grad()
def embed_set(encoders: Sequence[Encoder], evaluation: Evaluation) -> tuple[list[Tensor], list[Scored]]:
    """Each model's embeddings of the media, and the samples that they belong to."""
    parts: list[list[Tensor]] = [[] for _ in encoders]
    of_rank, words = [], evaluation.classes.words_by_label()
    for batch in evaluation.batches():
        with evaluation.precision.autocast():
            for encoder, rows in zip(encoders, parts, strict=True):
                rows.append(F.normalize(encoder.media.of_batch(batch).float(), dim=-1))
        of_rank += scored_samples(batch, words)
    samples = [sample for part in evaluation.ranks.gather(of_rank) for sample in part]
    return [gather_rows(rows, evaluation) for rows in parts], samples


@torch.no_grad()
def evaluate_pairs(encoder: Encoder, evaluation: Evaluation, loss: Term) -> Report:
    dataset = evaluation.dataset
    if not dataset.is_ranked:
        return _evaluate_plain_pairs(encoder, evaluation, loss)
    ranked = search_scores(encoder, evaluation)
    if dataset.sets[0].queries or dataset.roles - {"queries", "negatives"}:
        return ranked
    plain = _evaluate_plain_pairs(
        encoder, dataclasses.replace(evaluation, stored_media=None), loss
    )  # its rows are pairs too
    return Report(ranked.metrics | plain.metrics, plain.picture, ranked.lead)


def _evaluate_plain_pairs(encoder: Encoder, evaluation: Evaluation, loss: Term) -> Report:
    if evaluation.embedded:
        media, samples = evaluation.embedded
    else:
        (media,), samples = embed_set([encoder], evaluation)
    report, classes = score_embeddings(Embedded(encoder, media, samples, evaluation, loss)), evaluation.classes
    if not report.metrics and any(sample.labels for sample in samples):
        raise InputError(f"{evaluation.dataset.sources[0]}: no sample is labelled with one of the classes")
    if not report.metrics:
        raise InputError(f"{evaluation.dataset.sources[0]}: has neither captions nor labels to score against")
    unscored = sum(
        not (sample.captions or classes.is_multilabel or classes.column_of.keys() & sample.labels) for sample in samples
    )
    report.metrics |= evaluation.counts(len(samples), unscored)
    return report


@torch.no_grad()
def score_embeddings(embedded: Embedded) -> Report:
    """An evaluator that names a leading metric comes first."""
    whole, reports = Report({}), filter(None, [evaluator(embedded) for evaluator in EVALUATORS.values()])
    for report in sorted(reports, key=lambda report: not report.lead):
        whole = Report(whole.metrics | report.metrics, whole.picture or report.picture, whole.lead or report.lead)
    return whole
