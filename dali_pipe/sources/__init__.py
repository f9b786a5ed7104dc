"""One file per format. Each turns a `Scan` into `Sample` records, and `scan_samples` picks one by content."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterator

from dali_pipe import storage
from dali_pipe.errors import InputError, Unusable
from dali_pipe.sources import recordio
from dali_pipe.sources.caption_json import scan_json
from dali_pipe.sources.delimited import scan_delimited
from dali_pipe.sources.folder import caption_from_label, scan_folder
from dali_pipe.sources.jsonl import scan_jsonl
from dali_pipe.sources.npz import scan_npz
from dali_pipe.sources.parquet import scan_parquet
from dali_pipe.sources.record import Sample, Scan, open_plain
from dali_pipe.sources.text import wide_encoding
from dali_pipe.sources.webdataset import scan_webdataset

Scanner = Callable[[Scan], Iterator[Sample]]


def shard_scanner(head: bytes) -> Scanner | None:
    """The scanner for a binary format, from a file's first 512 bytes."""
    if head[257:262] == b"ustar":
        return scan_webdataset
    if head.startswith(recordio.MAGIC):
        return recordio.scan_recordio
    if head.startswith(b"PAR1"):
        return scan_parquet
    if head.startswith(b"PK\x03\x04") and b".npy" in head:
        return scan_npz
    return None


def _recognise(path: str) -> Scanner:
    found = storage.stat(path)
    if found and found.is_folder:
        return scan_folder
    with open_plain(path) as file:
        head = file.read(512)
    if scanner := shard_scanner(head):
        return scanner
    if not head.strip(b"\0 \t\r\n"):
        raise InputError(f"{path}: is empty")
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path}: is a workbook or a zip archive. Save the sheet as CSV, or unpack the archive.")
    encoding = wide_encoding(head)
    if head.count(0) > 4 and not encoding:
        raise InputError(f"{path}: cut short, or not a format that daliclip reads (tar, RecordIO, Parquet, NPZ, text)")
    text = head.decode(encoding or "utf-8-sig", errors="ignore").lstrip()
    if text.lower().startswith(("<!doctype", "<html", "<?xml")):
        raise InputError(f"{path}: is a web page, probably from a failed download")
    is_json = text.startswith("{") or (text.startswith("[") and text[1:].lstrip()[:1] in '{["]')
    if not is_json and re.search(r'^\{\s*"', text, re.MULTILINE):  # below a comment, or a damaged first line
        return scan_jsonl
    return scan_json if is_json else scan_delimited


def has_sidecars(path: str) -> bool:
    return _recognise(path) in (scan_folder, scan_webdataset)


def scan_samples(scan: Scan) -> Iterator[Sample]:
    template = scan.options.caption_template
    try:
        for sample in _recognise(scan.path)(scan):
            if template and not sample.captions and not sample.tokens:
                sample.captions = [caption_from_label(template, label) for label in sample.labels]
                scan.used.update(["caption_template"] if sample.labels else [])
            yield sample
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{scan.path}: damaged or cut short: {error}") from error
    except UnicodeError as error:
        raise InputError(f"{scan.path}: {error}. Name its encoding with --encoding.") from error
    except Unusable as error:
        raise InputError(f"{scan.path}: holds {error}") from error
    except PermissionError as error:
        raise InputError(f"{scan.path}: permission denied") from error
