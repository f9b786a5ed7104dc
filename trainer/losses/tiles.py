"""The arithmetic of the contrastive losses over the global batch, in tiles.

A rank scores its own rows (media) against all columns (texts), once: the other direction needs only each column's
log-sum-exp, which the ranks combine. Gradients come from their closed forms, so no tile outlives its turn.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from trainer.losses.matches import Matches, match_mask
from trainer.runtime.ranks import Ranks

TILE_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 25}


class Pairs(NamedTuple):
    """One rank's rows against all columns. Row i belongs with column `first + i`."""

    rows: Tensor
    columns: Tensor
    first: int
    matches: Matches | None  # where other pairs are positives too
    scale: Tensor
    bias: Tensor

    @property
    def own(self) -> slice:
        return slice(self.first, self.first + len(self.rows))

    def spans(self) -> Iterator[slice]:
        """The columns of each tile."""
        width = max(1, TILE_ELEMENTS[self.rows.device.type] // max(1, len(self.rows)))
        return (slice(start, start + width) for start in range(0, len(self.columns), width))

    def row_spans(self) -> Iterator[slice]:
        """The rows of each tile, for work that needs all columns at once."""
        width = self.matches.links.shape[1] if self.matches else len(self.columns)
        height = max(1, TILE_ELEMENTS[self.rows.device.type] // width)
        return (slice(start, start + height) for start in range(0, max(1, len(self.rows)), height))

    def positives(self, span: slice, work: "TileWork") -> Tensor:
        """True for those of these rows' pairs that belong together."""
        if self.matches:
            return work.match_mask(self.matches.links, self.matches.rows[span], self.matches.columns)
        numbers = torch.arange(len(self.columns), device=self.rows.device)
        return numbers[self.own][span, None] == numbers


@dataclass
class Gradients:
    """Sums the tiles' gradients, leaving out the factor of the scale."""

    rows: Tensor
    columns: Tensor
    bias: Tensor

    @classmethod
    def zeros(cls, pairs: Pairs) -> "Gradients":
        return cls(*map(torch.zeros_like, (pairs.rows, pairs.columns, pairs.bias)))

    def add(self, span: slice, by_row: Tensor, by_column: Tensor) -> None:
        self.rows += by_row
        self.columns[span] += by_column


def _log_sums(rows: Tensor, columns: Tensor, scale: Tensor, so_far: Tensor) -> tuple[Tensor, Tensor]:
    logits = rows * scale @ columns.T
    return torch.logaddexp(so_far, logits.logsumexp(1)), logits.logsumexp(0)


def _softmax_gradients(
    rows: Tensor, columns: Tensor, scale: Tensor, by_row: Tensor, by_column: Tensor
) -> tuple[Tensor, Tensor]:
    logits = rows * scale @ columns.T
    by_logit = (logits - by_row[:, None]).exp_().add_(logits.sub_(by_column).exp_())
    return by_logit @ columns, by_logit.T @ rows


def _sigmoid_terms(
    rows: Tensor, columns: Tensor, scale: Tensor, bias: Tensor, positives: Tensor, with_gradients: bool
) -> list[Tensor]:
    """The loss, the number of positives, and then the gradients for rows, columns and bias."""
    signs = torch.where(positives, -1.0, 1.0)
    signed_logits = (rows * scale @ columns.T).add_(bias).mul_(signs)
    total = F.softplus(signed_logits, threshold=40).sum()
    if not with_gradients:
        return [total, positives.sum()]
    by_logit = signed_logits.sigmoid_().mul_(signs)
    return [total, positives.sum(), by_logit @ columns, by_logit.T @ rows, by_logit.sum()]


def _positive_terms(rows: Tensor, columns: Tensor, positives: Tensor, column_counts: Tensor) -> tuple[Tensor, Tensor]:
    """Each row and each column spreads a weight of 1 over its positives."""
    weights = positives.to(rows.dtype)
    weights = weights / weights.sum(1, keepdim=True) + weights / column_counts
    return weights @ columns, weights.T @ rows


def _divergence_terms(student: tuple[Tensor, ...], teacher: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """Each is rows, columns, scale and the two log-sum-exps. Gives the tile's sum, and its gradients."""
    logits, taught = (rows * scale @ columns.T for rows, columns, scale, _, _ in (student, teacher))
    chances, wanted = (
        (side - by_row[:, None]).exp_().add_((side - by_column).exp_())
        for side, (*_, by_row, by_column) in ((logits, student), (taught, teacher))
    )
    by_logit = chances.sub_(wanted)
    return taught.sub_(logits).mul_(wanted).sum(), by_logit @ student[1], by_logit.T @ student[0]


class TileWork(NamedTuple):
    """The arithmetic on one tile. Compiled tile by tile, it can never hold two tiles at once."""

    log_sums: Callable = _log_sums
    softmax_gradients: Callable = _softmax_gradients
    sigmoid_terms: Callable = _sigmoid_terms
    divergence_terms: Callable = _divergence_terms
    match_mask: Callable = match_mask
    positive_terms: Callable = _positive_terms


def _all_log_sums(pairs: Pairs, ranks: Ranks, work: TileWork) -> tuple[Tensor, Tensor]:
    """The log-sum-exp of each of this rank's rows, and of each column over all ranks."""
    rows, columns = pairs.rows, pairs.columns
    by_row = rows.new_full((len(rows),), -torch.inf)
    by_column = rows.new_empty(len(columns))
    for span in pairs.spans():
        by_row, by_column[span] = work.log_sums(rows, columns[span], pairs.scale, by_row)
    if ranks.size > 1:  # two reductions, because gathering would move ranks times as much
        dist.all_reduce(peak := by_column.clone(), dist.ReduceOp.MAX)
        dist.all_reduce(total := (by_column - peak).exp())
        by_column = peak + total.log()
    return by_row, by_column


def divergence(pairs: Pairs, teacher: Pairs, ranks: Ranks, gradients: Gradients, work: TileWork) -> Tensor:
    """This rank's part of the KL divergence from the teacher's softmax, summed over rows and over columns."""
    sides = [(side, *_all_log_sums(side, ranks, work)) for side in (pairs, teacher)]
    (_, by_row, by_column), (_, taught_by_row, taught_by_column) = sides
    total = (by_row - taught_by_row).sum() + (by_column - taught_by_column).sum() / ranks.size
    for span in pairs.spans():
        tiles = ((side.rows, side.columns[span], side.scale, rows, columns[span]) for side, rows, columns in sides)
        part, *parts = work.divergence_terms(*tiles)
        total += part
        gradients.add(span, *parts)
    return total


def softmax_loss(pairs: Pairs, ranks: Ranks, gradients: Gradients | None, work: TileWork) -> Tensor:
    """Twice this rank's part of the summed loss."""
    rows, columns = pairs.rows, pairs.columns
    by_row, by_column = _all_log_sums(pairs, ranks, work)
    if gradients:
        for span in pairs.spans():
            gradients.add(span, *work.softmax_gradients(rows, columns[span], pairs.scale, by_row, by_column[span]))
    return by_row.sum() + by_column.sum() / ranks.size - _positive_logits(pairs, ranks, gradients, work)


def _positive_logits(pairs: Pairs, ranks: Ranks, gradients: Gradients | None, work: TileWork) -> Tensor:
    """This rank's part of the sum, over rows and over columns, of their positives' mean logit."""
    rows = pairs.rows
    if not pairs.matches:
        if gradients:
            gradients.columns[pairs.own].sub_(rows, alpha=2)
            gradients.rows.sub_(pairs.columns[pairs.own], alpha=2)
        return 2 * (pairs.scale * (rows * pairs.columns[pairs.own]).sum())
    counts, total = rows.new_zeros(len(pairs.columns)), rows.new_zeros(())
    *earlier, last = pairs.row_spans()
    for span in (*earlier, last):
        counts += (kept := pairs.positives(span, work)).sum(0)
    if ranks.size > 1:
        dist.all_reduce(counts)
    for span in (last, *earlier):
        positives = kept if span is last else pairs.positives(span, work)
        by_row, by_column = work.positive_terms(rows[span], pairs.columns, positives, counts)
        total += (rows[span] * by_row).sum()
        if gradients:
            gradients.rows[span] -= by_row
            gradients.columns -= by_column
    return pairs.scale * total


def sigmoid_loss(pairs: Pairs, gradients: Gradients | None, work: TileWork) -> tuple[Tensor, Tensor]:
    """This rank's summed loss, and its number of positives."""
    total, count = pairs.rows.new_zeros(()), pairs.rows.new_zeros(())
    for span in pairs.row_spans():
        part, positives, *parts = work.sigmoid_terms(
            pairs.rows[span], pairs.columns, pairs.scale, pairs.bias, pairs.positives(span, work), gradients is not None
        )
        total += part
        count += positives
        if gradients:
            gradients.rows[span] += parts[0]
            gradients.columns += parts[1]
            gradients.bias += parts[2]
    return total, count
