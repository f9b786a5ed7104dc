"""Settings as a checkpoint stores them."""

import dataclasses
import json
from typing import Any

from trainer.settings.config import TrainConfig
from trainer.settings.setting import typed_value


def settings_of(config: TrainConfig) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(config)))


def config_of(saved: dict[str, Any]) -> TrainConfig:
    config = object.__new__(TrainConfig)  # unchecked, because a run must open even if it could not be started today
    for field in dataclasses.fields(TrainConfig):
        object.__setattr__(config, field.name, typed_value(field, saved[field.name]))
    return config
