"""Finding a set's duplicates with all ranks, in tables on disk. `duplicates` has the method."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import numpy as np

from dali_pipe.base.hashing import below
from dali_pipe.base.processes import usable_cores
from dali_pipe.base.progress import progress
from dali_pipe.base.team import Team
from dali_pipe.feed.side_arrays import SideArray
from dali_pipe.index.dataset import Dataset
from dali_pipe.media.image_transform import ImageTransform
from dali_pipe.storage.database import Database
from dali_pipe.tools import duplicates
from dali_pipe.tools.duplicates import NEIGHBOURS, SORTS
from dali_pipe.tools.verify import picture_of

_PAIRS_AT_ONCE, _GROUPS_AT_ONCE, _LARGEST_GROUP = 1 << 14, 256, 10_000
_SIZES = "SELECT root, count(*) AS size FROM members GROUP BY root"
Columns = dict[str, np.ndarray]


class CopyFinder:
    """Each sort is one rank's. The pairs that it suggests, and then the groups of suspects, are dealt to all."""

    def __init__(self, thumbnails: SideArray, tables: Database, team: Team) -> None:
        self._thumbnails, self._tables, self._team = thumbnails, tables, team
        self._sorts_of: dict[int, list[int]] = {}
        for sort in range(SORTS):
            self._sorts_of.setdefault(sort * team.size // SORTS, []).append(sort)
        own = self._sorts_of.get(team.rank, [0])
        columns = ", ".join(f"key{sort} UBIGINT" for sort in self._keys_for(own))
        tables.run(f"CREATE TABLE sort_keys (sample BIGINT, {columns})")
        for table in ("pairs", "links", "suspects", "confirmed", "found"):
            tables.run(f"CREATE TABLE {table} (one BIGINT, other BIGINT)")

    @staticmethod
    def _keys_for(sorts: list[int]) -> list[int]:
        """Each sort's neighbours are checked by the key of the sort before it."""
        return sorted({*sorts, *((sort - 1) % SORTS for sort in sorts)})

    def sort_keys(self, samples: np.ndarray, thumbnails: np.ndarray) -> Iterator[tuple[int, Columns]]:
        """Parcels for `take_keys`."""
        keys = duplicates.sort_keys(thumbnails)
        for rank, sorts in self._sorts_of.items():
            yield rank, {"sample": samples} | {f"key{sort}": keys[sort] for sort in self._keys_for(sorts)}

    def take_keys(self, columns: Columns) -> None:
        self._tables.insert("sort_keys", columns)

    def _deal(self, pairs: Iterator[list[np.ndarray]], table: str, to_first: bool = False) -> None:
        """By their first column."""

        def parcels() -> Iterator[tuple[int, Columns]]:
            for one, other in pairs:
                ranks = below(1 if to_first else self._team.size, one)
                for rank in np.unique(ranks).tolist():
                    yield rank, {"one": one[ranks == rank], "other": other[ranks == rank]}

        self._team.deliver(parcels(), lambda columns: self._tables.insert(table, columns))

    def _read(self, samples: np.ndarray) -> np.ndarray:
        return self._thumbnails.stack(cast(list[bytes], self._thumbnails.read(samples)))

    def _neighbours(self) -> Iterator[list[np.ndarray]]:
        for sort in self._sorts_of.get(self._team.rank, ()):
            samples, checks = np.zeros(0, np.int64), np.zeros(0, np.uint64)
            query = f"SELECT sample, key{(sort - 1) % SORTS} FROM sort_keys ORDER BY key{sort}, sample"
            for more, their_checks in self._tables.batches(query):
                samples, checks = np.append(samples[-NEIGHBOURS:], more), np.append(checks[-NEIGHBOURS:], their_checks)
                yield list(samples[duplicates.near_neighbours(checks)])
        self._tables.run("DROP TABLE sort_keys")

    def _alike(self) -> Iterator[list[np.ndarray]]:
        for ones, others in self._tables.batches("SELECT DISTINCT one, other FROM pairs ORDER BY one"):
            for start in range(0, len(ones), _PAIRS_AT_ONCE):
                one, other = (column[start : start + _PAIRS_AT_ONCE] for column in (ones, others))
                are_alike = duplicates.are_alike(self._read(one), self._read(other))
                yield [one[are_alike], other[are_alike]]

    def find(self, dataset: Dataset, transform: ImageTransform) -> Iterator[list[np.ndarray]]:
        """Copies and their originals, on rank 0. All ranks call it."""
        tables, team = self._tables, self._team
        self._deal(self._neighbours(), "pairs")
        self._deal(self._alike(), "links", to_first=True)
        team.on_all(self._group)
        while team.on_first(lambda: tables.value("SELECT 1 FROM members LIMIT 1")):
            # A placeholder may have millions of copies. Such a group is dealt in pieces, whose survivors meet again.
            piece = f"(hash(root, hash(sample) % ceil(size / {_LARGEST_GROUP})::BIGINT) >> 1)::BIGINT"
            self._deal(tables.batches(f"SELECT {piece}, sample FROM members JOIN ({_SIZES}) USING (root)"), "suspects")
            self._confirm(dataset, transform)
            team.on_all(self._keep_survivors)
        return tables.batches("FROM found")

    def _group(self) -> None:
        self._tables.connect("FROM links")
        self._tables.run(
            "CREATE TABLE members AS SELECT root, node AS sample FROM roots "
            "UNION ALL SELECT DISTINCT root, root FROM roots"
        )

    def _keep_survivors(self) -> None:
        shrunk = "SELECT root FROM members SEMI JOIN confirmed ON sample = one"
        self._tables.run(
            "CREATE OR REPLACE TABLE members AS FROM members ANTI JOIN confirmed ON sample = one "
            f"WHERE root IN (SELECT root FROM ({_SIZES}) WHERE size > {_LARGEST_GROUP}) AND root IN ({shrunk})"
        )
        self._tables.run(
            "CREATE OR REPLACE TABLE found AS SELECT found.one, coalesce(confirmed.other, found.other) AS other "
            "FROM found LEFT JOIN confirmed ON found.other = confirmed.one UNION ALL FROM confirmed"
        )
        self._tables.run("TRUNCATE suspects; TRUNCATE confirmed")

    def _confirm(self, dataset: Dataset, transform: ImageTransform) -> None:
        tables, team = self._tables, self._team
        batches = tables.batches("FROM suspects ORDER BY one, other")
        rows = (row for pieces, samples in batches for row in zip(pieces.tolist(), samples.tolist(), strict=True))
        groups = ([sample for _, sample in group] for _, group in itertools.groupby(rows, lambda row: row[0]))

        def confirmed(advance: Callable[[int], None]) -> Iterator[list[np.ndarray]]:
            with ThreadPoolExecutor(team.cores or usable_cores()) as pool:
                while some := list(itertools.islice(groups, _GROUPS_AT_ONCE)):
                    found = pool.map(lambda group: self._copies_in(group, dataset, transform), some)
                    yield list(np.array([pair for of_group in found for pair in of_group], np.int64).reshape(-1, 2).T)
                    advance(sum(map(len, some)))

        total = sum(team.gather(team.on_all(lambda: tables.value("SELECT count(*) FROM suspects"))))
        with progress(team, "confirming duplicates", total, " images") as advance:
            self._deal(confirmed(advance), "confirmed", to_first=True)

    def _copies_in(self, samples: list[int], dataset: Dataset, transform: ImageTransform) -> list[tuple[int, int]]:
        """Of copies, one with a caption is kept before a larger one without."""
        thumbnails = self._read(np.array(samples))
        areas, merit = duplicates.sizes(thumbnails).prod(axis=1), []
        rows_of: dict[int, list[int]] = {}  # rows that name one file are its captions, and no copies
        for row, sample in enumerate(samples):
            part, entry = dataset.entry(sample)
            rows_of.setdefault(dataset.identities(sample, part, entry)[0], []).append(row)
            merit.append((bool(entry.caption_count), areas[row]))
        images = {max(rows, key=merit.__getitem__): rows for rows in rows_of.values()}
        copies = duplicates.confirmed_copies(
            sorted(images, key=merit.__getitem__, reverse=True),
            thumbnails,
            lambda row: picture_of(dataset, samples[row], transform)[0],
        )
        return [(samples[row], samples[original]) for copy, original in copies for row in images[copy]]
