"""Fetching samples' bytes: one read for each run of neighbours, kept until the run is used up."""

import errno
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from dali_pipe.base.errors import Unusable
from dali_pipe.index.catalogue import Part
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.index_file import IN_PART, NOWHERE, UNPACKED, Entries, Entry
from dali_pipe.index.indexing import beside
from dali_pipe.index.part_reader import PartReader
from dali_pipe.media.header_check import Bytes
from dali_pipe.storage import fs

T = TypeVar("T")
R = TypeVar("R")
# A sample's part, entry and bytes. In place of bytes, a string says why there are none.
Stored = tuple[Part, Entry, Bytes | str]
# What neighbours share: their part, its entries and the first one's number, and one read with its offset.
_Fetched = tuple[Part, Entries, int, memoryview | None, int]
# One read: its first byte, its end, and the offset, size and row of each sample in it.
_Stretch = tuple[int, int, list[tuple[int, int, int]]]
MISSING = "missing file"  # the one reason that may pass
DEFAULT_BUFFER = 2 << 30
_MAX_GAP = 256 << 10  # a longer stretch of unwanted bytes is worth a second read
_USUAL_GAP = 8 << 10  # for each sample
_MAX_STRETCH = 256 << 20
_CONCURRENT_READS = 64
_SLOW_CALL = 2e-4  # seconds off the processor
_PROBE_EVERY = 8
_NO_SUCH_FILE = (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError)


class Draws(NamedTuple):
    """Samples, each with the run of neighbours that the same slot draws around the same time."""

    samples: np.ndarray
    run_starts: np.ndarray
    run_stops: np.ndarray
    ends_run: np.ndarray


class Spreader:
    """Maps in this thread while calls are quick, and over many threads once they turn out to wait."""

    def __init__(self, threads: int) -> None:
        self.pool = ThreadPoolExecutor(threads)
        self._usual_wait = 0.0
        self._spreads = itertools.count(1)

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        results: list[R] = []
        for done, item in enumerate(items):
            # Threads also wait for each other, so only a call that runs alone shows whether storage is still slow.
            if self._usual_wait > _SLOW_CALL and next(self._spreads) % _PROBE_EVERY:
                return results + list(self.pool.map(function, items[done:]))
            started = time.perf_counter() - time.thread_time()
            results.append(function(item))
            waited = time.perf_counter() - time.thread_time() - started
            self._usual_wait += (min(waited, 2.5 * _SLOW_CALL) - self._usual_wait) / 4  # one hiccup does not count
        return results


