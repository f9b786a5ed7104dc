"""Recording what a run was made with."""

import platform
import sys
import time
import uuid
from pathlib import Path
from typing import Any

import torch
import yaml

from dali_pipe.sources.class_lists import IMAGENET
from dali_pipe.sources.sets import from_anywhere
from dali_pipe.storage.credentials import without_secrets
from dali_pipe.storage.fs import absolute
from trainer.engine.run import Run
from trainer.runtime.versions import versions
from trainer.settings.config import TrainConfig
from trainer.settings.stored import settings_of
from trainer.store.lines import json_line


def _from_anywhere(config: TrainConfig) -> dict[str, Any]:
    """With the data's paths absolute, so that they hold in another working directory."""
    settings = settings_of(config)
    settings |= {name: absolute(settings[name]) for name in ("keys", "media_root", "index_dir") if settings[name]}
    if settings["classes"] not in (None, IMAGENET) and config.task != "probe":  # whose checkpoints hold their classes
        settings["classes"] = absolute(settings["classes"])
    names = ["val_data", *["train_data"] * (not config.is_synthetic)]
    return settings | {name: list(map(from_anywhere, getattr(config, name))) for name in names}


def record_provenance(run: Run) -> None:
    """The settled configuration, which `daliclip train` takes back, and a line for each start."""
    run.store.resolved.write_text(
        yaml.safe_dump(_from_anywhere(run.config), sort_keys=True, allow_unicode=True), "utf-8"
    )
    device = run.ranks.device
    start = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "step": run.step,
        "command": list(map(without_secrets, sys.argv)),
        "code": str(Path(__file__).parents[2]),
        "host": platform.node(),
        "ranks": run.ranks.size,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
        "versions": versions(),
    }
    if not (run.step and run.step in run.store.checkpoints()):  # its curves begin anew
        start["id"] = uuid.uuid4().hex
    with open(run.store.starts, "a", encoding="utf-8") as file:
        file.write(json_line(start))
