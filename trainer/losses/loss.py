"""What a loss is to the step: weighted terms, all under one contract."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dali_pipe.loading.batch import Batch
from trainer.runtime.ranks import Ranks

Outputs = dict[str, Tensor]
Value = tuple[Tensor, dict[str, Any]]  # a loss, and metrics to log beside it


class Term:
    """From this rank's outputs to this rank's loss; the ranks' mean is the step's. It has no parameters."""

    whole_batch = False  # whether a sample's loss depends on the others, so that it needs all micro-batches at once
    is_own = False  # whether it runs a user's code, which may draw random numbers

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Value:
        raise NotImplementedError

    def begin_step(self, step: int) -> None:
        """Steps count from 1."""

    def compile(self, compile: Callable[[Callable], Callable]) -> None:
        """For a term with enough arithmetic to gain from it."""

    def of_set(self, outputs: Outputs, ranks: Ranks) -> float | None:
        """The loss of a validation set, which every rank holds whole. None if the term cannot tell."""
        return None

    def at_chance(self, size: int, ranks: Ranks) -> float | None:
        """The loss of a model that has learned nothing, on the latest batch. All ranks ask together."""
        return None


class Around(Term):
    """A term that calls another on other outputs."""

    def __init__(self, term: Term) -> None:
        self.term, self.whole_batch, self.is_own = term, term.whole_batch, term.is_own

    def begin_step(self, step: int) -> None:
        self.term.begin_step(step)

    def compile(self, compile: Callable[[Callable], Callable]) -> None:
        self.term.compile(compile)

    def of_set(self, outputs: Outputs, ranks: Ranks) -> float | None:
        return self.term.of_set(outputs, ranks)

    def at_chance(self, size: int, ranks: Ranks) -> float | None:
        return self.term.at_chance(size, ranks)


class Weighted(NamedTuple):
    name: str
    term: Term
    weight: float = 1.0


class WeightedSum(Term):
    """Several terms are logged too, each as NAME_loss. The first is the one that validation reports."""

    def __init__(self, parts: Sequence[Weighted]) -> None:
        self._parts, self._terms = parts, [part.term for part in parts]
        self.whole_batch = any(term.whole_batch for term in self._terms)
        self.is_own = any(term.is_own for term in self._terms)

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Value:
        values = [term(outputs, batches, ranks) for term in self._terms]
        if len(values) == 1 and self._parts[0].weight == 1:
            return values[0]
        metrics: dict[str, Any] = {}
        for part, (value, logged) in zip(self._parts, values, strict=True):
            metrics |= logged | {f"{part.name}_loss": value}
        weighted = [part.weight * value for part, (value, _) in zip(self._parts, values, strict=True)]
        return torch.stack(weighted).sum(), metrics

    def begin_step(self, step: int) -> None:
        for term in self._terms:
            term.begin_step(step)

    def compile(self, compile: Callable[[Callable], Callable]) -> None:
        for term in self._terms:
            term.compile(compile)

    def of_set(self, outputs: Outputs, ranks: Ranks) -> float | None:
        return self._terms[0].of_set(outputs, ranks)

    def at_chance(self, size: int, ranks: Ranks) -> float | None:
        return self._terms[0].at_chance(size, ranks) if len(self._terms) == 1 else None
