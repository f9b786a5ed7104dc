"""A set whose media have been embedded: what every evaluator is given."""

import functools
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from dali_pipe.loading.batch import Batch
from trainer.evaluation.label_captions import possible_templates
from trainer.evaluation.report import Evaluation
from trainer.losses.loss import Term
from trainer.models.encoder import Encoder


class Scored(NamedTuple):
    """What scoring needs of a sample. Token ids are kept as bytes, a tenth of their size as lists."""

    number: int
    captions: list[bytes]
    labels: list[str]
    templates: frozenset[str]  # those that would make its captions from its labels
    media_id: int
    pair_id: int


def scored_samples(batch: Batch, words: Mapping[str, str]) -> list[Scored]:
    return [
        Scored(
            info.number,
            [array("i", ids).tobytes() for ids in info.tokens],
            info.labels,
            possible_templates(info.captions, info.labels, words),
            info.media_id,
            info.pair_id,
        )
        for info in batch.info
    ]


@dataclass
class Embedded:
    """Every rank holds it whole."""

    encoder: Encoder
    media: Tensor  # a row for each sample
    samples: Sequence[Scored]
    evaluation: Evaluation
    loss: Term | None

    @functools.cached_property
    def first_rows(self) -> dict[int, int]:
        """Rows that show the same image are one image."""
        return {sample.media_id: row for row, sample in reversed(list(enumerate(self.samples)))}
