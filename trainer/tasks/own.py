"""A user's own `Task`: importing it, and saying what it lacks before the first step."""

import dataclasses
import inspect

from dali_pipe.base.errors import InputError
from trainer.losses.own import refuse_parameters
from trainer.settings.config import TrainConfig
from trainer.settings.own_code import OwnCode
from trainer.tasks.task import Task


def load_task(code: OwnCode, config: TrainConfig) -> type[Task]:
    task = code.load()
    if not (inspect.isclass(task) and issubclass(task, Task)):
        raise InputError(f"--task {code}: must be a subclass of trainer.Task, and not an instance or a function")
    dataclasses.replace(config, task=task.kind)  # type: ignore[arg-type]  # refuses other tasks' settings
    if task.forward is Task.forward:
        raise InputError(f"--task {code}: needs a method forward(batch) that gives a dict of tensors")
    if config.val_data or config.val_split:
        require_evaluation(task, code)
    return task


def require_evaluation(task: type[Task], name: str) -> None:
    if task.evaluate is Task.evaluate:
        raise InputError(f"{name} cannot be scored. Add a method evaluate(evaluation) that gives a trainer.Report.")


def check_own_task(task: Task) -> None:
    name = task.config.task
    if not callable(loss := getattr(task, "loss", None)) and not task.terms:
        raise InputError(f"--task {name}: needs a method loss(outputs, batches, ranks), or a trainer.Loss as self.loss")
    if task.kind == "contrastive" and task.config.loss and loss is not None:
        raise InputError(f"--loss has no effect: {name} brings its own")
    refuse_parameters(loss, name)
