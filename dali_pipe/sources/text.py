"""From the bytes of users' text files to text and JSON values, within bounds."""

import codecs
import functools
import io
import json
from collections.abc import Iterator
from typing import Any

from dali_pipe.base import format_1
from dali_pipe.base.errors import InputError
from dali_pipe.sources.record import Scan, open_plain

MAX_TEXT = 16 << 20  # of a caption file, a class list, or one line of a table
_detected = functools.lru_cache(4096)(json.detect_encoding)
_DECODER = json.JSONDecoder(parse_float=str, strict=False)
NOT_UNICODE = "is not Unicode. Save it as UTF-8, or name its encoding with --encoding (cp1252, cp1250, shift_jis, ...)"


def encoding_of(head: bytes, named: str | None = None) -> str:
    """UTF-16 and UTF-32 show in a file's first bytes, as does a byte order mark. All else is UTF-8, or as `named`."""
    detected = _detected(head[:4])
    return codecs.lookup(named).name if named and detected == "utf-8" else detected


def decode(data: bytes, encoding: str | None = None) -> str:
    return data.decode(encoding_of(data, encoding))


def open_text(scan: Scan) -> io.TextIOWrapper:
    scan.used.add("encoding")
    file = open_plain(scan.path)
    named = scan.options.encoding or (format_1.table_encoding(file) if scan.options.is_format_1 else None)
    file.seek(0)
    encoding = encoding_of(file.read(4), named)
    file.seek(0)
    return io.TextIOWrapper(file, encoding, newline="")


def lines(path: str, file: io.TextIOWrapper) -> Iterator[str]:
    """The file's lines, from its beginning."""
    file.seek(0)
    number = 0
    while line := file.readline(MAX_TEXT + 1):
        number += 1
        if len(line) > MAX_TEXT:
            raise InputError(f"{path}: line {number} is longer than {MAX_TEXT:,} characters")
        yield line


def parse_json(content: str) -> Any:
    """Raises only `ValueError`. Numbers stay as they were typed: 1.50 is a caption or a label, never a quantity."""
    try:
        return _DECODER.decode(content)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
