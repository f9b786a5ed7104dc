"""Muon (Jordan et al. 2024) for the blocks' matrices, and AdamW for the rest.

Updates are scaled to AdamW's usual size (Liu et al. 2025), so one learning rate and one decay serve both. All but the
orthogonalisation works value by value, and so on shards.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from trainer.optim.optimizers import Adam, Group, Optimizer, Update
from trainer.optim.orthogonal import Orthogonaliser, sides
from trainer.optim.sharding import Sharding, in_memory_order
from trainer.runtime.shard_group import ShardGroup

_ADAM_SIZE = 0.2
_AT_ONCE = {"cuda": 1 << 26, "cpu": 1 << 24}  # values on each rank


class Muon(Optimizer):
    def __init__(self, groups: list[Group], matrices: Mapping[str, Sharding], shard_group: ShardGroup) -> None:
        super().__init__(groups)
        self._group_of = {name: group for group in groups for name in group.parameters if name in matrices}
        rest = [
            replace(
                group, parameters={name: tensor for name, tensor in group.parameters.items() if name not in matrices}
            )
            for group in groups
        ]
        self._adam = Adam(rest) if len(self._group_of) < len(self.parameters) else None
        self.state = {"momentum_buffer": {name: torch.zeros_like(self.parameters[name]) for name in self._group_of}}
        self.state |= self._adam.state if self._adam else {}
        self._matrices = dict(sorted(matrices.items(), key=lambda pair: (pair[1].shape, pair[1].stride)))
        self._orthogonaliser = functools.lru_cache(64)(functools.partial(Orthogonaliser, group=shard_group))

    def step(self, update: Update) -> None:
        if self._adam:
            self._adam.step(update)
        alike = defaultdict(list)  # these share their kernels
        for name, matrix in self._matrices.items():
            if self.parameters[name].grad is not None:
                group = self._group_of[name]
                momentum = group.momentum if update.momentum is None else update.momentum
                alike[momentum, group.weight_decay, len(matrix.bounds) - 1].append(name)
        for (momentum, decay, holders), names in alike.items():
            for lot in self._lots(names, holders * _AT_ONCE[update.skip.device.type]):
                self._move(lot, momentum, decay, update)

    def _lots(self, names: list[str], limit: int) -> Iterator[list[str]]:
        """Of about equal size, since a last few matrices would leave most ranks idle."""
        total = sum(self._matrices[name].numel for name in names)
        count, done = -(-total // limit), 0
        lots = defaultdict(list)
        for name in names:
            lots[done * count // total].append(name)
            done += self._matrices[name].numel
        return iter(lots.values())

    def _move(self, names: list[str], momentum: float, decay: float, update: Update) -> None:
        orthogonalise, taken = self._orthogonaliser(tuple(self._matrices[name] for name in names)), 1 - update.skip
        held = [name for name in names if self.parameters[name].numel()]
        if not held:
            orthogonalise(self.parameters[names[0]])  # it may still own some
            return
        parameters = [in_memory_order(self.parameters[name]) for name in held]
        buffers = [in_memory_order(self.state["momentum_buffer"][name]) for name in held]
        sizes = [len(buffer) for buffer in buffers]
        gradients = torch.cat([in_memory_order(self.parameters[name].grad) for name in held])  # type: ignore[arg-type]
        gradients = gradients if update.divisor is None else gradients.div_(update.divisor)
        averages = torch.cat(buffers).lerp_(gradients.masked_fill_(update.skip.bool(), 0), (1 - momentum) * taken)
        torch._foreach_copy_(buffers, averages.split(sizes))
        moves = orthogonalise(gradients.lerp_(averages, momentum)).float()  # of Nesterov's direction
        each = moves.split(sizes)
        torch._foreach_mul_(each, [_ADAM_SIZE * max(sides(self._matrices[name])) ** 0.5 for name in held])
        torch._foreach_add_(each, parameters, alpha=decay)
        moves.mul_(taken)
        torch._foreach_mul_(each, [self._group_of[name].lr * update.lr_factor for name in held])
        torch._foreach_sub_(parameters, each)
