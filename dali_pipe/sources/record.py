"""The sample record that every format yields, and what a format's scanner is given."""

import bz2
import gzip
import io
import itertools
import lzma
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

from zlib_ng.zlib_ng import crc32

from dali_pipe.base.errors import InputError
from dali_pipe.sources.class_names import distinct_labels, words_for
from dali_pipe.storage import fs

IMAGE_SUFFIXES = frozenset(
    "jpg jpeg jpe jfif mpo png apng webp gif avif avifs bmp tif tiff ppm pgm pbm pnm jp2 j2k tga ico img image "
    "heic heif jxl".split()
)
AUDIO_SUFFIXES = frozenset(["wav", "flac", "ogg", "oga", "opus", "mp3", "m4a"])
MEDIA_SUFFIXES = IMAGE_SUFFIXES | AUDIO_SUFFIXES
_COMPRESSIONS = {b"\x1f\x8b": gzip.open, b"BZh91AY": bz2.open, b"\xfd7zXZ": lzma.open}
_MAX_EXPANSION, _ALWAYS_UNPACKED = 200, 256 << 20


def suffix(name: str) -> str:
    return posixpath.splitext(name)[1][1:].lower()


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """Choices for data that does not explain itself. `None` means: find out."""

    media_column: str | None = None
    caption_column: str | None = None
    label_column: str | None = None
    separator: str | None = None
    encoding: str | None = None
    media_root: str | None = None
    caption_template: str | None = None
    prefer_audio: bool = False
    id_column: str | None = None
    group_column: str | None = None
    relevance_column: str | None = None
    title_column: str | None = None
    query_media_column: str | None = None
    negative_caption_column: str | None = None
    negative_media_column: str | None = None
    classes: str | tuple[str, ...] | None = None  # a file that lists them, or their names
    class_words: tuple[tuple[str, str], ...] | None = None  # for captions; `Dataset` sets it where a part cannot know
    is_format_1: bool = False  # see `dali_pipe.base.format_1`
    is_pairs_only: bool = (
        False  # for a run that began before columns' names made search logs, and files mixed with fields
    )

    @property
    def finds_roles(self) -> bool:
        return not (self.is_format_1 or self.is_pairs_only)


class Declared(NamedTuple):
    """What a part's files say of its classes."""

    names: Sequence[str] = ()
    templates: Sequence[str] = ()
    is_multilabel: bool = False
    words: Sequence[str] = ()  # where they were written for prompts

    def words_by_label(self) -> dict[str, str]:
        return dict(zip(distinct_labels(self.names), self.words, strict=False))


class Span(NamedTuple):
    """A byte range in the scanned file, or in its unpacked copy in the cache."""

    offset: int
    size: int
    unpacked: bool = False
    content: int = 0  # `content_id` of the bytes, if the scan has seen them


def content_id(data: bytes | memoryview) -> int:
    """Never 0. Equal for equal bytes, and quick enough to take of every sample."""
    return (len(data) % (2**30 - 1) + 1) << 32 | crc32(data)


class Roles(NamedTuple):
    """What a sample has for search, beside its media and captions. Other media go by their `media_name` or key."""

    grade: float | str = 1.0  # a string says why there is none
    document: str = ""  # its name, where that is not the image's
    title: str = ""
    query_media: str = ""
    negative_captions: Sequence[str] = ()
    negative_media: Sequence[str] = ()
    tokens: Sequence[list[int]] = ()  # of `texts`

    @property
    def texts(self) -> list[str]:
        return [self.title] * bool(self.title) + list(self.negative_captions)


@dataclass(slots=True)
class Sample:
    key: str
    media: Span | str | None  # a string is a path, from `Scan.base`
    captions: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    tokens: list[list[int]] | None = None  # ids that the file brought along
    tokenized_by: str | None = None  # the fingerprint of their tokenizer, where the file names it
    media_name: str | None = None  # equal for samples that show the same image
    pair_name: str | None = None  # equal for samples that are each other's positives
    problem: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # its row or its JSON, for selecting by
    split: str | None = None
    image_name: str = ""  # `media_name`, or else the key that the source gave
    origin: tuple[int, int] | None = None  # a packed sample's hashes of its name and its bytes before packing
    roles: Roles | None = None
    shares: Sequence[float] = ()  # how often each caption is drawn, where not equally
    ids: tuple[int, int] | None = None  # of `media_name` and `pair_name`, for a sample that comes from an index


