"""One file per format. Each turns a `Scan` into `Sample` records, and `scan_samples` picks one by content."""

import gzip
import lzma
import posixpath
import re
import zlib
from collections.abc import Callable, Iterator

from dali_pipe.base.errors import InputError, Unusable
from dali_pipe.sources import recordio, splits
from dali_pipe.sources.caption_json import COMMENTS, scan_json
from dali_pipe.sources.columns import field_named, texts
from dali_pipe.sources.delimited import scan_delimited
from dali_pipe.sources.folder import scan_folder
from dali_pipe.sources.jsonl import scan_jsonl
from dali_pipe.sources.npz import scan_npz
from dali_pipe.sources.parquet import ARROW_FILE, ARROW_STREAM, scan_parquet
from dali_pipe.sources.record import Sample, Scan, open_plain, suffix
from dali_pipe.sources.roles import RoleReader
from dali_pipe.sources.text import NOT_UNICODE, encoding_of
from dali_pipe.sources.webdataset import scan_webdataset, scan_zip
from dali_pipe.storage import fs
from dali_pipe.storage.credentials import as_key

Scanner = Callable[[Scan], Iterator[Sample]]
# Goes up when some source is read otherwise than before. Indexes are then built again.
READING_VERSION = 4
_UNREAD = {
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it with `zstd -d`",
    b"\x04\x22\x4d\x18": "compressed with LZ4. Unpack it with `lz4 -d`",
    b"7z\xbc\xaf": "a 7-Zip archive. Unpack it with `7z x`",
    b"Rar!\x1a": "a RAR archive. Unpack it with `unrar x`",
    b"\x89HDF": "HDF5. Write its pictures and captions to Parquet or WebDataset shards",
    b"SQLite format": "an SQLite database. Export the table with `sqlite3 -csv -header`",
    b"\xd0\xcf\x11\xe0": "a workbook. Save the sheet as CSV",
}
_UNREAD_SUFFIXES = {"tfrecord": "TFRecord", "tfrecords": "TFRecord", "mdb": "LMDB", "mds": "MDS", "pkl": "a pickle"}


def shard_scanner(head: bytes) -> Scanner | None:
    """The scanner for a binary format, from a file's first 512 bytes."""
    if head[257:262] == b"ustar":
        return scan_webdataset
    if head.startswith(recordio.MAGIC):
        return recordio.scan_recordio
    if head.startswith((b"PAR1", ARROW_FILE)) or (head.startswith(ARROW_STREAM) and head[7:8] == b"\0"):
        return scan_parquet
    if head.startswith(b"PK\x03\x04") and b".npy" in head:
        return scan_npz
    return None


def _recognise(path: str) -> Scanner:
    stat = fs.stat(path)
    if stat and stat.is_folder:
        return scan_folder
    with open_plain(path, read_ahead=512) as file:
        head = file.read(512)
    if scanner := shard_scanner(head):
        return scanner
    if not head.strip(b"\0 \t\r\n"):
        raise InputError(f"{path}: is empty")
    if head.startswith(b"PK\x03\x04"):
        if re.search(rb"\[Content_Types]|_rels/|docProps/|xl/|opendocument", head):
            raise InputError(f"{path}: is a workbook. Save the sheet as CSV.")
        return scan_zip
    if what := next((what for magic, what in _UNREAD.items() if head.startswith(magic)), None):
        raise InputError(f"{path}: is {what}.")
    if what := _UNREAD_SUFFIXES.get(suffix(path).partition("-")[0]):
        raise InputError(
            f"{path}: is {what}, which is not read. Write it to Parquet or WebDataset shards with its library."
        )
    text = head.decode(encoding_of(head), errors="ignore").lstrip()
    if text.count("\0") > 4 or (head.count(0) > 4 and not re.search(r"[ -~]{4}", text)):
        raise InputError(
            f"{path}: cut short, or not a format that daliclip reads (tar, zip, RecordIO, Parquet, Arrow, NPZ, text)"
        )
    if text.lower().startswith(("<!doctype", "<html", "<?xml")):
        raise InputError(f"{path}: is a web page, probably from a failed download")
    text = COMMENTS.sub("", text).lstrip()
    is_json = text.startswith("{") or (text.startswith("[") and text[1:].lstrip()[:1] in '{["]')
    if not is_json and re.search(r'^\{\s*"', text, re.MULTILINE):  # below a comment, or a damaged first line
        return scan_jsonl
    return scan_json if is_json else scan_delimited


