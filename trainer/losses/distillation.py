"""Learning from a teacher's cached embeddings: its similarities, and the embeddings themselves."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dali_pipe.loading.batch import Batch
from trainer.losses.contrastive import ClipLoss
from trainer.losses.exchange import all_gather
from trainer.losses.loss import Outputs, Term, Value
from trainer.losses.tiles import Gradients, Pairs, divergence
from trainer.runtime.ranks import Ranks


def _taught(batches: Sequence[Batch], tower: str) -> Tensor:
    return F.normalize(torch.cat([batch.arrays[f"teacher_{tower}"] for batch in batches]).float(), dim=-1)


class Divergence(ClipLoss):
    """KL from the teacher's softmax, in both directions."""

    def __init__(self, teacher_scale: float) -> None:
        super().__init__()
        self._scale = teacher_scale

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Value:
        media, text = _taught(batches, "media"), all_gather(_taught(batches, "text"), ranks)
        scale = media.new_full((), self._scale)
        self._teacher = Pairs(media, text, ranks.rank * len(media), None, scale, scale * 0)
        return super().__call__(outputs, batches, ranks)

    def rank_part(self, pairs: Pairs, ranks: Ranks, gradients: Gradients | None = None) -> tuple[Tensor, float]:
        assert gradients
        return divergence(pairs, self._teacher, ranks, gradients, self._work), ranks.size / len(pairs.columns) / 2


class CosineDistance(Term):
    """The mean of both towers', from the teacher's embeddings."""

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Value:
        media, text = (outputs[f"projected_{tower}"] * _taught(batches, tower) for tower in ("media", "text"))
        return 1 - (media + text).sum(1).mean() / 2, {}
