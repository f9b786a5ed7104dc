"""Carrying on a run of which only the folder is given, or forking one of which only a checkpoint is."""

import contextlib
import json
import math
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dali_pipe.base.errors import InputError
from dali_pipe.storage.fs import absolute, is_remote, read_whole
from launch.parsing.recipe_files import RECIPES
from trainer.optim.schedules import Schedule
from trainer.settings.config import LENGTHS, TrainConfig
from trainer.settings.conversion import convert
from trainer.settings.own_code import OwnCode, untrusted
from trainer.settings.setting import names_with
from trainer.settings.stored import config_of
from trainer.store.bucket import checkpoints_at, looked_at
from trainer.store.migration import migrated
from trainer.store.run_folder import STATE


def settings_of_run(given: str | None, flags: dict[str, Any], read: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """Its own settings, if `given` or a lone --output names a run, or else a lone --resume-from does."""
    is_fork = not (given or {"model", "train_data"} & set(flags)) and "resume_from" in flags
    is_cooldown = is_fork and "cooldown" in flags and not {*LENGTHS, "schedule"} & set(flags)
    values = _of_folder(given, flags, read)
    if is_fork and (is_cooldown or not values) and (state := _latest_state(flags["resume_from"])):
        stored, begun = config_of(migrated(state)["config"]), values.get("steps")
        values = {name: getattr(stored, name) for name in names_with(TrainConfig, "per_start", False) - {"output"}}
        values |= _cooldown(stored, state, flags) if is_cooldown else _schedule(values, flags, flags["resume_from"])
        if begun and begun != values["steps"]:
            raise InputError(f"--output {flags['output']}: holds a run that ends at step {begun}. Choose a new one.")
    elif is_fork and not values:
        raise InputError(f"--resume-from {flags['resume_from']}: holds no checkpoint")
    for name, value in values.items():
        if isinstance(value, OwnCode) and name not in flags and not flags.get("trust_code"):
            raise untrusted(value)
    return values


def _cooldown(run: TrainConfig, state: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """From the rate of the checkpoint's step straight down to 0, at the model's own image size."""
    step, asked = state["step"], convert(flags.pop("cooldown"), float, "--cooldown")
    if not (step and 0 < asked < math.inf):
        raise InputError("--cooldown: give a number of steps, or a share, above 0, and a checkpoint past step 0")
    before = step * (run.global_batch_size or 0) + state.get("sample_offset", 0)
    batch = convert(flags.get("global_batch_size", run.global_batch_size), int, "--global-batch-size")
    steps = math.ceil(asked * before / batch - 1e-9) if asked < 1 else int(asked)
    factor = Schedule(run, run.steps or step, state["schedule_start"]).factor(step)
    if step == run.steps and factor < 1 and "lr" not in flags:
        raise InputError(f"--resume-from {flags['resume_from']}: its schedule has already ended. Take an earlier one.")
    rates = {name: rate * factor for name in ("lr", "media_lr", "text_lr", "new_lr") if (rate := getattr(run, name))}
    reset = {name: getattr(TrainConfig, name) for name in ("restart_every", "cycle_momentum", "early_image_size")}
    place = re.sub(r"/(checkpoints/[^/]+|best)$", "", absolute(flags["resume_from"]))
    schedule = {"schedule": "constant", "warmup": 0, "cooldown": steps, "steps": step + steps, "new_schedule": True}
    return rates | reset | schedule | {"output": f"{place}-cooldown-{step}-{step + steps}"}


def _of_folder(given: str | None, flags: dict[str, Any], read: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """A new length follows on from a finished one."""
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
    return values | _schedule(values, flags, flags.get("resume_from") or place) | {"output": place}


def _schedule(values: dict[str, Any], flags: dict[str, Any], source: str) -> dict[str, Any]:
    """It is the checkpoint to go on from that says whether a schedule has ended, and not the run around it."""
    if not (state := _latest_state(source)):
        return {}
    trained, is_lengthened = state["config"], bool({*LENGTHS} & set(flags))
    if flags.get("resume_from") and "global_batch_size" in flags and not is_lengthened:  # as many samples as before
        samples = trained["steps"] * trained["global_batch_size"] + state.get("sample_offset", 0)
        return {"new_schedule": False, "steps": None, "samples": samples}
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
