"""Parquet with media bytes or paths. Pages have no byte range for one cell, so bytes are unpacked into the cache."""

from collections.abc import Iterator
from typing import Any

from dali_pipe import storage
from dali_pipe.errors import InputError
from dali_pipe.sources.columns import Columns, choose_columns
from dali_pipe.sources.record import Sample, Scan
from dali_pipe.sources.rows import locate_files, sample_from_row
from dali_pipe.sources.text import parse_json


def scan_parquet(scan: Scan) -> Iterator[Sample]:
    import pyarrow
    import pyarrow.parquet

    with storage.open_file(scan.path) as file:
        try:
            table = pyarrow.parquet.ParquetFile(file)
            columns = choose_columns(scan, table.schema_arrow.names)
            yield from locate_files(scan, _samples(scan, table, columns))
        except (pyarrow.ArrowException, ValueError) as error:
            raise InputError(f"{scan.path}: damaged or cut short: {error}") from error


def _samples(scan: Scan, table: Any, columns: Columns) -> Iterator[Sample]:
    wanted = {columns.media, *columns.captions, columns.label, columns.pair, "key", "__key__"}
    names = [name for name in table.schema_arrow.names if name in wanted]
    class_names = _class_names(table.schema_arrow.metadata or {}, columns.label)
    batches = table.iter_batches(256, columns=names, use_threads=False)
    for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
        sample = sample_from_row(scan, columns, row, f"row {number}")
        if class_names:
            sample.labels = [class_names[label] for label in sample.labels if label in class_names]
        yield sample


def _class_names(metadata: dict[bytes, bytes], column: str | None) -> dict[str, str]:
    """Hugging Face stores a class as a number, and the names in the schema."""
    features = parse_json(metadata.get(b"huggingface", b"{}").decode()).get("info", {}).get("features", {})
    feature = features.get(column)
    names = feature.get("feature", feature).get("names", []) if isinstance(feature, dict) else []
    return {str(number): name for number, name in enumerate(names)}
