"""A moving average of the weights."""

import contextlib
from collections.abc import Iterator, Mapping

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

    @contextlib.contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for weight, average in zip(self._weights, self.tensors.values(), strict=bool(self._decay)):
            held = weight.clone()
            weight.copy_(average)
            average.copy_(held)
