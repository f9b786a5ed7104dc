"""Packing captions end to end into rows, so that the text tower does no work on padding."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

ROW_TOKENS = 80
_ROW_MULTIPLE = 4
# Spare rows, in standard deviations of a batch's tokens. The first batch may itself be a short one.
_FIRST_HEADROOM, _LATER_HEADROOM = 5, 1


class Packing(NamedTuple):
    """NumPy arrays in the feed, and tensors in a `Batch`."""

    captions: Any  # [rows, width]: the caption that each cell belongs to; -1 in the gaps
    positions: Any  # [rows, width]: the cell's position in that caption
    ends: Any  # [captions]: the flat cell of each caption's last token


def padded(captions: Sequence[Any], context: int, pad_id: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids in rows, and their lengths."""
    tokens = np.full((len(captions), context), pad_id, np.int64)
    for row, caption in zip(tokens, captions, strict=True):
        row[: len(caption)] = caption
    return tokens, np.array([len(caption) for caption in captions])


@dataclass
class RowPacker:
    """Packs batch after batch. Compilers, CUDA graphs and cuDNN's attention all plan anew for each shape."""

    width: int | None = None  # None takes whichever wastes least in each batch
    only_grows: bool = False  # keep to one number of rows, until a batch needs more
    rows: int = 0
    extra: int = 0  # cells after each caption, for a tower that appends tokens of its own

    def __call__(self, lengths: np.ndarray, least_rows: int = 0) -> Packing:
        lengths = lengths + self.extra
        if self.width is None:
            return _cells(lengths, *_tightest(lengths))
        needed, starts = _fill_rows(lengths, self.width)
        if not self.only_grows:
            self.rows = _rounded_up(needed)
        elif least_rows < needed > self.rows:
            deviation = lengths.std() * math.sqrt(len(lengths)) / self.width
            headroom = deviation * (_LATER_HEADROOM if self.rows else _FIRST_HEADROOM)
            self.rows = _rounded_up(min(needed + headroom, len(lengths)))
        return _cells(lengths, self.width, max(self.rows, least_rows), starts)


def _rounded_up(rows: float) -> int:
    return math.ceil(rows / _ROW_MULTIPLE) * _ROW_MULTIPLE


def _tightest(lengths: np.ndarray) -> tuple[int, int, np.ndarray]:
    total = int(lengths.sum())
    narrowest = max(int(lengths.max()), -(-total // -(-total // ROW_TOKENS)))
    trials = [(width, *_fill_rows(lengths, width)) for width in range(narrowest, narrowest + 4)]
    return min(trials, key=lambda trial: trial[0] * trial[1])


def _cells(lengths: np.ndarray, width: int, rows: int, starts: np.ndarray) -> Packing:
    owners = np.repeat(np.arange(len(lengths)), lengths)
    within = np.arange(len(owners)) - (np.cumsum(lengths) - lengths)[owners]
    captions, positions = np.full(rows * width, -1), np.zeros(rows * width, np.int64)
    captions[starts[owners] + within] = owners
    positions[starts[owners] + within] = within
    return Packing(captions.reshape(rows, width), positions.reshape(rows, width), starts + lengths - 1)


def _fill_rows(lengths: np.ndarray, width: int) -> tuple[int, np.ndarray]:
    """The number of rows and each caption's first cell. A row keeps taking the longest caption that fits."""
    waiting = np.argsort(lengths, kind="stable").tolist()
    sizes = lengths[waiting].tolist()
    starts = [0] * len(sizes)
    rows = 0
    while sizes:
        room = width
        while (at := bisect.bisect_right(sizes, room) - 1) >= 0:
            # Rather than leave a gap that nothing fits, take a shorter caption now and one more after it.
            if 0 < room - sizes[at] < sizes[0] and (shorter := bisect.bisect_right(sizes, room - sizes[0]) - 1) > 0:
                at = shorter
            starts[waiting.pop(at)] = (rows + 1) * width - room
            room -= sizes.pop(at)
        rows += 1
    return rows, np.array(starts)
