"""Evaluating or embedding outside a training run."""

import logging
import os

import torch
from tqdm import tqdm

from dali_pipe.errors import InputError
from trainer.data.opening import open_dataset
from trainer.evaluation.report import Evaluation, Report
from trainer.models.registry import Blueprint, resolve_model
from trainer.runtime.precision import Precision
from trainer.runtime.ranks import Ranks, join_ranks
from trainer.settings.config import ModelSettings, TrainConfig
from trainer.settings.passes import PassSettings
from trainer.store.checkpoint import Checkpoint
from trainer.tasks import TASKS
from trainer.tasks.contrastive import Contrastive
from trainer.tasks.perturbation import Perturbation
from trainer.tasks.task import Task

log = logging.getLogger("daliclip")


def prepare(settings: PassSettings, templates: tuple[str, ...] = ()) -> tuple[Task, Evaluation]:
    """The model inside the task that it was trained for, and a pass over the data."""
    ranks = join_ranks(settings.device)
    blueprint = ranks.first_then_all(lambda _: resolve_model(settings))
    blueprint.averaged = settings.ema
    if blueprint.weights is None:
        log.warning(f"{settings.model} has random weights; give --pretrained, or a run folder as --model")
    tokenizer = blueprint.tokenizer()
    dataset = open_dataset(settings.data, tokenizer, blueprint.spec, settings, ranks)
    torch.manual_seed(0)
    task = _task(blueprint, settings, ranks).to(ranks.device).eval()
    total = -(-len(dataset) // ranks.size // settings.batch_size)
    return task, Evaluation(
        dataset,
        blueprint.spec,
        tokenizer,
        settings,
        ranks,
        Precision(settings.precision, ranks.device).set_up_process(),
        settings.batch_size,
        templates,
        threads=settings.decode_threads,
        watch=lambda batches: iter(
            tqdm(batches, total=total, unit=" batches", disable=None if ranks.is_first else True, leave=False)
        ),
    )


def _task(blueprint: Blueprint, settings: PassSettings, ranks: Ranks) -> Task:
    checkpoint = blueprint.weights
    if not isinstance(checkpoint, Checkpoint):
        config = TrainConfig(model=settings.model, train_data=settings.data, output="")
        return TASKS[config.task](config, blueprint.build(), ranks, {})
    config = checkpoint.config
    task = TASKS[config.task](config, blueprint.build(), ranks, checkpoint.metadata)
    task.load(checkpoint.weights(settings.ema, only=checkpoint.task_weights))
    return task


def evaluate_under_noise(victim: Task, generator: str, settings: PassSettings, evaluation: Evaluation) -> Report:
    """`generator` is a perturbation run, which brings its own encoder, or a published file made for the victim's."""
    ranks = evaluation.ranks
    if os.path.isdir(generator):
        task = _task(resolve_model(ModelSettings(model=generator)), settings, ranks)
    else:
        config = TrainConfig(
            model=settings.model, train_data=settings.data, output="", task="perturbation", generator=generator
        )
        task = Perturbation(config, victim.encoder, ranks, {})
        task.initialise()
    if not isinstance(task, Perturbation):
        raise InputError(f"--generator {generator}: was not trained with --task perturbation")
    loss = victim.loss if isinstance(victim, Contrastive) else None
    return task.to(ranks.device).eval().evaluate(evaluation, victim.encoder, loss)