@dataclass
class Scan:
    """One file or folder being read. The scanner fills in `base` and `pixel_shape` where they apply."""

    path: str
    options: SourceOptions
    unpacked: BinaryIO
    split: str | None = None  # what follows # in the source's name
    named_split: str = ""  # that the part's path shows, where only its samples' fields may overrule it
    shard_notes: dict[str, Any] = field(default_factory=dict)  # by folder, shared between scans
    checksums: bytearray = field(default_factory=bytearray)  # of the file, if the scanner has come by them
    field_roles: dict[tuple[str, ...], Any] = field(default_factory=dict)  # by the names of a sample's JSON fields
    base: str = ""
    pixel_shape: tuple[int, ...] = ()  # set when the media are ready-made float32 arrays
    used: set[str] = field(default_factory=set)  # the options that have a say in how this part is read
    lacking: Counter[str] = field(default_factory=Counter)  # for each column option, the samples without that column
    fields: set[str] = field(default_factory=set)  # what those samples have instead
    caption_fields: set[str] = field(default_factory=set)  # of those that --caption-column names, the ones seen
    texts: Counter[str] = field(default_factory=Counter)  # the caption files that are ascii, unicode and other
    brings_tokens: bool = False
    tokenized_by: set[str] = field(default_factory=set)
    understood: str = ""  # how the part was read, in a few words
    unused: Counter[str] = field(default_factory=Counter)  # files or columns that were passed over
    splits: Counter[str] = field(default_factory=Counter)  # of all samples, chosen or not
    stated_splits: set[str] = field(default_factory=set)  # those that fields gave
    declared: Declared = field(default_factory=Declared)
    class_words: dict[str, str] = field(default_factory=dict)  # for its labels, as far as this part can tell
    captioned_as: dict[str, str] = field(default_factory=dict)  # the words that went into captions, by label
    role_columns: dict[str, list[str]] | None = None  # a table's, by option
    roles: set[str] = field(default_factory=set)  # see `dali_pipe.sources.roles`
    resolve: Callable[[str], str] = str  # tidies a path as the samples' own are
    further_files: dict[str, Sample] = field(default_factory=dict)  # that only negatives or queries name

    def __post_init__(self) -> None:
        self._settled_words = dict(self.options.class_words or ())

    def captions_from(self, template: str, labels: list[str]) -> list[str]:
        """A label that is only a number gets one only in a template that the user gave."""
        for label in labels:
            if self.options.is_format_1:
                self.captioned_as[label] = label.replace("_", " ")
            elif label not in self.captioned_as:
                known = self._settled_words if label in self._settled_words else self.class_words
                self.captioned_as[label] = known[label] if label in known else words_for(label)
                self.captioned_as[label] = self.captioned_as[label] or (label if self.options.caption_template else "")
        return [template.replace("{}", words) for label in labels if (words := self.captioned_as[label])]

    def declare(self, declared: Declared) -> list[str]:
        """Returns each class's label."""
        self.declared, self.class_words = declared, declared.words_by_label()
        return list(declared.names) if self.options.is_format_1 else distinct_labels(declared.names)

    def note_column(self, option: str, is_present: bool, fields: Iterable[str]) -> None:
        """For shards and folders, which have no header: each sample may or may not have the column."""
        if is_present:
            self.used.add(option)
        else:
            self.lacking[option] += 1
            if len(self.fields) < 30:
                self.fields.update(name[:40] for name in itertools.islice(fields, 30))

    def unpack(self, data: bytes) -> Span:
        """Keep bytes that have no byte range of their own in the file."""
        offset = self.unpacked.tell()
        self.unpacked.write(data)
        return Span(offset, len(data), True, content_id(data))


def check_expansion(path: str, packed: int, unpacked: int) -> None:
    if unpacked > max(_ALWAYS_UNPACKED, _MAX_EXPANSION * packed):
        raise InputError(
            f"{path}: unpacks to more than {_MAX_EXPANSION} times its size, and over {_ALWAYS_UNPACKED >> 20} MiB. "
            "If that is meant, store it uncompressed."
        )


class _Decompressed(fs.FileWrapper):
    def __init__(self, path: str, file: BinaryIO, open: Any) -> None:
        self._path, self._packed, self._file = path, file, open(file, "rb")

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto1(buffer)
        check_expansion(self._path, self._packed.tell(), self._file.tell())
        return count

    def close(self) -> None:
        self._packed.close()
        super().close()


def decompressor(path: str) -> Any:
    """None for a file that is not compressed."""
    head = fs.retry_or_refuse(path, lambda: fs.read(path, 0, 7))
    head = re.sub(rb"^BZh\d", b"BZh9", head)
    return next((open for magic, open in _COMPRESSIONS.items() if head.startswith(magic)), None)


def open_plain(path: str, read_ahead: int = fs.READ_AHEAD) -> BinaryIO:
    """The file's content, decompressed if need be, whatever its name."""
    file = fs.open_file(path, read_ahead)
    return io.BufferedReader(_Decompressed(path, file, open), 1 << 16) if (open := decompressor(path)) else file
