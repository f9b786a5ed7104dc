"""Muon's Newton-Schulz iterations. They need whole matrices, so each is sent to one owner and back."""

import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.optim.sharding import Sharding
from trainer.runtime.shard_group import ShardGroup

_COEFFICIENTS, _ITERATIONS = [(3.4445, -4.7750, 2.0315)], 5


def sides(matrix: Sharding) -> tuple[int, int]:
    return matrix.shape[0], matrix.numel // matrix.shape[0]


def arithmetic(matrix: Sharding) -> int:
    """An iteration's multiplications."""
    short, long = sorted(sides(matrix))
    return short * short * (2 * long + short)


def owners(matrices: Sequence[Sharding], ranks: int) -> list[int]:
    """Runs of equal arithmetic. Neighbours have one shape, so a rank gets a few large batches."""
    costs = [arithmetic(matrix) for matrix in matrices]
    ends, total = itertools.accumulate(costs), sum(costs)
    return [(2 * end - cost) * ranks // (2 * total) for end, cost in zip(ends, costs, strict=True)]


class Orthogonaliser:
    """Takes this rank's shards of some matrices, end to end, and gives those of the nearest orthogonal matrices."""

    def __init__(self, matrices: Sequence[Sharding], group: ShardGroup) -> None:
        holders = range(len(matrices[0].bounds) - 1)
        self._group = group if len(holders) > 1 else ShardGroup()
        owner_of = list(zip(matrices, owners(matrices, len(holders)), strict=True))
        owned = [matrix for matrix, owner in owner_of if owner == self._group.index]
        self._sent = [0] * len(holders)
        for matrix, owner in owner_of:
            self._sent[owner] += matrix.held_by(self._group.index)
        self._received = [sum(matrix.held_by(holder) for matrix in owned) for holder in holders]
        # Parts arrive sorted by their holder, and are needed by their matrix.
        parts = {(at, holder): matrix.held_by(holder) for holder in holders for at, matrix in enumerate(owned)}
        self._by_holder = {part: size for part, size in parts.items() if size}
        self._by_matrix = dict(sorted(self._by_holder.items()))
        self._batches = [list(run) for _, run in itertools.groupby(owned, lambda matrix: (matrix.shape, matrix.stride))]

    def __call__(self, shards: Tensor) -> Tensor:
        """All ranks of the group must call."""
        values = shards.flatten().to(torch.bfloat16 if shards.is_cuda else torch.float32)  # most CPUs are slow in bf16
        values = _rearranged(self._exchanged(values, self._sent, self._received), self._by_holder, self._by_matrix)
        for batch, run in zip(self._batches, values.split([len(b) * b[0].numel for b in self._batches]), strict=True):
            stacked = run.as_strided((len(batch), *batch[0].shape), (batch[0].numel, *batch[0].stride))
            stacked.copy_(_newton_schulz(stacked.flatten(2)).reshape(stacked.shape))
        return self._exchanged(_rearranged(values, self._by_matrix, self._by_holder), self._received, self._sent)

    def _exchanged(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if self._group.size == 1:
            return values
        dist.all_to_all_single(arrived := values.new_empty(sum(received)), values, received, sent, self._group.within)
        return arrived


def _rearranged(values: Tensor, sizes: dict[tuple[int, int], int], order: dict[tuple[int, int], int]) -> Tensor:
    if list(sizes) == list(order):
        return values
    parts = dict(zip(sizes, values.split(list(sizes.values())), strict=True))
    return torch.cat([parts[part] for part in order])


def _newton_schulz(matrices: Tensor) -> Tensor:
    from timm.optim.muon import zeropower_via_newtonschulz

    return zeropower_via_newtonschulz(matrices, _ITERATIONS, _COEFFICIENTS, dtype=matrices.dtype)
