"""Whether a command may carry on from a checkpoint."""

import dataclasses
import difflib
import logging
import math
import os

from dali_pipe.base import format_1
from dali_pipe.base.errors import InputError
from dali_pipe.feed import order
from trainer.settings.config import LENGTHS, TrainConfig
from trainer.settings.own_code import OwnCode
from trainer.settings.plan import Plan
from trainer.settings.setting import flag, names_with
from trainer.settings.stored import settings_of
from trainer.store.checkpoint import Checkpoint
from trainer.store.lines import read_lines
from trainer.tasks.classes import read_classes

log = logging.getLogger("daliclip")
_KEEP_ONLY_WEIGHTS = "To keep only its weights, give it as --model with a new --output."
_SCHEDULE, _FIXED = (names_with(TrainConfig, "resume", rule) for rule in ("schedule", "never"))


def allowed_changes(config: TrainConfig) -> set[str]:
    allowed = {name.lstrip("-").replace("-", "_") for name in config.allow_change}
    return allowed | ({"steps"} if allowed & {*LENGTHS} else set())


def unknown_allowance(config: TrainConfig) -> str | None:
    """A complaint, if --allow-change names what is no setting."""
    names = [field.name for field in dataclasses.fields(config)]
    if not (unknown := sorted(allowed_changes(config) - set(names))):
        return None
    close = difflib.get_close_matches(unknown[0], names, 1)
    return f"--allow-change {unknown[0]}: no such setting." + (f" Did you mean {close[0]}?" if close else "")


def _changes(config: TrainConfig, before: TrainConfig) -> dict[str, str]:
    now, then = settings_of(config), settings_of(before)
    names = [field.name for field in dataclasses.fields(before) if field.metadata["resume"] != "free"]
    return {name: f"{flag(name)} was {then[name]} and is now {now[name]}" for name in names if now[name] != then[name]}


def _free_in_a_fork(config: TrainConfig) -> set[str]:
    """Adapters hold no position table, so theirs would be resized from another than the one that they trained on."""
    sizes = {"image_size": config.image_size and not config.lora_rank, "max_patches": config.max_patches}
    return {"global_batch_size", "early_image_size", *(name for name, is_free in sizes.items() if is_free)}


def check_same_kind(config: TrainConfig, checkpoint: Checkpoint, is_fork: bool) -> None:
    """Refuse what no flag can allow. It comes first, since the checkpoint would not fit a model built otherwise."""
    if checkpoint.state["order_version"] != order.VERSION:
        raise InputError(
            f"{checkpoint.folder}: uses sample order {checkpoint.state['order_version']}. Upgrade daliclip."
        )
    if complaint := unknown_allowance(config):
        raise InputError(complaint)
    before = checkpoint.config
    fixed = _FIXED - (set() if config.global_batch_size else {"global_batch_size"})
    fixed -= _free_in_a_fork(config) if is_fork else set()
    if isinstance(config.task, OwnCode) and isinstance(before.task, OwnCode):  # it may only have moved
        fixed -= {"task"}
    if bool(config.teacher) != bool(before.teacher):
        fixed |= {"teacher"}
    if _thaws_layers_without_adapters(config, before):
        fixed |= {"freeze", "freeze_media_blocks", "freeze_text_blocks", "freeze_after_epochs"}
    if before.lora_rank:
        fixed |= {"unfreeze_media_blocks", "unfreeze_text_blocks"}
    if refused := [text for name, text in _changes(config, before).items() if name in fixed]:
        raise InputError(
            f"{checkpoint.folder} cannot be resumed with other settings of this kind: {'; '.join(refused)}. "
            + "A fork (--resume-from, with a new --output) may change the image size and the global batch. "
            * (not is_fork and bool(_changes(config, before).keys() & fixed & _free_in_a_fork(config)))
            + _KEEP_ONLY_WEIGHTS
        )


def _thaws_layers_without_adapters(config: TrainConfig, before: TrainConfig) -> bool:
    """LoRA gave adapters only to the layers that trained at the start."""

    def frozen_blocks(settings: TrainConfig, tower: str) -> float:
        if settings.freeze_after_epochs:
            return 0
        return math.inf if tower in settings.freeze else getattr(settings, f"freeze_{tower}_blocks")

    return bool(before.lora_rank) and any(
        frozen_blocks(config, tower) < frozen_blocks(before, tower) for tower in ("media", "text")
    )


def refuse_changes(checkpoint: Checkpoint, changes: dict[str, str]) -> None:
    """`changes` has a sentence for each setting that differs without leave."""
    if changes:
        raise InputError(
            f"{checkpoint.folder} was trained differently: {'; '.join(changes.values())}. Restore that, choose another "
            f"--output, or accept it with: --allow-change {' '.join(changes)}"
        )


