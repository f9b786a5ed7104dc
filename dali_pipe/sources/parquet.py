"""Parquet and Arrow with media bytes or paths. A cell has no byte range, so bytes are unpacked into the cache."""

from collections.abc import Iterable, Iterator
from typing import Any

from dali_pipe.base.errors import InputError
from dali_pipe.sources.columns import Columns, choose_columns
from dali_pipe.sources.paths import locate_files
from dali_pipe.sources.record import Declared, Sample, Scan
from dali_pipe.sources.rows import sample_from_row
from dali_pipe.sources.text import parse_json
from dali_pipe.storage import fs

ARROW_FILE, ARROW_STREAM = b"ARROW1", b"\xff\xff\xff\xff"


def scan_parquet(scan: Scan) -> Iterator[Sample]:
    import pyarrow
    import pyarrow.parquet

    with fs.open_file(scan.path) as file:
        head = file.read(len(ARROW_FILE))
        is_arrow = head.startswith((ARROW_FILE, ARROW_STREAM))
        scan.understood = "Arrow" if is_arrow else "Parquet"
        try:
            file.seek(8 if head == ARROW_FILE else 0)  # a stream follows the file's magic
            table = pyarrow.ipc.open_stream(file) if is_arrow else pyarrow.parquet.ParquetFile(file)
            schema = table.schema if is_arrow else table.schema_arrow
            columns = choose_columns(scan, schema.names)
            wanted = {columns.media, *columns.captions, columns.label, columns.pair, "key", "__key__"}
            wanted.update(*(scan.role_columns or {}).values())
            names = [column.name for column in schema if column.name in wanted or not _is_bulky(column.type)]
            if is_arrow:
                batches = (batch.select(names) for batch in table)
            else:
                batches = table.iter_batches(256, columns=names, use_threads=False)
            yield from locate_files(scan, _samples(scan, batches, columns, schema.metadata or {}))
        except (pyarrow.ArrowException, ValueError) as error:
            raise InputError(f"{scan.path}: damaged or cut short: {error}") from error


def _is_bulky(kind: Any) -> bool:
    """Other media and embeddings, which nobody selects by."""
    return "binary" in str(kind) or ("list" in str(kind) and "string" not in str(kind))


def _samples(scan: Scan, batches: Iterable[Any], columns: Columns, metadata: dict[bytes, bytes]) -> Iterator[Sample]:
    class_names = {str(at): name for at, name in enumerate(scan.declare(_declared(metadata, columns.label)))}
    for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
        sample = sample_from_row(scan, columns, row, f"row {number}")
        if class_names:
            sample.labels = [class_names[label] for label in sample.labels if label in class_names]
        yield sample


def _declared(metadata: dict[bytes, bytes], column: str | None) -> Declared:
    """Hugging Face stores a class as a number, and the names in the schema."""
    features = parse_json(metadata.get(b"huggingface", b"{}").decode()).get("info", {}).get("features", {})
    feature = features.get(column)
    names = feature.get("feature", feature).get("names", []) if isinstance(feature, dict) else []
    return Declared(list(map(str, names)))
