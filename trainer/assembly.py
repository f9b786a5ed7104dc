"""Putting a run together from its settings: afresh, resumed or forked."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch

from dali_pipe.errors import InputError
from trainer import layout
from trainer.checkpoint import Checkpoint, find_checkpoint, latest_checkpoint
from trainer.config import AugmentationSettings, TrainConfig
from trainer.data import TrainData
from trainer.models.encoder import Encoder
from trainer.models.float8 import use_float8
from trainer.models.registry import Blueprint, absolute_model_name, base_of, family_of, resolve_model
from trainer.models.sync_norm import synchronise_batch_norm
from trainer.precision import Precision
from trainer.ranks import Ranks
from trainer.rehearsal import largest_batch, rehearse
from trainer.resume import check_resumable
from trainer.run import Run
from trainer.schedules import Schedule
from trainer.setting import flag
from trainer.step import Stepper
from trainer.tasks import TASKS

log = logging.getLogger("daliclip")


def assemble(config: TrainConfig, ranks: Ranks) -> Run:
    own = ranks.on_first(lambda: latest_checkpoint(Path(config.output), for_training=True))
    is_fork = own is None and config.resume_from is not None
    checkpoint = ranks.on_first(lambda: find_checkpoint(Path(config.resume_from or ""), True)) if is_fork else own
    saved = checkpoint.state["config"] if checkpoint else None

    blueprint = _blueprint(config, checkpoint, ranks)
    tokenizer = blueprint.tokenizer()
    data = TrainData.open(config, blueprint.spec, tokenizer, ranks)
    torch.manual_seed(config.seed)
    encoder = _encoder(config, blueprint, ranks.device, is_new=checkpoint is None)
    kind = TASKS[config.task]
    facts = checkpoint.state["facts"] if checkpoint else ranks.on_first(lambda: kind.learn_facts(config, data))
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
    task = kind(config, encoder, ranks, facts).to(ranks.device).train()
    if not checkpoint:
        task.initialise()
    fitting = largest_batch(task, tokenizer, precision, config.prefetch + 4) if config.batch_size == "auto" else None
    config = task.config = data.config = _settle_sizes(config, ranks, data.size, saved, fitting)
    assert config.steps
    if task.couples_samples and 0 < data.size < (config.global_batch_size or 0):
        log.warning(
            f"a batch of {config.global_batch_size} is larger than the data, so samples will be contrasted with their "
            f"own copies. Keep it at {data.size} or less."
        )
    schedule_start = check_resumable(config, data.fingerprint, checkpoint, is_fork) if checkpoint else 0

    flops = rehearse(task, tokenizer, precision)
    if config.sync_batch_norm and ranks.size > 1:
        synchronise_batch_norm(task)
    task.prepare(data, precision)
    stepper = Stepper(config, task, ranks, Schedule(config, config.steps, schedule_start), precision)
    run = Run(config, ranks, data, stepper, config.steps, flops_per_sample=flops)
    if checkpoint:
        state = checkpoint.state
        stepper.load_state({file: checkpoint.tensors(file) for file in ("model", "optimizer", "ema")}, state["scaler"])
        run.step, run.counts = checkpoint.step, state["counts"]
        run.skipped_batches = state["skipped_batches"] + (config.skip_batches if is_fork else 0)
        log.info(f"{'forking' if is_fork else 'resuming'} from {checkpoint.folder}")
    trained = sum(stepper.weights[name].numel() for name in stepper.trained)
    log.info(
        f"model: {sum(p.numel() for p in task.parameters()):,} parameters, {trained:,} trained; "
        f"{ranks.size} x {ranks.device.type}, {precision.name}; {config.steps:,} steps of {config.global_batch_size} "
        f"({config.batch_size} at a time), peak lr {config.lr:g}"
    )
    return run


def _blueprint(config: TrainConfig, checkpoint: Checkpoint | None, ranks: Ranks) -> Blueprint:
    if checkpoint:
        spec = checkpoint.spec()
        return base_of(spec) if spec.lora else Blueprint(spec, checkpoint, averaged=False)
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
