"""The commands that run a model."""

import shlex

from dali_pipe.errors import InputError
from dali_pipe.sheet import save_picture
from launch.exits import say_once
from launch.settings import BottleneckSettings, EmbedSettings, EvalSettings, ExportSettings
from trainer.runtime.garbage import making_lasting_objects
from trainer.runtime.outcome import DONE, RUN_AGAIN
from trainer.settings.config import TrainConfig
from trainer.settings.passes import CurateSettings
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

    blueprint, evaluation = prepare(settings, settings.template)
    task = trained_task(blueprint, settings, evaluation.ranks)
    if settings.template and not evaluation.dataset.labels():
        raise InputError(f"--template has no effect: {settings.data[0]} has no labels (see --label-column)")
    if task.kind == "probe" and not settings.generator:
        if settings.template:
            evaluation.remark("--template has no effect: a probe classifies with its own head")
    elif task.config.template and not settings.template and evaluation.dataset.labels():
        evaluation.remark(
            f"the run validated with --template {shlex.join(task.config.template)}. "
            "Without it, these zero-shot scores use other prompts."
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


def run_embed(settings: EmbedSettings) -> None:
    from trainer.evaluation.embedding_file import write_embeddings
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
