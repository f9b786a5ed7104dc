"""The columns or JSON fields of a part's samples, kept beside its index so that samples can be selected by them.

    for each stretch of samples: its length | an Arrow stream of text columns

Cells are stored as they were typed. A stream's schema notes which of its columns hold only numbers.
"""

import contextlib
import itertools
import json
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dali_pipe.index.index_file import name_to_id
from dali_pipe.sources.record import Sample, Span

# Ours, under names that no table has: the key, the split, and hashes of the image's name, its bytes and its group.
KEY, SPLIT, IMAGE, CONTENT, GROUP = OURS = "\tkey", "\tsplit", "\timage", "\tcontent", "\tgroup"
_NUMBERS = ("int64", "decimal", "float64")
_LISTS = ("list of numbers", "list of texts")
MIXED = "mixed"  # text, of which much is numbers
_MISSING = ["", "NA", "N/A", "NaN", "nan", "null", "NULL", "None"]
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
_LENGTH = struct.Struct("<Q")
_STRETCH, _MOST_COLUMNS = 16_384, 256


def _as_text(value: Any) -> str | None:
    if value is None or isinstance(value, bytes):
        return None
    if isinstance(value, list) and not value:
        return "[]"
    try:
        text = _ENCODER.encode(value) if isinstance(value, list | dict | bool) else str(value)
    except RecursionError:
        return None
    return text if text.isascii() else text.encode(errors="replace").decode()


def _column(cells: list[Any]) -> Any:
    import pyarrow as pa

    kinds = {*map(type, cells)} - {type(None)}
    if kinds <= {str} or kinds == {int}:
        with contextlib.suppress(UnicodeError, OverflowError):
            return pa.array(cells, pa.int64() if int in kinds else pa.string()).cast(pa.string())
    return pa.array(list(map(_as_text, cells)), pa.string())


def arrow_type(kind: str) -> Any:
    import pyarrow as pa

    special = dict(zip(_LISTS, (pa.list_(pa.float64()), pa.list_(pa.string())), strict=True))
    special |= {"decimal": pa.decimal128(38, 0), "null": pa.string(), MIXED: pa.string()}
    return special[kind] if kind in special else pa.type_for_alias(kind)


def _as_list(cell: str | None) -> list[str | None] | None:
    items = json.loads(cell) if cell else None
    if items is not None and not isinstance(items, list):
        raise ValueError
    return items and list(map(_as_text, items))