def check_resumable(plan: Plan, fingerprint: str, checkpoint: Checkpoint, is_fork: bool) -> int:
    """Refuse changes that were not allowed. Returns the step after which the schedule begins."""
    config, before = plan.config, checkpoint.config
    assert before.steps
    changes = _changes(config, before)
    if fingerprint != checkpoint.state["data_fingerprint"]:
        changes["train_data"] = "the training data has other samples or captions, so the order of samples would change"
        if not checkpoint.state["reading_version"]:
            changes["train_data"] += (
                " (if the files are the same, the daliclip that began this run misread them: `daliclip inspect` shows "
                "how they are read now)"
            )
    # A --new-schedule that the checkpoint already has is part of the command that resumes it.
    new_schedule = config.new_schedule and bool(_SCHEDULE & set(changes) or (is_fork and not before.new_schedule))
    if plan.steps < checkpoint.step:
        raise InputError(f"{checkpoint.folder} is already past step {plan.steps}")
    if checkpoint.step == before.steps < plan.steps and not new_schedule:
        raise InputError(
            f"{checkpoint.folder} finished its schedule at step {checkpoint.step}. To go on until step {plan.steps}, "
            "add --new-schedule: --schedule, --lr and --warmup then apply afresh to the added steps."
        )
    # A fork exists to try something else, and it leaves the original run as it is.
    allowed = allowed_changes(config) | (_SCHEDULE if new_schedule or is_fork else set())
    allowed |= _free_in_a_fork(config) if is_fork else set()
    refuse_changes(checkpoint, {name: text for name, text in changes.items() if name not in allowed})
    may_move = {*names_with(config, "resume", "moved"), "train_data", "task"}
    if checkpoint.step == plan.steps and (late := [text for name, text in changes.items() if name not in may_move]):
        raise InputError(f"{checkpoint.folder} has finished, so no step is left to train otherwise: {'; '.join(late)}")
    return checkpoint.step if new_schedule else checkpoint.state["schedule_start"]


def check_regrouping(config: TrainConfig, ranks: int, checkpoint: Checkpoint, effects: str) -> str | None:
    """Refuse a micro-batch that changes the result, or describe the change if it was allowed."""
    change = _describe_regrouping(config, ranks, checkpoint, effects)
    if change and "batch_size" not in allowed_changes(config):
        refuse_changes(checkpoint, {"batch_size": change})
    return change


def _describe_regrouping(config: TrainConfig, ranks: int, checkpoint: Checkpoint, effects: str) -> str | None:
    """A sentence, if `effects`, which see one micro-batch at a time, would now see another number of samples."""
    before = checkpoint.config
    if effects and config.batch_size != before.batch_size and config.global_batch_size == before.global_batch_size:
        return (
            f"a rank took {before.batch_size} samples at a time and now takes {config.batch_size} (by --batch-size and "
            f"the number of ranks), which changes {effects}"
        )
    if "batch norm" in effects and config.sync_batch_norm and before.sync_batch_norm:
        starts = read_lines(checkpoint.run.starts)
        earlier = [start["ranks"] for start in starts if start["step"] < checkpoint.step]
        if earlier and earlier[-1] != ranks:
            return f"--sync-batch-norm spanned {earlier[-1]} rank(s) and now spans {ranks}, which changes batch norm"
    return None


def check_classes(config: TrainConfig, labels: list[str], checkpoint: Checkpoint) -> None:
    """A probe's head has a row for each class that it began with, and cannot learn another."""
    classes = checkpoint.metadata["classes"]
    encoding = config.encoding or (format_1.WESTERN if checkpoint.has_format_1_rules else None)
    if config.classes and os.path.isfile(config.classes) and read_classes(config.classes, encoding, classes) != classes:
        raise InputError(
            f"--classes {config.classes}: no longer lists the classes of {checkpoint.folder}. {_KEEP_ONLY_WEIGHTS}"
        )
    unknown = sorted(set(labels) - set(classes))
    if not set(labels) & set(classes) or (unknown and not config.classes):
        described = f"{len(unknown)} other label(s), such as {unknown[0]!r}" if unknown else "no labels"
        raise InputError(
            f"{checkpoint.folder} is a probe of the classes {classes[:5]}, and cannot take others. The data has "
            f"{described}. {_KEEP_ONLY_WEIGHTS}"
        )
    if unknown:
        log.warning(f"{len(unknown)} label(s) are not in {config.classes} and are ignored, such as {unknown[0]!r}")
