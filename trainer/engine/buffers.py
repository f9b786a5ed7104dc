"""Buffers that a forward pass changes, such as batch norm's statistics or a user's queue."""

import torch
import torch.distributed as dist
from torch import Tensor

from dali_pipe.base.errors import InputError
from trainer.tasks.task import Task


def _is_statistic(name: str) -> bool:
    return name in ("running_mean", "running_var", "num_batches_tracked")


class Buffers:
    """A module may put a new tensor in a buffer's place. `restore` puts back the one that checkpoints read."""

    def __init__(self, task: Task) -> None:
        self._slots = [
            (module, name, buffer)
            for module in task.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set and (task.has_own_forward or _is_statistic(name))
        ]
        # Batch norm does not read its statistics while it trains. Any other buffer may shape the outputs.
        self.shape_outputs = not all(_is_statistic(name) for _, name, _ in self._slots)

    def snapshot(self) -> list[Tensor]:
        return [getattr(module, name).detach().clone() for module, name, _ in self._slots]

    @torch.no_grad()
    def restore(self, values: list[Tensor]) -> None:
        for (module, name, buffer), value in zip(self._slots, values, strict=True):
            if value.shape != buffer.shape:
                raise InputError(
                    f"the buffer {name} of {type(module).__name__} changes its shape, so no checkpoint could be loaded "
                    "into it. Give it a fixed shape, or register it with persistent=False."
                )
            module._buffers[name] = buffer.copy_(value)

    def end_step(self, before: list[Tensor], skipped: Tensor) -> None:
        self.restore([getattr(module, name) for module, name, _ in self._slots])
        for (_, _, buffer), earlier in zip(self._slots, before, strict=True):
            buffer.copy_(torch.where(skipped, earlier, buffer))

    def share(self, statistics: bool) -> None:
        """Give all ranks rank 0's, which are the ones that are saved."""
        for _, name, buffer in self._slots:
            if _is_statistic(name) == statistics:
                dist.broadcast(buffer, 0)
