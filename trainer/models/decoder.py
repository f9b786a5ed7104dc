"""What a model that can write captions shows to its task."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.models.tower import Captions

NO_TARGET = -100


class Decoded(NamedTuple):
    media: Tensor  # each tower's features
    text: Tensor
    states: Tensor  # [cells, width], from which the next token is predicted
    targets: Tensor  # [cells]
    owners: Tensor  # [cells]: the caption of each


class Decoder:
    def __call__(self, images: Tensor, captions: Captions) -> Decoded:
        """Each image may have several captions, which come in blocks."""
        raise NotImplementedError

    def head(self) -> tuple[Tensor, Tensor | None]:
        """The matrix [vocabulary, width] and the bias that make logits."""
        raise NotImplementedError


def next_tokens(tokens: Tensor, pad_id: int, spare: int = 0) -> Tensor:
    """As wide as `tokens`, and `spare` more."""
    following = tokens[:, 1:]
    return F.pad(torch.where(following == pad_id, NO_TARGET, following), (0, 1 + spare), value=NO_TARGET)
