"""Writing CSV in which no text can become a formula."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

_FORMULA = r"'*\s*[=+\-@\t\r]"


def write_csv(file: BinaryIO, rows: Iterable[Sequence[Any]]) -> None:
    text = io.TextIOWrapper(file, "utf-8", errors="backslashreplace", newline="")
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and re.match(_FORMULA, cell) else cell for cell in row] for row in rows
    )
    text.detach()


def unguarded(cell: str) -> str:
    """The text that `write_csv` was given."""
    return cell[1:] if re.match(f"'{_FORMULA}", cell) else cell
