"""The jobs that the loop can run."""

from trainer.tasks.contrastive import Contrastive
from trainer.tasks.task import Task

TASKS: dict[str, type[Task]] = {"contrastive": Contrastive}
