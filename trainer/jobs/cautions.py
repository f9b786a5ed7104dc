"""Warnings about a run that works, but not as its settings suggest."""

from collections.abc import Iterator

from torch import nn

from dali_pipe.index.identity import may_have_groups
from trainer.engine.run import Run
from trainer.jobs.resume import unknown_allowance
from trainer.models.image_size import smaller_than_patch
from trainer.models.spec import ModelSpec
from trainer.models.sync_norm import SyncedNorm
from trainer.optim.schedules import Schedule
from trainer.settings.conditions import Situation
from trainer.settings.config import TrainConfig
from trainer.settings.setting import flag, idle_settings
from trainer.tasks.task import Task


def cautions(asked: TrainConfig, run: Run) -> list[str]:
    """`asked` holds the user's settings, before any was settled. Needs no other rank."""
    spec = run.task.encoder.spec
    return [
        *idle_settings(asked, situation_of(run)),
        *_about_schedule(run.config, run.stepper.schedule),
        *_about_batches(asked, run),
        *(() if run.step else _about_random_weights(run.config, run.task.kind, spec)),
        *filter(None, [smaller_than_patch(spec), unknown_allowance(asked)]),
    ]


def situation_of(run: Run) -> Situation:
    config, data, task, trained = run.config, run.data, run.task, run.state.parameters
    return Situation(
        config,
        on_gpu=run.ranks.device.type == "cuda",
        precision=run.state.precision.name,
        ranks=run.ranks.size,
        task=task.kind,
        modality=data.spec.modality,
        samples=task.metadata.get("epoch_size", data.size),
        sources=len(data.dataset.sources) if data.dataset else 0,
        has_checkpoint=run.step > 0 or config.resume_from is not None,
        schedule_start=run.plan.schedule_start,
        synced_batch_norms=sum(isinstance(norm, SyncedNorm) for norm in _training_batch_norms(task)),
        trains_blocks=any(parameter.in_block for parameter in trained),
        early_steps=sum(last for last, size in run.plan.early_stages if size != data.spec.preprocess.get("size")),
        roles={
            "lr": {tuple(parameter.roles) for parameter in trained},
            "weight_decay": {tuple(parameter.roles) for parameter in trained if parameter.decays},
        },
        has_groups=lambda: data.dataset is not None and may_have_groups(data.dataset),
        has_validation_labels=lambda: any(held_out.dataset.labels() for held_out in run.validation_sets),
    )


def _training_batch_norms(task: Task) -> list[nn.Module]:
    return [
        module for module in task.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training
    ]


def micro_batch_effects(config: TrainConfig, kind: type[Task], built: Task | None = None) -> str:
    """What sees only one micro-batch at a time, and so makes --batch-size shape the result. Empty if nothing does."""
    effects = {
        "the perturbation loss": kind.kind == "perturbation",
        "mixup": config.mixup,
        "batch norm": built and _training_batch_norms(built),
    }
    return " and ".join(name for name, applies in effects.items() if applies)


def _about_schedule(config: TrainConfig, schedule: Schedule) -> Iterator[str]:
    length = schedule.stop - schedule.start
    for name in ("warmup", "cooldown"):
        if 0 < length < (steps := getattr(config, name)):
            yield f"{flag(name)} {steps:g} is longer than the schedule's {length:,} steps, so --lr is never reached"
    warmup, cooldown = schedule.in_steps(config.warmup), schedule.in_steps(config.cooldown)
    if 0 < cooldown < 1:
        yield f"--cooldown has no effect: {config.cooldown:g} of {length:,} steps is less than one"
    elif max(warmup, cooldown) <= length < int(warmup) + int(cooldown):
        yield f"--warmup and --cooldown overlap in the schedule's {length:,} steps, so the cool-down is cut short"
    if config.cycle_momentum and config.new_betas:
        yield "the first of --new-betas has no effect: --cycle-momentum sets it"
    if config.cycle_momentum and config.betas[0] != TrainConfig.betas[0]:
        yield "the first of --betas has no effect: --cycle-momentum sets it"


def _about_batches(asked: TrainConfig, run: Run) -> Iterator[str]:
    plan, task = run.plan, run.task
    if asked.group_column and run.config.loss == "clip" and not run.data.relations:
        yield "under the clip loss a group's samples are contrasted. See --loss multi-positive."
    if asked.optimizer == "muon" and not any(parameter.in_block for parameter in run.state.parameters):
        yield "--optimizer muon is AdamW here: no block of a tower trains"
    share = plan.global_batch // run.ranks.size
    if isinstance(asked.batch_size, int) and asked.batch_size > share:
        yield f"--batch-size {asked.batch_size} is cut to {share}, which is all that a rank has of the global batch"
    if run.task.kind == "contrastive" and 0 < run.data.size < plan.global_batch:
        yield f"a batch of {plan.global_batch} is larger than the data, of {run.data.size}, and holds copies"
    if share > plan.micro_batch and (effects := micro_batch_effects(asked, type(task), task)):
        yield (
            f"{effects} will see one micro-batch of {plan.micro_batch} at a time, so --batch-size shapes the result: "
            f"accumulating to {share} does not equal a batch of {share}"
        )
    synced = [isinstance(norm, SyncedNorm) for norm in _training_batch_norms(task)]
    if any(synced) and not all(synced):
        yield f"--sync-batch-norm reaches only {sum(synced)} of this model's {len(synced)} batch norm layers"


def _about_random_weights(config: TrainConfig, kind: str, spec: ModelSpec) -> Iterator[str]:
    if spec.base or spec.own:  # a user's model may load weights itself
        return
    # open_clip lets a configuration ask for one tower's own pretrained weights.
    is_pretrained = {
        "media": spec.config.get("vision_cfg", {}).get("timm_model_pretrained"),
        "text": spec.config.get("text_cfg", {}).get("hf_model_name"),
    }
    advice = "Give --pretrained, or a run folder as --model."
    if kind != "contrastive":
        if not is_pretrained["media"]:
            yield f"--task {config.task} starts from an encoder with random weights. {advice}"
        return
    for tower in ("media", "text"):
        is_frozen = tower in config.freeze or getattr(config, f"freeze_{tower}_blocks")
        is_frozen = is_frozen or getattr(config, f"unfreeze_{tower}_blocks") is not None
        if is_frozen and not config.freeze_after_epochs and not is_pretrained[tower]:
            yield f"what is frozen of the {tower} tower keeps its random weights. {advice}"
