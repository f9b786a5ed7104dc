"""Which sample is this? Keys repeat between files, and one image may have several names."""

import posixpath
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from dali_pipe.index.catalogue import Part
from dali_pipe.index.dataset import Dataset, file_of
from dali_pipe.index.index_file import Entry, name_to_id
from dali_pipe.index.indexing import beside
from dali_pipe.index.metadata import read_rows
from dali_pipe.index.reader import Reader
from dali_pipe.sources.paths import ROWS_SEEN
from dali_pipe.sources.record import content_id

_READERS, _SEARCHED_FOR_GROUPS, _ROWS_AT_ONCE = 16, 100_000, 16_384


def stretches(dataset: Dataset, start: int = 0, stop: int | None = None) -> Iterator[list[tuple[Part, Entry]]]:
    stop = len(dataset) if stop is None else stop
    for first in range(start, stop, ROWS_SEEN):
        yield [
            (part, entry) for part, entries in dataset.entries(first, min(first + ROWS_SEEN, stop)) for entry in entries
        ]


def image_id(dataset: Dataset, number: int, part: Part, entry: Entry) -> int:
    """Unlike `Dataset.identities`, equal for one file in several tables, as the days of a search log are."""
    if path := file_of(part, entry):
        return name_to_id(posixpath.normpath(path))
    if entry.media_id and part.summary.base:
        return entry.media_id ^ name_to_id(part.summary.base)
    return dataset.identities(number, part, entry)[0]


def document_id(dataset: Dataset, number: int, part: Part, entry: Entry) -> int:
    """Rows of one key are one document. Without --id-column, those of one image are."""
    name = entry.texts().key if dataset.sets[0].queries else entry.roles().document
    return -name_to_id(name) if name else image_id(dataset, number, part, entry)


def rows_of(dataset: Dataset, numbers: np.ndarray) -> Iterator[dict[str, Any]]:
    """The metadata of samples, which go by their rising numbers in the whole set."""
    first = 0
    for part in dataset.parts:
        in_part = numbers[slice(*numbers.searchsorted([first, first + part.summary.samples]))] - first
        first += part.summary.samples
        for stretch in np.split(in_part, np.flatnonzero(np.diff(in_part // _ROWS_AT_ONCE)) + 1) if len(in_part) else ():
            rows = read_rows(beside(dataset.index_of(part), "metadata"), int(stretch[0]), int(stretch[-1]) + 1)
            yield from (rows[at] for at in (stretch - stretch[0]).tolist())


def marks_of_sizes(sizes: np.ndarray) -> np.ndarray:
    """The upper half of a `content_id`, which follows from the size alone."""
    return np.where(sizes > 0, sizes % (2**30 - 1) + 1, 0)


def read_contents(dataset: Dataset, samples: np.ndarray) -> np.ndarray:
    """The `content_id` of each one's media, or 0 where it has none."""
    reader = Reader(dataset)

    def of_sample(sample: int) -> int:
        data = reader.read_range(sample, sample + 1)[0][2]
        return 0 if isinstance(data, str) or not len(data) else content_id(data)

    with ThreadPoolExecutor(_READERS) as pool:
        parts = np.array_split(samples, len(samples) // ROWS_SEEN + 1)
        return np.array([content for part in parts for content in pool.map(of_sample, part.tolist())], np.int64)


def may_have_groups(dataset: Dataset) -> bool:
    """Whether some samples share an image or a pair id."""
    searched = min(len(dataset), _SEARCHED_FOR_GROUPS)
    entries = [sample for stretch in stretches(dataset, 0, searched) for sample in stretch]
    if searched < len(dataset) and any(entry.pair_id or entry.media_id for _, entry in entries):
        return True  # their partners may come later
    return len({dataset.identities(number, *sample)[1] for number, sample in enumerate(entries)}) < searched
