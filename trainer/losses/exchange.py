"""Moving rows between the ranks' devices."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.runtime.ranks import Ranks

# Renamed within torch 2.11 to 2.14. The forms that take lists make NCCL copy once for each rank.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def all_gather(tensor: Tensor, ranks: Ranks) -> Tensor:
    if ranks.size == 1:
        return tensor
    gathered = tensor.new_empty(ranks.size * len(tensor), *tensor.shape[1:])
    all_gather_single(gathered, tensor.contiguous())
    return gathered


def reduce_scatter(tensor: Tensor, ranks: Ranks) -> Tensor:
    if ranks.size == 1:
        return tensor
    of_rank = tensor.new_empty(len(tensor) // ranks.size, *tensor.shape[1:])
    reduce_scatter_single(of_rank, tensor)
    return of_rank


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return all_gather(tensor, ranks)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return reduce_scatter(upstream.contiguous(), ctx.ranks), None


def gather_for_own_part(tensor: Tensor, ranks: Ranks) -> Tensor:
    """For a loss of which each rank takes its own part. A row gets the sum of all ranks' gradients."""
    return tensor if ranks.size == 1 else _Gathered.apply(tensor, ranks)


def gather_with_gradient(tensor: Tensor, ranks: Ranks) -> Tensor:
    """For a loss that every rank takes on the whole batch, and so needs no exchange on the way back.

    Each row's gradient arises on one rank only, and the exchange will divide it by the number of ranks.
    """
    if ranks.size == 1:
        return tensor
    parts = list(all_gather(tensor.detach(), ranks).split(len(tensor)))
    if tensor.requires_grad:
        parts[ranks.rank] = local = tensor.view_as(tensor)
        local.register_hook(lambda gradient: gradient * ranks.size)
    return torch.cat(parts)
