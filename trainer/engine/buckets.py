"""Trained weights end to end in a few flat buffers, of which each rank of a `ShardGroup` owns an equal part."""

import itertools
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from trainer.models.tower import lineage
from trainer.optim.sharding import BLOCK, Sharding
from trainer.runtime.shard_group import ShardGroup
from trainer.tasks.task import Task

# More buckets start their exchange sooner, and larger ones get more of a link's bandwidth.
_BUCKETS, _LEAST_BYTES = 10, 25 << 20


def _rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


class Bucket:
    """It moves the weights into its buffer, where they stay, so one collective brings all of them up to date."""

    def __init__(self, parameters: dict[str, Tensor], group: ShardGroup, gradient_dtype: torch.dtype | None) -> None:
        self.parameters, some = parameters, next(iter(parameters.values()))
        *starts, end = itertools.accumulate((_rounded_up(p.numel(), BLOCK) for p in parameters.values()), initial=0)
        self._length = length = _rounded_up(end, BLOCK * group.size) // group.size
        self.weights = some.new_zeros(group.size * length)
        self.gradients = torch.zeros_like(self.weights, dtype=gradient_dtype)
        self.own_weights, self.own_gradients = (self.part(flat, group.index) for flat in (self.weights, self.gradients))
        self.mean_gradients = self.own_gradients.to(some.dtype)  # the same tensor, unless they travel rounded

        self.shardings: dict[str, Sharding] = {}
        self.shards: dict[str, Tensor] = {}  # flat, and empty where other ranks hold the whole tensor
        self.shard_gradients: dict[str, Tensor] = {}
        self._homes: list[Tensor] = []
        self._slots: list[Tensor] = []
        for (name, parameter), start in zip(parameters.items(), starts, strict=True):
            bounds = tuple(min(max(0, index * length - start), parameter.numel()) for index in range(group.size + 1))
            dense = torch.empty_like(parameter, device="meta")
            self.shardings[name] = sharding = Sharding(tuple(dense.shape), dense.stride(), bounds)
            first = max(0, start - group.index * length)
            owned = slice(first, first + sharding.held_by(group.index))
            self.shards[name], self.shard_gradients[name] = self.own_weights[owned], self.mean_gradients[owned]
            self._homes.append(self._home(start, sharding))
            self._slots.append(sharding.shaped(self.gradients[start:]))
        self.adopt_weights()

    def _home(self, start: int, sharding: Sharding) -> Tensor:
        """Not a view: the compiler takes a weight's size from its storage, and `torch.save` writes all of that."""
        size = self.weights.element_size()
        storage = self.weights.untyped_storage()[start * size : (start + sharding.numel) * size]
        return self.weights.new_empty(0).set_(storage, 0, sharding.shape, sharding.stride)

    def part(self, flat: Tensor, index: int) -> Tensor:
        return flat[index * self._length : (index + 1) * self._length]

    def adopt_weights(self) -> None:
        """Also brings back one that has moved out, as by `weight.data = weight.data.clamp(0, 1)`."""
        for parameter, home in zip(self.parameters.values(), self._homes, strict=True):
            if parameter.data_ptr() != home.data_ptr():
                parameter.data = home.copy_(parameter.detach())

    def collect_gradients(self) -> list[str]:
        """Move them off the weights. Returns the names of those that had none, and so count as zero."""
        missing, slots, gradients = [], [], []
        for (name, parameter), slot in zip(self.parameters.items(), self._slots, strict=True):
            if (gradient := parameter.grad) is None:
                missing.append(name)
                slot.zero_()
            else:
                slots.append(slot)
                gradients.append(gradient)
                parameter.grad = None
        if slots:
            torch._foreach_copy_(slots, gradients)
        return missing

    def widen_gradients(self) -> None:
        if self.mean_gradients is not self.own_gradients:
            self.mean_gradients.copy_(self.own_gradients)


def bucket_contents(task: Task, trained: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """The weights in lots whose gradients are ready at about the same time: consecutive blocks of one tower."""
    depth_of = {block: depth for depth, block in enumerate(task.encoder.layers())}
    limit = max(_LEAST_BYTES, sum(weight.nbytes for weight in trained.values()) // _BUCKETS)

    def kind(name: str) -> tuple[bool, str]:
        # What belongs to neither tower comes after both, so its gradient holds up no bucket.
        return task.encoder.tower_of(name) == "media", str(trained[name].dtype)

    def depth(name: str) -> int:
        return next((depth_of[part] for part in lineage(name) if part in depth_of), -1)

    for _, names in itertools.groupby(sorted(trained, key=lambda name: (kind(name), depth(name))), kind):
        lot: dict[str, Tensor] = {}
        size = 0
        for name in names:
            lot[name], size = trained[name], size + trained[name].nbytes
            if size >= limit:
                yield lot
                lot, size = {}, 0
        if lot:
            yield lot
