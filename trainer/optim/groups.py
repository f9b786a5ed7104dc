"""Sorting parameters into groups by their learning rate and decay, and building the optimizer on them."""

from collections.abc import Mapping

from torch import Tensor

from trainer.optim.adam8bit import AdamW8bit
from trainer.optim.optimizers import Adam, Group, Optimizer, Sgd
from trainer.settings.config import TrainConfig
from trainer.tasks.task import Task


def build_optimizer(config: TrainConfig, task: Task, tensors: Mapping[str, Tensor]) -> Optimizer:
    """`tensors` are the trainable parameters, or this rank's shards of them."""
    shapes = {name: tensor.shape for name, tensor in task.weights().items()}
    groups: dict[tuple[float, float], Group] = {}
    for name, tensor in tensors.items():
        roles = task.roles(name)
        lr, decay = (_most_specific(config, roles, setting) for setting in ("lr", "weight_decay"))
        is_vector = sum(size > 1 for size in shapes[name]) < 2 and len(shapes[name]) != 2
        if not config.decay_all and (is_vector or task.is_undecayed(name)):
            decay = 0.0
        groups.setdefault((lr, decay), Group(lr, decay)).parameters[name] = tensor
    if config.optimizer == "sgd":
        return Sgd(list(groups.values()), config.momentum)
    kind = AdamW8bit if config.optimizer == "adamw8bit" else Adam
    return kind(list(groups.values()), config.betas, config.eps, decoupled=config.optimizer != "adam")


def _most_specific(config: TrainConfig, roles: list[str], setting: str) -> float:
    values = (getattr(config, f"{role}_{setting}") for role in roles)
    return next((value for value in values if value is not None), getattr(config, setting))
