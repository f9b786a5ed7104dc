"""What a loss is to the step."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from dali_pipe.loading.batch import Batch
from trainer.runtime.ranks import Ranks

Outputs = dict[str, Tensor]


class Loss:
    """From a task's outputs to a scalar. It runs outside FSDP and autocast, so it has no parameters."""

    # Whether a sample's loss depends on the others. `outputs` then covers the global batch, and else one micro-batch.
    whole_batch = False

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Any:
        """The loss, or the loss and a dict of figures to log. `batches` are this rank's."""
        raise NotImplementedError


@runtime_checkable
class SetLoss(Protocol):
    def of_set(self, outputs: Outputs, ranks: Ranks) -> float:
        """The loss of a whole validation set."""


class BuiltInLoss(Loss):
    """Gets only this rank's outputs, and gives this rank's loss. The mean over ranks is the step's."""

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Tensor:
        raise NotImplementedError
