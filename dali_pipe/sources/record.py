"""The sample record that every format yields, and what a format's scanner is given."""

import gzip
import posixpath
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

from dali_pipe import storage

IMAGE_SUFFIXES = frozenset(
    "jpg jpeg jpe jfif mpo png apng webp gif avif avifs bmp tif tiff ppm pgm pbm pnm jp2 j2k tga ico img image".split()
)
AUDIO_SUFFIXES = frozenset(["wav", "flac", "ogg", "oga", "opus", "mp3", "m4a"])
MEDIA_SUFFIXES = IMAGE_SUFFIXES | AUDIO_SUFFIXES
GZIP_MAGIC = b"\x1f\x8b"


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


class Span(NamedTuple):
    """A byte range in the scanned file, or in its unpacked copy in the cache."""

    offset: int
    size: int
    unpacked: bool = False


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


@dataclass
class Scan:
    """One file or folder being read. The scanner fills in `base` and `pixel_shape` where they apply."""

    path: str
    options: SourceOptions
    unpacked: BinaryIO
    split: str | None = None  # what follows # in the source's name
    base: str = ""
    pixel_shape: tuple[int, ...] = ()  # set when the media are ready-made float32 arrays

    def unpack(self, data: bytes) -> Span:
        """Keep bytes that have no byte range of their own in the file."""
        offset = self.unpacked.tell()
        self.unpacked.write(data)
        return Span(offset, len(data), unpacked=True)


class _GzipOwningItsFile(gzip.GzipFile):
    def close(self) -> None:
        file: Any = self.fileobj
        super().close()
        if file is not None:
            file.close()


def is_gzip(path: str) -> bool:
    return storage.read(path, 0, 2) == GZIP_MAGIC


def open_plain(path: str) -> BinaryIO:
    """The file's content, gunzipped if need be, whatever its name."""
    file = storage.open_file(path)
    return _GzipOwningItsFile(fileobj=file, mode="rb") if is_gzip(path) else file  # type: ignore[return-value]
