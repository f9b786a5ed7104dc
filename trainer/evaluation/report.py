"""What an evaluation is given, and what it gives back."""

import contextlib
import functools
import logging
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from dali_pipe.base.errors import InputError
from dali_pipe.feed.feed import BadSample
from dali_pipe.feed.side_arrays import SideArray
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.loading.batch import Batch
from dali_pipe.loading.loader import Loader
from dali_pipe.media.transform import Transform
from dali_pipe.sources.class_lists import read_templates
from dali_pipe.sources.classes import Classes
from trainer.data.opening import plain_transform
from trainer.models.spec import ModelSpec
from trainer.runtime.precision import Precision
from trainer.runtime.ranks import Ranks
from trainer.settings.config import SourceSettings

log = logging.getLogger("daliclip")
_SAID: weakref.WeakKeyDictionary[Dataset, set[str]] = weakref.WeakKeyDictionary()


class TooManyBad(InputError):
    """Raised on all ranks."""


def is_too_many(bad: float, drawn: float, max_share: float) -> bool:
    """With three standard deviations of slack, so that a few unlucky samples end nothing."""
    return bad > max_share * drawn + 3 * math.sqrt(max_share * drawn * (1 - max_share))


@dataclass
class Report:
    metrics: dict[str, Any]
    picture: Image.Image | None = None  # on rank 0
    lead: str | None = None  # the metric that chooses the best checkpoint by default, where that is not the loss

    def summary(self) -> str:
        return ", ".join(
            f"{name} {value:.4f}" if isinstance(value, float) else f"{name} {value}"
            for name, value in self.metrics.items()
        )


def checked_report(report: object) -> Report:
    if not isinstance(report, Report):
        raise InputError(f"a task's evaluate must give a trainer.Report(metrics), not {type(report).__name__}")
    report.metrics = {name: value.item() if hasattr(value, "item") else value for name, value in report.metrics.items()}
    return report


@dataclass
class Evaluation:
    """One pass over one set, divided among the ranks."""

    dataset: Dataset
    spec: ModelSpec
    tokenizer: Tokenizer
    settings: SourceSettings
    ranks: Ranks
    precision: Precision
    batch_size: int
    templates: Sequence[str] = ()
    threads: int | None = None
    watch: Callable[[Iterator[Batch]], Iterator[Batch]] = iter  # may show progress, or cut the pass short
    beat: Callable[[], None] = lambda: None  # tells a watchdog that the work goes on
    bad: list[BadSample] = field(default_factory=list)  # this rank's, from the latest pass
    stored_media: SideArray | None = None  # a frozen tower's outputs, which then come in place of the media
    max_bad_share: float = 1.0
    overlap: int = 0  # samples that the model was trained on
    trained_on: frozenset[int] = frozenset()  # those of them that are still in `dataset`, and get no score
    draws: bool = False  # whether a picture is wanted
    embedded: tuple[Any, Any] | None = None  # what `embed_set` has given for the model that is scored
    title_weight: float | None = None
    remarks_on: Dataset | None = None  # the set that `dataset` stands in for

    @functools.cached_property
    def classes(self) -> Classes:
        """Prompts are those of the set's description, or else the flags', or else those published with the set."""
        classes, are_described = self.dataset.classes(), self.dataset.sets[0].templates
        return (
            classes
            if are_described or not self.templates
            else classes._replace(templates=read_templates(self.templates))
        )

    @property
    def transform(self) -> Transform:
        return plain_transform(self.spec, self.settings)

    def loader(self, spans: Sequence[range] | None = None) -> Loader:
        """Of these samples, or of this rank's share."""
        ranks = self.ranks
        return Loader(
            self.dataset,
            self.batch_size,
            self.transform,
            train=False,
            device=ranks.device,
            rank=ranks.rank,
            world_size=ranks.size,
            threads=self.threads or ranks.cores,
            arrays={"media": self.stored_media} if self.stored_media else None,
            needs_media=not self.stored_media,
            spans=spans,
        )

    def batches(self) -> Iterator[Batch]:
        """This rank's usable samples, each once, in order. All ranks must go through to the end."""
        self.bad = []
        with contextlib.closing(iter(self.loader())) as batches:
            for batch in self.watch(batches):
                self.beat()
                self.bad += batch.bad
                if len(batch):
                    yield batch
        self.judge_bad_samples_of_ranks()

    def judge_bad_samples_of_ranks(self) -> None:
        parts = self.ranks.gather((len(self.bad), self.bad[:1]))
        self.judge_bad_samples(sum(count for count, _ in parts), next((first[0] for _, first in parts if first), None))

    def judge_bad_samples(self, count: int, example: BadSample | None, total: int | None = None) -> None:
        if not example:
            return
        total, named = total or len(self.dataset), f"For example {example.key}: {example.reason}"
        if count == total:
            raise TooManyBad(f"{example.file}: no usable samples. {named}.")
        if is_too_many(count, total, self.max_bad_share):
            raise TooManyBad(
                f"{example.file}: {count:,} of {total:,} samples are unusable, more than --max-bad-share "
                f"{self.max_bad_share:g}. {named}. Repair the data, or raise the limit."
            )
        self.remark(f"left out {count:,} bad sample(s) of {total:,}, such as {': '.join(example)}")

    def remark(self, message: str, level: int = logging.WARNING) -> None:
        """Say something about the set, once however often it is evaluated."""
        said = _SAID.setdefault(self.remarks_on or self.dataset, set())
        if message not in said:
            said.add(message)
            log.log(level, f"{self.dataset.sources[0]}: {message}")

    def counts(self, usable: int, unscored: int = 0) -> dict[str, int]:
        """`unscored` are those of the usable samples that have nothing to be scored against."""
        others = {name: count for name, count in (("unscored_samples", unscored), ("overlap", self.overlap)) if count}
        return {"samples": usable - unscored, "bad_samples": len(self.dataset) - usable} | others
