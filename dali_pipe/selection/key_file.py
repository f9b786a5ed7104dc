"""The file that --keys names: Parquet or CSV with a column of keys, a NumPy array, or a key a line."""

import binascii
import csv
import itertools
import tempfile
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.sources.columns import field_named
from dali_pipe.sources.record import Scan, SourceOptions, suffix
from dali_pipe.sources.text import NOT_UNICODE, lines, open_text
from dali_pipe.storage import fs
from dali_pipe.storage.spreadsheet import unguarded

_KEEP, _OCCURRENCE = "keep", "occurrence"
_OUR_HEADER = b"key,keep,score,"  # what follows it is in UTF-8
_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


class Keys(NamedTuple):
    path: str
    rows: Any  # an Arrow table of key and keep, and of the columns that tell samples of one key apart, if it has them
    column: str | None = None  # the samples' field that it lists, where that is not their key


def read_keys(path: str, id_column: str | None, encoding: str | None = None) -> Keys:
    import pyarrow as pa
    import pyarrow.parquet

    if not (stat := fs.stat(path)) or stat.is_folder:
        raise InputError(f"--keys {path}: no such file")
    try:
        with fs.open_file(path) as file:
            is_parquet = (head := file.read(len(_OUR_HEADER))).startswith(b"PAR1")
            if head.startswith(b"\x93NUMPY"):
                return _from_array(path, file)
            encoding = None if head == _OUR_HEADER else encoding
            table = (
                pyarrow.parquet.read_table(file) if is_parquet else pa.table(_text_columns(path, id_column, encoding))
            )
        if (name := _key_column(table.column_names, id_column)) is None:
            raise InputError(f"--keys {path}: has no column 'key'. It has {', '.join(map(repr, table.column_names))}.")
        keep = table[_KEEP].cast(pa.bool_()) if _KEEP in table.column_names else pa.repeat(True, len(table))
        kinds = {_OCCURRENCE: pa.int64(), "file": pa.string(), "bytes": pa.int64()}
        is_ours = _OCCURRENCE in table.column_names
        others = {
            column: table[column].cast(kind)
            for column, kind in kinds.items()
            if is_ours and column in table.column_names
        }
        return Keys(path, pa.table({"key": table[name].cast(pa.large_string()), _KEEP: keep.fill_null(False)} | others))
    except UnicodeError as error:
        raise InputError(f"--keys {path}: {NOT_UNICODE}") from error
    except (pa.ArrowException, csv.Error, EOFError) as error:
        raise InputError(f"--keys {path}: cannot be read: {error}") from error


def _from_array(path: str, file: BinaryIO) -> Keys:
    """DataComp's subsets hold each uid as two 64-bit numbers."""
    import pyarrow as pa

    file.seek(0)
    try:
        listed = np.load(file, allow_pickle=False).ravel()
    except ValueError as error:
        raise InputError(f"--keys {path}: cannot be read as a NumPy array: {error}") from error
    is_uid = [kind.str[1:] for kind, *_ in (listed.dtype.fields or {}).values()] == ["u8", "u8"]
    if not is_uid and listed.dtype.kind not in "USiu":
        raise InputError(f"--keys {path}: is a NumPy array of {listed.dtype}, where keys or DataComp's uids should be")
    if is_uid:
        listed = np.frombuffer(binascii.hexlify(listed.astype(">u8,>u8").tobytes()), "S32")
    keys = pa.chunked_array([pa.array(listed[at : at + (1 << 24)]) for at in range(0, len(listed) or 1, 1 << 24)])
    rows = pa.table({"key": keys.cast(pa.large_string()), _KEEP: pa.repeat(True, len(listed))})
    return Keys(path, rows, "uid" if is_uid else None)


def _key_column(names: list[str], id_column: str | None) -> str | None:
    candidates = (field_named(dict.fromkeys(names), name) for name in filter(None, ("key", id_column, "uid", "id")))
    return next(filter(None, candidates), names[0] if len(names) == 1 else None)


def _text_columns(path: str, id_column: str | None, encoding: str | None) -> dict[str, Any]:
    import pyarrow as pa

    with tempfile.TemporaryFile() as unused, open_text(Scan(path, SourceOptions(encoding=encoding), unused)) as file:
        filled = [line for line in lines(path, file) if line.strip("\ufeff\x1a \t\r\n")]
    for at, separator in itertools.product(range(min(len(filled), 5)), ",\t;|"):
        names = [cell.strip().lower() for cell in next(csv.reader([filled[at]], delimiter=separator))]
        if _key_column([*names, ""], id_column):
            rows = [row for row in csv.reader(filled[at + 1 :], delimiter=separator) if any(row)]
            if len(names) == 1 and any(len(row) > 1 for row in rows):
                continue
            cells = {name: [row[n].strip() if n < len(row) else "" for row in rows] for n, name in enumerate(names)}
            if _KEEP not in cells:
                return {name: pa.array(column, pa.string()) for name, column in cells.items()}
            if odd := {cell.lower() for cell in cells[_KEEP]} - _TRUTH.keys():
                raise InputError(f"--keys {path}: its column 'keep' must be true or false, not {min(odd)[:40]!r}")
            keep = pa.array([_TRUTH[cell.lower()] for cell in cells[_KEEP]], pa.bool_())
            return {name: pa.array(map(unguarded, column), pa.string()) for name, column in cells.items()} | {
                _KEEP: keep
            }
    if suffix(path) in ("csv", "tsv"):
        rows = list(csv.reader(filled, delimiter="\t" if suffix(path) == "tsv" else ","))
        if any(any(row[1:]) for row in rows):
            raise InputError(f"--keys {path}: has several columns, and none is named 'key'")
        filled = [row[0] for row in rows]
    return {"key": pa.array([line.strip() for line in filled], pa.string())}
