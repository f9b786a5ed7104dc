"""NPZ with ready-made `images`, `tokens` and `pair_ids`. Arrays are streamed, and never unpickled."""

import math
import struct
import zipfile
from collections.abc import Iterator
from typing import IO, BinaryIO, NamedTuple

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.sources.record import Sample, Scan, Span, check_expansion
from dali_pipe.storage import fs


class _Array(NamedTuple):
    stream: IO[bytes]
    shape: tuple[int, ...]
    dtype: np.dtype

    def next_row(self) -> np.ndarray:
        return np.frombuffer(self.stream.read(math.prod(self.shape[1:]) * self.dtype.itemsize), self.dtype)


def scan_npz(scan: Scan) -> Iterator[Sample]:
    scan.understood = "NPZ with ready-made images"
    with fs.open_file(scan.path) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield from _samples(scan, file, archive)
        except (zipfile.BadZipFile, ValueError) as error:
            raise InputError(f"{scan.path}: damaged or cut short: {error}") from error


def stored_at(file: BinaryIO, member: zipfile.ZipInfo) -> int:
    """Where a zip member's bytes begin."""
    file.seek(member.header_offset + 26)
    return member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))


def read_header(stream: IO[bytes], member: zipfile.ZipInfo) -> tuple[tuple[int, ...], bool, np.dtype]:
    """An array's shape, whether it is in Fortran's order, and its type."""
    layout, start = np.lib.format, stream.tell()
    read = layout.read_array_header_1_0 if layout.read_magic(stream) == (1, 0) else layout.read_array_header_2_0
    shape, column_major, dtype = read(stream)
    if not dtype.hasobject and member.file_size != stream.tell() - start + math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{member.filename.removesuffix('.npy')} is not as long as its shape says")
    return shape, column_major, dtype


def _open_array(path: str, archive: zipfile.ZipFile, name: str, dimensions: int, kinds: str) -> _Array:
    if f"{name}.npy" not in archive.namelist():
        members = ", ".join(member.removesuffix(".npy") for member in archive.namelist()[:10])
        raise InputError(
            f"{path}: an NPZ needs images, tokens and pair_ids, and this has no {name}. It holds: {members}"
        )
    member = archive.getinfo(f"{name}.npy")
    check_expansion(path, member.compress_size, member.file_size)
    stream = archive.open(member)
    shape, column_major, dtype = read_header(stream, member)
    if len(shape) != dimensions or dtype.kind not in kinds or column_major:
        raise InputError(
            f"{path}: {name} must be {'floats' if kinds == 'f' else 'integers'} in {dimensions} dimension(s) and C "
            f"order, but is {dtype} of shape {list(shape)}{' in Fortran order' if column_major else ''}"
        )
    return _Array(stream, shape, dtype)


def _samples(scan: Scan, file: BinaryIO, archive: zipfile.ZipFile) -> Iterator[Sample]:
    images = _open_array(scan.path, archive, "images", 4, "f")
    tokens = _open_array(scan.path, archive, "tokens", 2, "iu")
    pair_ids = _open_array(scan.path, archive, "pair_ids", 1, "iu")
    counts = [array.shape[0] for array in (images, tokens, pair_ids)]
    if len(set(counts)) > 1:
        raise InputError(f"{scan.path}: images, tokens and pair_ids differ in length: {counts}")
    if images.shape[1] != 3:
        raise InputError(f"{scan.path}: images must be [N, 3, height, width], but is {list(images.shape)}")
    scan.pixel_shape = images.shape[1:]
    size = 4 * math.prod(scan.pixel_shape)

    member = archive.getinfo("images.npy")
    in_place = member.compress_type == zipfile.ZIP_STORED and images.dtype == np.dtype("<f4")
    first = stored_at(file, member) + images.stream.tell()
    for row in range(counts[0]):
        media = Span(first + row * size, size) if in_place else scan.unpack(images.next_row().astype("<f4").tobytes())
        yield Sample(str(row), media, tokens=[tokens.next_row().tolist()], pair_name=str(pair_ids.next_row()[0]))
