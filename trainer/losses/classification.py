"""A probe's losses, on `scores` and multi-hot `targets`. Under mixup, `shares` say how much of a sample is itself."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dali_pipe.loading.batch import Batch
from trainer.losses.loss import Outputs, Term, Value
from trainer.runtime.ranks import Ranks


def mix_with_mirror(rows: Tensor, shares: Tensor) -> Tensor:
    """Mixup: row i keeps its share of itself, and takes the rest from the row as far from the other end."""
    return torch.lerp(rows.flip(0), rows, shares.view(-1, *[1] * (rows.ndim - 1)))


def _mixed(targets: Tensor, outputs: Outputs) -> Tensor:
    return mix_with_mirror(targets, outputs["shares"]) if "shares" in outputs else targets


class CrossEntropy(Term):
    """The first label counts, and a sample with none counts for nothing."""

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Value:
        targets = outputs["targets"]
        first = torch.zeros_like(targets).scatter_(1, targets.argmax(1, keepdim=True), 1) * targets
        return F.cross_entropy(outputs["scores"], _mixed(first, outputs)), {}


class BinaryCrossEntropy(Term):
    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Value:
        return F.binary_cross_entropy_with_logits(outputs["scores"], _mixed(outputs["targets"], outputs)), {}


class SquaredError(Term):
    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Value:
        return F.mse_loss(outputs["scores"], _mixed(outputs["targets"], outputs)), {}


PROBE_LOSSES = {"ce": CrossEntropy, "bce": BinaryCrossEntropy, "mse": SquaredError}
