"""A job's time limit, for long work that keeps each piece as it is done."""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from dali_pipe.base.errors import OutOfTime

T = TypeVar("T")
_deadline = math.inf


@contextlib.contextmanager
def ending_at(deadline: float) -> Iterator[None]:
    global _deadline
    before, _deadline = _deadline, deadline
    try:
        yield
    finally:
        _deadline = before


def in_time(pieces: Iterable[T], doing: str) -> Iterator[T]:
    """The first is always done, so that each start gets further."""
    for number, piece in enumerate(pieces):
        if number and time.time() > _deadline:
            raise OutOfTime(f"reached the time limit while {doing}. The same command goes on from there.")
        yield piece
