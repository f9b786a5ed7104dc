"""A set's metadata a stretch at a time, so that a pass over it needs no memory for each sample."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dali_pipe.index import index_file
from dali_pipe.index.catalogue import Part
from dali_pipe.index.dataset import Dataset, file_of
from dali_pipe.index.index_file import Entries
from dali_pipe.index.metadata import IMAGE, read_columns
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.storage import fs


class Stretch(NamedTuple):
    """Neighbours in one part, whether or not they are selected."""

    dataset: Dataset
    part: Part
    rows: range  # their places in the part
    first: int  # the first one's number in the whole set
    columns: dict[str, Any]  # Arrow arrays

    @property
    def numbers(self) -> np.ndarray:
        return np.arange(self.first, self.first + len(self.rows))

    def selected(self) -> np.ndarray:
        """Their places in this stretch."""
        if not self.dataset.selection:
            return np.arange(len(self.rows))
        numbers = self.dataset.numbers
        return numbers[slice(*numbers.searchsorted([self.first, self.first + len(self.rows)]))] - self.first

    def records(self) -> np.ndarray:
        path = self.dataset.index_of(self.part)
        return index_file.read_records(path, self.part.summary.records_at, self.rows.start, self.rows.stop)

    def files(self) -> list[str | None]:
        """The path of each one's media, where that is a file of its own."""
        path, records_at = str(self.dataset.index_of(self.part)), self.part.summary.records_at
        return [file_of(self.part, entry) for entry in Entries(path, records_at, self.rows.start, self.rows.stop)]

    def media_sizes(self) -> np.ndarray:
        """In bytes, and 0 where a file is missing."""
        sizes = (records := self.records())["size"].astype(np.int64)
        if (is_loose := records["place"] == index_file.OWN_FILE).any():
            files = list(dict.fromkeys(paths := list(filter(None, self.files()))))
            on_disk = {path: stat.size if stat else 0 for path, stat in zip(files, fs.stat_all(files), strict=True)}
            sizes[is_loose] = list(map(on_disk.__getitem__, paths))
        return sizes


def stretches_by_part(
    dataset: Dataset, tokenizer: Tokenizer, names: Sequence[str], places: Sequence[int] | None = None
) -> Iterator[Iterator[Stretch]]:
    """Of all parts, or of those at these places in `dataset.parts`."""
    spans = dataset.view(None).spans()

    def of_part(part: Part, first: int) -> Iterator[Stretch]:
        done = 0
        for columns in read_columns([dataset.metadata_of(part, tokenizer)], [*names, IMAGE]):
            rows = range(done, done := done + len(columns[IMAGE]))
            yield Stretch(dataset, part, rows, first + rows.start, columns)

    return (of_part(dataset.parts[at], spans[at].start) for at in (range(len(spans)) if places is None else places))


def metadata_stretches(
    dataset: Dataset, tokenizer: Tokenizer, names: Sequence[str], places: Sequence[int] | None = None
) -> Iterator[Stretch]:
    return (stretch for of_part in stretches_by_part(dataset, tokenizer, names, places) for stretch in of_part)
