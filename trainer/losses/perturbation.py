"""AnyAttack's loss: an image under noise should look like the noise's target, and not like the batch's others."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dali_pipe.loading.batch import Batch
from trainer.losses.loss import BuiltInLoss, Outputs
from trainer.runtime.ranks import Ranks


class PerturbationLoss(BuiltInLoss):
    def __init__(self, temperature: float) -> None:
        self.temperature = temperature

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Tensor:
        targets, seen = (F.normalize(outputs[name], dim=-1) for name in ("targets", "seen"))
        return F.cross_entropy(targets @ seen.T / self.temperature, torch.arange(len(seen), device=seen.device))
