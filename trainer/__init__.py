"""From batches to weights, and from weights to embeddings. See docs/training.md and docs/fine-tuning.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.callbacks.speed import SpeedCallBack
    from trainer.config import TrainConfig
    from trainer.inference import Model, load
    from trainer.run import Callback
    from trainer.training import train

__all__ = ["Callback", "Model", "SpeedCallBack", "TrainConfig", "load", "train"]

_HOMES = {
    "Callback": "run",
    "Model": "inference",
    "SpeedCallBack": "callbacks.speed",
    "TrainConfig": "config",
    "load": "inference",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help does not load torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
