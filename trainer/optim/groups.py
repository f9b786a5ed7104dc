"""Sorting parameters into groups by their learning rate and decay, and building the optimizer on them."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from trainer.optim.adam8bit import AdamW8bit
from trainer.optim.optimizers import Adam, Group, Optimizer, Sgd
from trainer.settings.config import OptimizerSettings


class Trained(NamedTuple):
    name: str
    tensor: Tensor  # the parameter, or this rank's shard of it
    roles: list[str]  # the prefixes of the settings that may give it its learning rate and decay, in order
    decays: bool


def build_optimizer(settings: OptimizerSettings, parameters: Iterable[Trained]) -> Optimizer:
    groups: dict[tuple[float, float], Group] = {}
    for name, tensor, roles, decays in parameters:
        lr = _most_specific(settings, roles, "lr")
        decay = _most_specific(settings, roles, "weight_decay") if decays else 0.0
        groups.setdefault((lr, decay), Group(lr, decay)).parameters[name] = tensor
    if settings.optimizer == "sgd":
        return Sgd(list(groups.values()), settings.momentum)
    kind = AdamW8bit if settings.optimizer == "adamw8bit" else Adam
    return kind(list(groups.values()), settings.betas, settings.eps, decoupled=settings.optimizer != "adam")


def _most_specific(settings: OptimizerSettings, roles: list[str], setting: str) -> float:
    values = (getattr(settings, f"{role}_{setting}") for role in roles)
    return next((value for value in values if value is not None), getattr(settings, setting))