class Reader:
    def __init__(self, dataset: Dataset, buffer_bytes: int = DEFAULT_BUFFER, with_media: bool = True) -> None:
        self.dataset, self._with_media = dataset, with_media
        self._free_bytes = buffer_bytes
        self._last_refused = 0  # the size of the last run that did not fit
        self._budget = threading.Lock()
        self._runs: dict[tuple[int, int], tuple[list[_Fetched], int]] = {}
        self._parts = PartReader(dataset)
        self._run_reads = Spreader(_CONCURRENT_READS)
        self._file_reads = Spreader(_CONCURRENT_READS)

    def read(self, draws: Draws) -> list[Stored]:
        samples, starts, stops, ends_run = (column.tolist() for column in draws)
        runs = list(zip(starts, stops, strict=True))
        missing = [run for run in dict.fromkeys(runs) if run not in self._runs and run[1] - run[0] > 1]
        for run, (fetched, size) in zip(missing, self._run_reads.map(self._fetch_if_room, missing), strict=True):
            if fetched:
                self._runs[run] = fetched, size
        # Without room, samples are read singly: slower, but memory stays bounded and the samples are the same.
        lone = [sample for sample, run in zip(samples, runs, strict=True) if run not in self._runs]
        singles = iter(self._run_reads.map(lambda sample: self._fetch(sample, sample + 1)[0][0], lone))
        stored = [
            _take(self._runs[run][0][sample - run[0]] if run in self._runs else next(singles), sample)
            for sample, run in zip(samples, runs, strict=True)
        ]
        for run, ends in zip(runs, ends_run, strict=True):
            if ends and run in self._runs:
                self._free_bytes += self._runs.pop(run)[1]
        self._last_refused //= 2  # one huge run must not shut out the others for long
        return self._with_own_files(stored)

    def read_range(self, start: int, stop: int) -> list[Stored]:
        return self._with_own_files(list(map(_take, self._fetch(start, stop)[0], range(start, stop))))

    def _fetch_if_room(self, run: tuple[int, int]) -> tuple[list[_Fetched], int]:
        if self._free_bytes < self._last_refused:  # spares reading the index only to find that out again
            return [], 0
        return self._fetch(*run, self._reserve)

    def _reserve(self, size: int) -> bool:
        with self._budget:
            if size > self._free_bytes:
                self._last_refused = size
                return False
            self._free_bytes -= size
            return True

    def _fetch(self, start: int, stop: int, reserve: Callable[[int], bool] | None = None) -> tuple[list[_Fetched], int]:
        """What each sample needs, and the bytes that this holds. Nothing, if `reserve` refuses that many."""
        fetched: list[_Fetched] = []
        reads: list[tuple[int, list[_Stretch]]] = []
        size = 0
        for part, entries in self.dataset.entries(start, stop):
            done, media = len(fetched), entries.media()
            fetched += [(part, entries, start + done, None, 0)] * len(media)
            size += entries.nbytes
            for place in {span[2] for span in media} & {IN_PART, UNPACKED} if self._with_media else ():
                spans = [
                    (offset, length, at)
                    for at, (offset, length, where) in enumerate(media, done)
                    if where == place and length <= fs.MAX_READ
                ]
                reads += [(place, _without_gaps(stretch)) for stretch in _stretches(sorted(spans))]
        size += sum(end - first for _, pieces in reads for first, end, _ in pieces)
        if reserve and not reserve(size):
            return [], 0
        for place, pieces in reads:
            part, entries, number, _, _ = fetched[pieces[0][2][0][2]]
            ranges = [piece[:2] for piece in pieces]
            if place == IN_PART:
                contents = self._parts.read(part, ranges)
            else:
                unpacked = str(beside(self.dataset.index_of(part), "unpacked"))
                contents = [fs.read_range(unpacked, first, end - first) for first, end in ranges]
            for (first, _, members), data in zip(pieces, contents, strict=True):
                shared = part, entries, number, memoryview(data), first
                for _, _, at in members:
                    fetched[at] = shared
        return fetched, size

    def _with_own_files(self, stored: list[Stored]) -> list[Stored]:
        if not self._with_media:
            return [(part, entry, b"") for part, entry, _ in stored]
        elsewhere = [at for at, item in enumerate(stored) if type(item[2]) is str]
        for at, content in zip(
            elsewhere, self._file_reads.map(_read_own_file, [stored[n] for n in elsewhere]), strict=True
        ):
            stored[at] = (*stored[at][:2], content)
        return stored


def _take(fetched: _Fetched, sample: int) -> Stored:
    part, entries, first, data, data_offset = fetched
    entry = entries[sample - first]
    start = entry.offset - data_offset
    return part, entry, "" if data is None else data[start : start + entry.size]


def _stretches(spans: list[tuple[int, int, int]]) -> list[_Stretch]:
    """Group sorted (offset, size, ...) into ranges with no large gaps."""
    if not spans:
        return []
    stretches = []
    begun, end = 0, spans[0][0]
    for at, (offset, size, _) in enumerate(spans):
        if offset - end > _MAX_GAP or (offset + size - spans[begun][0] > _MAX_STRETCH and offset >= end and at > begun):
            stretches.append((spans[begun][0], end, spans[begun:at]))
            begun = at
        if offset + size > end:
            end = offset + size
    return [*stretches, (spans[begun][0], end, spans[begun:])]


def _without_gaps(stretch: _Stretch) -> list[_Stretch]:
    """A selection leaves gaps, which would be copied and then fill the buffer. A tar's own small ones are kept."""
    first, end, members = stretch
    if end - first - sum(size for _, size, _ in members) <= _USUAL_GAP * len(members):
        return [stretch]
    return [(member[0], member[0] + member[1], [member]) for member in members]


def _read_own_file(stored: Stored) -> bytes | str:
    part, entry, _ = stored
    texts = entry.texts()
    if entry.size > fs.MAX_READ:
        return f"larger than {fs.MAX_READ / 2**20:,.0f} MiB"
    if entry.place == NOWHERE or texts.path is None:
        return texts.problem or "no image"
    path = fs.join(part.summary.base, texts.path)

    def attempt() -> bytes | str:
        try:
            return fs.read_whole(path)
        except Unusable as reason:
            return str(reason)
        except (OSError, ValueError) as error:
            if not isinstance(error, _NO_SUCH_FILE) and getattr(error, "errno", None) != errno.ENAMETOOLONG:
                raise
            # When the folder or the table has gone too, the storage is at fault and not the sample.
            if not fs.stat(part.summary.base) or not fs.stat(part.file.path):
                raise
            return MISSING

    return fs.with_retries(path, attempt)
