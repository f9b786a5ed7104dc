"""The contrastive losses: CLIP's, multi-positive and SigLIP's."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dali_pipe.loading.batch import Batch
from trainer.losses.exchange import all_gather, reduce_scatter
from trainer.losses.loss import Outputs, Term, Value
from trainer.losses.matches import Matches
from trainer.losses.tiles import Gradients, Pairs, TileWork, sigmoid_loss, softmax_loss
from trainer.runtime.ranks import Ranks

IDS = ("media_ids", "pair_ids", "caption_ids")


class ClipLoss(Term):
    """Rows with equal images or captions have equal logits, so only groups need `MultiPositiveLoss`."""

    whole_batch = True
    ids: tuple[str, ...] = ()  # the outputs that name each sample's image, group and caption
    set_ids: tuple[str, ...] = IDS  # the same in validation, whose set may have groups where training has none

    def __init__(self) -> None:
        self._work = TileWork()

    def compile(self, compile: Callable[[Callable], Callable]) -> None:
        self._work = TileWork(*map(compile, TileWork()))

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Value:
        terms = (outputs[name] for name in ("media", "text", "logit_scale", "logit_bias"))
        return _WithGradients.apply(*terms, self._matches(outputs, ranks) if self.ids else None, self, ranks), {}

    def _matches(self, outputs: Outputs, ranks: Ranks) -> Matches:
        columns = [outputs.get(name, outputs["pair_ids"])[:, None] for name in self.ids]
        columns += [outputs["all_caption_ids"]] if "all_caption_ids" in outputs and self.ids == IDS else []
        images, groups, *captions = all_gather(torch.cat(columns, 1), ranks).T.contiguous()
        links = torch.stack([images.repeat(len(captions)), groups.repeat(len(captions)), torch.cat(captions)])
        return Matches.of(links, columns[0].flatten(), captions[0])

    def rank_part(self, pairs: Pairs, ranks: Ranks, gradients: Gradients | None = None) -> tuple[Tensor, float]:
        """A sum, and the factor that makes the ranks' mean of it the global loss."""
        return softmax_loss(pairs, ranks, gradients, self._work), ranks.size / len(pairs.columns) / 2

    def of_set(self, outputs: Outputs, ranks: Ranks) -> float:
        """Its `links` may cover further captions."""
        media, matches = outputs["media"], None
        of_rank = slice(len(media) * ranks.rank // ranks.size, len(media) * (ranks.rank + 1) // ranks.size)
        if self.set_ids:
            ids = torch.stack([outputs.get(name, outputs["pair_ids"]) for name in self.set_ids])
            matches = Matches.of(outputs.get("links", ids) if self.set_ids == IDS else ids, ids[0, of_rank], ids[2])
        pairs = Pairs(
            media[of_rank], outputs["text"], of_rank.start, matches, outputs["logit_scale"], outputs["logit_bias"]
        )
        total, factor = self.rank_part(pairs, ranks)
        return ranks.sum([total.item() * factor])[0] / ranks.size

    def at_chance(self, size: int, ranks: Ranks) -> float:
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
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, matches, loss, ranks = inputs
        media, text, scale, bias = (tensor.detach() for tensor in tensors)
        pairs = Pairs(media, all_gather(text, ranks), ranks.rank * len(media), matches, scale, bias)
        gradients = Gradients.zeros(pairs)
        total, ctx.factor = loss.rank_part(pairs, ranks, gradients)
        by_scale = (gradients.rows * media).sum()
        by_text = reduce_scatter(gradients.columns, ranks).mul_(scale)
        ctx.save_for_backward(gradients.rows.mul_(scale), by_text, by_scale, gradients.bias)
        return total * ctx.factor

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        factor = upstream * ctx.factor
        gradients = [gradient * factor for gradient in ctx.saved_tensors]
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))
