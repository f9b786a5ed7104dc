"""--where: a SQL condition over the samples' metadata, run by DuckDB with no access to files or the network."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dali_pipe.errors import InputError
from dali_pipe.metadata import KEY, column_kinds, read_columns, typed

_NUMBER = "\tnumber"
_LOCKED = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "512MB",
    "temp_directory": "",
    "threads": 1,  # so that random() gives the same on every node
    "lock_configuration": True,
}


def matching(condition: str, files: Sequence[Path], count: int) -> np.ndarray:
    """For each sample, whether it meets the condition."""
    import duckdb
    import pyarrow as pa

    known = column_kinds(files)
    kinds = {name: kind for name, kind in known.items() if name.lower() in condition.lower().replace('""', '"')}
    stored = {name: name for name in kinds} | ({} if "key" in map(str.lower, known) else {"key": KEY})
    types = {name: "string" if kinds.get(name, "null") == "null" else kinds[name] for name in stored}
    schema = pa.schema([(_NUMBER, pa.int64()), *((name, pa.type_for_alias(kind)) for name, kind in types.items())])

    def batches() -> Iterator[Any]:
        done = 0
        for columns in read_columns(files, [KEY, *stored.values()]):
            numbers = pa.array(np.arange(done, done := done + len(columns[KEY])))
            yield pa.record_batch(
                [numbers, *(typed(columns[own], types[name]) for name, own in stored.items())], schema
            )

    chosen = np.zeros(count, bool)
    try:
        with duckdb.connect(config=_LOCKED) as connection:  # type: ignore[arg-type]
            connection.execute("SELECT setseed(0)").fetchall()
            samples = connection.from_arrow(pa.RecordBatchReader.from_batches(schema, batches()))
            for batch in samples.filter(condition).project(f'"{_NUMBER}"').to_arrow_reader(1 << 16):
                chosen[batch[0].to_numpy()] = True
    except (duckdb.Error, OSError) as error:
        cause = str(error).partition("\n")[0]
        columns = ", ".join(f"{name} ({kind})" for name, kind in list(({"key": "string"} | known).items())[:60])
        raise InputError(f"--where {condition!r}: {cause.rstrip('.!')}. The columns are: {columns}.") from error
    return chosen
