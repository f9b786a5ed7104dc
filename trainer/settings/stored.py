"""Settings as a checkpoint stores them."""

import dataclasses
import json
from typing import Any

from dali_pipe.base.errors import InputError
from trainer.settings.config import TrainConfig
from trainer.settings.setting import typed_value

# The first release took any text from Python for a choice. It then trained with these, or else with the default.
_UNKNOWN_CHOICE_MEANT = {"schedule": "linear", "optimizer": "adam", "precision": "fp32"}


def settings_of(config: TrainConfig) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(config)))


def config_of(saved: dict[str, Any]) -> TrainConfig:
    """The settings that a checkpoint was really trained with; those that are newer than it take their defaults."""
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
