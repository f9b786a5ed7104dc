"""The scales of a --float8 run. They are state: saved, the same on all ranks, and fixed for the whole of a step."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dali_pipe.base.errors import InputError
from trainer.models.float8 import ALIGNMENT, FORMATS, Float8Linear, peaks_in, scale_table
from trainer.models.token_linear import TokenLinear
from trainer.tasks.task import Task

_HEADROOM = (4, 2, 64)  # how far an input, a weight and a gradient may outgrow their peaks before they saturate
# In a step. If a peak followed a spike all the way, the ordinary values after it would round to zero.
_GREATEST_RISE, _GREATEST_FALL = 4.0, 0.9
# A gradient that rounded to zero hides those behind it until the next pass.
CALIBRATION_PASSES = 3


class Float8Scales:
    """Makes the blocks' linear layers `Float8Linear`."""

    def __init__(self, task: Task) -> None:
        self._ranks, device = task.ranks, task.ranks.device
        modules = dict.fromkeys(module for block in task.encoder.layers().values() for module in block.modules())
        layers: list[Any] = [module for module in modules if _suits(module)]
        if not layers:
            raise InputError(f"--float8 has no effect: no block has a linear layer whose sides divide by {ALIGNMENT}")
        self.peaks = torch.zeros(len(layers), 3, device=device)  # 0 where none is known
        self.is_calibrated = False
        self._seen = torch.zeros_like(self.peaks)
        # A rank's gradients grow with the number of ranks, which a resumed run may change.
        self._units = torch.tensor([1.0, 1.0, self._ranks.size], device=device)
        limits = [torch.finfo(kind).max / headroom for kind, headroom in zip(FORMATS, _HEADROOM, strict=True)]
        self._limits = torch.tensor(limits, device=device) / self._units
        self._table = scale_table(torch.ones_like(self.peaks))
        self._rows = [row.detach().requires_grad_() for row in self._table]
        self._nothing = torch.zeros_like(self._table[0])
        for layer, row in zip(layers, self._rows, strict=True):
            layer.__class__, layer.scales = Float8Linear, row

    @torch.no_grad()
    def collect(self) -> None:
        """After each backward pass, since autograd would add up the peaks of several."""
        seen = peaks_in(torch.stack([self._nothing if row.grad is None else row.grad for row in self._rows]))
        self._seen = self._seen.maximum(seen.nan_to_num(0, posinf=0))
        for row in self._rows:
            row.grad = None

    def update(self, skipped: Tensor) -> None:
        """After a step's last backward pass. Until they are calibrated, the peaks follow without limit."""
        seen, self._seen = self._seen / self._units, torch.zeros_like(self._seen)
        if self._ranks.size > 1:
            dist.all_reduce(seen, dist.ReduceOp.MAX)
        peaks = self.peaks
        followed = seen.clamp(_GREATEST_FALL * peaks, _GREATEST_RISE * peaks) if self.is_calibrated else seen
        self._set(torch.where(skipped | (seen == 0), peaks, torch.where(peaks > 0, followed, seen)))

    def load(self, peaks: Tensor | None) -> None:
        if peaks is not None and peaks.shape == self.peaks.shape and peaks.any():
            self._set(peaks.to(self.peaks.device))
            self.is_calibrated = True

    def _set(self, peaks: Tensor) -> None:
        self.peaks.copy_(peaks)
        # Powers of two, so that a value in range rounds the same under any of them.
        exponents = (self._limits / peaks).log2().floor().clamp(-60, 60)
        self._table.copy_(scale_table(torch.where(peaks > 0, exponents, 0).exp2()))


def _suits(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, TokenLinear, Float8Linear) and not any(
        side % ALIGNMENT for side in module.get_parameter("weight").shape
    )
