"""From batches to weights, and from weights to embeddings. See docs/training.md and docs/own-code.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.engine.run import Callback
    from trainer.engine.speed import SpeedCallBack
    from trainer.evaluation.report import Report
    from trainer.jobs.comparing import evaluate
    from trainer.jobs.inference import Model, load
    from trainer.jobs.training import train
    from trainer.losses.own import Loss
    from trainer.settings.config import TrainConfig
    from trainer.tasks.contrastive import Contrastive
    from trainer.tasks.task import Task

__all__ = [
    "Callback",
    "Contrastive",
    "Loss",
    "Model",
    "Report",
    "SpeedCallBack",
    "Task",
    "TrainConfig",
    "evaluate",
    "load",
    "train",
]

_HOMES = {
    "Callback": "engine.run",
    "Contrastive": "tasks.contrastive",
    "Loss": "losses.own",
    "Model": "jobs.inference",
    "Report": "evaluation.report",
    "SpeedCallBack": "engine.speed",
    "Task": "tasks.task",
    "TrainConfig": "settings.config",
    "evaluate": "jobs.comparing",
    "load": "jobs.inference",
    "train": "jobs.training",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help does not load torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
