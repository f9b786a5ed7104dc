"""daliclip plan: what a run will need. The model is built of tensors that have shapes and no values."""

import dataclasses
import json
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from dali_pipe.base.errors import InputError
from dali_pipe.feed.layout import Layout
from dali_pipe.index.tokens import TokenCodec
from trainer.data.relating import relate
from trainer.data.surveying import Survey, survey
from trainer.data.training import TrainData
from trainer.jobs.assembly import build_encoder
from trainer.jobs.fitting import LEAST_BUDGET, Footprint, Room, takes_budget
from trainer.jobs.forking import starting_point
from trainer.jobs.measuring import measure_early_flops, measure_flops, trial_batch
from trainer.jobs.planning import new_blueprint, usual_caption_loss
from trainer.jobs.resumed_model import resumed_blueprint
from trainer.models.open_clip.files import builtin_names
from trainer.models.registry import Blueprint
from trainer.models.trial_input import feature_width
from trainer.runtime.cards import memory_of
from trainer.runtime.peak_flops import peak_of
from trainer.runtime.precision import Precision
from trainer.runtime.ranks import Ranks
from trainer.settings.config import TrainConfig
from trainer.settings.own_code import OwnCode
from trainer.settings.plan import make_plan
from trainer.store.checkpoint import Checkpoint
from trainer.store.run_folder import RunFolder
from trainer.tasks import task_of
from trainer.tasks.task import Task

GIB = 2**30
_USUAL_TOKENS, _SPARE_CELLS = 20, 1.15  # of a web caption; a GPU's packed rows over the tokens in them
_RUNTIME = 1.5 * GIB  # CUDA's context and NCCL's buffers, which torch does not count
_MOMENT_BYTES = {"adamw": 8, "adam": 8, "adamw8bit": 2, "sgd": 4, "muon": 8}  # at most, for each weight that trains
_GPU = torch.device("cuda")


class Cluster(NamedTuple):
    card: str
    nodes: int
    ranks_on_node: int


def _blueprint(config: TrainConfig) -> tuple[Blueprint, Checkpoint | None]:
    checkpoint, is_fork = starting_point(config) if config.output or config.resume_from else (None, False)
    if checkpoint:
        return Blueprint(resumed_blueprint(config, checkpoint, is_fork).spec), checkpoint
    is_builtin = str(config.model).replace("/", "-") in builtin_names()  # whose weights need no download for this
    spec = new_blueprint(dataclasses.replace(config, pretrained=None) if is_builtin else config).spec
    return Blueprint(
        dataclasses.replace(spec, base=spec.base or (config.pretrained and {"model": config.model}) or None)
    ), None


def _hollow_task(data: TrainData, blueprint: Blueprint) -> Task:
    config, cpu = data.plan.config, data.ranks.device
    with torch.device("meta"):
        encoder = build_encoder(config, blueprint, _GPU)
    with FakeTensorMode(allow_non_fake_inputs=True):
        encoder.to_empty(device=cpu)
    scale, encoder.net.logit_scale = encoder.logit_scale, torch.nn.Parameter(torch.ones(()))  # a task reads its value
    task = task_of(config)(dataclasses.replace(config, **_WITHOUT_TEACHER), encoder, data.ranks, {})
    encoder.net.logit_scale = scale
    return task


_WITHOUT_TEACHER: dict[str, Any] = {
    name: getattr(TrainConfig, name)
    for name in ("teacher", "teacher_pretrained", "teacher_views", "distill_weight", "distill_feature_weight")
}


