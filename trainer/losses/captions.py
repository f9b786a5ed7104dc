"""The decoder's loss: the mean cross-entropy of all the global batch's tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dali_pipe.loading.batch import Batch
from trainer.losses.exchange import all_gather
from trainer.losses.loss import Outputs, Term, Value
from trainer.runtime.ranks import Ranks

_LOGITS_AT_ONCE = {"cpu": 1 << 23, "cuda": 1 << 27}


def _cross_entropies(states: Tensor, targets: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return F.cross_entropy(F.linear(states, matrix, bias).float(), targets, reduction="none")


class CaptionLoss(Term):
    whole_batch = True  # for the number of tokens

    def __init__(self) -> None:
        self._tile: Callable = _cross_entropies

    def compile(self, compile: Callable[[Callable], Callable]) -> None:
        self._tile = compile(_cross_entropies)

    def of_cells(self, states: Tensor, targets: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        """0 where a target is negative. For the forward pass; each tile's logits are made again for the gradient."""
        tiles = -(-len(states) * len(matrix) // _LOGITS_AT_ONCE[states.device.type])
        parts = zip(states.tensor_split(tiles), targets.tensor_split(tiles), strict=True)
        options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
        return torch.cat([checkpoint(self._of_tile, *part, matrix, bias, **options) for part in parts])

    def _of_tile(self, states: Tensor, targets: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        if self._tile is not _cross_entropies:  # as copies, or the compiler would also guard on where they lie
            states, targets = states.clone(), targets.clone()
            for tensor in (states, targets):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return self._tile(states, targets, matrix, bias)

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Value:
        tokens = all_gather(outputs["caption_tokens"].sum()[None], ranks).sum()
        return outputs["caption_sums"].sum() * ranks.size / tokens.clamp_min(1), {}