def is_shard(path: str) -> bool:
    return _recognise(path) not in (scan_folder, scan_json, scan_jsonl, scan_delimited)


def _field(scan: Scan, sample: Sample, option: str) -> str | None:
    if not (wanted := getattr(scan.options, option)) or sample.problem:
        return None
    name = field_named(sample.fields, wanted)
    scan.note_column(option, name is not None, sample.fields)
    return next(iter(texts(sample.fields[name])), None) if name else None


def _check_texts(scan: Scan) -> None:
    """One garbled caption in a shard from the web is a bad sample. Where they prevail, the set has another encoding."""
    counts, options = scan.texts, scan.options
    rivals = counts["unicode"] + (counts["ascii"] // 4 if is_shard(scan.path) else 0) if counts["other"] else 0
    if counts["other"] > rivals and not (options.encoding or options.is_format_1):
        raise InputError(f"{scan.path}: the text of {counts['other']:,} of its samples {NOT_UNICODE}.")


def _first_undecodable(scan: Scan) -> str:
    if scan.options.encoding:
        return f"is not in the encoding that --encoding names, {scan.options.encoding}"
    with open_plain(scan.path) as file:
        pieces = enumerate(iter(lambda: file.readline(1 << 24), b""), 1)
        line = next((number for number, piece in pieces if piece.decode(errors="ignore").encode() != piece), 1)
    return f"line {line} {NOT_UNICODE}."


def scan_samples(scan: Scan) -> Iterator[Sample]:
    """Those of the chosen splits."""
    template, wanted = (scan.options.caption_template or "").replace("{c}", "{}"), splits.wanted_splits(scan.split)
    by_name = splits.split_of_part(posixpath.basename(scan.path)) or splits.NONE
    roles = RoleReader(scan)
    try:
        for sample in _recognise(scan.path)(scan):
            stated = splits.split_of_fields(sample.fields) or (sample.split if sample.origin else None)
            split = stated or scan.named_split or sample.split or (None if sample.problem else by_name)
            if split and (len(scan.splits) < 100 or split in scan.splits):
                scan.splits[split] += 1
                scan.stated_splits.update([stated] if stated else [])
            sample.split = split
            if sample.tokens:
                scan.brings_tokens |= not sample.tokenized_by
                scan.tokenized_by.update(filter(None, [sample.tokenized_by]))
            if wanted and split not in wanted:
                continue
            sample.image_name = sample.media_name or sample.key
            sample.key = sample.key if scan.options.is_format_1 else as_key(sample.key)
            if scan.options.id_column or scan.options.group_column:
                sample.key = _field(scan, sample, "id_column") or sample.key
                sample.pair_name = _field(scan, sample, "group_column") or sample.pair_name
            if template and not sample.captions and not sample.tokens:
                sample.captions = scan.captions_from(template, sample.labels)
                scan.used.update(["caption_template"] if sample.labels else [])
            yield from roles.read(sample)
        roles.finish()
        _check_texts(scan)
    except (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError) as error:
        raise InputError(f"{scan.path}: damaged or cut short: {error}") from error
    except UnicodeError as error:
        raise InputError(f"{scan.path}: {_first_undecodable(scan)}") from error
    except Unusable as error:
        raise InputError(f"{scan.path}: holds {error}") from error
    except PermissionError as error:
        raise InputError(f"{scan.path}: permission denied") from error
