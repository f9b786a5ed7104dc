"""The members of a tar archive, in one pass over its bytes.

`tarfile` takes longer for a header than indexing may take for a sample. So the headers of plain files are parsed here,
and it is given all others.
"""

import io
import re
import tarfile
from collections.abc import Callable, Iterator
from typing import BinaryIO

from zlib_ng.zlib_ng import adler32

from dali_pipe.base.errors import InputError
from dali_pipe.storage import checksums

_BLOCK, _WINDOW = tarfile.BLOCKSIZE, 16 * checksums.BLOCK
# Its groups are the name, the size, the checksum and the type. The name has no prefix.
_HEADER = re.compile(rb"(?=([^\0]{0,100})).{124}([0-7]{11})[\0 ].{12}([0-7]{6})\0 ([0x]).{188}\0.{166}", re.DOTALL)
_ONLY_TIMES = re.compile(rb"(?:\d\d [acm]time=[\d.]+\n)+")
_MODULUS = 65521  # Adler-32 ends in one more than the sum of the bytes, modulo this
_BLANK_CHECKSUM = 7 * ord(" ") - 1  # a checksum counts its own field as eight spaces


class OnePass(io.RawIOBase):
    """A file that is read from front to back through one buffer. `hear` gets each byte once, in order."""

    def __init__(self, file: BinaryIO, hear: Callable[[memoryview], object] | None = None) -> None:
        self._file, self._hear, self.size = file, hear, file.seek(0, 2)
        self.buffer, self.start, self.end, self._position = memoryview(bytearray(2 * _WINDOW)), 0, 0, 0

    def view(self, offset: int, size: int) -> memoryview:
        """Valid until the next call."""
        if offset < self.start:  # the target of a hard link
            self._file.seek(offset)
            return memoryview(self._file.read(size))
        if offset + size > self.end:
            self._advance(offset, min(offset + size, self.size))
            size = max(0, min(size, self.end - offset))
        return self.buffer[offset - self.start : offset - self.start + size]

    def _advance(self, offset: int, end: int) -> None:
        offset = max(self.start, offset - 2 * _BLOCK)  # tarfile may want an extended header again
        if offset > self.end and not self._hear:
            self.start = self.end = offset
        while self.end < end:
            kept = max(0, self.end - offset)
            wanted = max(_WINDOW, (end - self.end) // _WINDOW * _WINDOW if kept else 0)
            old = self.buffer
            if len(old) < kept + wanted:
                self.buffer = memoryview(bytearray(kept + wanted + _WINDOW))
            self.buffer[:kept] = old[self.end - self.start - kept : self.end - self.start]
            self._file.seek(self.end)
            if not (count := self._file.readinto(self.buffer[kept : kept + wanted])):  # type: ignore[attr-defined]
                raise EOFError("it shrank while it was read")
            if self._hear:
                self._hear(self.buffer[kept : kept + count])
            self.start, self.end = self.end - kept, self.end + count

    def finish(self) -> None:
        self._advance(self.size, self.size)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        content = bytes(self.view(self._position, self.size if size < 0 else size))
        self._position += len(content)
        return content


def _plain_members(file: OnePass, at: int) -> Iterator[tuple[str, int, int]]:
    """Up to the first header that says more than a file's name, size and times."""
    extension, extension_size = b"\xff" * _BLOCK, 0  # the last extended header, which the next usually repeats
    while True:
        headers = file.view(at, 3 * _BLOCK).tobytes()
        first = 2 * _BLOCK * headers.startswith(extension)
        if first and not _ONLY_TIMES.fullmatch(headers, _BLOCK, _BLOCK + extension_size):
            return
        if not (header := _HEADER.match(headers, first)):
            return
        name, digits, stated, kind = header.groups()
        if adler32(header[0]) & 0xFFFF != (int(stated, 8) + sum(stated) - _BLANK_CHECKSUM) % _MODULUS:
            return
        size = int(digits, 8)
        if kind == b"0":
            yield name.decode(errors="replace"), (at := at + first + _BLOCK), size
            at += size + -size % _BLOCK
        elif first or size > _BLOCK:
            return
        else:
            extension, extension_size = header[0], size


def _of_archive(path: str, file: OnePass, archive: tarfile.TarFile) -> Iterator[tuple[str, int, int]]:
    places: dict[str, tuple[int, int]] = {}
    while member := archive.next():
        name, place = member.name.removeprefix("./"), (member.offset_data, member.size)
        if sum(place) > file.size:
            raise InputError(f"{path}: cut short inside {member.name}")
        if linked := place if member.isfile() else member.islnk() and places.get(member.linkname.removeprefix("./")):
            places[name] = linked
            yield name, *linked
        for whole_name, offset, size in () if archive.pax_headers else _plain_members(file, archive.offset):
            if offset + size > file.size:
                raise InputError(f"{path}: cut short inside {whole_name}")
            places[name := whole_name.removeprefix("./")] = offset, size
            archive.offset = offset + size + -size % _BLOCK
            yield name, offset, size
        file.seek(min(archive.offset, file.size))


def members(path: str, file: OnePass) -> Iterator[tuple[str, int, int]]:
    """Each file's name, offset and size, also in concatenated archives. tarfile takes a cut or damage for the end."""
    start = 0
    while True:
        file.seek(start)
        try:
            with tarfile.open(fileobj=file, mode="r:", encoding="utf-8", errors="replace") as archive:
                yield from _of_archive(path, file, archive)
                start = archive.offset
        except (tarfile.TarError, RecursionError) as error:  # extended headers without end
            raise InputError(f"{path}: damaged or cut short: {error}") from error
        file.seek(start)
        if file.read(_BLOCK) != bytes(_BLOCK):
            raise InputError(f"{path}: damaged or cut short at byte {start:,}: the archive has no end marker")
        while (block := file.read(_BLOCK)) == bytes(_BLOCK):
            pass
        if block[257:262] != b"ustar":
            return
        start = file.tell() - _BLOCK
