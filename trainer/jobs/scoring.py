"""Scoring the models that are in memory on one set, and the files that were asked for beside the scores."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from dali_pipe.base.errors import InputError
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.index.unknown_tokens import check_captions_are_known
from dali_pipe.tools.sheet import save_picture
from trainer.evaluation.pairs import embed_set
from trainer.evaluation.report import Evaluation, Report, checked_report
from trainer.jobs.evaluating import classify_all, evaluate_under_noise
from trainer.settings.passes import EvalSettings
from trainer.tasks.contrastive import Contrastive
from trainer.tasks.task import Task


class Pass(NamedTuple):
    task: Task
    settings: EvalSettings
    evaluation: Evaluation


def score_together(passes: Sequence[Pass]) -> list[Report]:
    """Models that read the set alike share one decoding of it."""
    alike: dict[object, list[int]] = {}
    for at, (task, settings, evaluation) in enumerate(passes):
        shares = type(task).evaluate is Contrastive.evaluate and not (settings.classifies or settings.generator)
        shares = shares and not evaluation.dataset.is_ranked
        reading = evaluation.dataset.fingerprint, repr(evaluation.transform), repr(evaluation.classes)
        alike.setdefault(reading if shares else at, []).append(at)
    reports = {}
    for key, members in alike.items():
        first = passes[members[0]]
        if first.task.needs_captions and not first.settings.classifies:
            _check_captions(first.evaluation)
        if isinstance(key, int):
            reports[key] = _score(*first)
            continue
        media, samples = embed_set([passes[at].task.encoder for at in members], first.evaluation)
        for at, rows in zip(members, media, strict=True):
            evaluation = dataclasses.replace(
                first.evaluation, spec=passes[at].evaluation.spec, embedded=(rows, samples)
            )
            reports[at] = _score(passes[at].task, passes[at].settings, evaluation)
    return [reports[at] for at in range(len(passes))]


def _check_captions(evaluation: Evaluation) -> None:
    evaluation.ranks.on_first(lambda: check_captions_are_known(evaluation.dataset, TokenCodec(evaluation.tokenizer)))


def _score(task: Task, settings: EvalSettings, evaluation: Evaluation) -> Report:
    if task.kind == "probe" and settings.template and not (settings.generator or settings.classes):
        evaluation.remark("--template has no effect: a probe classifies with its own head")
    if task.kind == "probe" and settings.dim:
        raise InputError("--dim: a probe's head takes all of the dimensions")
    if settings.classifies:
        return _classify(settings, task, evaluation)
    if settings.generator:
        report = evaluate_under_noise(task, settings.generator, settings, evaluation)
    else:
        report = checked_report(task.evaluate(evaluation))
    if settings.picture and evaluation.ranks.is_first and report.picture:
        save_picture(report.picture, settings.picture)
    return report


def _classify(settings: EvalSettings, task: Task, evaluation: Evaluation) -> Report:
    classified = classify_all(task, evaluation)
    metrics = classified.metrics() | evaluation.counts(len(classified.predictions), classified.unscored)
    if not settings.predictions and "top1" not in metrics:
        source = evaluation.dataset.sources[0]
        raise InputError(f"{source}: no sample is labelled with one of the classes. See --predictions.")
    if settings.predictions and evaluation.ranks.is_first:
        classified.write(settings.predictions)
    if settings.confusion and evaluation.ranks.is_first:
        save_picture(classified.picture(), settings.confusion)
    return Report(metrics, lead="map" if classified.classes.is_multilabel else None)
