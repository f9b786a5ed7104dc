"""The file that --keys names: Parquet or CSV with a column of keys, a NumPy array, or a key a line."""

import binascii
import csv
import itertools
import math
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.sources.columns import field_named
from dali_pipe.sources.record import Scan, SourceOptions, suffix
from dali_pipe.sources.text import NOT_UNICODE, lines, open_text
from dali_pipe.storage import fs
from dali_pipe.storage.spreadsheet import unguarded

T = TypeVar("T")
_KEEP, _OCCURRENCE, _UID = "keep", "occurrence", "\tuid"
_OUR_HEADER = b"key,keep,score,"  # what follows it is in UTF-8
_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_ROWS_AT_ONCE = 1 << 16


class Keys(NamedTuple):
    path: str
    batches: Iterator[dict[str, Any]]  # Arrow columns: key, keep, and any that tell samples of one key apart
    columns: list[str]
    field: str | None  # the samples' field that it lists, where that is not their key


def read_keys(path: str, id_column: str | None, encoding: str | None = None) -> Keys:
    first = next(batches := _batches(path, id_column, encoding))
    field = "uid" if first.pop(_UID, False) else None
    return Keys(path, itertools.chain([first], batches), list(first), field)


def _batches(path: str, id_column: str | None, encoding: str | None) -> Iterator[dict[str, Any]]:
    """At least one."""
    import pyarrow as pa

    try:
        with fs.open_file(path) as file:
            if (head := file.read(len(_OUR_HEADER))).startswith(b"\x93NUMPY"):
                yield from _from_array(path, file)
            elif head.startswith(b"PAR1"):
                yield from (_typed(path, table, id_column) for table in _from_parquet(file, id_column))
            else:
                tables = _from_text(path, id_column, None if head == _OUR_HEADER else encoding)
                yield from (_typed(path, pa.table(columns), id_column) for columns in tables)
    except UnicodeError as error:
        raise InputError(f"--keys {path}: {NOT_UNICODE}") from error
    except (pa.ArrowException, csv.Error, EOFError, OSError) as error:
        raise InputError(f"--keys {path}: cannot be read: {error}") from error


def _typed(path: str, table: Any, id_column: str | None) -> dict[str, Any]:
    import pyarrow as pa

    if (name := _key_column(names := table.column_names, id_column)) is None:
        raise InputError(f"--keys {path}: has no column 'key'. It has {', '.join(map(repr, names))}.")
    keep = table[_KEEP].cast(pa.bool_()) if _KEEP in names else pa.repeat(True, len(table))
    kinds = {_OCCURRENCE: pa.int64(), "file": pa.string(), "bytes": pa.int64()} if _OCCURRENCE in names else {}
    others = {column: table[column].cast(kind) for column, kind in kinds.items() if column in names}
    return {"key": table[name].cast(pa.large_string()), _KEEP: keep.fill_null(False)} | others


def _from_parquet(file: BinaryIO, id_column: str | None) -> Iterator[Any]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    yield table.schema_arrow.empty_table()
    wanted = _key_column(names := table.schema_arrow.names, id_column), _KEEP, _OCCURRENCE, "file", "bytes"
    yield from table.iter_batches(_ROWS_AT_ONCE, columns=[name for name in names if name in wanted], use_threads=False)


