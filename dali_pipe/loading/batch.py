"""What a loader yields."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from dali_pipe.base.device import to_device
from dali_pipe.feed.feed import BadSample, SampleInfo
from dali_pipe.feed.packing import Packing


@dataclass
class Batch:
    """Tensors are on the loader's device. NumPy arrays and lists are on the host, so reading them never waits."""

    media: Any  # images [batch, 3, height, width] (normalised float32, or uint8), or for audio a dict of tensors
    tokens: torch.Tensor  # int64 [batch, context]
    lengths: np.ndarray  # tokens in each caption, its end token included
    pair_ids: torch.Tensor  # equal for samples that are each other's positives
    samples: np.ndarray  # each sample's number in the data set
    info: list[SampleInfo] = field(default_factory=list)  # keys, captions and labels, if the loader describes
    bad: list[BadSample] = field(default_factory=list)  # what was replaced (training) or left out (evaluation)
    packing: Packing | None = None  # the captions end to end in rows, if the loader has a packer
    rescued: list[BadSample] = field(default_factory=list)  # DALI failed on them; Pillow or soundfile did not
    arrays: dict[str, torch.Tensor] = field(default_factory=dict)  # each side array's row for each sample
    identities: torch.Tensor | None = None  # [2 or more, batch]: of each image, caption and other captions
    bad_negatives: list[BadSample] = field(default_factory=list)  # left out of samples that were kept

    def __len__(self) -> int:
        """Its samples. Under a `Layout`, `media` and `tokens` have further rows after theirs."""
        return len(self.samples)

    def tensors(self) -> list[torch.Tensor]:
        media = self.media.values() if isinstance(self.media, dict) else [self.media]
        # `identities` share their memory with `pair_ids`.
        return [*media, self.tokens, self.pair_ids, *(self.packing or ()), *self.arrays.values()]


def packing_to_device(packing: Packing, device: torch.device) -> Packing:
    return Packing(*(to_device(array, device) for array in packing))
