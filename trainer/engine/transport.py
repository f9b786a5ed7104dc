"""Averaging a bucket's gradients onto their owners, and handing the owners' new weights back to all.

Together the two move as many bytes as an all-reduce of the gradients would.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.engine.buckets import Bucket
from trainer.losses.exchange import all_gather_single, reduce_scatter_single
from trainer.runtime.ranks import Ranks
from trainer.runtime.shard_group import ShardGroup


class Transport:
    def __init__(self, ranks: Ranks, group: ShardGroup) -> None:
        self._ranks, self._group = ranks, group
        self._under_way: list[Any] = []

    def start_averaging(self, bucket: Bucket) -> None:
        raise NotImplementedError

    def finish_averaging(self) -> None:
        """Afterwards the `own_gradients` of each started bucket are the mean over all ranks."""
        self._wait()

    def gather_weights(self, buckets: Sequence[Bucket]) -> None:
        raise NotImplementedError

    def _wait(self) -> None:
        """On a GPU only the current stream waits."""
        while self._under_way:
            self._under_way.pop(0).wait()


class Collectives(Transport):
    """For NCCL. All of them work in place."""

    def __init__(self, ranks: Ranks, group: ShardGroup) -> None:
        super().__init__(ranks, group)
        self._streams = torch.get_device_module(ranks.device)
        self._between_stages = self._streams.Stream() if group.across else None

    def start_averaging(self, bucket: Bucket) -> None:
        group, shard, mean = self._group, bucket.own_gradients, dist.ReduceOp.AVG
        if group.size == 1:  # NCCL's mean over a single rank can be wrong
            self._under_way.append(dist.all_reduce(shard, mean, group.across, async_op=True))
            return
        work: Any = reduce_scatter_single(shard, bucket.gradients, mean, group.within, async_op=True)
        if group.across:
            with self._streams.stream(self._between_stages):  # or the backward pass would wait too
                work.wait()
                work = dist.all_reduce(shard, mean, group.across, async_op=True)
        self._under_way.append(work)

    def gather_weights(self, buckets: Sequence[Bucket]) -> None:
        if self._group.size > 1:
            for bucket in buckets:
                all_gather_single(bucket.weights, bucket.own_weights, self._group.within)


class Messages(Transport):
    """For gloo, whose reduce-scatter and all-gather copy the whole buffer. Ranks are added up in their order."""

    def __init__(self, ranks: Ranks, group: ShardGroup) -> None:
        super().__init__(ranks, group)
        self._terms: dict[Bucket, list[Tensor]] = {}  # each rank's gradients for this rank's part
        self._started: list[Bucket] = []

    def start_averaging(self, bucket: Bucket) -> None:
        ranks, shard = self._ranks, bucket.own_gradients
        if bucket not in self._terms:
            self._terms[bucket] = [
                shard if rank == ranks.rank else torch.empty_like(shard) for rank in range(ranks.size)
            ]
        for rank, term in enumerate(self._terms[bucket]):
            self._swap(rank, bucket.part(bucket.gradients, rank % self._group.size), term)
        self._started.append(bucket)

    def finish_averaging(self) -> None:
        self._wait()
        for bucket in self._started:
            torch.div(functools.reduce(Tensor.add_, self._terms[bucket]), self._ranks.size, out=bucket.own_gradients)
        self._started = []

    def gather_weights(self, buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            for index in range(self._group.size):
                self._swap(self._group.first_rank + index, bucket.own_weights, bucket.part(bucket.weights, index))
        self._wait()

    def _swap(self, rank: int, sent: Tensor, received: Tensor) -> None:
        if rank != self._ranks.rank:
            self._under_way += [dist.irecv(received, rank), dist.isend(sent, rank)]


TRANSPORTS: dict[str, type[Transport]] = {"cuda": Collectives, "cpu": Messages}
