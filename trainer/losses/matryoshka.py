"""Training an embedding's first dimensions to stand alone."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from dali_pipe.loading.batch import Batch
from trainer.losses.loss import Around, Outputs, Term, Value
from trainer.runtime.ranks import Ranks

_EMBEDDINGS = {"media", "text", "further_media", "further_text"}


class Matryoshka(Around):
    """The mean of another term over several widths, each of which is logged."""

    def __init__(self, term: Term, widths: Sequence[int]) -> None:
        super().__init__(term)
        self._widths = widths

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Value:
        values, metrics = {}, dict[str, Any]()
        for width in self._widths:
            cut = {
                name: F.normalize(outputs[name][..., :width], dim=-1) for name in sorted(_EMBEDDINGS & outputs.keys())
            }
            values[f"width_{width}_loss"], metrics = self.term(outputs | cut, batches, ranks)
        return torch.stack(list(values.values())).mean(), metrics | values
