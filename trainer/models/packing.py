"""Packing captions end to end into rows, so that the text tower does no work on padding."""

import bisect
from typing import NamedTuple

import numpy as np

ROW_TOKENS = 80


class Packing(NamedTuple):
    captions: np.ndarray  # [rows, width]: the caption that each cell belongs to; -1 in the gap at a row's end
    positions: np.ndarray  # [rows, width]: the cell's position in that caption
    ends: np.ndarray  # [captions]: the flat cell of each caption's last token


def pack(lengths: np.ndarray, fixed_width: int | None = None, row_multiple: int = 1) -> Packing:
    """A `fixed_width` and a `row_multiple` keep the number of shapes small for a compiler."""
    if fixed_width:
        width, (rows, starts) = fixed_width, _fill_rows(lengths, fixed_width)
    else:
        total = int(lengths.sum())
        narrowest = max(int(lengths.max()), -(-total // -(-total // ROW_TOKENS)))
        trials = [(width, _fill_rows(lengths, width)) for width in range(narrowest, narrowest + 4)]
        width, (rows, starts) = min(trials, key=lambda trial: trial[0] * trial[1][0])
    rows = -(-rows // row_multiple) * row_multiple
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
