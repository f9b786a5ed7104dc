"""Building a planned job's model and state: afresh, resumed or forked."""

import dataclasses
import logging
import math

import torch

from dali_pipe.base.errors import InputError
from trainer.engine.run import Run
from trainer.engine.state import TrainingState
from trainer.engine.step import Stepper
from trainer.jobs.cautions import cautions, micro_batch_effects
from trainer.jobs.fitting import Footprint, plan_recomputing, takes_budget
from trainer.jobs.forking import with_resized_positions
from trainer.jobs.frozen_towers import store_frozen_towers
from trainer.jobs.measuring import measure_early_flops, measure_flops
from trainer.jobs.planning import Job, plan_job
from trainer.jobs.resume import check_regrouping
from trainer.jobs.teacher import Keep, open_teacher, store_teacher
from trainer.models.encoder import Encoder
from trainer.models.recomputing import recompute_blocks
from trainer.models.registry import Blueprint, name_of_base
from trainer.models.sync_norm import synchronise_batch_norm
from trainer.runtime.ranks import Ranks
from trainer.settings.config import TrainConfig
from trainer.store.checkpoint import Checkpoint
from trainer.tasks.own import check_own_task
from trainer.tasks.task import Task

log = logging.getLogger("daliclip")


def assemble(asked: TrainConfig, ranks: Ranks, keep: Keep = lambda name, weights: None) -> Run:
    job = plan_job(asked, ranks)
    asked, precision, checkpoint = job.asked, job.precision.set_up_process(), job.checkpoint
    if asked.teacher:
        teacher, described = open_teacher(job, keep)
        job = dataclasses.replace(job, metadata=job.metadata | {"teacher": described})
    task = _task(job, ranks)
    if (spec := task.encoder.spec).lora and spec.base:
        keep(name_of_base(spec, job.blueprint.weights), job.blueprint.weights)
    effects = micro_batch_effects(asked, job.task, task)
    if asked.batch_size == "auto":
        global_batch = asked.global_batch_size or (checkpoint.settings["global_batch_size"] if checkpoint else None)
        fitting = Footprint(task, job.data, precision).largest_batch(global_batch)
        job = job.with_batch(min(fitting, checkpoint.settings["batch_size"]) if checkpoint and effects else fitting)
        task.config = job.plan.config
    plan, config = job.plan, job.plan.config
    # Only the built model tells whether it has a batch norm that trains.
    if checkpoint and (change := ranks.on_first(lambda: check_regrouping(config, ranks.size, checkpoint, effects))):
        log.warning(change)

    flops = measure_flops(task, job.data, precision)
    early_flops = {size: measure_early_flops(task, job.data, precision, size) for size, _ in config.early_stages}
    if asked.teacher:
        task.arrays |= store_teacher(teacher, job.data, precision)
        del teacher
    validation_sets = store_frozen_towers(task, job.data, job.validation_sets, precision)
    if task.arrays.keys() & task.encoder.towers:
        flops = measure_flops(task, job.data, precision)
    activation_budget = plan_recomputing(task, job.data, precision)
    if config.sync_batch_norm and ranks.size > 1:
        synchronise_batch_norm(task)
    task.prepare(job.data, precision)
    state = TrainingState(config, task, precision, activation_budget)
    run = Run(plan, ranks, job.data, validation_sets, Stepper(plan, state))
    run.flops, run.early_flops = flops, early_flops
    if checkpoint:
        _restore(run, checkpoint, job.is_fork)
    trained = sum(state.weights[name].numel() for name in state.trained)
    log.info(
        f"model: {sum(p.numel() for p in task.parameters()):,} parameters, {trained:,} trained; "
        f"{ranks.size} x {ranks.device.type}, {precision.name}; {plan.steps:,} steps of {plan.global_batch} "
        f"({plan.micro_batch} at a time), peak lr {plan.lr:g}"
    )
    log.info(_describe_towers(task.encoder))
    for caution in ranks.on_first(lambda: cautions(asked, run)):
        log.warning(caution)
    return run


def _describe_towers(encoder: Encoder) -> str:
    sides = {encoder.spec.modality: encoder.media.savings, "text": encoder.text.savings}
    return "towers: " + "; ".join(
        f"{side} is fast ({savings})" if savings else f"{side} runs as written" for side, savings in sides.items()
    )


def _task(job: Job, ranks: Ranks) -> Task:
    config, checkpoint = job.plan.config, job.checkpoint
    torch.manual_seed(config.seed)
    encoder = build_encoder(config, job.blueprint, ranks.device, is_new=checkpoint is None)
    task = job.task(config, encoder, ranks, job.metadata)
    if job.data.is_format_1:
        task.keep_format_1_rules()
    if task.is_own:
        check_own_task(task)
        task.normalises_pixels = task.always_autocasts = False  # these hold for a forward pass of ours
    if taken := task.own_weights().keys() & encoder.weights().keys():
        raise InputError(
            f"the model and the task each have a weight named {min(taken)}. Rename one of the two modules."
        )
    if job.plan.freeze_step == 1:
        task.freeze()
    task.to(ranks.device).train().adapt_to(job.data)
    if encoder.spec.own and ranks.size > 1:  # each rank's script may have built its object from other random numbers
        for tensor in task.weights().values():
            torch.distributed.broadcast(tensor.detach(), 0)
    if not checkpoint:
        task.initialise()
    else:  # the blueprint brought the others
        task.load(
            checkpoint.tensors("model", None if encoder.spec.lora else checkpoint.task_weights), str(checkpoint.folder)
        )
    return task


def build_encoder(config: TrainConfig, blueprint: Blueprint, device: torch.device, is_new: bool = True) -> Encoder:
    encoder = blueprint.build()
    if config.lora_rank and (is_new or encoder.spec.lora):
        from trainer.models.lora import attach_adapters, choose_adapters

        if is_new:
            choose_adapters(encoder, config, frozen_from_start=not config.freeze_after_epochs)
        attach_adapters(encoder)
    if config.activation_checkpointing and not takes_budget(config, encoder, device):
        recompute_blocks(encoder.layers().values())
    if config.patch_dropout:
        encoder.media.drop_patches(config.patch_dropout)
    return encoder


def _restore(run: Run, checkpoint: Checkpoint, is_fork: bool) -> None:
    config, stored = run.config, checkpoint.state
    scaler = stored["scaler"]
    if scaler and config.loss_scale != checkpoint.settings["loss_scale"]:
        scaler = scaler | {"scale": config.loss_scale}
    files = {file: checkpoint.tensors(file) for file in ("optimizer", "ema")}
    if config.image_size != checkpoint.settings["image_size"]:
        files = with_resized_positions(files, checkpoint, run.task.weights())
    run.state.load(files, scaler)
    run.step, run.counts = checkpoint.step, stored["counts"]
    run.seconds_trained = stored["seconds_trained"]
    skipped = math.ceil(stored["skipped_batches"] * checkpoint.settings["global_batch_size"] / run.plan.global_batch)
    run.skipped_batches = skipped + (config.skip_batches if is_fork else 0)
    log.info(f"{'forking' if is_fork else 'resuming'} from {checkpoint.folder}")
