"""JSON Lines files that a crash may have cut short."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dali_pipe.storage.fs import atomic_write


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The objects in a JSON Lines file, less a line that a crash cut short."""
    with contextlib.suppress(FileNotFoundError), open(path, encoding="utf-8", errors="replace") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                yield json.loads(line)


def json_line(record: dict[str, Any]) -> str:
    """Strict JSON has no NaN, so such values become null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in record.items()
    }
    return json.dumps(finite) + "\n"


def forget_after(path: Path, step: int) -> None:
    """Drop the lines of steps that will be run again."""
    if path.exists():
        with atomic_write(path) as file:
            file.writelines(json_line(record).encode() for record in read_lines(path) if record["step"] <= step)
