"""The contrastive losses: CLIP's, multi-positive and SigLIP's."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dali_pipe.batch import Batch
from trainer.losses.exchange import all_gather, reduce_scatter
from trainer.losses.loss import BuiltInLoss, Outputs
from trainer.losses.tiles import Gradients, Pairs, TileWork, sigmoid_loss, softmax_loss
from trainer.runtime.ranks import Ranks


class ClipLoss(BuiltInLoss):
    whole_batch = True
    groups_by_id = False

    def __init__(self) -> None:
        self._work = TileWork()

    def compile(self, compile: Callable[[Callable], Callable]) -> None:
        self._work = TileWork(*map(compile, TileWork()))

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Tensor:
        terms = (outputs[name] for name in ("media", "text", "logit_scale", "logit_bias", "pair_ids"))
        return _WithGradients.apply(*terms, self, ranks)

    def rank_part(self, pairs: Pairs, ranks: Ranks, gradients: Gradients | None = None) -> tuple[Tensor, float]:
        """A sum, and the factor that makes the ranks' mean of it the global loss."""
        return softmax_loss(pairs, ranks, gradients, self._work), ranks.size / len(pairs.columns) / 2

    def of_set(self, outputs: Outputs, ranks: Ranks) -> float:
        """The loss of a validation set, which every rank holds whole."""
        media, ids = outputs["media"], outputs["pair_ids"] if self.groups_by_id else None
        own = slice(len(media) * ranks.rank // ranks.size, len(media) * (ranks.rank + 1) // ranks.size)
        pairs = Pairs(media[own], outputs["text"], own.start, ids, outputs["logit_scale"], outputs["logit_bias"])
        total, factor = self.rank_part(pairs, ranks)
        return ranks.sum([total.item() * factor])[0] / ranks.size

    def at_chance(self, size: int) -> float:
        """The loss of a model that has learned nothing, on a batch of this size."""
        return math.log(size)


class MultiPositiveLoss(ClipLoss):
    groups_by_id = True


class SigLipLoss(ClipLoss):
    def rank_part(self, pairs: Pairs, ranks: Ranks, gradients: Gradients | None = None) -> tuple[Tensor, float]:
        return sigmoid_loss(pairs, gradients, self._work), ranks.size / len(pairs.columns)

    def at_chance(self, size: int) -> float:
        # The best that it can do blind is to give every pair the chance 1 / size.
        return math.log(size) + ((1 - size) * math.log1p(-1 / size) if size > 1 else 0)


CONTRASTIVE_LOSSES = {"clip": ClipLoss, "multi-positive": MultiPositiveLoss, "siglip": SigLipLoss}


class _WithGradients(torch.autograd.Function):
    """Averaged over ranks, the value and the parameters' gradients are those of the one global loss."""

    @staticmethod
    def forward(
        ctx: Any, media: Tensor, text: Tensor, scale: Tensor, bias: Tensor, ids: Tensor, loss: ClipLoss, ranks: Ranks
    ) -> Tensor:
        media, text, scale, bias = (tensor.detach() for tensor in (media, text, scale, bias))
        columns, groups = all_gather(text, ranks), all_gather(ids, ranks) if loss.groups_by_id else None
        pairs = Pairs(media, columns, ranks.rank * len(media), groups, scale, bias)
        gradients = Gradients.zeros(pairs)
        total, ctx.factor = loss.rank_part(pairs, ranks, gradients)
        by_scale = (gradients.rows * media).sum()
        by_text = reduce_scatter(gradients.columns, ranks)
        ctx.save_for_backward(gradients.rows.mul_(scale), by_text.mul_(scale), by_scale, gradients.bias)
        return total * ctx.factor

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        factor = upstream * ctx.factor
        return *(gradient * factor for gradient in ctx.saved_tensors), None, None, None
