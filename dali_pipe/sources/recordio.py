"""MXNet RecordIO whose labels are token ids. The .idx file is not needed: frames say where the next one starts."""

import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.sources.record import Sample, Scan, Span, content_id
from dali_pipe.storage import fs

MAGIC = struct.pack("<I", 0xCED7230A)
TOKENS_PER_CAPTION = 77
_HEADER = struct.Struct("<IfQQ")
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)


def scan_recordio(scan: Scan) -> Iterator[Sample]:
    scan.understood = "RecordIO"
    with fs.open_file(scan.path) as file:
        for number, (offset, payload) in enumerate(_records(scan.path, file)):
            if len(payload) < _HEADER.size:
                yield Sample(str(number), None, problem="the record has no header")
                continue
            count, label, _, _ = _HEADER.unpack_from(payload)
            start = _HEADER.size + 4 * count
            if count % TOKENS_PER_CAPTION or start > len(payload):
                raise InputError(
                    f"{scan.path}: record {number} has {count} labels, which are not captions of "
                    f"{TOKENS_PER_CAPTION} token ids each"
                )
            ids = np.frombuffer(payload, "<f4", count, _HEADER.size).reshape(-1, TOKENS_PER_CAPTION)
            if not (np.isfinite(ids) & (ids == np.rint(ids))).all():
                raise InputError(f"{scan.path}: the labels of record {number} are not whole numbers, so not token ids")
            data = payload[start:]
            media = scan.unpack(data) if offset is None else Span(offset + start, len(data), content=content_id(data))
            tokens = ids[ids.any(axis=1)].astype(np.int64).tolist()
            yield Sample(str(number), media, labels=[] if count else [f"{label:.9g}"], tokens=tokens)


def _records(path: str, file: BinaryIO) -> Iterator[tuple[int | None, bytes]]:
    """Each payload with its offset; one that was split into parts has none."""
    parts: list[bytes] = []
    while frame := file.read(8):
        offset = file.tell()
        kind, length = divmod(int.from_bytes(frame[4:], "little"), 1 << 29)
        if len(frame) == 8 and (frame[:4] != MAGIC or kind > _LAST or bool(parts) != (kind in (_MIDDLE, _LAST))):
            raise InputError(f"{path}: damaged at byte {offset - 8:,}: no record starts there")
        data = file.read(length)
        if len(frame) < 8 or len(data) < length:
            raise InputError(f"{path}: cut short in the record at byte {offset - len(frame):,}")
        file.read(-length % 4)
        parts.append(data)
        if kind in (_WHOLE, _LAST):
            yield offset if kind == _WHOLE else None, MAGIC.join(parts)
            parts = []
    if parts:
        raise InputError(f"{path}: cut short between the parts of its last record")
