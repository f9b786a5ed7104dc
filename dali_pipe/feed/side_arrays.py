"""Side arrays: rows that are stored for each sample, caption or view, and that the feed delivers with the batch.

Their rows lie in a few large files, which stay open:

    magic, version, samples | one record per sample | each sample's rows, or the reason why it has none
"""

import functools
import os
import resource
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from dali_pipe.base.errors import InputError, StorageError
from dali_pipe.base.hashing import mix
from dali_pipe.storage.fs import cache_write

VERSION = 2
_HEADER = struct.Struct("<8sII")
_MAGIC = b"DCLIPROW"
_RECORD = struct.Struct("<QII?")  # offset, size, CRC, whether it is a reason
_VIEW = 103
_DESCRIPTOR_SHARE = 8  # of a process's limit, for one array
_DENSE = 4  # records for each that is wanted, up to which one read takes them all
RECORD_BYTES = _RECORD.size
Rows = Sequence[np.ndarray | str]  # for each sample of a stretch, its rows or the reason why it has none


def view_keys(samples: np.ndarray, views: np.ndarray | int) -> np.ndarray:
    """The randomness of a stored view. It has no seed, so that runs can share an array."""
    return mix(_VIEW, samples, views)


def write_rows(path: Path, count: int, dtype: str, stretches: Iterable[Rows]) -> None:
    records, offset = bytearray(_HEADER.pack(_MAGIC, VERSION, count)), _HEADER.size + count * _RECORD.size
    with cache_write(path) as file:
        file.seek(offset)
        for row in (row for rows in stretches for row in rows):
            is_reason = isinstance(row, str)
            content = row.encode(errors="replace") if isinstance(row, str) else row.astype(dtype).tobytes()
            records += _RECORD.pack(offset, len(content), crc32(content), is_reason)
            offset += file.write(content)
        assert len(records) == _HEADER.size + count * _RECORD.size
        file.seek(0)
        file.write(records)


class _RowFile:
    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)

    def __del__(self) -> None:
        if hasattr(self, "_descriptor"):
            os.close(self._descriptor)

    def read(self, places: list[int]) -> list[bytes | str]:
        first, end = min(places), max(places) + 1
        if end - first > _DENSE * len(places):
            return [self.read([place])[0] for place in places]
        content = os.pread(self._descriptor, (end - first) * _RECORD.size, _HEADER.size + first * _RECORD.size)
        records = list(_RECORD.iter_unpack(content))
        start, stop = records[0][0], sum(records[end - first - 1][:2])
        if not 0 <= stop - start < 1 << 31:
            raise ValueError
        stored, contents = os.pread(self._descriptor, stop - start, start), list[bytes | str]()
        for place in places:
            offset, size, checksum, is_reason = records[place - first]
            content = stored[offset - start : offset - start + size]
            if not size or crc32(content) != checksum:
                raise ValueError
            contents.append(content.decode() if is_reason else content)
        return contents


@dataclass(frozen=True, eq=False)
class SideArray:
    """Without `places`, it only describes an array that is yet to be filled."""

    folder: Path
    width: int
    dtype: str
    per_caption: bool = False
    views: int = 0  # augmented views of each sample; with none, it is seen as evaluation sees it
    samples: int = 0
    files: Sequence[str] = ()
    # For each view, columns over stretches of samples: the first sample; the file; what a sample's number needs added
    # to give its record; and whether that is its number in the whole set, which `selection` has.
    places: Sequence[np.ndarray] = ()
    selection: Path | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self))  # without the open files

    @functools.cached_property
    def _open(self) -> Callable[[str], _RowFile]:
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        if allowed < (wanted := min(_DESCRIPTOR_SHARE * len(self.files), most)):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed := wanted, most))
        return functools.lru_cache(allowed // _DESCRIPTOR_SHARE)(_RowFile)

    @functools.cached_property
    def _numbers(self) -> np.ndarray:
        assert self.selection
        return np.asarray(np.load(self.selection, mmap_mode="r"))

    @property
    def row_bytes(self) -> int:
        return self.width * np.dtype(self.dtype).itemsize

    def read(self, samples: Sequence[int] | np.ndarray, views: Sequence[int] | None = None) -> list[bytes | str]:
        """Each sample's rows, or its reason."""
        numbers, wanted = np.asarray(samples, np.int64), defaultdict(list)
        of_view = np.asarray(views if views and self.views else np.zeros(len(numbers), int))
        in_whole = self._numbers[numbers] if self.selection else numbers
        files, records = np.zeros((2, len(numbers)), np.int64)
        for view in np.unique(of_view).tolist():
            firsts, *columns = self.places[view]
            stretches = firsts.searchsorted(numbers[chosen := of_view == view], "right") - 1
            files[chosen], shifts, are_whole = (column[stretches] for column in columns)
            records[chosen] = np.where(are_whole, in_whole[chosen], numbers[chosen]) + shifts
        for at, file in enumerate(files.tolist()):
            wanted[file].append(at)
        contents: list[bytes | str] = [b""] * len(numbers)
        places = records.tolist()
        for file, ats in wanted.items():
            path = f"{self.folder}/{self.files[file]}.rows"
            try:
                for at, content in zip(ats, self._open(path).read([places[at] for at in ats]), strict=True):
                    contents[at] = content
            except (ValueError, IndexError, OverflowError, struct.error):
                raise InputError(f"{path}: these stored rows are damaged. Delete the file, and run again.") from None
            except OSError as error:
                raise StorageError(f"{path}: {error.strerror}. Missing rows are computed at the next start.") from error
        return contents

    def stack(self, contents: Sequence[bytes], captions: Sequence[int] = ()) -> np.ndarray:
        """One row for each sample: its own, or that of its drawn caption."""
        size = self.row_bytes
        if self.per_caption and any(captions):
            contents = [rows[at * size : (at + 1) * size] for rows, at in zip(contents, captions, strict=True)]
        return np.frombuffer(bytearray().join(rows[:size] for rows in contents), self.dtype).reshape(-1, self.width)
