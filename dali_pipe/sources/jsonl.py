"""JSON Lines: one object a line, with a path and captions."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dali_pipe.base.errors import InputError
from dali_pipe.sources.columns import choose_columns
from dali_pipe.sources.paths import locate_files
from dali_pipe.sources.record import Sample, Scan
from dali_pipe.sources.rows import sample_from_row
from dali_pipe.sources.text import lines, open_text, parse_json


def scan_jsonl(scan: Scan) -> Iterator[Sample]:
    scan.understood = "JSON Lines"
    with open_text(scan) as file:
        numbered = enumerate(lines(scan.path, file), 1)
        rows = ((f"line {number}", _parse(line)) for number, line in numbered if line.strip("\ufeff\x1a \t\r\n"))
        yield from samples_from_objects(scan, rows)


def _parse(line: str) -> Any:
    try:
        return parse_json(line.lstrip("\ufeff"))
    except ValueError:
        return None


def samples_from_objects(
    scan: Scan, rows: Iterable[tuple[str, Any]], more_folders: Sequence[str] = ()
) -> Iterator[Sample]:
    rows = iter(rows)
    first = list(itertools.islice(rows, 1000))
    names = list(dict.fromkeys(name for _, row in first if isinstance(row, dict) for name in row))
    if not names:
        raise InputError(f"{scan.path}: holds no JSON objects")
    columns = choose_columns(scan, names)

    def convert(place: str, row: Any) -> Sample:
        if not isinstance(row, dict):
            return Sample(place, None, problem="not a valid JSON object")
        return sample_from_row(scan, columns, row, place)

    return locate_files(scan, itertools.starmap(convert, itertools.chain(first, rows)), more_folders)
