"""Recording what a run was made with."""

import platform
import sys
import time
from pathlib import Path

import torch
import yaml

from trainer.engine.run import Run
from trainer.runtime.versions import versions
from trainer.settings.stored import settings_of
from trainer.store.lines import json_line


def record_provenance(run: Run) -> None:
    """The settled configuration, which `daliclip train` takes back, and a line for each start."""
    run.store.resolved.write_text(yaml.safe_dump(settings_of(run.config), sort_keys=True, allow_unicode=True), "utf-8")
    device = run.ranks.device
    start = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "step": run.step,
        "command": sys.argv,
        "code": str(Path(__file__).parents[2]),
        "host": platform.node(),
        "ranks": run.ranks.size,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
        "versions": versions(),
    }
    with open(run.store.starts, "a", encoding="utf-8") as file:
        file.write(json_line(start))
