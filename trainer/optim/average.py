"""A moving average of the weights."""

from collections.abc import Mapping

import torch
from torch import Tensor


class MovingAverage:
    """Of this rank's part of each weight. With a decay of 0 it holds nothing."""

    def __init__(self, weights: Mapping[str, Tensor], decay: float) -> None:
        self._decay = decay
        self.tensors = {name: weight.detach().clone() for name, weight in weights.items()} if decay else {}
        held = [name for name, average in self.tensors.items() if average.numel()]
        self._averages, self._weights = [self.tensors[name] for name in held], [weights[name] for name in held]

    def update(self, step: int) -> None:
        if self._averages:
            # A young average follows closely, or the initial weights would haunt a short run.
            torch._foreach_lerp_(self._averages, self._weights, 1 - min(self._decay, step / (step + 9)))

    def overwrite_weights(self) -> None:
        if self._averages:
            torch._foreach_copy_(self._weights, self._averages)
