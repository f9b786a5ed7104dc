"""The rules under which runs of format 1 chose their samples. Only such a run, when it is resumed, comes here."""

import re
from typing import BinaryIO

import numpy as np

WESTERN = "cp1252"


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def table_encoding(file: BinaryIO) -> str | None:
    return None if all(map(_is_utf8, file)) else WESTERN


def sidecar_encoding(data: bytes) -> str | None:
    is_garbled = re.search(rb"[\x80-\xff]{4}", data) or any(
        _is_utf8(line) for line in data.splitlines() if not line.isascii()
    )
    return None if is_garbled or _is_utf8(data) else WESTERN


def pixel_range(values: np.ndarray) -> tuple[float, float]:
    return 0, 65535 if values.dtype.kind != "f" else 1 if values.max() <= 1 else 255


def column_kind(kind: str) -> str:
    return "float64" if kind == "decimal" else "string" if kind.startswith(("list", "mixed")) else kind
