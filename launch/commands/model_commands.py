"""The commands that run a model."""

import dataclasses
import json
from typing import Any

from dali_pipe.base.errors import InputError
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.index.unknown_tokens import check_captions_are_known
from dali_pipe.tools.sheet import save_picture
from launch.parsing.settings import BottleneckSettings, EmbedSettings, EvalSettings, ExportSettings
from launch.supervision.exits import say_once
from trainer.runtime.garbage import making_lasting_objects
from trainer.runtime.outcome import DONE, RUN_AGAIN
from trainer.settings.config import TrainConfig
from trainer.settings.passes import CurateSettings, SearchSettings
from trainer.store.lines import json_line


def run_train(config: TrainConfig) -> int:
    with making_lasting_objects():
        from trainer.jobs.training import train

    outcome = train(config)
    if outcome.status not in (DONE, RUN_AGAIN):
        say_once(f"error: {outcome.message}")
    return outcome.status


def run_eval(settings: EvalSettings) -> None:
    from trainer.evaluation.report import checked_report
    from trainer.jobs.evaluating import evaluate_under_noise, prepare, trained_task
    from trainer.tasks.classes import read_names

    if settings.templates:
        in_file = read_names(settings.templates, "--templates", settings.encoding)
        settings = dataclasses.replace(settings, template=(*settings.template, *in_file), templates=None)
    blueprint, evaluation = prepare(settings)
    task = trained_task(blueprint, settings, evaluation.ranks)
    if settings.classifies:
        _report_classes(settings, task.requires_grad_(False), evaluation)
        return
    if settings.template and not evaluation.dataset.labels():
        raise InputError(f"--template has no effect: {settings.data[0]} has no labels (see --label-column)")
    if task.kind == "probe" and not settings.generator and settings.template:
        evaluation.remark("--template has no effect: a probe classifies with its own head")
    if task.needs_captions:
        evaluation.ranks.on_first(
            lambda: check_captions_are_known(evaluation.dataset, TokenCodec(evaluation.tokenizer))
        )
    task.requires_grad_(False)
    report = (
        evaluate_under_noise(task, settings.generator, settings, evaluation)
        if settings.generator
        else checked_report(task.evaluate(evaluation))
    )
    if not evaluation.ranks.is_first:
        return
    print(json_line(report.metrics).strip() if settings.json else report.summary().replace(", ", "\n"))
    if settings.picture:
        if not report.picture:
            raise InputError("--picture: there is nothing to draw without images and captions")
        save_picture(report.picture, settings.picture)


def _report_classes(settings: EvalSettings, task: Any, evaluation: Any) -> None:
    from trainer.evaluation.report import Report
    from trainer.jobs.evaluating import classify_all

    if task.kind == "probe" and settings.template and not settings.classes:
        evaluation.remark("--template has no effect: a probe classifies with its own head")
    classified = classify_all(task, settings.classes, evaluation)
    if not evaluation.ranks.is_first:
        return
    metrics = classified.metrics() | evaluation.counts(len(classified.predictions), classified.unscored)
    if settings.predictions:
        classified.write(settings.predictions)
    elif "top1" not in metrics:
        raise InputError(f"{settings.data[0]}: no sample is labelled with one of the classes. See --predictions.")
    if settings.confusion:
        save_picture(classified.picture(), settings.confusion)
    if settings.json:
        print(json_line(metrics).strip())
        return
    per_class = metrics.pop("per_class", {})
    print(Report(metrics).summary().replace(", ", "\n"))
    print(f"\n{'samples':>8}{'recall':>8}{'precision':>11}  class" if per_class else f"wrote {settings.predictions}")
    for name, own in per_class.items():
        recall, precision = ("-" if own[key] is None else f"{own[key]:.3f}" for key in ("recall", "precision"))
        print(f"{own['samples']:>8}{recall:>8}{precision:>11}  {name}")


def run_search(settings: SearchSettings) -> None:
    from trainer.jobs.searching import search

    hits = search(settings)
    if settings.json:
        print(json.dumps([{"key": key, "score": score} for key, score in hits]))
    else:
        print(*(f"{score:.4f}\t{key}" for key, score in hits), sep="\n")


def run_embed(settings: EmbedSettings) -> None:
    from trainer.features.embedding_file import write_embeddings
    from trainer.jobs.evaluating import prepare

    blueprint, evaluation = prepare(settings)
    rows = write_embeddings(blueprint.build().to(evaluation.ranks.device).eval(), evaluation, settings.output)
    if evaluation.ranks.is_first:
        print(f"wrote {rows:,} rows to {settings.output}")


def run_curate(settings: CurateSettings) -> None:
    from trainer.jobs.curating import curate

    if summary := curate(settings):
        print(summary)


def run_export(settings: ExportSettings) -> None:
    from trainer.export import export

    difference = export(
        settings.run,
        settings.format,
        settings.output,
        settings.ema,
        settings.pretrained,
        settings.trust_code,
    )
    print(f"wrote {settings.output}; reloaded as {settings.format}, its embeddings differ by at most {difference:.1e}")


def run_bottleneck(settings: BottleneckSettings) -> None:
    from trainer.jobs.bottleneck import find_bottleneck

    if report := find_bottleneck(settings, settings.seconds):
        print(report)
