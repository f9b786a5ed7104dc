"""The index of one part, on disk.

    magic, version | one entry per sample | one record per sample | checksums | summary (JSON) | the summary's length

Records have a fixed size, so any run of samples takes two reads: its records, then its entries. An entry holds the
token count of each caption (uint16), their ids (uint16 or uint32), and then a JSON list of the sample's texts.
"""

import hashlib
import json
import os
import struct
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from dali_pipe.sources.record import Declared, Roles, Sample, Scan, Span

VERSION = 2
_PREFIX = b"DCLIPIDX" + struct.pack("<I", VERSION)
# entry offset, entry size, media offset, media size, media id, pair id, caption count, bytes per token id, place
_RECORD = struct.Struct("<QIQIQQHBB")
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
    caption_fields: Sequence[str] = ()

    @classmethod
    def of(cls, scan: Scan, checksums: bytes) -> "Findings":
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
        )
        return cls._make([used, dict(scan.lacking), sorted(scan.fields), *seen, *texts, *last])


class Labelling(NamedTuple):
    """A part's labels: see `Scan`."""

    labels: list[str]
    declared: Declared
    captioned_as: dict[str, str]


class Summary(NamedTuple):
    samples: int
    captioned: int
    captions: int
    cut_captions: int
    records_at: int
    digest: str  # of the content alone, so that a copy elsewhere has the same one
    base: str
    pixel_shape: tuple[int, ...]
    changed: int  # the part's ctime when it was indexed
    checksums_at: int  # 0 if there are none
    findings: Findings
    revision: int = 0  # from the index's name

    @classmethod
    def from_json(cls, values: list[Any]) -> "Summary":
        *plain, shape, changed, checksums_at, findings, revision = values
        return cls._make([*plain, tuple(shape), changed, checksums_at, Findings(*findings), revision])

    def of_further_files(self) -> "Summary":
        first = self.records_at + self.samples * _RECORD.size
        return self._replace(samples=self.findings.further_files, captioned=0, captions=0, records_at=first)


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


def name_to_id(name: str | None) -> int:
    if name is None:
        return 0
    hashed = hashlib.blake2b(name.encode(errors="backslashreplace"), digest_size=8).digest()
    return int.from_bytes(hashed, "little") >> (64 - ID_BITS) or 1


class IndexWriter:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.position = file.write(_PREFIX)
        self.records = bytearray()
        self.hash = hashlib.blake2b(digest_size=12)
        self.labels: set[str] = set()
        self.captioned = self.captions = self.cut_captions = 0

    def add(self, sample: Sample) -> None:
        tokens = (sample.tokens or [])[:MAX_CAPTIONS]
        ids = [token for caption in tokens for token in caption]
        packed = array("H" if max(ids, default=0) <= 0xFFFF else "I", ids)
        path = sample.media if isinstance(sample.media, str) else None
        texts = Texts(sample.key, path, sample.captions[:MAX_CAPTIONS], sample.labels, sample.problem)
        content = array("H", map(len, tokens)).tobytes() + packed.tobytes()
        shares = sample.shares[:MAX_CAPTIONS] if len(sample.shares) == len(sample.captions) > 1 else ()
        rest = [sample.roles or (), shares] if shares else filter(None, [sample.roles])
        content += json.dumps([*texts[:-2], *rest], separators=(",", ":")).encode()
        span = sample.media if isinstance(sample.media, Span) else Span(0, 0)
        if sample.problem or sample.media is None:
            place = NOWHERE
        else:
            place = OWN_FILE if path else UNPACKED if span.unpacked else IN_PART
        names = name_to_id(sample.media_name), name_to_id(sample.pair_name)
        size = min(span.size, 0xFFFFFFFF)  # the reader refuses far less
        self.records += _RECORD.pack(
            self.position, len(content), span.offset, size, *names, len(tokens), packed.itemsize, place
        )
        self.position += self.file.write(content)
        self.hash.update(content)
        self.labels.update(sample.labels)
        self.captioned += bool(tokens) and place != NOWHERE
        self.captions += len(tokens)

    def finish(self, scan: Scan, changed: int, checksums: bytes) -> Summary:
        for sample in scan.further_files.values():
            self.add(sample)
        self.hash.update(self.records)
        origin = changed, self.position + len(self.records) if checksums else 0, Findings.of(scan, checksums)
        counts = (
            len(self.records) // _RECORD.size - len(scan.further_files),
            self.captioned,
            self.captions,
            self.cut_captions,
        )
        summary = Summary(*counts, self.position, self.hash.hexdigest(), scan.base, scan.pixel_shape, *origin)
        footer = json.dumps([summary, sorted(self.labels), scan.declared, scan.captioned_as]).encode()
        self.file.writelines([self.records, checksums, footer, struct.pack("<Q", len(footer))])
        return summary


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
