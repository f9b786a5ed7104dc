"""The contrastive losses: CLIP's, multi-positive and SigLIP's."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dali_pipe.loading.batch import Batch
from trainer.losses.exchange import all_gather, reduce_scatter
from trainer.losses.loss import BuiltInLoss, Outputs
from trainer.losses.matches import Matches
from trainer.losses.tiles import Gradients, Pairs, TileWork, sigmoid_loss, softmax_loss
from trainer.runtime.ranks import Ranks

IDS = ("media_ids", "pair_ids", "caption_ids")


class ClipLoss(BuiltInLoss):
    """Rows with equal images or captions have equal logits, so only groups need `MultiPositiveLoss`."""

    whole_batch = True
    ids: tuple[str, ...] = ()  # the outputs that name each sample's image, group and caption

    def __init__(self) -> None:
        self._work = TileWork()

    def compile(self, compile: Callable[[Callable], Callable]) -> None:
        self._work = TileWork(*map(compile, TileWork()))

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Tensor:
        matches = None
        if self.ids:
            own = torch.stack([outputs.get(name, outputs["pair_ids"]) for name in self.ids], 1)
            links = all_gather(own, ranks).T.contiguous()
            matches = Matches.of(links, own[:, 0].contiguous(), links[2])
        terms = (outputs[name] for name in ("media", "text", "logit_scale", "logit_bias"))
        return _WithGradients.apply(*terms, matches, self, ranks)

    def rank_part(self, pairs: Pairs, ranks: Ranks, gradients: Gradients | None = None) -> tuple[Tensor, float]:
        """A sum, and the factor that makes the ranks' mean of it the global loss."""
        return softmax_loss(pairs, ranks, gradients, self._work), ranks.size / len(pairs.columns) / 2

    def of_set(self, outputs: Outputs, ranks: Ranks) -> float:
        """The loss of a validation set, which every rank holds whole. Its `links` may cover further captions."""
        media, ids = outputs["media"], torch.stack([outputs.get(name, outputs["pair_ids"]) for name in IDS])
        own = slice(len(media) * ranks.rank // ranks.size, len(media) * (ranks.rank + 1) // ranks.size)
        matches = Matches.of(outputs.get("links", ids), ids[0, own], ids[2])
        pairs = Pairs(media[own], outputs["text"], own.start, matches, outputs["logit_scale"], outputs["logit_bias"])
        total, factor = self.rank_part(pairs, ranks)
        return ranks.sum([total.item() * factor])[0] / ranks.size

    def at_chance(self, size: int, ranks: Ranks) -> float:
        """The loss of a model that has learned nothing, on the latest batch. All ranks ask together."""
        return math.log(size)


class MultiPositiveLoss(ClipLoss):
    ids = IDS


class SigLipLoss(ClipLoss):
    ids = IDS

    def rank_part(self, pairs: Pairs, ranks: Ranks, gradients: Gradients | None = None) -> tuple[Tensor, float]:
        total, self._positives = sigmoid_loss(pairs, gradients, self._work)
        return total, ranks.size / len(pairs.columns)

    def at_chance(self, size: int, ranks: Ranks) -> float:
        # The best that it can do blind is to give every pair the same chance: the share of positives.
        share = ranks.sum([self._positives.item()])[0] / size**2
        return -size * sum(chance * math.log(chance) for chance in (share, 1 - share) if chance > 0)


CONTRASTIVE_LOSSES = {"clip": ClipLoss, "multi-positive": MultiPositiveLoss, "siglip": SigLipLoss}


class _WithGradients(torch.autograd.Function):
    """Averaged over ranks, the value and the parameters' gradients are those of the one global loss."""

    @staticmethod
    def forward(
        ctx: Any,
        media: Tensor,
        text: Tensor,
        scale: Tensor,
        bias: Tensor,
        matches: Matches | None,
        loss: ClipLoss,
        ranks: Ranks,
    ) -> Tensor:
        media, text, scale, bias = (tensor.detach() for tensor in (media, text, scale, bias))
        pairs = Pairs(media, all_gather(text, ranks), ranks.rank * len(media), matches, scale, bias)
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
