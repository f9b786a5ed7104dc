"""A checkpoint's state from any release, as this one would have written it."""

import contextlib
import dataclasses
from typing import Any

from dali_pipe.base.errors import InputError
from trainer.settings.config import TrainConfig
from trainer.settings.setting import has_odd_scheme, typed_value

# Release 0.1 took any text from Python for a choice. It then trained with these, or else with the default.
_UNKNOWN_CHOICE_MEANT = {"schedule": "linear", "optimizer": "adam", "precision": "fp32"}


def _as_trained(field: dataclasses.Field, saved: dict[str, Any]) -> Any:
    with contextlib.suppress(InputError):
        typed_value(field, value := saved.get(field.name, field.default))
        return value
    if field.name == "freeze":
        return [tower for tower in ("media", "text") if tower in saved["freeze"]]
    return _UNKNOWN_CHOICE_MEANT.get(field.name, field.default)


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    config = {field.name: _as_trained(field, state["config"]) for field in dataclasses.fields(TrainConfig)}
    # Release 0.1 also stored these two where it had ignored them.
    config["skip_batches"] = min(config["skip_batches"], state["skipped_batches"])
    config["resume_from"] = None if has_odd_scheme(config["resume_from"] or "") else config["resume_from"]
    sources = [source for source in config["train_data"] if source != "synthetic"]  # as typed, and so perhaps relative
    later_fields = {"rules_version": 1, "reading_version": 0, "seconds_trained": 0.0, "sources": sources}
    later_fields |= {"pairs_only": True, "sample_offset": 0}
    return later_fields | state | {"config": config}
