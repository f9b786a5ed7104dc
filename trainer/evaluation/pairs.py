"""Scoring a two-tower model on a set, with every evaluator that finds something in it to score against."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from dali_pipe.base.errors import InputError
from trainer.evaluation.embedded import Embedded, scored_samples
from trainer.evaluation.embedding import gather_rows
from trainer.evaluation.report import Evaluation, Report
from trainer.evaluation.retrieval import retrieval
from trainer.evaluation.zero_shot import zero_shot
from trainer.losses.loss import Term
from trainer.models.encoder import Encoder

EVALUATORS: dict[str, Callable[[Embedded], Report | None]] = {"retrieval": retrieval, "zero-shot": zero_shot}


@torch.no_grad()
def evaluate_pairs(encoder: Encoder, evaluation: Evaluation, loss: Term) -> Report:
    parts, of_rank = [], []
    for batch in evaluation.batches():
        with evaluation.precision.autocast():
            parts.append(F.normalize(encoder.media.of_batch(batch).float(), dim=-1))
        of_rank += scored_samples(batch)
    samples = [sample for part in evaluation.ranks.gather(of_rank) for sample in part]
    report = score_embeddings(Embedded(encoder, gather_rows(parts, evaluation), samples, evaluation, loss))
    if not report.metrics:
        raise InputError(f"{evaluation.dataset.sources[0]}: has neither captions nor labels to score against")
    unscored = sum(not (sample.captions or any(sample.labels)) for sample in samples)
    report.metrics |= evaluation.counts(len(samples), unscored)
    return report


@torch.no_grad()
def score_embeddings(embedded: Embedded) -> Report:
    """An evaluator that names a leading metric comes first."""
    whole, reports = Report({}), filter(None, [evaluator(embedded) for evaluator in EVALUATORS.values()])
    for report in sorted(reports, key=lambda report: not report.lead):
        whole = Report(whole.metrics | report.metrics, whole.picture or report.picture, whole.lead or report.lead)
    return whole
