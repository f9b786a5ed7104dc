"""From a set's stored embeddings and thumbnails to verdicts. Each rank goes through its share of the samples."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dali_pipe.base.progress import progress
from dali_pipe.base.team import Team
from dali_pipe.feed.side_arrays import SideArray
from dali_pipe.index.dataset import Dataset
from dali_pipe.media.image_transform import ImageTransform
from dali_pipe.storage.database import database
from dali_pipe.tools import duplicates
from dali_pipe.tools.copies import CopyFinder
from dali_pipe.tools.verdicts import KEPT, TOO_SMALL, UNUSABLE, Findings, Verdicts

_AT_ONCE = 1 << 13
_ROW_BYTES, _BYTES_A_SORT = 60, 20  # of the tables


@dataclass(frozen=True)
class Checks:
    embeddings: tuple[SideArray, SideArray] | None  # of the media and of the captions
    thumbnails: SideArray | None
    min_side: int
    deduplicate: bool
    keep_share: float | None


def _usable(span: range, findings: Findings, *arrays: SideArray) -> tuple[np.ndarray, list[list[Any]]]:
    """The places of the samples that have rows in all arrays, and those rows. The others are dropped."""
    columns, is_usable = [array.read(np.arange(span.start, span.stop)) for array in arrays], np.ones(len(span), bool)
    for column in reversed(columns):
        for at, reason in [(at, content) for at, content in enumerate(column) if type(content) is str]:
            is_usable[at], findings.kinds[at], findings.problems[span[at]] = False, UNUSABLE, reason
    places = np.flatnonzero(is_usable)
    return places, [[column[at] for at in places.tolist()] for column in columns]


def _score(span: range, findings: Findings, media: SideArray, text: SideArray) -> None:
    """The mean cosine of an image with its captions."""
    places, (images, captions) = _usable(span, findings, media, text)
    if len(places):
        counts = np.array(list(map(len, captions))) // text.row_bytes
        rows = np.frombuffer(b"".join(captions), text.dtype).reshape(-1, text.width).astype(np.float32)
        cosines = np.einsum("ij,ij->i", rows, media.stack(images).astype(np.float32).repeat(counts, 0))
        findings.scores[places] = np.add.reduceat(cosines, counts.cumsum() - counts) / counts


def _look_at(span: range, checks: Checks, finder: CopyFinder | None) -> Iterator[tuple[int, Any]]:
    findings = Findings(span.start, np.zeros(len(span), np.uint8), np.full(len(span), np.nan, np.float32), {})
    if checks.embeddings:
        _score(span, findings, *checks.embeddings)
    if checks.thumbnails:
        places, (contents,) = _usable(span, findings, checks.thumbnails)
        thumbnails = checks.thumbnails.stack(contents)
        findings.kinds[places[duplicates.sizes(thumbnails).min(1) < checks.min_side]] = TOO_SMALL
        if finder and (is_left := findings.kinds[places] == KEPT).any():
            yield from finder.sort_keys(span.start + places[is_left], thumbnails[is_left])
    problems = {
        sample: of for sample, of in findings.problems.items() if findings.kinds[sample - span.start] == UNUSABLE
    }
    yield 0, findings._replace(problems=problems)


@contextlib.contextmanager
def judged(dataset: Dataset, checks: Checks, transform: ImageTransform, team: Team) -> Iterator[Verdicts | None]:
    """The verdicts, on rank 0."""
    with contextlib.ExitStack() as stack:

        def begin() -> tuple[Verdicts | None, CopyFinder | None]:
            row_bytes = _ROW_BYTES + checks.deduplicate * _BYTES_A_SORT * -(-duplicates.SORTS // team.size)
            tables = stack.enter_context(database(dataset.cache, "making the verdicts", len(dataset), row_bytes))
            finder = CopyFinder(checks.thumbnails, tables, team) if checks.thumbnails and checks.deduplicate else None
            scores = stack.enter_context(open(stack.enter_context(dataset.cache.scratch()) / "scores", "w+b"))
            return Verdicts(len(dataset), tables, scores) if team.is_first else None, finder

        verdicts, finder = team.on_all(begin)

        def parcels(advance: Callable[[int], None]) -> Iterator[tuple[int, Any]]:
            for start in team.share(range(0, len(dataset), _AT_ONCE)):
                yield from _look_at(span := range(len(dataset))[start : start + _AT_ONCE], checks, finder)
                advance(len(span))

        def receive(parcel: Any) -> None:
            if verdicts and isinstance(parcel, Findings):
                verdicts.add(parcel)
            elif finder:
                finder.take_keys(parcel)

        with progress(team, "checking the samples", len(dataset), " samples") as advance:
            team.deliver(parcels(advance), receive)
        copies = finder.find(dataset, transform) if finder else iter(())

        def decide() -> None:
            assert verdicts
            for samples, originals in copies:
                verdicts.drop_copies(samples, originals)
            if checks.keep_share:
                verdicts.keep_best(checks.keep_share)

        team.on_first(decide)
        yield verdicts
