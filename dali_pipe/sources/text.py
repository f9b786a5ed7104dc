"""From the bytes of users' text files to text and JSON values, within bounds."""

import codecs
import io
import json
import math
import re
from collections.abc import Iterator
from typing import Any

from charset_normalizer import CharsetMatch, from_bytes

from dali_pipe.errors import InputError
from dali_pipe.sources.record import Scan, open_plain

MAX_TEXT = 16 << 20  # of a caption file, a class list, or one line of a table
WESTERN = "cp1252"
_WIDE = ("utf_32", "utf_16", "utf_16_le", "utf_16_be")
_PREFERRED = [*_WIDE, "ascii", "utf_8", WESTERN]
_CHUNK = 1 << 20


def _encoding_of(data: bytes) -> str | None:
    """The library finds those that can decode the data. Its ranking is not used: it reads "café" as Chinese UTF-16."""
    # It also skips Windows-1252 once UTF-16 fits, so UTF-16 is offered only to data that could be that.
    may_be_wide = b"\0" in data[:200] or data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    candidates = [name for name in _PREFERRED if may_be_wide or name not in _WIDE]
    matches = from_bytes(data, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False)
    names = [name for match in matches if _is_credible(match) for name in match.could_be_from_charset]
    best = min(names, key=_PREFERRED.index, default=None)
    return "utf-8-sig" if best in ("ascii", "utf_8") else best


def _is_credible(match: CharsetMatch) -> bool:
    """Almost any bytes are valid UTF-16, so without a byte order mark it has to begin mostly in Latin letters."""
    if match.bom or match.encoding not in _WIDE:
        return True
    start = str(match)[:100]
    return 2 * sum("\0" < character <= "\xff" for character in start) > len(start)


def wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, if that is how a file begins."""
    head = head[: len(head) // 4 * 4]
    while len(head) > 4 and any(0xD8 <= byte <= 0xDB for byte in head[-2:]):  # perhaps half a surrogate pair
        head = head[:-4]
    return found if (found := _encoding_of(head)) in _WIDE else None


def _is_garbled(data: bytes) -> bool:
    """Whether Windows-1252 would make nonsense of it: of whole words in another script, or of lines in UTF-8."""
    return bool(re.search(rb"[\x80-\xff]{4}", data)) or any(
        not line.isascii() and _is_utf8(line) for line in data.splitlines()
    )


def _is_utf8(line: bytes) -> bool:
    return line.decode(errors="ignore").encode() == line


def decode(data: bytes, encoding: str | None = None) -> tuple[str, bool]:
    """A small file's text, and whether Windows-1252 had to be assumed. `UnicodeError` where it is anybody's guess."""
    found = _encoding_of(data)
    if encoding and found not in _WIDE and not data.startswith(codecs.BOM_UTF8):
        return data.decode(encoding), False
    if found is None or (found == WESTERN and _is_garbled(data)):
        raise UnicodeError("it is neither Unicode nor Windows-1252")
    return data.decode(found), found == WESTERN


def open_text(scan: Scan) -> io.TextIOWrapper:
    scan.used.add("encoding")
    name = codecs.lookup(scan.options.encoding or _table_encoding(scan)).name
    return io.TextIOWrapper(open_plain(scan.path), encoding="utf-8-sig" if name == "utf-8" else name, newline="")


def _table_encoding(scan: Scan) -> str:
    """Looks at all of the file, a chunk at a time, since its only accent may be on the last line."""
    has_utf8, lines_before, first_other = False, 0, 0
    with open_plain(scan.path) as file:
        if wide := wide_encoding(file.read(512)):
            return wide
        file.seek(0)
        while chunk := file.read(_CHUNK):
            for _ in range(3):  # a character of UTF-8 has up to three more bytes
                if b"\x80" <= file.peek(1)[:1] < b"\xc0":  # type: ignore[attr-defined]
                    chunk += file.read(1)
            if not chunk.isascii():
                found = _encoding_of(chunk)
                if found == "utf-8-sig":
                    has_utf8 = True
                elif not first_other:
                    valid = map(_is_utf8, chunk.split(b"\n"))
                    first_other = lines_before + next((number for number, ok in enumerate(valid, 1) if not ok), 1)
                if first_other and (has_utf8 or found != WESTERN or _is_garbled(chunk)):
                    raise InputError(
                        f"{scan.path}: line {first_other} is not UTF-8, and the file does not look like Windows-1252 "
                        "either. Save it as UTF-8, or name its encoding with --encoding (cp1251, shift_jis, ...)."
                    )
            lines_before += chunk.count(b"\n")
    if first_other:
        scan.assumed_encoding = WESTERN
    return WESTERN if first_other else "utf-8"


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
        return json.loads(content, parse_float=str, strict=False)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
