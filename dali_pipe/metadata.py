"""The columns or JSON fields of a part's samples, kept beside its index so that samples can be selected by them.

    for each stretch of samples: its length | an Arrow stream of text columns

Cells are stored as they were typed. A stream's schema notes which of its columns hold only numbers.
"""

import json
import os
import posixpath
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from dali_pipe.index_file import name_to_id
from dali_pipe.sources.record import Sample

# Ours, under names that no table has: the key, and hashes of the image, its bare file name and its group.
KEY, IMAGE, NAME, GROUP = "\tkey", "\timage", "\tname", "\tgroup"
KINDS = ("null", "bool", "int64", "float64", "string")
_MISSING = ["", "NA", "N/A", "NaN", "nan", "null", "NULL", "None"]
_LENGTH = struct.Struct("<Q")
_STRETCH, _MOST_COLUMNS = 16_384, 256


def metadata_path(index: Path) -> Path:
    return index.with_suffix(".metadata-1")


def _as_text(value: Any) -> str | None:
    if value is None or isinstance(value, bytes):
        return None
    try:
        text = (
            json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict | bool) else str(value)
        )
    except RecursionError:
        return None
    return text if text.isascii() else text.encode(errors="replace").decode()


def typed(column: Any, kind: str) -> Any:
    """A column of text as that kind. Raises `ArrowInvalid`."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if kind in ("string", "null"):
        return column
    column = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.is_in(column, pa.array(_MISSING)), pa.scalar(None, pa.string()), column).cast(kind)


def _kind_of(column: Any) -> str:
    import pyarrow as pa
    import pyarrow.compute as pc

    if pc.any(pc.match_substring_regex(column, r"^0\d")).as_py():  # 007 is a name
        return "string"
    for kind in ("int64", "float64", "bool"):
        try:
            typed(column[:16], kind)  # a cast goes on to the end after it has failed
            return kind if typed(column, kind).null_count < len(column) else "null"
        except pa.ArrowInvalid:
            continue
    return "string"


def common_kind(first: str, second: str) -> str:
    kinds = {first, second} - {"null"}
    return "string" if "bool" in kinds and len(kinds) > 1 else max(first, second, key=KINDS.index)


class MetadataWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._rows: list[dict[str, Any]] = []
        self._own: list[tuple[str | None, int, int, int]] = []

    def add(self, samples: Sequence[Sample]) -> None:
        """Takes their fields away."""
        for sample in samples:
            name = posixpath.splitext(posixpath.basename(sample.image_name))[0].encode(errors="replace")
            hashes = name_to_id(sample.image_name), zlib.crc32(name), name_to_id(sample.pair_name)
            self._own.append((_as_text(sample.key), *hashes))
            usual = {"caption": next(iter(sample.captions), None), "label": next(iter(sample.labels), None)}
            self._rows.append({name: value for name, value in usual.items() if value} | sample.fields)
            sample.fields = {}
        if len(self._rows) >= _STRETCH:
            self.flush()

    def flush(self) -> None:
        import pyarrow as pa

        if not self._rows:
            return
        columns = {}
        for name in list(dict.fromkeys(name for row in self._rows for name in row))[:_MOST_COLUMNS]:
            cells = [row.get(name) for row in self._rows]
            cells = [cell if type(cell) is str and cell.isascii() else _as_text(cell) for cell in cells]
            columns[_as_text(name)] = pa.array(cells, pa.string())
        kinds = {"kinds": json.dumps({name: _kind_of(column) for name, column in columns.items() if name})}
        own = dict(zip((KEY, IMAGE, NAME, GROUP), map(pa.array, zip(*self._own, strict=True)), strict=True))
        batch, stream = pa.record_batch(own | columns, metadata=kinds), pa.BufferOutputStream()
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