def forecast(config: TrainConfig, cluster: Cluster, reads_data: bool = True) -> dict[str, Any]:
    """Sizes are in GiB."""
    if any(isinstance(part, OwnCode) for part in (config.model, config.task)) or config.task != "contrastive":
        raise InputError("plan covers the contrastive task on a built-in model. `daliclip bottleneck` runs any job.")
    card, ranks = memory_of(cluster.card), cluster.nodes * cluster.ranks_on_node
    (blueprint, checkpoint), alone, kind = _blueprint(config), Ranks(), task_of(config)
    spec, tokenizer = blueprint.spec, blueprint.tokenizer()
    seen = survey(config, spec, tokenizer) if reads_data and config.train_data and not config.is_synthetic else None
    dataset, relations, layout = None, None, Layout(config.captions_per_image)
    if seen:
        dataset, relations, layout = relate(config, seen.dataset, alone, kind.takes_further_inputs(config))
    samples = round(len(dataset or ()) * seen.scale) if seen else 0
    tokens = min(seen.caption_tokens if seen else _USUAL_TOKENS, context := TokenCodec(tokenizer).context_length)
    caption_loss = usual_caption_loss(config, spec, kind, bool(relations), checkpoint)
    defaults = kind.defaults(config, spec)._replace(caption_loss=caption_loss)
    saved, *done = (checkpoint.settings, checkpoint.step, checkpoint.samples_seen) if checkpoint else (None, 0, 0)
    plan = make_plan(config, defaults, ranks, samples or 1, samples, saved, None, *done)
    data = TrainData(plan, spec, tokenizer, alone, None, False, relations, layout)
    task = _hollow_task(data, blueprint)
    precision = Precision("bf16" if config.precision in ("auto", "fp16") else config.precision, alone.device)
    task.freeze()
    task.train().adapt_to(data)
    flops = {0: measure_flops(task, data, precision)}
    flops |= {size: measure_early_flops(task, data, precision, size) for size, _ in config.early_stages}
    weights = sum(tensor.nbytes for tensor in task.parameters())
    held = weights / (ranks if config.fsdp else 1)
    room = Room(card - _RUNTIME - held, ranks, cluster.ranks_on_node, takes_budget(config, task.encoder, _GPU))
    fullest = Footprint(task, data, precision, room)
    usual = Footprint(task, data, precision, room, min(context, math.ceil(tokens * _SPARE_CELLS)))
    one, width = trial_batch(task, data, 1, round(tokens)), feature_width(task.encoder)
    if config.batch_size == "auto":
        fitting = fullest.largest_batch(config.global_batch_size or (saved and saved["global_batch_size"]) or None)
        plan = make_plan(config, defaults, ranks, samples or 1, samples, saved, fitting, *done)
    budget = fullest.activation_budget(plan.micro_batch, plan.global_batch) if room.takes_budget else 1
    memory = held + usual.peak_bytes(plan.micro_batch, budget)
    loader = 0 if config.is_synthetic else usual.loader_bytes(plan.micro_batch, plan.global_batch)

    ends = [*plan.early_stages, (plan.steps, 0)]
    steps_of = np.diff([0, *(last for last, _ in ends)]).tolist()
    work = plan.global_batch * sum(steps * flops[size].of(one) for steps, (_, size) in zip(steps_of, ends, strict=True))
    trained = sum(tensor.numel() for tensor in task.parameters() if tensor.requires_grad)
    stored = 4 * trained if config.lora_rank else weights
    figures = {
        "steps": plan.steps,
        "samples_seen": plan.samples_seen(plan.steps),
        "ranks": ranks,
        "global_batch_size": plan.global_batch,
        "batch_size": plan.micro_batch,
        "parameters": sum(tensor.numel() for tensor in task.parameters()),
        "flops": work,
        "gpu": cluster.card,
        "gpu_memory_gb": card / GIB,
        "memory_gb": memory / GIB,
        "loader_memory_gb": loader / GIB,
        "activations_kept": budget if budget >= LEAST_BUDGET else 0,
        "fits": memory + loader + _RUNTIME <= card,
        "batch_that_fits": fullest.largest_batch(None),
        "checkpoint_gb": (stored + trained * (_MOMENT_BYTES[config.optimizer] + 4 * bool(config.ema_decay))) / GIB,
    }
    return figures | (_of_data(seen, config, samples, width, layout) if seen else {})


def _of_data(seen: Survey, config: TrainConfig, samples: int, width: int, layout: Layout) -> dict[str, Any]:
    """Stored features are taken to be as wide as this model's, in 2 bytes for a teacher and else in 4."""
    texts = seen.scale * seen.dataset.total("captions")
    rows = 2 * ((config.teacher_views or 1) * samples + texts) * bool(config.teacher)
    rows += 4 * samples * ("media" in config.freeze and not config.augment) + 4 * texts * ("text" in config.freeze)
    return {
        "samples": samples,
        "is_extrapolated": seen.scale != 1,
        "is_selection_ignored": seen.is_selection_ignored,
        "caption_tokens": seen.caption_tokens,
        "cache_gb": (seen.index_bytes + rows * width) / GIB,
        "bytes_per_sample": seen.media_bytes * layout.media,
    }


def with_rates(figures: dict[str, Any], config: TrainConfig, samples_per_second: float | None) -> dict[str, Any]:
    """Hours follow from a rate that was given, for one GPU, or that the run itself has measured."""
    status = RunFolder(config.output).status if config.output else None
    measured = json.loads(status.read_bytes()).get("samples_per_s_total") if status and status.is_file() else None
    rate = samples_per_second * figures["ranks"] if samples_per_second else measured
    at_peak = (peak_of(figures["gpu"]) or 0) * 1e12 * figures["ranks"] * figures["samples_seen"] / figures["flops"]
    rates = {"samples_per_s": rate, "estimated_hours": figures["samples_seen"] / rate / 3600} if rate else {}
    if "bytes_per_sample" in figures and (rate or at_peak):
        rates["read_mb_per_s" if rate else "most_read_mb_per_s"] = (rate or at_peak) * figures["bytes_per_sample"] / 1e6
    return figures | rates


def lack_of_memory(figures: dict[str, Any]) -> str:
    return (
        "{batch_size:,} samples at a time need about {needed:.0f} GiB on each GPU, and --gpu {gpu} has "
        "{gpu_memory_gb:.0f}. Name another --gpu, or give --batch-size {batch_that_fits} --global-batch-size "
        "{global_batch_size}."
    ).format(**figures, needed=figures["memory_gb"] + figures["loader_memory_gb"] + _RUNTIME / GIB)
