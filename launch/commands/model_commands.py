"""The commands that run a model."""

import json

from dali_pipe.base.errors import InputError
from dali_pipe.tools.sheet import save_picture
from launch.parsing.settings import BottleneckSettings, EmbedSettings, ExportSettings
from launch.supervision.exits import say_once
from trainer.runtime.garbage import making_lasting_objects
from trainer.runtime.outcome import DONE, RUN_AGAIN
from trainer.settings.config import TrainConfig
from trainer.settings.passes import CurateSettings, EvalSettings, SearchSettings
from trainer.store.lines import json_line


def run_train(config: TrainConfig) -> int:
    with making_lasting_objects():
        from trainer.jobs.training import train

    outcome = train(config)
    if outcome.status not in (DONE, RUN_AGAIN):
        say_once(f"error: {outcome.message}")
    return outcome.status


def run_eval(settings: EvalSettings) -> None:
    from trainer.jobs.scoring import score

    if not (report := score(settings)):
        return
    per_class = {} if settings.json else report.metrics.pop("per_class", {})
    print(json_line(report.metrics).strip() if settings.json else report.summary().replace(", ", "\n"))
    if settings.classifies and not settings.json:
        print(
            f"\n{'samples':>8}{'recall':>8}{'precision':>11}  class" if per_class else f"wrote {settings.predictions}"
        )
    for name, scores in per_class.items():
        recall, precision = ("-" if scores[key] is None else f"{scores[key]:.3f}" for key in ("recall", "precision"))
        print(f"{scores['samples']:>8}{recall:>8}{precision:>11}  {name}")
    if settings.picture:
        if not report.picture:
            raise InputError("--picture: there is nothing to draw without images and captions")
        save_picture(report.picture, settings.picture)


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
