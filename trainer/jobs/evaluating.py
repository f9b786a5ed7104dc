"""Evaluating or embedding outside a training run."""

import dataclasses
import functools
import logging

import numpy as np
import torch
from tqdm import tqdm

from dali_pipe.base.errors import InputError
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.metadata import OURS, read_rows
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.loading.batch import Batch
from dali_pipe.selection.subsets import select
from dali_pipe.sources.classes import Classes
from dali_pipe.sources.columns import NO_MEDIA, NONE
from dali_pipe.sources.paths import names_media
from dali_pipe.sources.sets import single_sources
from dali_pipe.storage import fs
from trainer.data.opening import (
    as_the_run_read_it,
    check_classes_can_be_scored,
    open_dataset,
    refuse_mixed_splits,
    selection_of,
    source_options,
)
from trainer.evaluation.embedding import embed_media
from trainer.evaluation.predictions import Classified, classify
from trainer.evaluation.report import Evaluation, Report
from trainer.evaluation.zero_shot import class_vectors, namesakes
from trainer.jobs.own_data import less_what_was_trained_on, search_columns_of
from trainer.models.registry import Blueprint, resolve_model, trained_model
from trainer.runtime.precision import Precision
from trainer.runtime.ranks import Ranks, join_ranks
from trainer.settings.config import ModelSettings, TrainConfig
from trainer.settings.own_code import OwnCode, untrusted
from trainer.settings.passes import PassSettings, ScoringSettings
from trainer.store.checkpoint import Checkpoint
from trainer.tasks import task_of
from trainer.tasks.contrastive import Contrastive
from trainer.tasks.own import require_evaluation
from trainer.tasks.perturbation import Perturbation
from trainer.tasks.probe import Probe
from trainer.tasks.task import Task

log = logging.getLogger("daliclip")


def open_model(settings: PassSettings, needs_weights: bool = True) -> Blueprint:
    ranks = join_ranks(settings.device)
    torch.manual_seed(0)
    blueprint = ranks.first_then_all(lambda _: (trained_model if needs_weights else resolve_model)(settings))
    blueprint.averaged, blueprint.dim = settings.ema, getattr(settings, "dim", None)
    return blueprint


def prepare(settings: PassSettings, needs_weights: bool = True) -> tuple[Blueprint, Evaluation]:
    """The model, and a pass over the data."""
    blueprint = open_model(settings, needs_weights)
    return blueprint, open_pass(settings, blueprint, blueprint.tokenizer())


def prepare_media_or_texts(settings: PassSettings) -> tuple[Blueprint, Evaluation]:
    """A table is one of texts if it has no column for media, and no cell that looks like any."""
    blueprint = open_model(settings)
    try:
        return blueprint, open_pass(settings, blueprint, tokenizer := blueprint.tokenizer())
    except InputError as error:
        if NO_MEDIA not in str(error) or settings.media_column:
            raise
        evaluation = open_pass(dataclasses.replace(settings, media_column=NONE), blueprint, tokenizer)
        rows = read_rows(evaluation.dataset.metadata_of(evaluation.dataset.parts[0], tokenizer), 0, 100)
        cells = (str(cell) for row in rows for name, cell in row.items() if name not in OURS)
        if any(names_media(cell.partition("?")[0]) for cell in cells):
            raise InputError(f"{error} To embed only its texts, give --media-column none.") from None
        return blueprint, evaluation


def _title_weight(settings: PassSettings, blueprint: Blueprint, dataset: Dataset) -> float | None:
    if (given := getattr(settings, "title_weight", None)) is None:
        run = blueprint.weights.settings if isinstance(blueprint.weights, Checkpoint) else {}
        if run.get("title_column") and dataset.is_ranked and not (settings.title_column or "titles" in dataset.roles):
            log.warning(f"the run had titles, and {dataset.sources[0]} is read without any (see --title-column)")
        return run.get("title_weight")
    if "titles" not in dataset.roles:
        log.warning(f"--title-weight has no effect on {dataset.sources[0]}, which has no titles (see --title-column)")
    return given


