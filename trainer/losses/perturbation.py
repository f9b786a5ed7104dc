"""AnyAttack's loss: an image under noise should look like the noise's target, and not like the batch's others."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from dali_pipe.loading.batch import Batch
from trainer.losses.loss import Outputs, Term, Value
from trainer.runtime.ranks import Ranks


class PerturbationLoss(Term):
    def __init__(self, temperatures: Sequence[float], steps: int) -> None:
        self._temperatures, self._steps, self._temperature = temperatures, steps, temperatures[0]

    def begin_step(self, step: int) -> None:
        first, last = self._temperatures  # the original sets it after each step, so it lags by one
        self._temperature = first * (last / first) ** (min(max(step - 2, 0), self._steps) / self._steps)

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Value:
        targets, seen = (F.normalize(outputs[name], dim=-1) for name in ("targets", "seen"))
        loss = F.cross_entropy(targets @ seen.T / self._temperature, torch.arange(len(seen), device=seen.device))
        return loss, {"temperature": self._temperature}
