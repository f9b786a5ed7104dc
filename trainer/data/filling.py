"""Filling a side array on all ranks, whether or not they share a disk."""

import contextlib
import itertools
import json
import logging
import shutil
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from dali_pipe.base.deadline import in_time
from dali_pipe.base.errors import StorageError
from dali_pipe.feed.side_arrays import SideArray
from dali_pipe.index.dataset import Dataset, file_of
from dali_pipe.index.reader import MISSING
from dali_pipe.storage import fs
from dali_pipe.storage.fs import cache_write
from dali_pipe.storage.transfer import Cache
from trainer.runtime.outcome import CannotContinue
from trainer.runtime.ranks import Ranks

log = logging.getLogger("daliclip")

Rows = Sequence[np.ndarray | str]  # for each sample of a chunk, its rows or the reason why it has none
Compute = Callable[[list[range], int], Generator[Rows, None, None]]  # takes the spans of adjacent chunks, and a view
_TRIAL = "trial.json"


class NoRoom(CannotContinue):
    """Found before anything was computed."""


def chunk_by_chunk(compute: Callable[[range, int], Rows]) -> Compute:
    """For work that shares nothing between chunks."""
    return lambda spans, view: (compute(span, view) for span in spans)


@contextlib.contextmanager
def _writing(array: SideArray) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CannotContinue(
            f"{array.folder}: rows could not be stored: {error.strerror}. Make room there. "
            "What is stored so far is kept, and the same command goes on."
        ) from error


def current_revision(array: SideArray, trial: np.ndarray, cache: Cache) -> SideArray:
    """An array's name cannot cover the code that computes it, so its output for a made-up input is kept with it."""
    revision, name = 0, array.folder.name
    while True:
        array = replace(array, folder=array.folder.with_name(f"{name}-{revision}"))
        cache.pull([array.folder / _TRIAL])
        try:
            earlier = np.array(json.loads((array.folder / _TRIAL).read_bytes()))
        except (OSError, ValueError):
            if not any(array.folder.glob("*.rows")):
                break
        else:
            if earlier.shape == trial.shape and np.linalg.norm(earlier - trial) <= 1e-3 * np.linalg.norm(trial):
                return array
        revision += 1
    if revision:
        log.warning(f"{array.folder.parent}: the rows stored there are stale, as the model now gives other outputs")
    with _writing(array), cache_write(array.folder / _TRIAL) as file:
        file.write(json.dumps(trial.tolist()).encode())
    cache.push([array.folder / _TRIAL])
    return array


def _missing_files(array: SideArray, dataset: Dataset) -> Iterator[tuple[tuple[int, int], str]]:
    """The files that were away when their rows were computed, each with its chunk."""
    for chunk in array.chunks():
        for sample, reason in array.unusable(*chunk).items() if array.has(*chunk) else ():
            ((part, (entry,)),) = dataset.entries(sample, sample + 1)
            if reason.startswith(MISSING) and (path := file_of(part, entry)):
                yield chunk, path


def forget_returned_files(array: SideArray, dataset: Dataset, cache: Cache) -> list[tuple[int, int]]:
    """Removes the chunks that call a file missing which is there now."""
    if not any(part.summary.base for part in dataset.parts):
        return []
    missing = list(_missing_files(array, dataset))
    stats = fs.stat_all([path for _, path in missing])
    stale = list({chunk for (chunk, _), is_back in zip(missing, stats, strict=True) if is_back})
    for chunk in stale:
        cache.remove(array.path(*chunk))
    return stale


def fill(
    array: SideArray,
    rows: int,
    compute: Compute,
    ranks: Ranks,
    title: str,
    cache: Cache,
    media_of: Dataset | None = None,
) -> None:
    """`rows` is their number in one view. Afterwards every rank can read all of them."""
    chunks = array.chunks()

    def holders() -> np.ndarray:
        return np.stack(ranks.gather(np.array([array.has(*chunk) for chunk in chunks])))

    ranks.on_all(lambda: cache.pull(*([array.path(*chunk)] for chunk in chunks[ranks.rank :: ranks.size])))
    if media_of:
        ranks.on_all(lambda: forget_returned_files(array, media_of, cache))
    present = holders()
    if present.all():
        log.info(f"{title}: using the rows stored in {array.folder}")
        return
    size = rows * (array.views or 1) * array.width * np.dtype(array.dtype).itemsize
    ranks.on_all(lambda: _check_room(array, size * (1 - present[ranks.rank].mean()), title))
    missing = [chunk for chunk, held in zip(chunks, present.T, strict=True) if not held.any()]
    log.info(f"{title}: computing {len(missing):,} of {len(chunks):,} chunks ({size / 1e6:,.1f} MB) in {array.folder}")

    def compute_own() -> None:
        of_rank = missing[len(missing) * ranks.rank // ranks.size : len(missing) * (ranks.rank + 1) // ranks.size]
        with contextlib.closing(_computed(array, of_rank, compute)) as computed:
            due = in_time(of_rank, f"computing {title}")
            progress = tqdm(due, title, len(of_rank), disable=None if ranks.is_first else True, leave=False)
            for (view, number), chunk_rows in zip(progress, computed, strict=True):
                with _writing(array):
                    array.write(view, number, chunk_rows)
                cache.push([array.path(view, number)])

    def check_files_stayed() -> None:
        assert media_of
        if forget_returned_files(array, media_of, cache) or media_of.count_missing_files() > missing_files:
            raise StorageError(
                f"{media_of.sources[0]}: some of its files went away while they were read. Run the same command again."
            )

    began, missing_files = time.monotonic(), ranks.on_first(lambda: media_of.count_missing_files() if media_of else 0)
    ranks.on_all(compute_own)
    if media_of:
        ranks.on_first(check_files_stayed)
    for chunk, held in zip(chunks, holders().T, strict=True):
        if not held.all():
            _hand_over(array, chunk, int(held.argmax()), ranks)
    log.info(f"{title}: stored in {time.monotonic() - began:,.0f} s")


def _computed(array: SideArray, chunks: list[tuple[int, int]], compute: Compute) -> Generator[Rows, None, None]:
    """Adjacent chunks of a view are asked for together, so that one loader serves them."""
    for (view, _), adjacent in itertools.groupby(enumerate(chunks), lambda item: (item[1][0], item[1][1] - item[0])):
        yield from compute([array.span(number) for _, (_, number) in adjacent], view)


def _check_room(array: SideArray, needed: float, title: str) -> None:
    with _writing(array):
        array.folder.mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(array.folder).free):
        raise NoRoom(
            f"{array.folder}: {title} need {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free. "
            "Make room, or choose another place: the cache's is --index-dir."
        )


def _hand_over(array: SideArray, chunk: tuple[int, int], owner: int, ranks: Ranks) -> None:
    """To the nodes that do not share the owner's disk."""
    content = ranks.broadcast(array.path(*chunk).read_bytes() if ranks.rank == owner else b"", owner)

    def keep() -> None:
        if not array.has(*chunk):
            with _writing(array), cache_write(array.path(*chunk)) as file:
                file.write(content)

    ranks.on_all(keep)
