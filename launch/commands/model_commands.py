"""The commands that run a model."""

import json

from launch.parsing.settings import BottleneckSettings, EmbedSettings, ExportSettings
from launch.supervision.exits import say_once
from trainer.runtime.garbage import making_lasting_objects
from trainer.runtime.outcome import DONE, RUN_AGAIN
from trainer.settings.config import TrainConfig
from trainer.settings.passes import CurateSettings, MergeSettings, MineSettings, SearchSettings


def run_train(config: TrainConfig) -> int:
    with making_lasting_objects():
        from trainer.jobs.training import train

    outcome = train(config)
    if outcome.status not in (DONE, RUN_AGAIN):
        say_once(f"error: {outcome.message}")
    return outcome.status


def run_search(settings: SearchSettings) -> None:
    from trainer.jobs.searching import search

    hits = search(settings)
    if settings.json:
        print(json.dumps([{"key": key, "score": score} for key, score in hits]))
    else:
        print(*(f"{score:.4f}\t{key}" for key, score in hits), sep="\n")


def run_embed(settings: EmbedSettings) -> None:
    from trainer.features.embedding_pass import EmbeddingPass
    from trainer.jobs.evaluating import prepare_media_or_texts

    blueprint, evaluation = prepare_media_or_texts(settings)
    rows = EmbeddingPass(blueprint.build().to(evaluation.ranks.device).eval(), evaluation, settings.output).run()
    if evaluation.ranks.is_first:
        print(f"wrote {rows:,} rows to {settings.output}")


def run_curate(settings: CurateSettings) -> None:
    from trainer.jobs.curating import curate

    if summary := curate(settings):
        print(summary)


def run_mine(settings: MineSettings) -> None:
    from trainer.jobs.mining import mine

    if summary := mine(settings):
        print(summary)


def run_merge(settings: MergeSettings) -> None:
    from trainer.jobs.merging import merge

    print(merge(settings))


def run_export(settings: ExportSettings) -> None:
    from trainer.export import export

    difference = export(
        settings.run,
        settings.format,
        settings.output,
        settings.ema,
        settings.pretrained,
        settings.trust_code,
        settings.dim,
        settings.repository,
    )
    print(f"wrote {settings.output}; reloaded as {settings.format}, its embeddings differ by at most {difference:.1e}")


def run_bottleneck(settings: BottleneckSettings) -> None:
    from trainer.jobs.bottleneck import find_bottleneck

    if report := find_bottleneck(settings, settings.seconds):
        print(report)
