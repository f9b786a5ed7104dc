"""The files of one side array, on all ranks, whether or not they share a disk.

Rows go by a key, which stands for one part's samples, so any set that has that part finds them. Beside each file of
rows, a note lists its pieces: which rows of which key and view.
"""

import contextlib
import itertools
import json
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dali_pipe.base.deadline import in_time
from dali_pipe.base.errors import CannotContinue, StorageError
from dali_pipe.base.hashing import digest
from dali_pipe.base.progress import check_room, in_bytes, progress
from dali_pipe.base.team import Team
from dali_pipe.feed.side_arrays import RECORD_BYTES, Rows, SideArray, write_rows
from dali_pipe.storage import fs
from dali_pipe.storage.cache import Cache
from dali_pipe.storage.handover import Disks

log = logging.getLogger("daliclip")
Compute = Callable[[list[range], int], Generator[Rows, None, None]]  # takes stretches of samples, and a view
_LEAST_STRETCH, _MOST_STRETCH, _FILES = 256, 4096, 1024


class Need(NamedTuple):
    key: str
    span: range  # the samples that it stands for, as `Compute` numbers them

    @property
    def step(self) -> int:
        """Fixed, because a row's last bits depend on its batch, and a resumed run may have to compute it again."""
        return min(_MOST_STRETCH, _LEAST_STRETCH * (1 + len(self.span) // _MOST_STRETCH))

    def stretches(self, start: int, stop: int) -> list[range]:
        return [self.span[at : min(at + self.step, stop)] for at in range(start, stop, self.step)]


class _Piece(NamedTuple):
    start: int
    stop: int
    file: str
    record: int  # the first one's place in the file


class _File(NamedTuple):
    """One that is yet to be computed."""

    view: int
    pieces: list[tuple[Need, int, int]]

    def stretches(self) -> list[range]:
        return [stretch for need, start, stop in self.pieces for stretch in need.stretches(start, stop)]


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CannotContinue(
            f"{folder}: rows could not be stored: {error.strerror}. Make room there. "
            "What is stored so far is kept, and the same command goes on."
        ) from error


class RowStore:
    """All ranks call each of its methods, and know the same."""

    def __init__(self, array: SideArray, keys: Collection[str], cache: Cache, team: Team, title: str) -> None:
        self._array, self._keys, self._cache, self._team, self._title = array, keys, cache, team, title
        self._disks, self._views = Disks(team, cache.folder), range(array.views or 1)
        self._survey()

    def _paths(self, file: str) -> list[Path]:
        return [self._array.folder / f"{file}.{kind}" for kind in ("rows", "json")]

    def _survey(self) -> None:
        self._pieces: dict[tuple[str, int], list[_Piece]] = defaultdict(list)
        self._holders: dict[str, list[int]] = {}  # none: only the bucket
        for disk, notes in enumerate(self._team.gather(self._team.on_all(self._read_notes))):
            for file, note in notes.items():
                if file not in self._holders:
                    self._holders[file], record = [], 0
                    for key, start, stop in note["pieces"]:
                        self._pieces[key, note["view"]].append(_Piece(start, stop, file, record))
                        record += stop - start
                self._holders[file] += [disk] * note["is_here"]

    def _read_notes(self) -> dict[str, dict]:
        names = set(self._cache.names_in(self._array.folder) if self._disks.leads else ())
        files = [name.removesuffix(".rows") for name in sorted(names) if name.endswith(".rows")]
        self._cache.pull(*(self._paths(file)[1:] for file in files))
        notes = {}
        for file in files:
            rows, path = self._paths(file)
            with contextlib.suppress(OSError, ValueError):
                note = json.loads(path.read_bytes())
                if not any(key in self._keys for key, _, _ in note["pieces"]):
                    continue
                is_cut, missing = rows.exists() and rows.stat().st_size != note["bytes"], note.pop("missing")
                if is_cut or fs.count_missing(missing) < len(missing):
                    self._cache.remove(path)
                    self._cache.remove(rows)
                else:
                    notes[file] = note | {"is_here": rows.exists()}
        return notes

    def _cover(self, need: Need, view: int) -> Iterator[_Piece]:
        """From its first row to its last. A gap has no file."""
        done = 0
        for piece in sorted(
            self._pieces.get((need.key, view), ()), key=lambda piece: (piece.start, -piece.stop, piece)
        ):
            if piece.start > done:
                yield _Piece(done, done := piece.start, "", 0)
            if piece.stop > done:
                yield piece._replace(start=done, record=piece.record + done - piece.start)
                done = piece.stop
        if done < len(need.span):
            yield _Piece(done, len(need.span), "", 0)

    def has(self, need: Need) -> bool:
        return all(piece.file for view in self._views for piece in self._cover(need, view))

    def _plan(self, needs: Sequence[Need]) -> list[_File]:
        """About `_FILES` for a whole view: few enough to keep open, and so many that a stop loses little."""
        pairs = itertools.product(self._views, {need.key: need for need in needs}.values())
        gaps = [
            (view, need, of.start, of.stop) for view, need in pairs for of in self._cover(need, view) if not of.file
        ]
        for_each_rank = sum(stop - start for _, _, start, stop in gaps) // self._team.size
        size = max(_LEAST_STRETCH, min(sum(len(need.span) for need in needs) // _FILES, for_each_rank))
        files, room = list[_File](), 0
        for view, need, start, stop in gaps:
            while start < stop:
                if room <= 0 or files[-1].view != view:
                    room = size
                    files.append(_File(view, []))
                end = min(stop, start + -(-room // need.step) * need.step)
                files[-1].pieces.append((need, start, end))
                room, start = room - (end - start), end
        return files

    def check_room(self, needs: Sequence[Need], rows_a_sample: float) -> None:
        """Every disk will hold all rows."""
        sample_bytes, needed = RECORD_BYTES + rows_a_sample * self._array.row_bytes, 0.0
        for need, view in itertools.product({need.key: need for need in needs}.values(), self._views):
            absent = (of for of in self._cover(need, view) if self._disks.own not in self._holders.get(of.file, ()))
            needed += sample_bytes * sum(piece.stop - piece.start for piece in absent)
        self._team.on_all(lambda: check_room(self._array.folder, needed, f"storing {self._title}"))

    def compute(
        self,
        needs: Sequence[Need],
        compute: Compute,
        missing_file: Callable[[int, str], str | None],
        rows_a_sample: float,
    ) -> None:
        """`missing_file` takes a sample and why it is unusable."""
        files, began = self._plan(needs), time.monotonic()
        count = sum(stop - start for file in files for _, start, stop in file.pieces)
        total = len(self._views) * sum(len(need.span) for need in needs)
        size = in_bytes(count * (RECORD_BYTES + rows_a_sample * self._array.row_bytes))
        log.info(f"{self._title}: computing {count:,} of {total:,} samples ({size}) in {self._array.folder}")

        def compute_own(advance: Callable[[int], None]) -> None:
            with contextlib.closing(_computed(own := self._team.share(files), compute)) as computed:
                for file in in_time(own, f"computing {self._title}"):
                    self._store(file, computed, missing_file, advance)

        with progress(self._team, self._title, count, " samples") as advance:
            self._team.on_all(lambda: compute_own(advance))
        self._survey()
        log.info(f"{self._title}: stored in {time.monotonic() - began:,.0f} s")

    def _store(
        self,
        file: _File,
        computed: Iterator[Rows],
        missing_file: Callable[[int, str], str | None],
        advance: Callable[[int], None],
    ) -> None:
        pieces, missing = [(need.key, start, stop) for need, start, stop in file.pieces], set[str | None]()

        def stretches() -> Iterator[Rows]:
            for stretch in file.stretches():
                reasons = zip(stretch, rows := next(computed), strict=True)
                missing.update(missing_file(sample, row) for sample, row in reasons if isinstance(row, str))
                yield rows
                advance(len(rows))

        rows, note = paths = self._paths(digest(file.view, pieces))
        with writing(self._array.folder):
            write_rows(rows, sum(stop - start for _, start, stop in pieces), self._array.dtype, stretches())
            about = {"view": file.view, "pieces": pieces, "bytes": rows.stat().st_size}
            with fs.cache_write(note) as written:
                written.write(json.dumps(about | {"missing": sorted(filter(None, missing))}).encode())
        self._cache.push(paths)

    def array(self, served: Sequence[tuple[Need, range, np.ndarray | None, int]], selection: Path | None) -> SideArray:
        """Brings the files to every disk.

        Each need comes with the samples that it serves. If those are only some of its own, their numbers in the whole
        set follow, and that of its first.
        """
        files, places = dict[str, int](), []
        for view in self._views:
            rows = []
            for need, span, numbers, origin in served:
                for start, _, file, record in self._cover(need, view):
                    if not file:
                        raise StorageError(
                            f"{self._title}: some files went away while they were read. Run the same command again."
                        )
                    first = span.start + (start if numbers is None else int(numbers.searchsorted(origin + start)))
                    rows.append(
                        (first, files.setdefault(file, len(files)), record - start - origin, numbers is not None)
                    )
            places.append(np.array(rows, np.int64).reshape(-1, 4).T.copy())
        self._bring(list(files))
        return replace(self._array, samples=served[-1][1].stop, files=list(files), places=places, selection=selection)

    def _bring(self, files: list[str]) -> None:
        disks, holders = self._disks, self._holders
        own = [files[at] for at in disks.share(len(files))]
        self._team.on_all(lambda: self._cache.pull(*(self._paths(file)[:1] for file in own if not holders[file])))
        given = (file for file in own if holders[file][:1] == [disks.own])
        with writing(self._array.folder):
            disks.hand_over((self._paths(file), disks.ranks.keys() - holders[file]) for file in given)


def _computed(files: Sequence[_File], compute: Compute) -> Generator[Rows, None, None]:
    """All of a view is asked for together, so that one loader serves it."""
    for view, of_view in itertools.groupby(files, lambda file: file.view):
        yield from compute([stretch for file in of_view for stretch in file.stretches()], view)
