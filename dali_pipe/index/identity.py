"""Which sample is this? Keys repeat between files, and one image may have several names."""

import functools
import posixpath
from array import array
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from dali_pipe.index.dataset import Dataset, Part, file_of
from dali_pipe.index.index_file import Entry, name_to_id
from dali_pipe.index.metadata import metadata_path, read_rows
from dali_pipe.index.reader import Reader
from dali_pipe.sources.paths import ROWS_SEEN
from dali_pipe.sources.record import content_id
from dali_pipe.storage import fs

_READERS, _SEARCHED_FOR_GROUPS, _ROWS_AT_ONCE = 16, 100_000, 16_384


def stretches(dataset: Dataset, start: int = 0, stop: int | None = None) -> Iterator[list[tuple[Part, Entry]]]:
    stop = len(dataset) if stop is None else stop
    for first in range(start, stop, ROWS_SEEN):
        yield [
            (part, entry) for part, entries in dataset.entries(first, min(first + ROWS_SEEN, stop)) for entry in entries
        ]


_folder_id = functools.lru_cache(1024)(name_to_id)


def image_id(dataset: Dataset, number: int, part: Part, entry: Entry) -> int:
    """Unlike `Dataset.identities`, equal for one file in several tables, as the days of a search log are."""
    if path := file_of(part, entry):
        return name_to_id(posixpath.normpath(path))
    if entry.media_id and part.summary.base:
        return entry.media_id ^ _folder_id(part.summary.base)
    return dataset.identities(number, part, entry)[0]


def document_id(dataset: Dataset, number: int, part: Part, entry: Entry) -> int:
    """Rows of one key are one document. Without --id-column, those of one image are."""
    name = entry.texts().key if dataset.sets[0].queries else entry.roles().document
    return -name_to_id(name) if name else image_id(dataset, number, part, entry)


def media_sizes(dataset: Dataset, start: int = 0, stop: int | None = None) -> np.ndarray:
    """In bytes, and 0 where a file is missing."""
    sizes = array("q")
    for stretch in stretches(dataset, start, stop):
        paths = [file_of(*sample) for sample in stretch]
        files = list(dict.fromkeys(filter(None, paths)))
        on_disk = {path: stat.size if stat else 0 for path, stat in zip(files, fs.stat_all(files), strict=True)}
        sizes.extend(on_disk[path] if path else entry.size for path, (_, entry) in zip(paths, stretch, strict=True))
    return np.array(sizes, np.int64)


def rows_of(dataset: Dataset, numbers: np.ndarray) -> Iterator[dict[str, Any]]:
    """The metadata of samples, which go by their rising numbers in the whole set."""
    first = 0
    for part in dataset.parts:
        in_part = numbers[slice(*numbers.searchsorted([first, first + part.summary.samples]))] - first
        first += part.summary.samples
        for stretch in np.split(in_part, np.flatnonzero(np.diff(in_part // _ROWS_AT_ONCE)) + 1) if len(in_part) else ():
            rows = read_rows(metadata_path(dataset.index_of(part)), int(stretch[0]), int(stretch[-1]) + 1)
            yield from (rows[at] for at in (stretch - stretch[0]).tolist())


def size_marks(contents: np.ndarray) -> np.ndarray:
    """The part of content ids that follows from the size alone."""
    return contents >> 32


def marks_of_sizes(sizes: np.ndarray) -> np.ndarray:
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


def _has_clashes(names: np.ndarray, images: np.ndarray) -> bool:
    order = np.argsort(names)
    names, images = names[order], images[order]
    return bool(((names[1:] == names[:-1]) & (images[1:] != images[:-1])).any())


class SampleNames:
    """What outputs call a sample: its key, and where other images have that key too, its file before it."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset.view(None)  # so that a selection changes no name
        paths = [part.file.path for part in dataset.parts]
        self._shared = len(posixpath.commonprefix(paths).rpartition("/")[0]) + 1

    @functools.cached_property
    def _clashes(self) -> tuple[bool, bool]:
        """Whether keys clash at all, and whether they do within a file."""
        if (
            self._dataset.options.id_column or next(self._dataset.spread(1))[1].roles().document
        ):  # the user has said what counts as one
            return False, False
        keys, files, images = array("q"), array("q"), array("q")
        for part, entry in (sample for stretch in stretches(self._dataset) for sample in stretch):
            keys.append(name_to_id(entry.texts().key))
            files.append(hash(part.file.path))
            images.append(hash(file_of(part, entry) or entry.media_id or (files[-1], entry.offset)))
        columns = [np.frombuffer(column, np.int64) for column in (keys, files, images)]
        return _has_clashes(columns[0], columns[2]), _has_clashes(columns[0] ^ columns[1], columns[2])

    def of(self, part: Part, entry: Entry) -> str:
        key, (clashes, within_a_file) = entry.texts().key, self._clashes
        return f"{part.file.path[self._shared :]}/{key}{f'@{entry.offset}' * within_a_file}" if clashes else key

    def of_number(self, dataset: Dataset, number: int) -> str:
        ((part, (entry,)),) = dataset.entries(number, number + 1)
        return self.of(part, entry)

    def in_order(self, dataset: Dataset) -> Iterator[str]:
        return (self.of(*sample) for stretch in stretches(dataset) for sample in stretch)
