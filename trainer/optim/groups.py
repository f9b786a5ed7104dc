"""Sorting parameters into groups by their learning rate and decay, and building the optimizer on them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from trainer.optim.adam8bit import AdamW8bit
from trainer.optim.muon import Muon
from trainer.optim.optimizers import Adam, Group, Optimizer, Sgd
from trainer.optim.sharding import Sharding
from trainer.runtime.shard_group import ShardGroup
from trainer.settings.config import TrainConfig

_BY_ROLE = ("lr", "weight_decay", "betas", "eps", "momentum")


class Trained(NamedTuple):
    name: str
    tensor: Tensor  # the parameter, or this rank's shard of it
    roles: list[str]  # the prefixes of the settings that may give it its learning rate and decay, in order
    decays: bool
    depth: int = 0  # blocks from it to its tower's output, its own included; known under --layer-decay
    in_block: bool = False
    sharding: Sharding | None = None  # if `tensor` is a shard

    @property
    def whole(self) -> Sharding:
        return self.sharding or Sharding.undivided(self.tensor)


def build_optimizer(settings: TrainConfig, parameters: Sequence[Trained], shard_group: ShardGroup) -> Optimizer:
    by_values: dict[tuple, Group] = {}
    for name, tensor, roles, decays, depth, *_ in parameters:
        lr, decay, *moments = (_most_specific(settings, roles, setting) for setting in _BY_ROLE)
        values: tuple = lr * settings.layer_decay**depth, decay if decays else 0.0, *moments
        by_values.setdefault(values, Group(*values)).parameters[name] = tensor
    groups = list(by_values.values())
    if settings.optimizer == "sgd":
        return Sgd(groups)
    if settings.optimizer == "muon":
        matrices = {each.name: each.whole for each in parameters if each.in_block and is_matrix(each.whole)}
        return Muon(groups, matrices, shard_group)
    if settings.optimizer == "adamw8bit":
        return AdamW8bit(groups, {each.name: each.whole.numel for each in parameters})
    return Adam(groups, decoupled=settings.optimizer != "adam")


def is_matrix(tensor: Tensor | Sharding) -> bool:
    return sum(size > 1 for size in tensor.shape) > 1


def _most_specific(settings: TrainConfig, roles: list[str], setting: str) -> Any:
    values = (getattr(settings, f"{role}_{setting}", None) for role in roles)
    return next((value for value in values if value not in (None, ())), getattr(settings, setting))
