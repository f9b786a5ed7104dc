"""The index of one part, on disk.

    magic, version | one entry per sample | one record per sample | checksums | summary (JSON) | the summary's length

Records have a fixed size, so any run of samples takes two reads: its records, then its entries. An entry holds the
token count of each caption (uint16), their ids (uint16 or uint32), and then a JSON list of the sample's texts.
"""

import functools
import hashlib
import json
import os
import struct
from array import array
from collections.abc import Iterator, Sequence
from json.encoder import encode_basestring_ascii as _quoted
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from dali_pipe.sources.record import Declared, Roles, Sample, Scan, Span
from dali_pipe.storage import fs

VERSION = 3
_PREFIX = b"DCLIPIDX" + struct.pack("<I", VERSION)
# entry offset, entry size, media offset, media size, media id, pair id, caption count, bytes per token id, place
_RECORD = struct.Struct("<QIQIQQHBB")
_RECORDS = np.dtype(
    {
        "names": ["entry", "length", "offset", "size", "media_id", "pair_id", "caption_count", "token_bytes", "place"],
        "formats": [f"<{code}" for code in _RECORD.format[1:]],
    }
)
_LENGTH = struct.Struct("<H")
_MEDIA = struct.Struct("<12xQI19xB")
IN_PART, UNPACKED, OWN_FILE, NOWHERE = range(4)
ID_BITS = 52
MAX_CAPTIONS = 0xFFFF


class Findings(NamedTuple):
    """How a part met the user's options: see `Scan`."""

    used: list[str]
    lacking: dict[str, int]
    fields: list[str]
    understood: str
    unused: dict[str, int]
    splits: dict[str, int]
    stated_splits: list[str]
    brings_tokens: bool
    undecoded: int  # captions that are not Unicode
    content: str  # a digest of a local file's checksums
    has_label_captions: bool
    roles: list[str]
    further_files: int  # their records follow the samples'
    caption_fields: list[str]
    tokenized_by: list[str]  # the fingerprints that a packed shard names
    has_classes: bool

    @classmethod
    def of(cls, scan: Scan, labels: list[str], checksums: bytes) -> "Findings":
        used = sorted(name for name in scan.used if getattr(scan.options, name))
        seen = scan.understood, dict(scan.unused.most_common(30)), dict(scan.splits), sorted(scan.stated_splits)
        content = hashlib.blake2b(checksums, digest_size=12).hexdigest() if checksums else ""
        texts = scan.brings_tokens, scan.texts["other"]
        last = (
            content,
            bool(scan.captioned_as),
            sorted(scan.roles),
            len(scan.further_files),
            sorted(scan.caption_fields),
            sorted(scan.tokenized_by),
            bool(labels or any(scan.declared)),
        )
        return cls._make([used, dict(scan.lacking), sorted(scan.fields), *seen, *texts, *last])


class Labelling(NamedTuple):
    """A part's labels: see `Scan`."""

    labels: list[str]
    declared: Declared
    captioned_as: dict[str, str]


class Summary(NamedTuple):
    base: str
    pixel_shape: tuple[int, ...]
    changed: int  # the part's ctime when it was indexed
    findings: Findings
    samples: int = 0
    captioned: int = 0
    captions: int = 0
    cut_captions: int = 0
    records_at: int = 0
    checksums_at: int = 0  # 0 if there are none
    digest: str = ""  # of the content alone, so that a copy elsewhere has the same one
    text_digest: str = ""  # the same without the tokens
    revision: int = 0  # these two are from the index's name
    tokenization: str = ""

    @classmethod
    def from_json(cls, values: list[Any]) -> "Summary":
        base, shape, changed, findings, *rest = values
        return cls(base, tuple(shape), changed, Findings(*findings), *rest)

    def of_further_files(self) -> "Summary":
        place = {"records_at": self.records_at + self.samples * _RECORD.size, "text_digest": f"{self.text_digest}+"}
        return self._replace(samples=self.findings.further_files, captioned=0, captions=0, **place)  # type: ignore[arg-type]


def describe_scan(scan: Scan, labels: list[str], changed: int, checksums: bytes) -> tuple[Summary, Labelling]:
    summary = Summary(scan.base, scan.pixel_shape, changed, Findings.of(scan, labels, checksums))
    return summary, Labelling(labels, scan.declared, scan.captioned_as)


class Texts(NamedTuple):
    key: str
    path: str | None
    captions: list[str]
    labels: list[str]
    problem: str | None
    roles: Sequence[Any] = ()  # these two are stored only where there are any
    shares: Sequence[float] = ()


