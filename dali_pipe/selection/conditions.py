"""--where: a SQL condition over the samples' metadata, run by DuckDB with no access to files or the network."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dali_pipe.base import format_1
from dali_pipe.base.errors import InputError
from dali_pipe.index.metadata import KEY, MIXED, arrow_type, column_kinds, read_columns, typed

_NUMBER = "\tnumber"
_LOCKED = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "512MB",
    "temp_directory": "",
    "threads": 1,  # so that random() gives the same on every node
}


def _ordered_columns(node: Any) -> Iterator[str]:
    """Those that a parsed condition puts in order, other than against a text that it spells out."""
    if isinstance(node, dict):
        operands = [node[side] for side in ("left", "right", "input", "lower", "upper") if node.get(side)]
        operands += node.get("children", [])
        is_ordering = bool(re.search("LESSTHAN|GREATERTHAN|BETWEEN", str(node.get("type"))))
        is_ordering = is_ordering or node.get("function_name") in ("least", "greatest")
        if is_ordering and not any(
            operand.get("value", {}).get("type", {}).get("id") == "VARCHAR" for operand in operands
        ):
            yield from (operand["column_names"][-1].lower() for operand in operands if "column_names" in operand)
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _ordered_columns(child)


def _check_order(connection: Any, condition: str, kinds: dict[str, str]) -> None:
    """As text, 90 is greater than 800."""
    ((parsed,),) = connection.execute("SELECT json_serialize_sql(?)", [f"SELECT 1 WHERE {condition}"]).fetchall()
    ordered = set(_ordered_columns(json.loads(parsed)))
    if mixed := [name for name, kind in kinds.items() if kind == MIXED and name.lower() in ordered]:
        raise InputError(
            f"--where {condition!r}: some cells of {mixed[0]} are no numbers, so it would be compared as text. "
            f"Write TRY_CAST({mixed[0]} AS DOUBLE), which makes those cells NULL."
        )


def _meeting(connection: Any, condition: str, kinds: dict[str, str], files: Sequence[Path], count: int) -> np.ndarray:
    import pyarrow as pa

    stored = {name: KEY if name == "key" and kinds[name] == "" else name for name in kinds}
    types = {name: kind or "string" for name, kind in kinds.items()}
    schema = pa.schema([(_NUMBER, pa.int64()), *((name, arrow_type(kind)) for name, kind in types.items())])

    def batches() -> Iterator[Any]:
        done = 0
        for columns in read_columns(files, [KEY, *stored.values()]):
            numbers = pa.array(np.arange(done, done := done + len(columns[KEY])))
            yield pa.record_batch(
                [numbers, *(typed(columns[stored_name], types[name]) for name, stored_name in stored.items())], schema
            )

    chosen = np.zeros(count, bool)
    connection.execute("SELECT setseed(0)").fetchall()
    samples = connection.from_arrow(pa.RecordBatchReader.from_batches(schema, batches()))
    for batch in samples.filter(condition).project(f'"{_NUMBER}"').to_arrow_reader(1 << 16):
        chosen[batch[0].to_numpy()] = True
    return chosen


def matching(condition: str, files: Sequence[Path], count: int, is_format_1: bool = False) -> np.ndarray:
    """For each sample, whether it meets the condition."""
    import duckdb

    known = {name: format_1.column_kind(kind) if is_format_1 else kind for name, kind in column_kinds(files).items()}
    kinds = {name: kind for name, kind in known.items() if name.lower() in condition.lower().replace('""', '"')}
    kinds |= {} if "key" in map(str.lower, known) else {"key": ""}
    try:
        with duckdb.connect(config=_LOCKED) as connection:  # type: ignore[arg-type]
            connection.execute("SET enable_progress_bar = false; SET lock_configuration = true")
            _check_order(connection, condition, kinds)
            with contextlib.suppress(duckdb.BinderException):
                return _meeting(connection, condition, kinds, files, count)
            # LIKE takes no list, and can look through its text.
            as_text = {name: "string" if kind.startswith("list") else kind for name, kind in kinds.items()}
            return _meeting(connection, condition, as_text, files, count)
    except (duckdb.Error, OSError) as error:
        cause = str(error).partition("\n")[0]
        columns = ", ".join(f"{name} ({kind})" for name, kind in list(({"key": "string"} | known).items())[:60])
        raise InputError(f"--where {condition!r}: {cause.rstrip('.!')}. The columns are: {columns}.") from error