def typed(column: Any, kind: str) -> Any:
    """A column of text as that kind. Raises `ValueError`."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if kind in ("string", "null", MIXED):
        return column
    column = pc.utf8_trim_whitespace(column)
    column = pc.if_else(pc.is_in(column, pa.array(_MISSING)), pa.scalar(None, pa.string()), column)
    if kind in _LISTS:
        column = column.dictionary_encode()
        column = pa.array(list(map(_as_list, column.dictionary.to_pylist())), pa.list_(pa.string())).take(
            column.indices
        )
    return column.cast(arrow_type(kind))


def _kind_of(column: Any) -> str:
    import pyarrow.compute as pc

    def count(pattern: str) -> int:
        return pc.sum(pc.match_substring_regex(column, pattern)).as_py() or 0

    for kind in () if count(r"^0\d") else (*_NUMBERS, "bool", *_LISTS):  # 007 is a name
        with contextlib.suppress(ValueError, RecursionError):
            typed(column[:16], kind)  # a cast goes on to the end after it has failed
            if not (kind == "decimal" and count(r"[.eE]") > count("None")):
                return kind if typed(column, kind).null_count < len(column) else "null"
    column = column.unique().drop_null()  # a mark for what is unknown counts once
    return MIXED if 2 * count(r"^\s*[-+]?\d[\d,. ]*$") >= len(column) - count(r"^\W*$") > 0 else "string"


def common_kind(first: str, second: str) -> str:
    if len(kinds := {first, second} - {"null"}) < 2:
        return min(kinds, default="null")
    for family in (_NUMBERS, _LISTS):
        if kinds <= {*family}:
            return max(kinds, key=family.index)
    return MIXED if kinds & {*_NUMBERS, MIXED} else "string"


class MetadataWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._rows: list[dict[str, Any]] = []
        self._own: list[tuple[str | None, str, int, int, int]] = []

    def add(self, samples: list[Sample]) -> list[Sample]:
        """Takes their fields away."""
        for sample in samples:
            content = sample.media.content if isinstance(sample.media, Span) else 0
            hashes = sample.origin or (name_to_id(sample.image_name), content)
            key = sample.key if sample.key.isascii() else _as_text(sample.key)
            self._own.append((key, sample.split or "", *hashes, name_to_id(sample.pair_name)))
            row: dict[str, Any] = {"caption": sample.captions[0]} if sample.captions and sample.captions[0] else {}
            if sample.labels and sample.labels[0]:
                row["label"] = sample.labels[0]
            self._rows.append(row | sample.fields)
            sample.fields = {}
        if len(self._rows) >= _STRETCH:
            self.flush()
        return samples

    def flush(self) -> None:
        import pyarrow as pa

        if not self._rows:
            return
        names = list(dict.fromkeys(itertools.chain.from_iterable(dict.fromkeys(map(tuple, self._rows)))))
        columns = {_as_text(name): _column([row.get(name) for row in self._rows]) for name in names[:_MOST_COLUMNS]}
        kinds = {"kinds": json.dumps({name: _kind_of(column) for name, column in columns.items() if name})}
        types = [pa.string()] * 2 + [pa.int64()] * 3
        our_columns = dict(zip(OURS, map(pa.array, zip(*self._own, strict=True), types), strict=True))
        batch, stream = pa.record_batch(our_columns | columns, metadata=kinds), pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_stream(stream, batch.schema, options=options) as writer:
            writer.write_batch(batch)
        content = stream.getvalue()
        self._file.write(_LENGTH.pack(len(content)) + content.to_pybytes())
        self._rows, self._own = [], []


def _streams(path: Path) -> Iterator[tuple[Any, Callable[[list[int]], Any]]]:
    """Each stream's schema, and a function that reads some of its columns."""
    import pyarrow as pa

    with open(path, "rb") as file:
        while head := file.read(_LENGTH.size):
            start = file.tell()

            def read(columns: list[int], start: int = start) -> Any:
                file.seek(start)
                options = pa.ipc.IpcReadOptions(included_fields=columns, use_threads=False)
                return pa.ipc.open_stream(file, options=options).read_next_batch()

            yield pa.ipc.open_stream(file).schema, read
            file.seek(start + _LENGTH.unpack(head)[0], os.SEEK_SET)


def column_kinds(paths: Sequence[Path]) -> dict[str, str]:
    kinds: dict[str, str] = {}
    for schema, _ in (stream for path in paths for stream in _streams(path)):
        for name, kind in json.loads(schema.metadata[b"kinds"]).items():
            kinds[name] = common_kind(kinds.get(name, kind), kind)
    return kinds


def read_columns(paths: Sequence[Path], names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Stretch by stretch. A column that a stretch lacks is empty."""
    import pyarrow as pa

    for schema, read in (stream for path in paths for stream in _streams(path)):
        batch = read([at for at, name in enumerate(schema.names) if name in names or name == IMAGE])
        yield {name: batch[name] if name in schema.names else pa.nulls(len(batch), pa.string()) for name in names}


def read_rows(path: Path, start: int, stop: int) -> list[dict[str, Any]]:
    """Every column of some of a part's samples."""
    rows, first = [], 0
    for schema, read in _streams(path):
        count = len(read([schema.get_field_index(IMAGE)]))
        if first < stop and start < first + count:
            rows += read(list(range(len(schema))))[max(0, start - first) : stop - first].to_pylist()
        first += count
    return rows


def whole_columns(paths: Sequence[Path], names: Sequence[str]) -> list[np.ndarray]:
    stretches = [[columns[name].to_numpy() for name in names] for columns in read_columns(paths, names)]
    return [np.concatenate(column) for column in zip(*stretches, strict=True)]
