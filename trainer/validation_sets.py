"""Naming validation sets, and ranking checkpoints by their scores."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from dali_pipe.errors import InputError
from trainer.config import TrainConfig
from trainer.run_folder import VALIDATION, read_lines


def named_sources(given: Sequence[str]) -> dict[str, str]:
    sources = {}
    for number, entry in enumerate(given, 1):
        named = None if os.path.exists(entry) else re.fullmatch(r"(\w[\w.-]*)=(.+)", entry)
        name = named[1] if named else "val" if len(given) == 1 else f"val{number}"
        if name in sources:
            raise InputError(f"--val-data: two sets are named {name}")
        sources[name] = named[2] if named else entry
    return sources


def best_metric(config: TrainConfig) -> tuple[str, str]:
    """The set and the metric that choose the best checkpoints."""
    names = list(named_sources(config.val_data))
    name, _, metric = (config.best_metric or "loss").rpartition("/")
    if name and name not in names:
        raise InputError(f"--best-metric: there is no validation set named {name}. There are: {', '.join(names)}.")
    return name or names[0], metric


def steps_by_merit(config: TrainConfig, folder: Path) -> list[int]:
    """Validated steps, the best first. Only a loss is better when lower; a set without one goes by top1."""
    if not config.val_data:
        return []
    name, metric = best_metric(config)
    lines = [line for line in read_lines(folder / VALIDATION) if line["set"] == name and line["step"]]
    metric = metric if config.best_metric or any(metric in line for line in lines) else "top1"
    sign = 1 if metric.endswith("loss") else -1
    return [
        step
        for _, step in sorted((sign * line[metric], line["step"]) for line in lines if line.get(metric) is not None)
    ]
