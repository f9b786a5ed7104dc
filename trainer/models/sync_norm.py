"""Batch norm over all ranks' samples. torch's own works only on GPUs, where no test here could check it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        dist.all_reduce(total := values.contiguous().clone())
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.apply(gradient)


class SyncedNorm(nn.modules.batchnorm._BatchNorm):
    def _check_input_dim(self, input: Tensor) -> None:
        pass

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        assert self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None
        x = input.float().movedim(1, -1)
        rows = x.reshape(-1, x.shape[-1])
        sums = _SumOverRanks.apply(torch.cat([rows.sum(0), rows.new_full((1,), len(rows))]))
        count = sums[-1].detach()
        mean = sums[:-1] / count
        variance = _SumOverRanks.apply((rows - mean).square().sum(0)) / count
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum or 0.1)
            self.running_var.lerp_(variance * count / (count - 1), self.momentum or 0.1)
            self.num_batches_tracked += 1
        x = (x - mean) * (variance + self.eps).rsqrt()
        return (x * self.weight + self.bias if self.affine else x).movedim(-1, 1).to(input.dtype)


def synchronise_batch_norm(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) in (nn.BatchNorm1d, nn.BatchNorm2d):
            module.__class__ = SyncedNorm  # the same parameters and buffers, under the same names
