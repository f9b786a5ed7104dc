"""Learning from a teacher's stored embeddings: its similarities, and the embeddings themselves."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dali_pipe.loading.batch import Batch
from trainer.losses.contrastive import ClipLoss
from trainer.losses.exchange import all_gather
from trainer.losses.loss import BuiltInLoss, Outputs
from trainer.losses.tiles import Gradients, Pairs, divergence
from trainer.runtime.ranks import Ranks


class _Divergence(ClipLoss):
    teacher: Pairs  # of the step in progress

    def rank_part(self, pairs: Pairs, ranks: Ranks, gradients: Gradients | None = None) -> tuple[Tensor, float]:
        assert gradients
        return divergence(pairs, self.teacher, ranks, gradients, self._work), ranks.size / len(pairs.columns) / 2


class DistillationLoss(BuiltInLoss):
    """(1 - weight) * contrastive + weight * KL + feature_weight * the two towers' mean cosine distance"""

    whole_batch = True

    def __init__(self, contrastive: ClipLoss, teacher_scale: float, weight: float, feature_weight: float) -> None:
        self._contrastive, self._divergence = contrastive, _Divergence()
        self._scale, self._weight, self._feature_weight = teacher_scale, weight, feature_weight

    def compile(self, compile: Callable[[Callable], Callable]) -> None:
        self._contrastive.compile(compile)
        self._divergence.compile(compile)

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Tensor:
        media, text = (
            F.normalize(torch.cat([batch.arrays[f"teacher_{tower}"] for batch in batches]).float(), dim=-1)
            for tower in ("media", "text")
        )
        scale = media.new_full((), self._scale)
        self._divergence.teacher = Pairs(
            media, all_gather(text, ranks), ranks.rank * len(media), None, scale, scale * 0
        )
        own, taught = (loss(outputs, batches, ranks) for loss in (self._contrastive, self._divergence))
        cosines = (outputs["projected_media"] * media + outputs["projected_text"] * text).sum(1).mean() / 2
        return torch.lerp(own, taught, self._weight) + self._feature_weight * (1 - cosines)

    def of_set(self, outputs: Outputs, ranks: Ranks) -> float:
        """Validation has no teacher."""
        return self._contrastive.of_set(outputs, ranks)
