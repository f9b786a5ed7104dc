"""Muon (Jordan et al. 2024) for the blocks' matrices, and AdamW for the rest.

Updates are scaled to AdamW's usual size (Liu et al. 2025), so one learning rate and one decay serve both.
"""

from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from trainer.optim.optimizers import Adam, Group, Optimizer, Update

_COEFFICIENTS, _ITERATIONS = [(3.4445, -4.7750, 2.0315)], 5
_ADAM_SIZE = 0.2
_AT_ONCE = 1 << 26  # values


class Muon(Optimizer):
    def __init__(self, groups: list[Group], matrices: set[str]) -> None:
        super().__init__(groups)
        self._group_of = {name: group for group in groups for name in group.parameters if name in matrices}
        rest = [
            replace(group, parameters={name: own for name, own in group.parameters.items() if name not in matrices})
            for group in groups
        ]
        self._adam = Adam(rest) if len(self._group_of) < len(self.parameters) else None
        self.state = {"momentum_buffer": {name: torch.zeros_like(self.parameters[name]) for name in self._group_of}}
        self.state |= self._adam.state if self._adam else {}

    def step(self, update: Update) -> None:
        if self._adam:
            self._adam.step(update)
        alike = defaultdict(list)  # these share their kernels
        for name, group in self._group_of.items():
            if self.parameters[name].grad is not None:
                momentum = group.momentum if update.momentum is None else update.momentum
                alike[self.parameters[name].shape, momentum, group.weight_decay].append(name)
        for (shape, momentum, decay), names in alike.items():
            count = max(1, _AT_ONCE // shape.numel())
            for start in range(0, len(names), count):
                self._move(names[start : start + count], momentum, decay, update)

    def _move(self, names: list[str], momentum: float, decay: float, update: Update) -> None:
        parameters, taken = [self.parameters[name] for name in names], 1 - update.skip
        buffers = [self.state["momentum_buffer"][name] for name in names]
        gradients = torch.stack([tensor.grad for tensor in parameters])  # type: ignore[misc]
        gradients = gradients if update.divisor is None else gradients.div_(update.divisor)
        averages = torch.stack(buffers).lerp_(gradients.masked_fill_(update.skip.bool(), 0), (1 - momentum) * taken)
        torch._foreach_copy_(buffers, averages.unbind())
        moves = _orthogonalised(gradients.lerp_(averages, momentum).flatten(2)).reshape(averages.shape)  # Nesterov's
        each = moves.add_(torch.stack(parameters), alpha=decay).mul_(taken).unbind()
        torch._foreach_mul_(each, [self._group_of[name].lr * update.lr_factor for name in names])
        torch._foreach_sub_(parameters, each)


def _orthogonalised(matrices: Tensor) -> Tensor:
    from timm.optim.muon import zeropower_via_newtonschulz

    dtype = torch.bfloat16 if matrices.is_cuda else torch.float32  # most CPUs take far longer in bf16
    nearest = zeropower_via_newtonschulz(matrices, _ITERATIONS, _COEFFICIENTS, dtype=dtype)
    return nearest.float().mul_(_ADAM_SIZE * max(matrices.shape[1:]) ** 0.5)
