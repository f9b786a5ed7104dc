"""The jobs that the loop can run."""

from trainer.settings.config import TrainConfig
from trainer.settings.own_code import OwnCode
from trainer.tasks.contrastive import Contrastive
from trainer.tasks.own import load_task
from trainer.tasks.perturbation import Perturbation
from trainer.tasks.probe import Probe
from trainer.tasks.task import Task

TASKS: dict[str, type[Task]] = {"contrastive": Contrastive, "probe": Probe, "perturbation": Perturbation}


def task_of(config: TrainConfig) -> type[Task]:
    """This imports a user's own."""
    return load_task(config.task, config) if isinstance(config.task, OwnCode) else TASKS[config.task]