class Entry(NamedTuple):
    offset: int
    size: int
    media_id: int  # 0 unless other samples may show the same image
    pair_id: int  # 0 unless the data names one
    caption_count: int
    token_bytes: int
    place: int
    content: bytes

    def lengths(self) -> tuple[int, ...]:
        return struct.unpack_from(f"<{self.caption_count}H", self.content)

    def tokens(self, caption: int) -> array:
        return array("H" if self.token_bytes == 2 else "I", self.stored_tokens(caption))

    def stored_tokens(self, caption: int) -> bytes:
        """Empty if the sample has no caption."""
        _, _, _, _, count, width, _, content = self
        if count < 2:  # most web data, in the feed's inner loop
            return content[2 : 2 + width * (content[0] | content[1] << 8)] if count else b""
        lengths = self.lengths()
        start = 2 * count + width * sum(lengths[:caption])
        return content[start : start + width * lengths[caption]]

    def texts(self) -> Texts:
        return Texts(*json.loads(self.content[2 * self.caption_count + self.token_bytes * sum(self.lengths()) :]))

    def shares(self) -> Sequence[float]:
        """Spares the feed parsing the texts of an entry that cannot have any."""
        return self.texts().shares if self.content.endswith(b"]]") else ()

    def roles(self) -> Roles:
        return Roles(*self.texts().roles)


@functools.lru_cache(4096)  # the index and the metadata ask for the same, and so do the rows of a group
def name_to_id(name: str | None) -> int:
    if name is None:
        return 0
    hashed = hashlib.blake2b(name.encode(errors="backslashreplace"), digest_size=8).digest()
    return int.from_bytes(hashed, "little") >> (64 - ID_BITS) or 1


def _json_list(texts: Sequence[str]) -> str:
    return f"[{','.join(map(_quoted, texts))}]"


class IndexWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._position, self._records = file, file.write(_PREFIX), bytearray()
        self._hash, self._text_hash = hashlib.blake2b(digest_size=12), hashlib.blake2b(digest_size=12)
        self.labels: set[str] = set()
        self.samples = self._captioned = self._captions = self._cut_captions = 0

    def add(self, samples: Sequence[Sample], cut_captions: int) -> None:
        self.samples, self._cut_captions = self.samples + len(samples), self._cut_captions + cut_captions
        self.add_further_files(samples)

    def add_further_files(self, samples: Sequence[Sample]) -> None:
        contents, described, records, position = [], [], [], self._position
        for sample in samples:
            tokens, captions, media, problem = sample.tokens or [], sample.captions, sample.media, sample.problem
            if len(tokens) == len(captions) == 1:  # nearly all
                lengths, ids, listed = _LENGTH.pack(len(tokens[0])), tokens[0], f"[{_quoted(captions[0])}]"
            else:
                tokens, listed = tokens[:MAX_CAPTIONS], _json_list(captions[:MAX_CAPTIONS])
                lengths, ids = array("H", map(len, tokens)).tobytes(), [token for of in tokens for token in of]
            try:
                packed = array("H", ids)
            except OverflowError:
                packed = array("I", ids)
            offset, size, path, place = 0, 0, "null", NOWHERE
            if type(media) is Span:
                offset, size, place = media[0], min(media[1], 0xFFFFFFFF), UNPACKED if media[2] else IN_PART
            elif isinstance(media, str):
                path, place = _quoted(media), OWN_FILE if media else IN_PART
            if sample.labels:
                self.labels.update(sample.labels)
            texts = (  # `Texts` in JSON, for which `json.dumps` would double this loop's time
                f"[{_quoted(sample.key)},{path},{listed},{_json_list(sample.labels) if sample.labels else '[]'},"
                f"{'null' if problem is None else _quoted(problem)}"
            ).encode()
            content = b"".join((lengths, packed, texts, _rare_texts(sample) if sample.roles or sample.shares else b"]"))
            is_named = sample.media_name is not None or sample.pair_name is not None
            image, pair = sample.ids or (map(name_to_id, (sample.media_name, sample.pair_name)) if is_named else (0, 0))
            place = NOWHERE if problem else place
            records.append(
                _RECORD.pack(position, len(content), offset, size, image, pair, len(tokens), packed.itemsize, place)
            )
            position += len(content)
            contents.append(content)
            described.append(texts)
        added = np.frombuffer(joined := b"".join(records), _RECORDS)
        self._records += joined
        self._position = position
        self._captioned += int(np.count_nonzero(added["caption_count"][added["place"] != NOWHERE]))
        self._captions += int(added["caption_count"].sum())
        self._file.write(joined := b"".join(contents))
        self._hash.update(joined)
        self._text_hash.update(b"".join(described))

    def finish(self, summary: Summary, labelling: Labelling, checksums: bytes) -> Summary:
        """Fills in what follows from the samples."""
        self._hash.update(self._records)
        for name in ("offset", "size", "place", "media_id"):
            self._text_hash.update(np.frombuffer(self._records, _RECORDS)[name].tobytes())
        summary = summary._replace(
            samples=self.samples,
            captioned=self._captioned,
            captions=self._captions,
            cut_captions=self._cut_captions,
            records_at=self._position,
            checksums_at=self._position + len(self._records) if checksums else 0,
            digest=self._hash.hexdigest(),
            text_digest=self._text_hash.hexdigest(),
        )
        footer = json.dumps([summary, *labelling]).encode()
        self._file.writelines([self._records, checksums, footer, struct.pack("<Q", len(footer))])
        return summary


