"""Putting a run together from its settings: afresh, resumed or forked."""

import dataclasses
import logging
from typing import Any

import torch

from dali_pipe.errors import InputError
from trainer.data.training import TrainData
from trainer.engine.run import Run
from trainer.engine.step import Stepper
from trainer.jobs.cautions import cautions, micro_batch_effects
from trainer.jobs.forking import starting_point, with_origin
from trainer.jobs.measuring import largest_batch, rehearse
from trainer.jobs.resume import check_classes, check_resumable, check_same_kind, describe_regrouping
from trainer.jobs.resumed_model import resumed_blueprint
from trainer.models.encoder import Encoder
from trainer.models.float8 import use_float8
from trainer.models.registry import Blueprint, absolute_model_name, family_of, resolve_model
from trainer.models.sync_norm import synchronise_batch_norm
from trainer.optim.schedules import Schedule
from trainer.runtime.precision import Precision
from trainer.runtime.ranks import Ranks
from trainer.settings import sizes as layout
from trainer.settings.config import AugmentationSettings, TrainConfig
from trainer.settings.setting import flag
from trainer.store.checkpoint import Checkpoint
from trainer.tasks import TASKS
from trainer.tasks.task import Task

log = logging.getLogger("daliclip")


def assemble(config: TrainConfig, ranks: Ranks) -> Run:
    asked = config
    checkpoint, is_fork = ranks.on_first(lambda: starting_point(asked))
    if checkpoint:
        check_same_kind(config, checkpoint)
    saved = checkpoint.state["config"] if checkpoint else None

    blueprint = _blueprint(config, checkpoint, ranks)
    tokenizer = blueprint.tokenizer()
    data = TrainData.open(config, blueprint.spec, tokenizer, ranks)
    torch.manual_seed(config.seed)
    encoder = _encoder(config, blueprint, ranks.device, is_new=checkpoint is None)
    kind = TASKS[config.task]
    # Another --freeze-after-epochs counts passes over the data as it is now.
    keeps_facts = saved and saved["freeze_after_epochs"] == config.freeze_after_epochs
    facts = (
        checkpoint.state["facts"]
        if checkpoint and keeps_facts
        else ranks.on_first(lambda: kind.learn_facts(asked, data))
    )
    precision = Precision(config.precision, ranks.device).set_up_process()

    defaults = kind.defaults(config, encoder)
    decay = defaults.weight_decay if config.optimizer.startswith("adamw") else 0.0
    config = dataclasses.replace(
        config,
        model=absolute_model_name(config.model),
        loss=config.loss or defaults.loss,  # type: ignore[arg-type]
        lr=config.lr or defaults.lr,
        weight_decay=decay if config.weight_decay is None else config.weight_decay,
    )
    if checkpoint and not config.resume_from:
        config = with_origin(config, checkpoint)
    task = kind(config, encoder, ranks, facts).to(ranks.device).train()
    if not checkpoint:
        task.initialise()
    fitting = largest_batch(task, data, precision) if config.batch_size == "auto" else None
    if fitting and saved and micro_batch_effects(task):
        fitting = min(fitting, saved["batch_size"])
    config = task.config = data.config = _settle_sizes(config, ranks, data.size, saved, fitting)
    assert config.steps
    schedule_start = _check_changes(task, data, checkpoint, is_fork) if checkpoint else 0

    flops = rehearse(task, tokenizer, precision)
    if config.sync_batch_norm and ranks.size > 1:
        synchronise_batch_norm(task)
    task.prepare(data, precision)
    stepper = Stepper(config, task, ranks, Schedule(config, config.steps, schedule_start), precision)
    run = Run(config, ranks, data, stepper, config.steps, flops_per_sample=flops)
    if checkpoint:
        _restore(run, checkpoint, is_fork)
    trained = sum(stepper.weights[name].numel() for name in stepper.trained)
    log.info(
        f"model: {sum(p.numel() for p in task.parameters()):,} parameters, {trained:,} trained; "
        f"{ranks.size} x {ranks.device.type}, {precision.name}; {config.steps:,} steps of {config.global_batch_size} "
        f"({config.batch_size} at a time), peak lr {config.lr:g}"
    )
    for caution in ranks.on_first(lambda: cautions(asked, run)):
        log.warning(caution)
    return run


