"""A frozen encoder's features for a whole set, computed once and then drawn in the usual order."""

import itertools
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dali_pipe.batch import Batch, to_device
from dali_pipe.errors import InputError
from dali_pipe.feed import BadSample, SampleInfo
from dali_pipe.order import Order
from trainer.evaluation.embedding import gather_rows
from trainer.evaluation.report import Evaluation
from trainer.models.encoder import Encoder

_MAX_ATTEMPTS = 200  # at replacing a bad sample, as the loader has


@dataclass
class Features:
    vectors: Tensor  # on the host, in the set's order, without its bad samples
    info: list[SampleInfo]
    bad: dict[int, BadSample]  # by the sample's number

    def __deepcopy__(self, memo: dict) -> "Features":
        return self  # a copy of the task must not double their memory

    @classmethod
    @torch.no_grad()
    def of(cls, encoder: Encoder, evaluation: Evaluation) -> "Features":
        parts, own = [], []
        for batch in evaluation.batches():
            with evaluation.precision.autocast():
                parts.append(encoder.encode_media(batch.media).float().cpu())
            own += [info._replace(captions=[], tokens=[]) for info in batch.info]
        usable = [info for part in evaluation.ranks.gather(own) for info in part]
        missing = np.delete(np.arange(len(evaluation.dataset)), [info.number for info in usable]).tolist()
        bad = itertools.chain.from_iterable(evaluation.ranks.gather(evaluation.bad))
        return cls(gather_rows(parts, evaluation).cpu(), usable, dict(zip(missing, bad, strict=True)))

    def batches(
        self, order: Order, slots: range, size: int, start: int, device: torch.device
    ) -> Generator[Batch, None, None]:
        """The samples that the loader would draw, replacements included, with their features as the media."""
        row_of = np.full(order.sizes.sum(), -1)
        row_of[[info.number for info in self.info]] = np.arange(len(self.info))
        for step in itertools.count(start):
            positions = step * order.slots + np.array(slots)
            samples = order.draw(positions).samples
            planned = samples.reshape(-1, size).tolist()
            for attempt in itertools.count(1):
                if not (pending := row_of[samples] < 0).any():
                    break
                if attempt == _MAX_ATTEMPTS:
                    file, key, reason = self.bad[samples[pending][0]]
                    raise InputError(f"{file}: found almost no usable samples. For example {key}: {reason}.")
                samples[pending] = order.replace(positions[pending], attempt).samples
            for chosen, drawn in zip(samples.reshape(-1, size), planned, strict=True):
                rows, numbers = row_of[chosen], to_device(chosen, device)
                yield Batch(
                    {"features": to_device(self.vectors.numpy()[rows], device)},
                    numbers[:, None][:, :0],
                    chosen * 0,
                    numbers,
                    chosen,
                    [self.info[row] for row in rows],
                    [self.bad[number] for number in drawn if number in self.bad],
                )
