"""What `curate` decides. Rank 0 holds a byte for each sample in memory, and the rest on disk."""

import os
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from dali_pipe.storage.database import Database

KEPT, UNUSABLE, TOO_SMALL, DUPLICATE, LOW_SCORE = range(5)
REASONS = (None, "unusable", "too small", "duplicate", "low score")
_AT_ONCE, _HALF = 1 << 20, 16


class Findings(NamedTuple):
    """Of a stretch of samples, each on its own."""

    start: int
    kinds: np.ndarray
    scores: np.ndarray  # NaN where there is none
    problems: dict[int, str]  # of the unusable


def _worse_is_greater(scores: np.ndarray) -> np.ndarray:
    """Integers in the opposite order."""
    bits = (scores + np.float32(0)).view(np.uint32)
    return np.where(bits >> 31, bits, bits ^ 0x7FFFFFFF)


class Verdicts:
    """It has the tables problems (sample, problem) and copies (sample, original)."""

    def __init__(self, count: int, tables: Database, scores: BinaryIO) -> None:
        self.kinds, self.tables, self._scores = np.zeros(count, np.uint8), tables, scores.fileno()
        tables.run("CREATE TABLE problems (sample BIGINT, problem TEXT)")
        tables.run("CREATE TABLE copies (sample BIGINT, original BIGINT)")
        os.posix_fallocate(self._scores, 0, 4 * count)

    def add(self, findings: Findings) -> None:
        self.kinds[findings.start : findings.start + len(findings.kinds)] = findings.kinds
        os.pwrite(self._scores, findings.scores.data, 4 * findings.start)
        if findings.problems:
            texts = [problem.encode(errors="replace").decode() for problem in findings.problems.values()]
            self.tables.insert("problems", {"sample": list(findings.problems), "problem": texts})

    def drop_copies(self, samples: np.ndarray, originals: np.ndarray) -> None:
        self.kinds[samples] = DUPLICATE
        self.tables.insert("copies", {"sample": samples, "original": originals})

    def scores(self, start: int, stop: int) -> np.ndarray:
        return np.frombuffer(os.pread(self._scores, 4 * (stop - start), 4 * start), np.float32)

    def stretches(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each one's first sample, kinds and scores."""
        for start in range(0, len(self.kinds), _AT_ONCE):
            yield start, (kinds := self.kinds[start : start + _AT_ONCE]), self.scores(start, start + len(kinds))

    def counts(self) -> list[int]:
        """Of each kind."""
        return sum(np.bincount(kinds, minlength=len(REASONS)) for _, kinds, _ in self.stretches()).tolist()  # type: ignore[union-attr]

    def keep_best(self, share: float) -> None:
        """The score at the cut is found half of its bits at a time. Of those that have it, the first stay."""
        left, cut = round(share * self.counts()[KEPT]), 0
        for shift in (_HALF, 0):
            counts = np.zeros(1 << _HALF, np.int64)
            for _, kinds, scores in self.stretches():
                places = _worse_is_greater(scores[kinds == KEPT]) >> shift
                counts += np.bincount(places[places >> _HALF == cut] & 0xFFFF, minlength=len(counts))
            half = int(counts.cumsum().searchsorted(left))
            left, cut = left - int(counts[:half].sum()), cut << _HALF | half
        for _, kinds, scores in self.stretches():
            places = _worse_is_greater(scores)
            tied = np.flatnonzero((kinds == KEPT) & (places == cut))
            kinds[(kinds == KEPT) & (places > cut)] = kinds[tied[left:]] = LOW_SCORE
            left = max(0, left - len(tied))