def open_pass(settings: PassSettings, blueprint: Blueprint, tokenizer: Tokenizer, in_suite: bool = False) -> Evaluation:
    ranks, overlap, trained_on = join_ranks(settings.device), 0, frozenset[int]()
    is_scored = isinstance(settings, ScoringSettings)
    run = blueprint.weights if is_scored and isinstance(blueprint.weights, Checkpoint) else None
    lent = search_columns_of(run, settings) if run else {}
    options, borrowed = source_options(dataclasses.replace(settings, **lent), blueprint.spec), in_suite or bool(lent)  # type: ignore[arg-type]
    held_out = bool(getattr(settings, "val_split", None))
    dataset = as_the_run_read_it(
        lambda options: open_dataset(settings.data, tokenizer, options, settings.index_dir, ranks, borrowed=borrowed),
        options,
        bool(held_out and run and run.is_pairs_only),
    )
    if is_scored:
        refuse_mixed_splits(dataset, ranks, "training samples would be scored too")
    if is_scored and not held_out:
        needs_prompts = not run or run.settings["task"] == "contrastive"
        ranks.on_first(lambda: check_classes_can_be_scored(dataset, needs_prompts))
    selection = selection_of(settings, held_out=held_out, is_format_1=bool(held_out and run and run.has_format_1_rules))
    dataset = select(dataset, selection, tokenizer, ranks)
    # To name the training data itself is to ask for a score on it.
    is_on_purpose = run and not held_out and dataset.is_named_in(single_sources(run.state["sources"]))
    if run and not (is_on_purpose or getattr(settings, "keep_overlap", False)):
        unseen, overlap = less_what_was_trained_on(dataset, run, blueprint.spec, tokenizer, settings.index_dir, ranks)
        if overlap and held_out and unseen.fingerprint == dataset.fingerprint:
            raise InputError("--val-split: the run was trained on all of that share. To score it, add --keep-overlap.")
        if getattr(settings, "predictions", None):  # which are for every sample
            trained_on = frozenset(np.flatnonzero(~np.isin(dataset.in_whole(), unseen.in_whole())).tolist())
        else:
            dataset = unseen
    torch.manual_seed(0)
    total = -(-len(dataset) // ranks.size // settings.batch_size)
    return Evaluation(
        dataset,
        blueprint.spec,
        tokenizer,
        settings,
        ranks,
        Precision(settings.precision, ranks.device).set_up_process(),
        settings.batch_size,
        getattr(settings, "template", ()),
        threads=settings.decode_threads,
        max_bad_share=getattr(settings, "max_bad_share", 1.0),
        overlap=overlap,
        title_weight=_title_weight(settings, blueprint, dataset),
        trained_on=trained_on,
        draws=bool(getattr(settings, "picture", None)),
        watch=lambda batches: iter(
            tqdm(batches, total=total, unit=" batches", disable=None if ranks.is_first else True, leave=False)
        ),
    )


def trained_task(blueprint: Blueprint, settings: PassSettings, ranks: Ranks) -> Task:
    """The model inside the task that it was trained for."""
    checkpoint = blueprint.weights
    if not isinstance(checkpoint, Checkpoint):
        config = TrainConfig(model=settings.model, train_data=settings.data, output="")
        return Contrastive(config, blueprint.build(), ranks, {}).to(ranks.device).eval()
    config = checkpoint.config
    if isinstance(config.loss, OwnCode) and not config.loss.can_be_imported:
        log.warning(f"{config.loss} cannot be imported, so the loss here is the built-in one")
        object.__setattr__(config, "loss", None)
    for name in (config.task, config.loss):
        if isinstance(name, OwnCode) and not settings.trust_code:
            raise untrusted(name)
    kind = task_of(config)
    require_evaluation(kind, config.task)
    task = kind(config, blueprint.build(), ranks, checkpoint.metadata)
    task.load(checkpoint.weights(settings.ema, only=checkpoint.task_weights), str(checkpoint.folder))
    return task.to(ranks.device).eval()


def evaluate_under_noise(victim: Task, generator: str, settings: PassSettings, evaluation: Evaluation) -> Report:
    """`generator` is a perturbation run, which brings its own encoder, or a published file made for the victim's."""
    ranks = evaluation.ranks
    if (stat := fs.stat(generator)) and stat.is_folder:
        task = trained_task(
            resolve_model(ModelSettings(model=generator, trust_code=settings.trust_code)), settings, ranks
        )
    else:
        config = TrainConfig(
            model=settings.model, train_data=settings.data, output="", task="perturbation", generator=generator
        )
        task = Perturbation(config, victim.encoder, ranks, {})
        task.initialise()
    if not isinstance(task, Perturbation):
        raise InputError(f"--generator {generator}: was not trained with --task perturbation")
    loss = victim.objective if isinstance(victim, Contrastive) else None
    return task.to(ranks.device).eval().evaluate(evaluation, victim.encoder, loss)


def classify_all(task: Task, evaluation: Evaluation) -> Classified:
    """By a probe's head, unless other classes are given; otherwise zero-shot."""
    classes, dataset = evaluation.classes, evaluation.dataset
    if isinstance(task, Probe) and not dataset.source_options[0].classes:
        names = tuple(task.metadata["classes"])
        of_head = Classes(names, names, {name: at for at, name in enumerate(names)}, (), classes.is_multilabel)
        return classify(functools.partial(task.scores, evaluation=evaluation), of_head, evaluation)
    if not classes.names:
        raise InputError(f"{dataset.sources[0]}: has no labels. Name the classes with --classes.")
    vectors = class_vectors(task.encoder, evaluation) * task.encoder.logit_terms()[0]
    columns = namesakes(classes, vectors.device)

    def logits(batch: Batch) -> torch.Tensor:
        return (embed_media(task.encoder, batch.media, evaluation.precision) @ vectors.T)[:, columns]

    return classify(logits, classes, evaluation)
