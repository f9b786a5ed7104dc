"""A moving average of the weights."""

from collections.abc import Mapping

import torch
from torch import Tensor


class MovingAverage:
    """With a decay of 0 it holds nothing."""

    def __init__(self, weights: Mapping[str, Tensor], decay: float) -> None:
        self._weights, self._decay = list(weights.values()), decay
        self.tensors = {name: weight.detach().clone() for name, weight in weights.items()} if decay else {}

    def update(self, step: int) -> None:
        if self._decay:
            # A young average follows closely, or the initial weights would haunt a short run.
            decay = min(self._decay, step / (step + 9))
            torch._foreach_lerp_(list(self.tensors.values()), self._weights, 1 - decay)
