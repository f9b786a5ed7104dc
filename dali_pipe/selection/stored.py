"""A selection in the cache: its samples' numbers in the whole set, and notes on them."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest
from dali_pipe.base.progress import check_room
from dali_pipe.base.team import Team
from dali_pipe.index.dataset import Dataset
from dali_pipe.storage import fs
from dali_pipe.storage.handover import Disks

VERSION = 3
AT_ONCE = 1 << 20  # samples


def marked_numbers(mask: np.ndarray) -> Iterator[np.ndarray]:
    return (start + np.flatnonzero(mask[start : start + AT_ONCE]) for start in range(0, len(mask), AT_ONCE))


def selection_name(dataset: Dataset, depends_on: object) -> str:
    return digest(VERSION, list(map(dataset.name_of, dataset.parts)), depends_on)


class StoredSelection:
    def __init__(self, dataset: Dataset, name: str) -> None:
        self._dataset, self.name = dataset, name
        self._files = [dataset.cache.folder / "selections" / f"{name}.{kind}" for kind in ("npy", "json")]

    def notes(self) -> dict[str, Any] | None:
        """None if it has to be made."""
        self._dataset.cache.use(self._dataset.sources, [self.name])
        self._dataset.cache.pull(self._files)
        try:
            np.load(self._files[0], mmap_mode="r")
            return json.loads(self._files[1].read_bytes())
        except (OSError, ValueError, EOFError):
            return None

    def store(self, stretches: Iterable[np.ndarray], count: int, notes: dict[str, Any]) -> dict[str, Any]:
        check_room(self._dataset.cache.folder, 8 * count, f"a selection of {count:,} samples")
        hashed = hashlib.blake2b(digest_size=12)
        with fs.cache_write(self._files[1]) as file, fs.cache_write(self._files[0]) as array:
            np.lib.format.write_array_header_1_0(array, {"descr": "<i8", "fortran_order": False, "shape": (count,)})
            for numbers in stretches:
                array.write(numbers.data)
                hashed.update(numbers.data)
            file.write(json.dumps(notes := notes | {"name": hashed.hexdigest()}).encode())
        with contextlib.suppress(InputError):  # a bucket may be read-only
            self._dataset.cache.push(self._files)
        return notes

    def view(self, notes: dict[str, Any], team: Team) -> Dataset:
        """Rank 0 has it, and all ranks call this."""
        disks = Disks(team, self._dataset.cache.folder)
        disks.spread(self._files, team.on_all(lambda: disks.leads and self.notes() is not None))
        view = self._dataset.view(self._files[0], notes["name"])
        return view if len(view) < len(self._dataset) else self._dataset


def cached_view(
    dataset: Dataset, depends_on: object, choose: Callable[[], tuple[np.ndarray, dict[str, Any]]], team: Team
) -> tuple[Dataset, dict[str, Any]]:
    """For a small one. Only rank 0's `depends_on` counts. If it is not stored, all ranks call `choose`."""
    stored = StoredSelection(dataset, team.on_first(lambda: selection_name(dataset, depends_on)))
    if (notes := team.on_first(stored.notes)) is None:
        numbers, more = choose()
        notes = team.on_first(lambda: stored.store([numbers], len(numbers), more))
    return stored.view(notes, team), notes
