"""Carrying on a run of which only the folder is given."""

import contextlib
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dali_pipe.storage.fs import absolute, is_remote, read_whole
from launch.parsing.recipe_files import RECIPES
from trainer.settings.config import LENGTHS, TrainConfig
from trainer.settings.own_code import OwnCode, untrusted
from trainer.settings.setting import names_with
from trainer.store.bucket import checkpoints_at, looked_at
from trainer.store.run_folder import STATE


def settings_of_run(given: str | None, flags: dict[str, Any], read: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """Its own settings, if `given` or a lone --output names a run. A new length follows on from a finished one."""
    if given:
        place = given if given not in RECIPES and (is_remote(given) or Path(given).is_dir()) else None
    else:
        place = None if {"model", "train_data"} & set(flags) else flags.get("output")
    if not place:
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        run = looked_at(place, Path(scratch))
        if not run.resolved.is_file():
            return {}
        values = {
            name: value
            for name, value in read(run.resolved).items()
            if name in names_with(TrainConfig, "per_start", False)
        }
    for name, value in values.items():
        if isinstance(value, OwnCode) and name not in flags and not flags.get("trust_code"):
            raise untrusted(value)
    return values | _schedule(values, flags, flags.get("resume_from") or place) | {"output": place}


def _schedule(values: dict[str, Any], flags: dict[str, Any], source: str) -> dict[str, Any]:
    """It is the checkpoint to go on from that says whether a schedule has ended, and not the run around it."""
    if not (state := _latest_state(source)):
        return {}
    trained, is_lengthened = state["config"], bool({*LENGTHS} & set(flags))
    # An extension that stopped before its first checkpoint is still to begin.
    is_pending = values.get("new_schedule") and not flags.get("resume_from") and values["steps"] != trained["steps"]
    if not (is_pending or (is_lengthened and state["step"] == trained["steps"])):
        return {"new_schedule": False, "allow_change": ("steps",) * is_lengthened}
    is_at_peak = trained["schedule"] == "constant" and not trained.get("cooldown")
    return {"new_schedule": True} | ({"warmup": 0} if is_at_peak and not is_pending else {})


def _latest_state(place: str) -> dict[str, Any] | None:
    for folder in checkpoints_at(absolute(place)):
        with contextlib.suppress(OSError, ValueError):
            return json.loads(read_whole(f"{folder}/{STATE}"))
    return None
