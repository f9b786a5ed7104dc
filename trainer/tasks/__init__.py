"""The jobs that the loop can run."""

from trainer.tasks.contrastive import Contrastive
from trainer.tasks.perturbation import Perturbation
from trainer.tasks.probe import Probe
from trainer.tasks.task import Task

TASKS: dict[str, type[Task]] = {"contrastive": Contrastive, "probe": Probe, "perturbation": Perturbation}
