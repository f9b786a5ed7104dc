"""Spreading a task over the ranks. Every way averages the gradients, and shows a checkpoint the same whole tensors."""

import contextlib

from torch import Tensor

from dali_pipe.loading.batch import Batch
from trainer.losses.loss import Outputs
from trainer.optim.norm import gradient_norm
from trainer.optim.sharding import Sharding
from trainer.runtime.shard_group import ShardGroup
from trainer.tasks.task import Task


class OneRank:
    """Nothing is divided or exchanged. On several ranks, all must call each method."""

    def __init__(self, task: Task) -> None:
        self.task, self.ranks, self.group = task, task.ranks, ShardGroup()
        self.weights = task.weights()
        # What this rank updates of each weight, and how those are divided that it does not update whole.
        self.trained = {name: weight for name, weight in self.weights.items() if weight.requires_grad}
        self.shardings: dict[str, Sharding] = {}

    def note_freezing(self) -> None:
        """Call whenever fewer weights train."""

    def forward(self, batch: Batch) -> Outputs:
        return self.task(batch)

    def exchanging(self, enabled: bool) -> contextlib.AbstractContextManager:
        """Around each backward pass; enabled for a step's last."""
        return contextlib.nullcontext()

    def finish_backward(self) -> None:
        """Leave the averaged gradients on `trained`."""

    def gradient_norm(self) -> Tensor:
        """Of the whole model, and the same on all ranks."""
        return gradient_norm(self.trained.values(), self.ranks.device)

    def adopt_weights(self) -> None:
        """Let `trained` see what the task's code has done to the weights."""

    def gather_weights(self, frozen_too: bool = False) -> None:
        """Let the task see what all ranks have done to `trained`."""

    def whole_weight(self, name: str) -> Tensor:
        return self.weights[name].detach()

    def whole(self, shard: Tensor, name: str) -> Tensor:
        """Put together a tensor that is divided as this weight is."""
        return shard

    def load(self, shard: Tensor, whole: Tensor, name: str) -> None:
        """The reverse of `whole`."""
        shard.copy_(whole)
