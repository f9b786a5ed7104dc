"""daliclip eval: a model's scores on a set, and the files that were asked for beside them."""

import dataclasses

from dali_pipe.base.errors import InputError
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.index.unknown_tokens import check_captions_are_known
from dali_pipe.tools.sheet import save_picture
from trainer.evaluation.report import Evaluation, Report, checked_report
from trainer.jobs.evaluating import classify_all, evaluate_under_noise, prepare, trained_task
from trainer.settings.passes import EvalSettings
from trainer.tasks.classes import read_names
from trainer.tasks.task import Task


def score(settings: EvalSettings) -> Report | None:
    """On rank 0."""
    if settings.templates:
        in_file = read_names(settings.templates, "--templates", settings.encoding)
        settings = dataclasses.replace(settings, template=(*settings.template, *in_file), templates=None)
    blueprint, evaluation = prepare(settings)
    task, dataset = trained_task(blueprint, settings, evaluation.ranks).requires_grad_(False), evaluation.dataset
    if task.kind == "probe" and settings.template and not (settings.generator or settings.classes):
        evaluation.remark("--template has no effect: a probe classifies with its own head")
    if settings.classifies:
        return _classify(settings, task, evaluation)
    if settings.template and not dataset.labels():
        raise InputError(f"--template has no effect: {settings.data[0]} has no labels (see --label-column)")
    if task.needs_captions:
        evaluation.ranks.on_first(lambda: check_captions_are_known(dataset, TokenCodec(evaluation.tokenizer)))
    if settings.generator:
        report = evaluate_under_noise(task, settings.generator, settings, evaluation)
    else:
        report = checked_report(task.evaluate(evaluation))
    return report if evaluation.ranks.is_first else None


def _classify(settings: EvalSettings, task: Task, evaluation: Evaluation) -> Report | None:
    classified = classify_all(task, settings.classes, evaluation)
    if not evaluation.ranks.is_first:
        return None
    metrics = classified.metrics() | evaluation.counts(len(classified.predictions), classified.unscored)
    if settings.predictions:
        classified.write(settings.predictions)
    elif "top1" not in metrics:
        raise InputError(f"{settings.data[0]}: no sample is labelled with one of the classes. See --predictions.")
    if settings.confusion:
        save_picture(classified.picture(), settings.confusion)
    return Report(metrics)
