"""A CRC for each block of a local file, kept in its index. They tell a rewrite from a touch, a chmod or a copy."""

import struct
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from dali_pipe.storage import fs

BLOCK = 64 << 10
_WIDTH = 4


def of_bytes(data: bytes | memoryview) -> bytes:
    view = memoryview(data)
    return b"".join(struct.pack("<I", crc32(view[at : at + BLOCK])) for at in range(0, len(data), BLOCK))


def of_file(path: str) -> bytes:
    with fs.open_file(path) as file:
        return b"".join(map(of_bytes, iter(lambda: file.read(16 * BLOCK), b"")))


def stored(index: Path, checksums_at: int, start: int, stop: int) -> bytes:
    """Those of a byte range that begins on a block boundary."""
    first, end = start // BLOCK, -(-stop // BLOCK)
    return fs.read_range(str(index), checksums_at + _WIDTH * first, _WIDTH * (end - first))
