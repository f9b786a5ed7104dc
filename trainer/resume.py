"""Whether a command may carry on from a checkpoint."""

import dataclasses
import difflib
import json
from typing import Any

from dali_pipe import order
from dali_pipe.errors import InputError
from trainer.checkpoint import Checkpoint
from trainer.config import TrainConfig
from trainer.setting import flag, typed_value

_SCHEDULE = {
    "steps",
    "schedule",
    "lr",
    "media_lr",
    "text_lr",
    "new_lr",
    "warmup",
    "cooldown",
    "restart_every",
    "cycle_momentum",
}
# These decide which tensors a checkpoint has, or what its data position means.
_FIXED = {
    "task",
    "classes",
    "head",
    "head_activation",
    "audio_fill",
    "image_size",
    "context_length",
    "optimizer",
    "global_batch_size",
    "lora_rank",
    "lora_alpha",
    "lora_dropout",
    "lora_targets",
}
# The first release took any text from Python for a choice. It then trained with these, or else with the default.
_UNKNOWN_CHOICE_MEANT = {"schedule": "linear", "optimizer": "adam", "precision": "fp32"}


def settings_of(config: TrainConfig) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(config)))


def config_of(checkpoint: Checkpoint) -> TrainConfig:
    """The settings that a checkpoint was really trained with; those that are newer than it take their defaults."""
    saved = checkpoint.state["config"]
    config = object.__new__(TrainConfig)  # unchecked, because a run must open even if it could not be started today
    for field in dataclasses.fields(TrainConfig):
        try:
            value = typed_value(field, saved.get(field.name, field.default))
        except InputError:
            value = _UNKNOWN_CHOICE_MEANT.get(field.name, field.default)
            if field.name == "freeze":
                value = tuple(tower for tower in ("media", "text") if tower in saved["freeze"])
        object.__setattr__(config, field.name, value)
    return config


def check_resumable(config: TrainConfig, fingerprint: str, checkpoint: Checkpoint, is_fork: bool) -> int:
    """Refuse changes that were not allowed. Returns the step after which the schedule begins."""
    if checkpoint.state["order_version"] != order.VERSION:
        raise InputError(
            f"{checkpoint.folder}: uses sample order {checkpoint.state['order_version']}. Upgrade daliclip."
        )
    now, before = settings_of(config), settings_of(config_of(checkpoint))
    allowed = {name.lstrip("-").replace("-", "_") for name in config.allow_change}
    if unknown := sorted(allowed - set(now)):
        close = difflib.get_close_matches(unknown[0], list(now), 1)
        raise InputError(
            f"--allow-change {unknown[0]}: no such setting." + (f" Did you mean {close[0]}?" if close else "")
        )
    names = [field.name for field in dataclasses.fields(config) if not field.metadata["free"]]
    changes = {
        name: f"{flag(name)} was {before[name]} and is now {now[name]}" for name in names if now[name] != before[name]
    }
    if fingerprint != checkpoint.state["data_fingerprint"]:
        changes["train_data"] = "the training data has other samples or captions, so the order of samples would change"
    if fixed := [text for name, text in changes.items() if name in _FIXED]:
        raise InputError(
            f"{checkpoint.folder} cannot be resumed with other settings of this kind: {'; '.join(fixed)}. To keep "
            "only its weights, give it as --model with a new --output."
        )
    new_schedule = config.new_schedule and bool(_SCHEDULE & set(changes))
    if now["steps"] < checkpoint.step:
        raise InputError(f"{checkpoint.folder} is already past step {now['steps']}")
    if checkpoint.step == before["steps"] < now["steps"] and not new_schedule:
        raise InputError(
            f"{checkpoint.folder} finished its schedule at step {checkpoint.step}. To go on until step {now['steps']}, "
            "add --new-schedule: --schedule, --lr and --warmup then apply afresh to the added steps."
        )
    allowed |= {"steps"} if "epochs" in allowed else set()
    # A fork exists to try something else, and it leaves the original run as it is.
    allowed |= _SCHEDULE if new_schedule or is_fork else set()
    if refused := {name: text for name, text in changes.items() if name not in allowed}:
        raise InputError(
            f"{checkpoint.folder} was trained differently: {'; '.join(refused.values())}. Restore that, choose another "
            f"--output, or accept it with: --allow-change {' '.join(refused)}"
        )
    return checkpoint.step if new_schedule else checkpoint.state["schedule_start"]