def _from_array(path: str, file: BinaryIO) -> Iterator[dict[str, Any]]:
    """DataComp's subsets hold each uid as two 64-bit numbers."""
    import pyarrow as pa

    file.seek(0)
    try:
        is_first_format = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if is_first_format else np.lib.format.read_array_header_2_0
        shape, _, dtype = header(file)
    except ValueError as error:
        raise InputError(f"--keys {path}: cannot be read as a NumPy array: {error}") from error
    is_uid = [kind.str[1:] for kind, *_ in (dtype.fields or {}).values()] == ["u8", "u8"]
    if not is_uid and dtype.kind not in "USiu":
        raise InputError(f"--keys {path}: is a NumPy array of {dtype}, where keys or DataComp's uids should be")
    yield {"key": pa.array([], pa.large_string()), _KEEP: pa.array([], pa.bool_()), _UID: is_uid}
    for left in range(math.prod(shape) * bool(dtype.itemsize), 0, -_ROWS_AT_ONCE):
        if len(content := file.read(size := min(left, _ROWS_AT_ONCE) * dtype.itemsize)) < size:
            raise EOFError("it is cut short")
        listed = np.frombuffer(content, dtype).astype(">u8,>u8" if is_uid else dtype.newbyteorder("="))
        listed = np.frombuffer(binascii.hexlify(listed.tobytes()), "S32") if is_uid else listed
        yield {"key": pa.array(listed).cast(pa.large_string()), _KEEP: pa.repeat(True, len(listed))}


def _key_column(names: list[str], id_column: str | None) -> str | None:
    candidates = (field_named(dict.fromkeys(names), name) for name in filter(None, ("key", id_column, "uid", "id")))
    return next(filter(None, candidates), names[0] if len(names) == 1 else None)


def _in_lists(items: Iterator[T]) -> Iterator[list[T]]:
    """The first is empty."""
    return itertools.chain([[]], iter(lambda: list(itertools.islice(items, _ROWS_AT_ONCE)), []))


def _from_text(path: str, id_column: str | None, encoding: str | None) -> Iterator[dict[str, Any]]:
    import pyarrow as pa

    with tempfile.TemporaryFile() as unused, open_text(Scan(path, SourceOptions(encoding=encoding), unused)) as file:

        def filled(skipped: int = 0) -> Iterator[str]:
            return itertools.islice(
                (line for line in lines(path, file) if line.strip("\ufeff\x1a \t\r\n")), skipped, None
            )

        if header := _header(filled, id_column):
            at, separator, names = header
            for rows in _in_lists(filter(any, csv.reader(filled(at + 1), delimiter=separator))):
                yield _columns(path, names, rows)
        elif suffix(path) in ("csv", "tsv"):
            for rows in _in_lists(csv.reader(filled(), delimiter="\t" if suffix(path) == "tsv" else ",")):
                if any(any(row[1:]) for row in rows):
                    raise InputError(f"--keys {path}: has several columns, and none is named 'key'")
                yield {"key": pa.array([row[0].strip() for row in rows], pa.string())}
        else:
            yield from ({"key": pa.array(keys, pa.string())} for keys in _in_lists(map(str.strip, filled())))


def _header(filled: Callable[[int], Iterator[str]], id_column: str | None) -> tuple[int, str, list[str]] | None:
    """Its line, its separator and its names."""
    for (at, line), separator in itertools.product(enumerate(itertools.islice(filled(0), 5)), ",\t;|"):
        names = [cell.strip().lower() for cell in next(csv.reader([line], delimiter=separator))]
        if _key_column([*names, ""], id_column) and not (
            len(names) == 1
            and any(len(row) > 1 and any(row) for row in csv.reader(filled(at + 1), delimiter=separator))
        ):
            return at, separator, names
    return None


def _columns(path: str, names: list[str], rows: list[list[str]]) -> dict[str, Any]:
    import pyarrow as pa

    cells = {name: [row[n].strip() if n < len(row) else "" for row in rows] for n, name in enumerate(names)}
    if _KEEP not in cells:
        return {name: pa.array(column, pa.string()) for name, column in cells.items()}
    if odd := {cell.lower() for cell in {*cells[_KEEP]}} - _TRUTH.keys():
        raise InputError(f"--keys {path}: its column 'keep' must be true or false, not {min(odd)[:40]!r}")
    keep = pa.array([_TRUTH[cell.lower()] for cell in cells[_KEEP]], pa.bool_())
    return {name: pa.array(map(unguarded, column), pa.string()) for name, column in cells.items()} | {_KEEP: keep}
