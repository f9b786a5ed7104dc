"""A frozen encoder's features for a whole set, computed once and then drawn in the usual order."""

import itertools
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dali_pipe.batch import Batch, to_device
from dali_pipe.feed import SampleInfo
from dali_pipe.order import Order
from trainer.evaluation.embedding import gather_rows
from trainer.evaluation.report import Evaluation
from trainer.models.encoder import Encoder


@dataclass
class Features:
    vectors: Tensor  # on the host, in the set's order, without its bad samples
    info: list[SampleInfo]

    @classmethod
    @torch.no_grad()
    def of(cls, encoder: Encoder, evaluation: Evaluation) -> "Features":
        parts, own = [], []
        for batch in evaluation.batches():
            with evaluation.precision.autocast():
                parts.append(encoder.encode_media(batch.media).float().cpu())
            own += [info._replace(captions=[], tokens=[]) for info in batch.info]
        return cls(
            gather_rows(parts, evaluation).cpu(), [info for part in evaluation.ranks.gather(own) for info in part]
        )

    def batches(
        self, order: Order, slots: range, size: int, start: int, device: torch.device
    ) -> Generator[Batch, None, None]:
        """The samples that the loader would draw, replacements included, with their features as the media."""
        row_of = np.full(order.sizes.sum(), -1)
        row_of[[info.number for info in self.info]] = np.arange(len(self.info))
        for step in itertools.count(start):
            positions = step * order.slots + np.array(slots)
            samples = order.draw(positions).samples
            attempts = itertools.count(1)
            while (bad := row_of[samples] < 0).any():
                samples[bad] = order.replace(positions[bad], next(attempts)).samples
            for chosen in samples.reshape(-1, size):
                rows, numbers = row_of[chosen], to_device(chosen, device)
                features = {"features": to_device(self.vectors.numpy()[rows], device)}
                yield Batch(
                    features, numbers[:, None][:, :0], chosen * 0, numbers, chosen, [self.info[row] for row in rows]
                )
