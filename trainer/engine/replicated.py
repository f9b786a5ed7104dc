"""The default on several ranks: data parallelism with a sharded optimizer."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from dali_pipe.base.errors import InputError
from dali_pipe.loading.batch import Batch
from trainer.engine.buckets import Bucket, bucket_contents
from trainer.engine.compiling import chunk_bytes
from trainer.engine.parallel import OneRank
from trainer.engine.reducer import Reducer
from trainer.engine.transport import TRANSPORTS
from trainer.losses.loss import Outputs
from trainer.optim.sharding import BLOCK, in_memory_order
from trainer.runtime.shard_group import this_node
from trainer.tasks.task import Task


class Replicated(OneRank):
    """Each rank has all the weights, and the ranks of a node each update a part of them."""

    def __init__(self, task: Task, bf16_gradients: bool) -> None:
        super().__init__(task)
        self._check_that_ranks_agree()
        self.group, dtype = this_node(self.ranks), torch.bfloat16 if bf16_gradients else None
        self._buckets = [Bucket(lot, self.group, dtype) for lot in bucket_contents(task, self.trained)]
        untrained = [weight.detach() for name, weight in self.weights.items() if name not in self.trained]
        for tensor in (*(bucket.weights for bucket in self._buckets), *untrained):
            dist.broadcast(dense := tensor.contiguous(), 0)
            tensor.copy_(dense)
        for bucket in self._buckets:
            self.trained |= bucket.shards
            self.shardings |= bucket.shardings
        self._transport = TRANSPORTS[self.ranks.device.type](self.ranks, self.group)
        self.note_freezing()

    def _check_that_ranks_agree(self) -> None:
        signature = {(name, weight.shape, weight.dtype, weight.requires_grad) for name, weight in self.weights.items()}
        first = self.ranks.broadcast(signature, 0)
        odd = min((name for name, *_ in signature ^ first), default=None)
        for rank, name in enumerate(self.ranks.gather(odd)):
            if name:
                raise InputError(f"ranks 0 and {rank} have built different models: they disagree on {name}")

    def note_freezing(self) -> None:
        self._reducer = Reducer(self._buckets, self._transport, self.ranks)
        self._for_compiler = types.SimpleNamespace(bucket_bytes_cap=chunk_bytes(self.task))

    def forward(self, batch: Batch) -> Outputs:
        # The compiler cuts its graph into chunks only where it finds DDP at work, and this is all that it asks of it.
        ddp: Any = DistributedDataParallel
        ddp._active_ddp_module = self._for_compiler
        try:
            return self.task(batch)
        finally:
            ddp._active_ddp_module = None

    @contextlib.contextmanager
    def exchanging(self, enabled: bool) -> Iterator[None]:
        self._reducer.is_listening = enabled
        try:
            yield
        finally:
            self._reducer.is_listening = False

    def finish_backward(self) -> None:
        missing = self._reducer.finish()
        if self.task.has_own_forward:  # which may use a weight on some ranks only, as with experts or dropped layers
            users = self.ranks.sum([name not in missing for name in self.trained])
            unused = {name for name, count in zip(self.trained, users, strict=True) if not count}
        else:
            unused = {name for name in missing if not self.weights[name].requires_grad}
        for bucket in self._reducer.buckets:
            for name, shard in bucket.shards.items():
                shard.grad = None if name in unused else bucket.shard_gradients[name]

    def gradient_norm(self) -> Tensor:
        # Block by block and then in float64, so that the result does not depend on where the cuts are.
        blocks = [bucket.mean_gradients.view(-1, BLOCK) for bucket in self._reducer.buckets]
        squared = torch.cat([torch.linalg.vector_norm(rows, dim=1) for rows in blocks]).double().square().sum()
        # Nodes that rounded differently would drift apart, so the first speaks for all.
        dist.all_reduce(squared.zero_() if self.group.first_rank else squared)
        return squared.sqrt().float()

    def adopt_weights(self) -> None:
        for bucket in self._buckets:
            bucket.adopt_weights()

    def gather_weights(self, frozen_too: bool = False) -> None:
        self._transport.gather_weights(self._buckets if frozen_too else self._reducer.buckets)

    def _bounds(self, shard: Tensor, name: str) -> list[int]:
        """A shard is flat, and what is kept for each of its blocks has a row for each."""
        return [-(-bound // (BLOCK if shard.ndim == 2 else 1)) for bound in self.shardings[name].bounds]

    def whole(self, shard: Tensor, name: str) -> Tensor:
        if shard.ndim == 0:
            return shard
        bounds, group = self._bounds(shard, name), self.group
        whole = shard.new_empty(bounds[-1], *shard.shape[1:])
        for index, part in enumerate(whole.tensor_split(bounds[1:-1])):
            if len(part):
                dist.broadcast(
                    part.copy_(shard) if index == group.index else part, group.first_rank + index, group.within
                )
        return whole if shard.ndim == 2 else self.shardings[name].shaped(whole)

    def load(self, shard: Tensor, whole: Tensor, name: str) -> None:
        if shard.ndim == 1:
            sharding = self.shardings[name]
            if whole.stride() != sharding.stride:
                whole = whole.new_empty_strided(sharding.shape, sharding.stride).copy_(whole)
            whole = in_memory_order(whole)
        index = self.group.index
        shard.copy_(whole[slice(*self._bounds(shard, name)[index : index + 2])] if shard.ndim else whole)
