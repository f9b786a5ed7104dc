"""Settling a request, and refusing what is wrong with it, before any model is built."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch

from dali_pipe.base.errors import InputError
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.identity import may_have_groups
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.index.unknown_tokens import check_captions_are_known
from trainer.data.relating import relate
from trainer.data.training import TrainData, as_format_1_read_it, open_training_set
from trainer.data.validation import ValidationSet, open_validation_sets
from trainer.jobs.cautions import micro_batch_effects
from trainer.jobs.forking import on_every_node, starting_point, with_origin, with_stored_paths
from trainer.jobs.resume import check_classes, check_regrouping, check_resumable, check_same_kind
from trainer.jobs.resumed_model import resumed_blueprint
from trainer.models.float8 import check_float8
from trainer.models.image_size import check_patch_fits
from trainer.models.own.code import OwnModel
from trainer.models.registry import Blueprint, absolute_model_name, resolve_model
from trainer.models.spec import ModelSpec
from trainer.runtime.precision import Precision
from trainer.runtime.ranks import Ranks
from trainer.settings.config import AugmentationSettings, TrainConfig
from trainer.settings.own_code import OwnCode
from trainer.settings.plan import Defaults, Plan, make_plan
from trainer.settings.setting import flag
from trainer.store.checkpoint import Checkpoint
from trainer.tasks import task_of
from trainer.tasks.task import Task

_CAPTION_LOSS = 2.0  # open_clip's


@dataclass(frozen=True)
class Job:
    """All that a run is built from."""

    asked: TrainConfig
    data: TrainData
    validation_sets: list[ValidationSet]
    blueprint: Blueprint
    task: type[Task]
    defaults: Defaults
    metadata: dict[str, Any]
    precision: Precision
    checkpoint: Checkpoint | None
    is_fork: bool

    @property
    def plan(self) -> Plan:
        return self.data.plan

    def with_batch(self, fitting: int) -> "Job":
        """For --batch-size auto, which only the built model can settle."""
        data = self.data
        plan = _plan(self.asked, self.defaults, data.size, self.metadata, data.ranks, self.checkpoint, fitting)
        plan = dataclasses.replace(plan, schedule_start=self.plan.schedule_start)
        return dataclasses.replace(self, data=dataclasses.replace(data, plan=plan))


def plan_job(asked: TrainConfig, ranks: Ranks) -> Job:
    precision = Precision(asked.precision, ranks.device)
    if asked.fsdp and ranks.size > 1 and precision.name == "fp16":
        raise InputError("--fsdp does not work with fp16. Use --precision bf16.")
    if asked.float8:
        check_float8(ranks.device)
    checkpoint, is_fork = ranks.on_first(lambda: starting_point(asked))
    if checkpoint:
        asked = with_stored_paths(asked, checkpoint)
        check_same_kind(asked, checkpoint, is_fork)
        checkpoint = on_every_node(checkpoint, ranks)
    task = task_of(asked)
    if isinstance(asked.loss, OwnCode):
        asked.loss.load()
    torch.manual_seed(asked.seed)  # a user's model is built now, to ask it for its image size and tokenizer
    blueprint = ranks.first_then_all(  # one rank downloads
        lambda _: resumed_blueprint(asked, checkpoint, is_fork) if checkpoint else new_blueprint(asked)
    )
    spec, tokenizer = blueprint.spec, blueprint.tokenizer()
    for size, _ in asked.early_stages if spec.modality == "image" else ():
        check_patch_fits(dataclasses.replace(spec, preprocess={"size": size}), "--early-image-size")
    if spec.own:
        _check_layers_are_named(asked, spec.own)
    if asked.lora_rank and not spec.base:
        raise InputError("--lora-rank adapts pretrained weights, and this model has none. Give --pretrained.")
    if asked.pixel_range and spec.modality == "image":  # so that whatever uses the model reads such images alike
        spec.preprocess["pixel_range"] = list(asked.pixel_range)
    dataset, is_format_1 = None, False
    if checkpoint and checkpoint.has_format_1_rules:
        dataset = as_format_1_read_it(asked, spec, tokenizer, ranks, checkpoint)
        is_format_1 = bool(dataset) or asked.is_synthetic
    if is_format_1 and spec.modality == "image":
        spec = dataclasses.replace(spec, preprocess={"pixel_range": "format 1"} | spec.preprocess)
    dataset = dataset or open_training_set(asked, spec, tokenizer, ranks, checkpoint)
    dataset, relations, layout = relate(asked, dataset, ranks, task.takes_further_inputs(asked))
    if dataset and task.needs_captions and not checkpoint:
        ranks.on_first(lambda: check_captions_are_known(dataset, TokenCodec(tokenizer)))
    # Another --freeze-after-epochs counts passes over the data as it is now.
    if checkpoint and checkpoint.settings["freeze_after_epochs"] == asked.freeze_after_epochs:
        metadata = checkpoint.metadata
    else:
        metadata = (checkpoint.metadata if checkpoint else {}) | ranks.on_first(
            lambda: task.learn_metadata(asked, dataset)
        )

    defaults = task.defaults(asked, blueprint.spec)
    if defaults.loss == "clip" and not asked.loss and _has_groups(asked, dataset, checkpoint, ranks):
        defaults = defaults._replace(loss="multi-positive")
    defaults = defaults._replace(caption_loss=usual_caption_loss(asked, spec, task, bool(relations), checkpoint))
    plan = _plan(asked, defaults, len(dataset or ()), metadata, ranks, checkpoint)
    _check_batch_has_contrast(plan, task)
    data = TrainData(plan, spec, tokenizer, ranks, dataset, is_format_1, relations, layout)
    if checkpoint:
        start = check_resumable(plan, data.fingerprint, checkpoint, is_fork)
        if not asked.steps:  # a length in samples keeps its schedule in samples, whatever the batch
            done = (checkpoint.step - start) * checkpoint.settings["global_batch_size"]
            start = checkpoint.step - round(done / plan.global_batch)
        data = dataclasses.replace(data, plan=dataclasses.replace(plan, schedule_start=start))
        ranks.on_first(lambda: check_regrouping(plan.config, ranks.size, checkpoint, micro_batch_effects(asked, task)))
        if task.kind == "probe":
            ranks.on_first(lambda: check_classes(asked, dataset.labels() if dataset else [], checkpoint))
    validation_sets = open_validation_sets(data)
    for held_out in validation_sets if task.needs_captions and not checkpoint else ():
        ranks.on_first(functools.partial(check_captions_are_known, held_out.dataset, TokenCodec(tokenizer)))
    return Job(asked, data, validation_sets, blueprint, task, defaults, metadata, precision, checkpoint, is_fork)


def usual_caption_loss(
    config: TrainConfig, spec: ModelSpec, task: type[Task], is_for_search: bool, checkpoint: Checkpoint | None
) -> float | None:
    obstacles = {
        "this model has no decoder, as CoCa and MaMMUT have": not spec.has_decoder,
        "it needs the built-in task and loss": not task.takes_further_inputs(config),
        "this data has grades, titles or negatives, and trains for search": is_for_search,
    }
    obstacle = next((reason for reason, holds in obstacles.items() if holds), None)
    if obstacle and config.caption_loss:
        raise InputError(f"--caption-loss has no effect: {obstacle}")
    return None if obstacle or (checkpoint and checkpoint.settings["caption_loss"] is None) else _CAPTION_LOSS


def _has_groups(config: TrainConfig, dataset: Dataset | None, checkpoint: Checkpoint | None, ranks: Ranks) -> bool:
    if config.group_column or not dataset:
        return bool(config.group_column)
    if checkpoint:
        return checkpoint.settings["loss"] == "multi-positive"
    return ranks.on_first(lambda: may_have_groups(dataset))


def _check_batch_has_contrast(plan: Plan, task: type[Task]) -> None:
    is_built_in = not isinstance(plan.config.task, OwnCode) and not isinstance(plan.config.loss, OwnCode)
    if is_built_in and {"contrastive": plan.global_batch, "perturbation": plan.micro_batch}.get(task.kind) == 1:
        raise InputError("a batch of 1 has nothing to contrast a sample with. Raise --batch-size.")


def _plan(
    asked: TrainConfig,
    defaults: Defaults,
    samples: int,
    metadata: dict[str, Any],
    ranks: Ranks,
    checkpoint: Checkpoint | None,
    fitting: int | None = None,
) -> Plan:
    config = dataclasses.replace(asked, model=absolute_model_name(asked.model))
    config = dataclasses.replace(config, teacher=asked.teacher and absolute_model_name(asked.teacher))
    if checkpoint and not config.resume_from:
        config = with_origin(config, checkpoint)
    saved, *done = (checkpoint.settings, checkpoint.step, checkpoint.samples_seen) if checkpoint else (None, 0, 0)
    return make_plan(config, defaults, ranks.size, samples, metadata.get("epoch_size", samples), saved, fitting, *done)


def _check_layers_are_named(config: TrainConfig, model: OwnModel) -> None:
    for name in ("lora_rank", "activation_checkpointing", "float8", "layer_decay"):
        if getattr(config, name) not in (getattr(TrainConfig, name), False):
            model.require_layers(flag(name))
    if config.optimizer == "muon":
        model.require_layers("--optimizer muon")
    for tower in ("media", "text"):
        for name in (f"freeze_{tower}_blocks", f"unfreeze_{tower}_blocks"):
            if getattr(config, name) != getattr(TrainConfig, name):
                model.require_layers(flag(name), [tower])


def new_blueprint(config: TrainConfig) -> Blueprint:
    blueprint = resolve_model(config)
    spec = blueprint.spec
    check_patch_fits(spec)
    if spec.modality == "audio":
        image_only = [field for field in dataclasses.fields(AugmentationSettings) if field.name != "augment"]
        if given := [field.name for field in image_only if getattr(config, field.name) != field.default]:
            raise InputError(f"{flag(given[0])} has no effect on an audio model")
    if config.loss == "siglip":
        spec.library.add_logit_bias(spec)
        spec.new = spec.new if blueprint.weights else []
    adds_weights = spec.new or config.lora_rank or config.teacher or config.task != "contrastive"
    if (config.new_lr or config.new_weight_decay) and not adds_weights:
        raise InputError("--new-lr and --new-weight-decay have no effect: this run adds nothing to a pretrained model")
    return blueprint
