"""Carrying on a run of which only the folder is given."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dali_pipe.storage import is_remote
from launch.recipe_files import RECIPES
from trainer.settings.own_code import OwnCode, untrusted
from trainer.store.bucket import looked_at

_OF_ONE_START = ("resume_from", "skip_batches", "allow_change", "nodes", "node_rank", "master", "trust_code")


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
        values = {name: value for name, value in read(run.resolved).items() if name not in _OF_ONE_START}
        is_finished = values.get("steps") in run.checkpoints()
    for name, value in values.items():
        if isinstance(value, OwnCode) and name not in flags and not flags.get("trust_code"):
            raise untrusted(value)
    if {"steps", "epochs"} & set(flags):
        values["new_schedule"] = is_finished or values.get("new_schedule", False)
        values["allow_change"] = () if values["new_schedule"] else ("steps",)
    return values | {"output": place}
