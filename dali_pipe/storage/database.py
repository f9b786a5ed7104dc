"""Tables with a row for each sample, which DuckDB sorts and joins on disk where they outgrow its memory."""

import contextlib
import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dali_pipe.base.errors import NoRoom
from dali_pipe.base.processes import usable_cores, usable_memory
from dali_pipe.base.progress import LONG_SECONDS, check_room, in_bytes, in_time_units
from dali_pipe.storage.cache import Cache

log = logging.getLogger("daliclip")
MOST_MEMORY, _MEMORY_A_THREAD = 4 << 30, 512 << 20
_LEAST_THREADS = 3  # with fewer, DuckDB lets a grouping's hash table grow until it runs out of memory
# For `taken`, into a UHUGEINT. Text takes more memory to group and join by.
HASHED_KEY = "* REPLACE (md5_number(key) AS key)"
_QUIET = "SET enable_progress_bar = false"  # it would go to standard output
_ROWS_AT_ONCE = 1 << 17
_BYTES_A_SECOND = 1e8  # of tables, on one core, for the estimate


class Database:
    def __init__(self, connection: Any, complaint: str) -> None:
        self._connection, self._complaint = connection, complaint

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        import duckdb

        try:
            yield
        except (duckdb.Error, OSError) as error:
            if not re.search("Out of Memory Error|IO Error", str(error)):  # which other errors may wrap
                raise
            raise NoRoom(f"{self._complaint}: {str(error).splitlines()[0]}") from error

    def run(self, statement: str, *parameters: Any) -> list[tuple[Any, ...]]:
        with self._explained():
            return self._connection.execute(statement, parameters).fetchall()

    def value(self, query: str, *parameters: Any) -> Any:
        """The first cell, or None."""
        return next((row[0] for row in self.run(query, *parameters)), None)

    def insert(self, table: str, rows: Any, taken: str = "*") -> None:
        """`rows` are an Arrow table, or a dictionary of columns."""
        import pyarrow as pa

        with self._explained():
            self._connection.from_arrow(pa.table(rows)).project(taken).insert_into(table)

    def load(self, table: str, columns: str, batches: Iterable[Any], taken: str = "*") -> None:
        """Makes a table of them."""
        import pyarrow as pa

        self.run(f"CREATE TABLE {table} ({columns})")
        waiting, count = [], 0
        for batch in batches:
            waiting.append(pa.table(batch))
            if (count := count + len(waiting[-1])) >= _ROWS_AT_ONCE:
                self.insert(table, pa.concat_tables(waiting), taken)
                waiting, count = [], 0
        if waiting:
            self.insert(table, pa.concat_tables(waiting), taken)

    def batches(self, query: str) -> Iterator[list[np.ndarray]]:
        """The columns of its result, a stretch at a time. Other statements may run meanwhile."""
        with self._explained(), self._connection.cursor() as cursor:
            cursor.execute(_QUIET)
            for batch in cursor.sql(query).to_arrow_reader(_ROWS_AT_ONCE):
                yield [column.to_numpy(zero_copy_only=False) for column in batch.columns]

    def mask(self, query: str, count: int) -> np.ndarray:
        """True at the numbers that it gives."""
        marked = np.zeros(count, bool)
        for (numbers,) in self.batches(query):
            marked[numbers] = True
        return marked

    def connect(self, pairs: str) -> None:
        """Makes the table roots (node, root) from a query for pairs of joined nodes.

        A root is the least node that a node is connected with. Roots themselves have no row.
        """
        ordered = "SELECT DISTINCT greatest(a, b) AS high, least(a, b) AS low FROM ({}) t(a, b) WHERE a <> b"
        hooked = (
            "SELECT {0}.node, coalesce(up.root, {0}.root) AS root FROM {0} LEFT JOIN hooks up ON {0}.root = up.node"
        )
        self.run(f"CREATE TABLE edges AS {ordered.format(pairs)}")
        self.run("CREATE TABLE roots (node BIGINT, root BIGINT)")
        while self.value("SELECT 1 FROM edges LIMIT 1"):
            self.run("CREATE OR REPLACE TABLE hooks AS SELECT high AS node, min(low) AS root FROM edges GROUP BY high")
            while self.value("SELECT 1 FROM hooks SEMI JOIN hooks up ON hooks.root = up.node LIMIT 1"):
                self.run(f"CREATE OR REPLACE TABLE hooks AS {hooked.format('hooks')}")
            self.run(f"CREATE OR REPLACE TABLE roots AS {hooked.format('roots')} UNION ALL FROM hooks")
            moved = (
                "SELECT coalesce(one.root, high), coalesce(other.root, low) FROM edges "
                "LEFT JOIN hooks one ON high = one.node LEFT JOIN hooks other ON low = other.node"
            )
            self.run(f"CREATE OR REPLACE TABLE edges AS {ordered.format(moved)}")


@contextlib.contextmanager
def database(cache: Cache, doing: str, rows: int, row_bytes: int) -> Iterator[Database]:
    """`row_bytes` is what a row takes in all its tables and their joins."""
    import duckdb

    memory = min(MOST_MEMORY, usable_memory() // 3)
    threads, room = (
        max(_LEAST_THREADS, min(usable_cores(), memory // _MEMORY_A_THREAD)),
        max(0, rows * row_bytes - memory // 2),
    )
    check_room(cache.folder, room, doing)
    if (seconds := rows * row_bytes / _BYTES_A_SECOND) > LONG_SECONDS:
        log.info(f"{doing} takes roughly {in_time_units(seconds)}, and {in_bytes(room)} in {cache.folder} meanwhile")
    with cache.scratch() as scratch:
        settings: dict[str, Any] = {"memory_limit": f"{memory}B", "threads": threads, "temp_directory": str(scratch)}
        settings |= dict.fromkeys(["preserve_insertion_order", "autoinstall_known_extensions"], False)
        with duckdb.connect(config=settings | {"python_enable_replacements": False}) as connection:
            connection.execute(_QUIET)
            yield Database(connection, f"{cache.folder}: {doing} ran out of room there, or of memory")