def _rare_texts(sample: Sample) -> bytes:
    shares = sample.shares[:MAX_CAPTIONS] if len(sample.shares) == len(sample.captions) > 1 else ()
    rest = [sample.roles or (), shares] if shares else [*filter(None, [sample.roles])]
    return f",{json.dumps(rest, separators=(',', ':'))[1:]}".encode() if rest else b"]"


def read_samples(path: Path, summary: Summary, count: int) -> Iterator[list[Sample]]:
    """As they were before they got their tokens, so many at a time."""

    def sample_of(entry: Entry) -> Sample:
        key, file, captions, labels, problem, roles, shares = entry.texts()
        has_span = entry.place in (IN_PART, UNPACKED) or entry.offset or entry.size
        media = Span(entry.offset, entry.size, entry.place == UNPACKED) if has_span and file is None else file
        rest: dict[str, Any] = {"roles": Roles(*roles) if roles else None, "shares": shares, "problem": problem}
        return Sample(key, media, captions, labels, ids=(entry.media_id, entry.pair_id), **rest)

    for start in range(0, summary.samples, count):
        yield list(map(sample_of, Entries(str(path), summary.records_at, start, min(start + count, summary.samples))))


def read_summary(path: Path) -> tuple[Summary, Labelling] | None:
    """None if the index is absent or damaged and has to be built."""
    try:
        with open(path, "rb") as file:
            if file.read(len(_PREFIX)) != _PREFIX:
                return None
            end = file.seek(-8, os.SEEK_END)
            start = file.seek(end - struct.unpack("<Q", file.read(8))[0])
            values, labels, declared, captioned_as = json.loads(file.read(end - start))
        summary, labelling = Summary.from_json(values), Labelling(labels, Declared(*declared), captioned_as)
        return (summary, labelling) if start >= summary.records_at + summary.samples * _RECORD.size else None
    except (OSError, ValueError, OverflowError, TypeError, struct.error):
        return None


def read_records(path: Path, records_at: int, start: int, stop: int) -> np.ndarray:
    content = fs.read_range(str(path), records_at + start * _RECORD.size, (stop - start) * _RECORD.size)
    return np.frombuffer(content, _RECORDS)


class Entries(Sequence[Entry]):
    """A range of entries, kept as stored: objects made when it is read would have left the cache before their turn."""

    def __init__(self, path: str, records_at: int, start: int, stop: int) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            self._records = os.pread(descriptor, (stop - start) * _RECORD.size, records_at + start * _RECORD.size)
            self._first = _RECORD.unpack_from(self._records)[0]
            last, size, *_ = _RECORD.unpack_from(self._records, (stop - start - 1) * _RECORD.size)
            self._contents = os.pread(descriptor, last + size - self._first, self._first)
        finally:
            os.close(descriptor)

    def __len__(self) -> int:
        return len(self._records) // _RECORD.size

    def __iter__(self) -> Iterator[Entry]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, at: int) -> Entry:  # type: ignore[override]
        start, length, offset, size, media, pair, count, width, place = _RECORD.unpack_from(
            self._records, at * _RECORD.size
        )
        start -= self._first
        # Twice as fast as Entry(...), and this is the feed's inner loop.
        return tuple.__new__(
            Entry, (offset, size, media, pair, count, width, place, self._contents[start : start + length])
        )

    def keep(self, rows: Sequence[int]) -> "Entries":
        size = _RECORD.size
        self._records = b"".join([self._records[at * size : (at + 1) * size] for at in rows])
        return self

    @property
    def nbytes(self) -> int:
        return len(self._records) + len(self._contents)

    def media(self) -> list[tuple[int, int, int]]:
        """The offset, size and place of each sample's bytes."""
        return list(_MEDIA.iter_unpack(self._records))
