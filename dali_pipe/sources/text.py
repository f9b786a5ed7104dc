"""Finding the encoding of users' text files."""

import codecs
import io
import re

from dali_pipe.errors import InputError
from dali_pipe.sources.record import Scan, open_plain

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
# Western text has lone accents between ASCII letters. Runs of high bytes, bytes that Windows-1252 lacks, and its
# symbols inside a word all point to some other code page.
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|[A-Za-z][\x80\x82-\x84\x86-\x8c\x8e\x98\x9f\xa1-\xac\xb1\xb3\xb9][A-Za-z]"
    rb"|[a-z][\x8a\x8e\xc0-\xd6]"
)


def declared_encoding(head: bytes) -> str | None:
    """The encoding that a byte order mark, or UTF-16's zero bytes, give away."""
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    head = head[:200]
    if head[1::2].count(0) > len(head) // 4 and not head[0::2].count(0):
        return "utf-16-le"
    if head[0::2].count(0) > len(head) // 4 and not head[1::2].count(0):
        return "utf-16-be"
    return None


def decode(data: bytes, encoding: str | None = None) -> str:
    """One caption file's text. Raises `UnicodeError` where the encoding is anybody's guess."""
    try:
        return data.decode(declared_encoding(data) or encoding or "utf-8")
    except UnicodeDecodeError:
        if encoding or _NOT_WESTERN.search(data):
            raise
        return data.decode("cp1252")


def open_text(scan: Scan) -> io.TextIOWrapper:
    return io.TextIOWrapper(open_plain(scan.path), encoding=_find_encoding(scan), newline="")


def _find_encoding(scan: Scan) -> str:
    if scan.options.encoding:
        try:
            name = codecs.lookup(scan.options.encoding).name
        except LookupError:
            raise InputError(f"--encoding {scan.options.encoding}: no such encoding") from None
        return "utf-8-sig" if name == "utf-8" else name
    with open_plain(scan.path) as file:
        if declared := declared_encoding(file.read(200)):
            return declared
        file.seek(0)
        first_other, may_be_western = 0, True
        for number, line in enumerate(file, 1):
            if line.isascii():
                continue
            try:
                line.decode()
                may_be_western = False
            except UnicodeDecodeError:
                first_other = first_other or number
                may_be_western &= not _NOT_WESTERN.search(line)
    if not first_other:
        return "utf-8"
    if may_be_western:
        return "cp1252"
    raise InputError(
        f"{scan.path}: line {first_other} is not UTF-8, and the file does not look like Windows-1252 either. "
        "Save it as UTF-8, or name its encoding with --encoding (cp1251, shift_jis, mac_roman, ...)."
    )