def _check_changes(task: Task, data: TrainData, checkpoint: Checkpoint, is_fork: bool) -> int:
    """Returns the step after which the schedule begins."""
    config, ranks = task.config, task.ranks
    effects = micro_batch_effects(task)
    regrouping = ranks.on_first(lambda: describe_regrouping(config, ranks.size, checkpoint, effects))
    schedule_start = check_resumable(config, data.fingerprint, checkpoint, is_fork, regrouping)
    if config.task == "probe":
        ranks.on_first(lambda: check_classes(config, data.dataset.labels() if data.dataset else [], checkpoint))
    return schedule_start


def _restore(run: Run, checkpoint: Checkpoint, is_fork: bool) -> None:
    config, state = run.config, checkpoint.state
    scaler = state["scaler"]
    if scaler and config.loss_scale != state["config"]["loss_scale"]:
        scaler = scaler | {"scale": config.loss_scale}
    run.stepper.load_state({file: checkpoint.tensors(file) for file in ("model", "optimizer", "ema")}, scaler)
    run.step, run.counts = checkpoint.step, state["counts"]
    run.skipped_batches = state["skipped_batches"] + (config.skip_batches if is_fork else 0)
    log.info(f"{'forking' if is_fork else 'resuming'} from {checkpoint.folder}")


def _blueprint(config: TrainConfig, checkpoint: Checkpoint | None, ranks: Ranks) -> Blueprint:
    if checkpoint:
        return ranks.first_then_all(lambda: resumed_blueprint(config, checkpoint))
    blueprint = ranks.first_then_all(lambda: resolve_model(config))  # one rank downloads
    if blueprint.spec.modality == "audio":
        image_only = [field for field in dataclasses.fields(AugmentationSettings) if field.name != "augment"]
        if given := [field.name for field in image_only if getattr(config, field.name) != field.default]:
            raise InputError(f"{flag(given[0])} has no effect on an audio model")
    if config.loss == "siglip":
        family_of(blueprint.spec.family).add_logit_bias(blueprint.spec)
        blueprint.spec.new = blueprint.spec.new if blueprint.weights else []
    if (config.new_lr or config.new_weight_decay) and not (
        blueprint.spec.new or config.lora_rank or config.task != "contrastive"
    ):
        raise InputError("--new-lr and --new-weight-decay have no effect: this run adds nothing to a pretrained model")
    return blueprint


def _encoder(config: TrainConfig, blueprint: Blueprint, device: torch.device, is_new: bool) -> Encoder:
    encoder = blueprint.build()
    if config.lora_rank and (is_new or encoder.spec.lora):
        from trainer.models.lora import attach_adapters, choose_adapters

        if is_new:
            choose_adapters(encoder, config, frozen_from_start=not config.freeze_after_epochs)
        attach_adapters(encoder)
    if config.activation_checkpointing:
        encoder.use_activation_checkpointing()
    if config.patch_dropout:
        encoder.use_patch_dropout(config.patch_dropout)
    if config.float8:
        use_float8(encoder, device)
    return encoder


def _settle_sizes(
    config: TrainConfig, ranks: Ranks, samples: int, saved: dict[str, Any] | None, fitting: int | None
) -> TrainConfig:
    global_batch = layout.global_batch_size(config, ranks.size, saved, fitting)
    return dataclasses.replace(
        config,
        global_batch_size=global_batch,
        batch_size=layout.micro_batch_size(config, global_batch // ranks.size, saved, fitting),
        steps=layout.total_steps(config, samples, global_batch),
        epochs=None,
    )
