"""From batches to weights, and from weights to embeddings. See docs/training.md and docs/fine-tuning.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.callbacks.speed import SpeedCallBack
    from trainer.engine.run import Callback
    from trainer.jobs.inference import Model, load
    from trainer.jobs.training import train
    from trainer.settings.config import TrainConfig

__all__ = ["Callback", "Model", "SpeedCallBack", "TrainConfig", "load", "train"]

_HOMES = {
    "Callback": "engine.run",
    "Model": "jobs.inference",
    "SpeedCallBack": "callbacks.speed",
    "TrainConfig": "settings.config",
    "load": "jobs.inference",
    "train": "jobs.training",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help does not load torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
