"""Writing `curate`'s verdicts, a stretch at a time."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.base.progress import check_room
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.metadata import KEY
from dali_pipe.index.stretches import metadata_stretches
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.selection.key_matching import described_samples
from dali_pipe.storage import fs
from dali_pipe.storage.spreadsheet import write_csv
from dali_pipe.storage.transfer import output_file
from dali_pipe.tools.outputs import note_key_list
from dali_pipe.tools.verdicts import KEPT, REASONS, Verdicts

_ROW_GROUP = 1 << 17
_ROW_BYTES = {".parquet": 20, ".csv": 80, ".txt": 10}  # at least


def check_room_for(output: str, samples: int) -> None:
    if not fs.is_remote(output):
        needed, advice = samples * _ROW_BYTES[Path(output).suffix], "Make room, or choose another --output."
        check_room(Path(fs.absolute(output)).parent, needed, "writing the verdicts", advice)


def _load_keys(verdicts: Verdicts, dataset: Dataset, tokenizer: Tokenizer) -> None:
    def batches() -> Iterator[dict[str, Any]]:
        done = 0
        for stretch in metadata_stretches(dataset, tokenizer, [KEY]):
            keys = stretch.columns[KEY].take(stretch.selected())
            samples = np.arange(done, done := done + len(keys))
            yield {"sample": samples, "key": keys, "keep": verdicts.kinds[samples] == KEPT}

    verdicts.tables.load("keys", "sample BIGINT, key TEXT, keep BOOL", batches())


class _Texts:
    """A query's rows of a sample and a text, as a column for one stretch after another."""

    def __init__(self, batches: Iterator[list[np.ndarray]]) -> None:
        self._batches, self._samples, self._texts = batches, np.zeros(0, np.int64), np.zeros(0, object)

    def column(self, start: int, stop: int) -> Any:
        import pyarrow as pa

        while not (len(self._samples) and self._samples[-1] >= stop) and (more := next(self._batches, None)):
            self._samples, self._texts = np.append(self._samples, more[0]), np.append(self._texts, more[1])
        count, places = int(self._samples.searchsorted(stop)), np.full(stop - start, -1)
        places[self._samples[:count] - start] = np.arange(count)
        column = pa.array(self._texts[:count], pa.string()).take(pa.array(places, mask=places < 0))
        self._samples, self._texts = self._samples[count:], self._texts[count:]
        return column


def _tables(verdicts: Verdicts, dataset: Dataset, tokenizer: Tokenizer, has_copies: bool) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.compute as pc

    tables, done = verdicts.tables, 0
    if has_copies:
        named = "SELECT copies.sample, key FROM copies JOIN keys ON original = keys.sample"
        tables.run(f"CREATE TABLE originals AS {named}")
    originals = _Texts(tables.batches("FROM originals ORDER BY sample") if has_copies else iter(()))
    problems = _Texts(tables.batches("SELECT sample, 'unusable: ' || problem FROM problems ORDER BY sample"))
    for stretch, described in described_samples(dataset, tokenizer):
        rows = stretch.selected()
        start, done = done, done + len(rows)
        kinds = verdicts.kinds[start:done]
        yield pa.table(
            {
                "key": described["key"].take(rows).cast(pa.large_string()),
                "keep": kinds == KEPT,
                "score": pa.array(verdicts.scores(start, done), from_pandas=True),
                "reason": pc.coalesce(problems.column(start, done), pa.array(REASONS).take(kinds)),
                "duplicate_of": originals.column(start, done).cast(pa.large_string()),
                "occurrence": described["occurrence"][rows],
                "file": pa.repeat(stretch.part.file.path, len(rows)),
                "bytes": described["bytes"][rows],
            }
        )


def _row_groups(tables: Iterator[Any]) -> Iterator[Any]:
    import pyarrow as pa

    for first in tables:
        group, count = [first], len(first)
        while count < _ROW_GROUP and (table := next(tables, None)) is not None:
            group, count = [*group, table], count + len(table)
        yield pa.concat_tables(group)


def write_verdicts(output: str, verdicts: Verdicts, dataset: Dataset, tokenizer: Tokenizer) -> None:
    import pyarrow.parquet

    is_list, has_copies = output.endswith(".txt"), bool(verdicts.tables.value("SELECT 1 FROM copies LIMIT 1"))
    if is_list or has_copies:
        _load_keys(verdicts, dataset, tokenizer)
    if is_list and verdicts.tables.value(
        "SELECT 1 FROM keys GROUP BY md5_number(key) HAVING min(keep) <> max(keep) LIMIT 1"
    ):
        raise InputError(f"--output {output}: some kept and dropped samples share a key. Write .parquet or .csv.")
    first = next(groups := _row_groups(_tables(verdicts, dataset, tokenizer, has_copies)))
    with output_file(output) as file:
        if output.endswith(".parquet"):
            with pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
                for group in itertools.chain([first], groups):
                    writer.write_table(group)
        elif is_list:
            for group in itertools.chain([first], groups):
                file.writelines(f"{key}\n".encode() for key in group["key"].filter(group["keep"]).to_pylist())
        else:
            write_csv(file, [first.column_names])
            for group in itertools.chain([first], groups):
                write_csv(file, zip(*group.to_pydict().values(), strict=True))
    if is_list:
        note_key_list(output)
