"""Starting each bucket's exchange while the backward pass is still working on the others.

DDP's reducer can only all-reduce, and it lays its buckets out anew after a step, when the weights may no longer move.
"""

import functools
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from dali_pipe.base.errors import InputError
from trainer.engine.buckets import Bucket
from trainer.engine.transport import Transport
from trainer.runtime.ranks import Ranks


class Reducer:
    """For the weights that train now. Each rank starts the buckets in one order, which the first step shows."""

    def __init__(self, buckets: Sequence[Bucket], transport: Transport, ranks: Ranks) -> None:
        self._transport, self._ranks = transport, ranks
        trainable = {bucket: {name for name, p in bucket.parameters.items() if p.requires_grad} for bucket in buckets}
        self._expected = {bucket: names for bucket, names in trainable.items() if names}
        self.buckets = list(self._expected)
        self._order: list[Bucket] | None = None
        self._waiting: dict[Bucket, set[str]] = {}  # for these gradients; started buckets are not listed
        self._ready: list[Bucket] = []
        self._missing: list[str] = []
        self.is_listening = False
        # A user's module outlives the run, and must not keep the buckets alive.
        hear = functools.partial(Reducer._hear, weakref.proxy(self))
        # A hook runs on the stream that its node was made on. Kept from here, that is ours, whichever a model uses.
        self._nodes = []
        for bucket, names in self._expected.items():
            for name in names:
                parameter = bucket.parameters[name]
                self._nodes.append(torch.autograd.graph.get_gradient_edge(parameter).node)
                hook = parameter.register_post_accumulate_grad_hook(functools.partial(hear, bucket, name))
                weakref.finalize(self, hook.remove)
        self._reset()

    def _reset(self) -> None:
        self._waiting = {bucket: set(self._expected[bucket]) for bucket in self._order or self.buckets}
        self._ready, self._missing = [], []

    def _hear(self, bucket: Bucket, name: str, parameter: Tensor) -> None:
        if not self.is_listening:
            return
        if name not in (waiting := self._waiting.get(bucket, set())):
            raise InputError(
                f"{name} gets its gradient twice in one backward pass, which does not work on several ranks. "
                "If your model calls torch.utils.checkpoint, give it use_reentrant=False."
            )
        waiting.remove(name)
        if not waiting:
            self._ready.append(bucket)
            while self._order and self._waiting and not self._waiting[first := next(iter(self._waiting))]:
                self._start(first)

    @torch.no_grad()
    def _start(self, bucket: Bucket) -> None:
        del self._waiting[bucket]
        self._missing += bucket.collect_gradients()
        self._transport.start_averaging(bucket)

    def finish(self) -> set[str]:
        """Leave the mean gradients in the buckets. Returns the names of the weights to which this rank gave none."""
        for bucket in list(self._waiting):
            self._start(bucket)
        self._transport.finish_averaging()
        for bucket in self.buckets:
            bucket.widen_gradients()
        if self._order is None:
            order = [self.buckets.index(bucket) for bucket in dict.fromkeys([*self._ready, *self.buckets])]
            self._order = [self.buckets[at] for at in self._ranks.broadcast(order, 0)]
        missing = set(self._missing)
        self._reset()
        return missing
