"""Side arrays: rows that are stored for each sample, caption or view, and that the feed delivers with the batch.

An array is a folder of chunks, each for a stretch of samples and one view:

    magic, version, samples | one record per sample | each sample's rows, or the reason why it has none
"""

import mmap
import os
import struct
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dali_pipe.base.errors import InputError, StorageError
from dali_pipe.base.hashing import mix
from dali_pipe.storage.fs import cache_write

VERSION = 1
_HEADER = struct.Struct("<8sII")
_MAGIC = b"DCLIPROW"
_RECORD = struct.Struct("<QII?")  # offset, size, CRC, whether it is a reason
_LEAST_CHUNK, _MOST_CHUNKS = 256, 4096
_VIEW = 103


def view_keys(samples: np.ndarray, views: np.ndarray | int) -> np.ndarray:
    """The randomness of a stored view. It has no seed, so that runs can share an array."""
    return mix(_VIEW, samples, views)


@dataclass(frozen=True)
class SideArray:
    folder: Path
    samples: int
    width: int
    dtype: str
    per_caption: bool = False
    views: int = 0  # augmented views of each sample; with none, it is seen as evaluation sees it

    @property
    def chunk_size(self) -> int:
        return _LEAST_CHUNK * -(-self.samples // (_LEAST_CHUNK * _MOST_CHUNKS))

    def chunks(self) -> list[tuple[int, int]]:
        """The view and the number of each."""
        count = -(-self.samples // self.chunk_size)
        return [(view, number) for view in range(self.views or 1) for number in range(count)]

    def span(self, number: int) -> range:
        return range(self.samples)[number * self.chunk_size : (number + 1) * self.chunk_size]

    def path(self, view: int, number: int) -> Path:
        return self.folder / f"{view}-{number:04d}.rows"

    def has(self, view: int, number: int) -> bool:
        """Whether the chunk is there, at its full length."""
        count = len(self.span(number))
        try:
            with open(self.path(view, number), "rb") as file:
                header = _HEADER.unpack(file.read(_HEADER.size))
                file.seek((count - 1) * _RECORD.size, os.SEEK_CUR)
                offset, size, *_ = _RECORD.unpack(file.read(_RECORD.size))
                return header == (_MAGIC, VERSION, count) and file.seek(0, os.SEEK_END) == offset + size
        except (OSError, struct.error):
            return False

    def write(self, view: int, number: int, rows: Sequence[np.ndarray | str]) -> None:
        """Each sample of the chunk has its rows, or the reason why it is unusable."""
        contents = [
            row.encode(errors="replace") if isinstance(row, str) else row.astype(self.dtype).tobytes() for row in rows
        ]
        offset = _HEADER.size + len(rows) * _RECORD.size
        with cache_write(self.path(view, number)) as file:
            file.write(_HEADER.pack(_MAGIC, VERSION, len(rows)))
            for row, content in zip(rows, contents, strict=True):
                file.write(_RECORD.pack(offset, len(content), zlib.crc32(content), isinstance(row, str)))
                offset += len(content)
            file.writelines(contents)

    def read(self, samples: Sequence[int], views: Sequence[int] | None = None) -> list[bytes | str]:
        """Each sample's rows, or its reason. No map outlives the call, so memory does not grow with the array."""
        places, size = defaultdict(list), self.chunk_size
        for at, sample in enumerate(samples):
            places[views[at] if views and self.views else 0, sample // size].append(at)
        contents: list[bytes | str] = [b""] * len(samples)
        for (view, number), wanted in places.items():
            path = f"{self.folder}/{view}-{number:04d}.rows"  # `self.path` would double the cost of this loop
            try:
                with open(path, "rb", 0) as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as chunk:
                    for at in wanted:
                        contents[at] = _content(chunk, samples[at] % size)
            except (ValueError, struct.error):
                raise InputError(f"{path}: these stored rows are damaged. Delete the file, and run again.") from None
            except OSError as error:
                raise StorageError(f"{path}: {error.strerror}. Missing rows are computed at the next start.") from error
        return contents

    def unusable(self, view: int, number: int) -> dict[int, str]:
        """The reason for each sample of a chunk that has no rows."""
        span = self.span(number)
        records = np.fromfile(self.path(view, number), np.uint8, len(span) * _RECORD.size, offset=_HEADER.size)
        samples = (span.start + np.flatnonzero(records[_RECORD.size - 1 :: _RECORD.size])).tolist()
        return dict(zip(samples, map(str, self.read(samples, [view] * len(samples))), strict=True))

    def stack(self, contents: Sequence[bytes], captions: Sequence[int] = ()) -> np.ndarray:
        """One row for each sample: its own, or that of its drawn caption."""
        size = self.width * np.dtype(self.dtype).itemsize
        if self.per_caption and any(captions):
            contents = [rows[at * size : (at + 1) * size] for rows, at in zip(contents, captions, strict=True)]
        return np.frombuffer(bytearray().join(rows[:size] for rows in contents), self.dtype).reshape(-1, self.width)


def _content(chunk: mmap.mmap, place: int) -> bytes | str:
    offset, size, checksum, is_reason = _RECORD.unpack_from(chunk, _HEADER.size + place * _RECORD.size)
    content = chunk[offset : offset + size]
    if not size or zlib.crc32(content) != checksum:
        raise ValueError
    return content.decode() if is_reason else content
