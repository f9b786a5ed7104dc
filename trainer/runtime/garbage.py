"""Keeping Python's cycle collector away from the million objects that torch and DALI load."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def making_lasting_objects() -> Iterator[None]:
    """Collect rarely inside, and afterwards never look at what was made. Each look stalls every rank."""
    thresholds = gc.get_threshold()
    gc.set_threshold(2_000_000)
    try:
        yield
        gc.freeze()
    finally:
        gc.set_threshold(*thresholds)
