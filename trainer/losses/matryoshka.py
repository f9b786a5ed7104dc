"""Training an embedding's first dimensions to stand alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from dali_pipe.loading.batch import Batch
from trainer.losses.loss import Outputs, Term, Value
from trainer.runtime.ranks import Ranks

_EMBEDDINGS = {"media", "text", "further_media", "further_text"}


class Matryoshka(Term):
    """The mean of another term over several widths, each of which is logged."""

    def __init__(self, term: Term, widths: Sequence[int]) -> None:
        self._term, self._widths = term, widths
        self.whole_batch, self.is_own = term.whole_batch, term.is_own

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Value:
        values, metrics = {}, dict[str, Any]()
        for width in self._widths:
            cut = {
                name: F.normalize(outputs[name][..., :width], dim=-1) for name in sorted(_EMBEDDINGS & outputs.keys())
            }
            values[f"width_{width}_loss"], metrics = self._term(outputs | cut, batches, ranks)
        return torch.stack(list(values.values())).mean(), metrics | values

    def begin_step(self, step: int) -> None:
        self._term.begin_step(step)

    def compile(self, compile: Callable[[Callable], Callable]) -> None:
        self._term.compile(compile)

    def of_set(self, outputs: Outputs, ranks: Ranks) -> float | None:
        return self._term.of_set(outputs, ranks)

    def at_chance(self, size: int, ranks: Ranks) -> float | None:
        return self._term.at_chance(size, ranks)
