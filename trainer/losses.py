"""Contrastive losses over the global batch, in tiles.

A rank scores its own rows (media) against all columns (texts), once: the other direction needs only each column's
log-sum-exp, which the ranks combine. Gradients come from their closed forms, so no tile outlives its turn.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from trainer.ranks import Ranks

TILE_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 25}
# Renamed within torch 2.11 to 2.14. The forms that take lists make NCCL copy once for each rank.
_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Pairs(NamedTuple):
    """One rank's rows against all columns. Row i belongs with column `first + i`."""

    rows: Tensor
    columns: Tensor
    first: int
    ids: Tensor | None  # of the columns, where equal ids are positives too
    scale: Tensor
    bias: Tensor

    @property
    def own(self) -> slice:
        return slice(self.first, self.first + len(self.rows))

    def tiles(self) -> Iterator[tuple[slice, Tensor]]:
        width = max(1, TILE_ELEMENTS[self.rows.device.type] // max(1, len(self.rows)))
        scaled = self.rows * self.scale
        for start in range(0, len(self.columns), width):
            span = slice(start, start + width)
            yield span, scaled @ self.columns[span].T


class Gradients:
    """Sums the tiles' gradients, leaving out the factor of the scale."""

    def __init__(self, pairs: Pairs) -> None:
        self.pairs = pairs
        self.rows, self.columns = torch.zeros_like(pairs.rows), torch.zeros_like(pairs.columns)
        self.bias = torch.zeros_like(pairs.bias)

    def add(self, span: slice, by_logit: Tensor) -> None:
        self.rows.addmm_(by_logit, self.pairs.columns[span])
        self.columns[span].addmm_(by_logit.T, self.pairs.rows)


def _sum_by_id(values: Tensor, ids: Tensor, wanted: Tensor, sorted_ids: Tensor) -> Tensor:
    """For each wanted id, the sum of the values that have it. Shapes do not depend on the data, so nothing waits."""
    sums = values.new_zeros(len(sorted_ids), *values.shape[1:])
    return sums.index_add_(0, torch.searchsorted(sorted_ids, ids), values)[torch.searchsorted(sorted_ids, wanted)]


def _softmax_loss(pairs: Pairs, ranks: Ranks, gradients: Gradients | None) -> Tensor:
    """Twice this rank's part of the summed loss."""
    rows, columns = pairs.rows, pairs.columns
    by_row = rows.new_full((len(rows),), -torch.inf)
    by_column = rows.new_full((len(columns),), -torch.inf)
    for span, logits in pairs.tiles():
        by_row = torch.logaddexp(by_row, logits.logsumexp(1))
        by_column[span] = logits.logsumexp(0)
    if ranks.size > 1:  # two reductions, because gathering would move ranks times as much
        dist.all_reduce(peak := by_column.clone(), dist.ReduceOp.MAX)
        dist.all_reduce(total := (by_column - peak).exp())
        by_column = peak + total.log()

    if gradients:
        for span, logits in pairs.tiles():
            gradients.add(span, (logits - by_row[:, None]).exp_().add_(logits.sub_(by_column[span]).exp_()))
    return by_row.sum() + by_column.sum() / ranks.size - 2 * _positive_logits(pairs, gradients)


def _positive_logits(pairs: Pairs, gradients: Gradients | None) -> Tensor:
    """The sum over rows of their positives' mean logit. It is linear in the features, so it needs no tiles."""
    rows, ids = pairs.rows, pairs.ids
    if ids is None:
        positives = pairs.columns[pairs.own]
        if gradients:
            gradients.columns[pairs.own].sub_(rows, alpha=2)
    else:
        known, own = ids.sort().values, ids[pairs.own]
        counts = _sum_by_id(rows.new_ones(len(ids), 1), ids, own, known)
        positives = _sum_by_id(pairs.columns, ids, own, known) / counts
        if gradients:
            gradients.columns.sub_(_sum_by_id(rows / counts, own, ids, known), alpha=2)
    if gradients:
        gradients.rows.sub_(positives, alpha=2)
    return pairs.scale * (rows * positives).sum()


def _sigmoid_loss(pairs: Pairs, gradients: Gradients | None) -> Tensor:
    total = pairs.rows.new_zeros(())
    for span, logits in pairs.tiles():
        wrongness = logits.add_(pairs.bias)
        positives = wrongness.diagonal(pairs.first - span.start).neg_()  # a view, and empty in most tiles
        total += F.softplus(wrongness, threshold=40).sum()
        if gradients:
            by_logit = wrongness.sigmoid_()
            positives.neg_()
            gradients.add(span, by_logit)
            gradients.bias += by_logit.sum()
    return total


def rank_loss(kind: str, pairs: Pairs, ranks: Ranks, gradients: Gradients | None = None) -> tuple[Tensor, float]:
    """A sum, and the factor that makes the ranks' mean of it the global loss."""
    if kind == "siglip":
        return _sigmoid_loss(pairs, gradients), ranks.size / len(pairs.columns)
    return _softmax_loss(pairs, ranks, gradients), ranks.size / len(pairs.columns) / 2


def all_gather(tensor: Tensor, ranks: Ranks) -> Tensor:
    if ranks.size == 1:
        return tensor
    gathered = tensor.new_empty(ranks.size * len(tensor), *tensor.shape[1:])
    _all_gather_single(gathered, tensor.contiguous())
    return gathered


def _reduce_scatter(tensor: Tensor, ranks: Ranks) -> Tensor:
    if ranks.size == 1:
        return tensor
    own = tensor.new_empty(len(tensor) // ranks.size, *tensor.shape[1:])
    _reduce_scatter_single(own, tensor)
    return own


class _ContrastiveLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, media: Tensor, text: Tensor, scale: Tensor, bias: Tensor, ids: Tensor | None, kind: str, ranks: Ranks
    ) -> Tensor:
        columns = all_gather(text, ranks)
        ids = None if ids is None else all_gather(ids, ranks)
        pairs = Pairs(media, columns, ranks.rank * len(media), ids, scale, bias)
        gradients = Gradients(pairs)
        total, factor = rank_loss(kind, pairs, ranks, gradients)
        by_scale = (gradients.rows * media).sum()
        by_text = _reduce_scatter(gradients.columns, ranks)
        ctx.save_for_backward(gradients.rows.mul_(scale), by_text.mul_(scale), by_scale, gradients.bias)
        ctx.factor = factor
        return total * factor

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * (upstream * ctx.factor) for gradient in ctx.saved_tensors), None, None, None


def contrastive_loss(
    kind: str, media: Tensor, text: Tensor, scale: Tensor, bias: Tensor, pair_ids: Tensor, ranks: Ranks
) -> Tensor:
    """This rank's loss. Averaged over ranks, it and the parameters' gradients are those of the one global loss."""
    ids = pair_ids if kind == "multi-positive" else None
    return _ContrastiveLoss.apply(media, text, scale, bias, ids, kind, ranks)
