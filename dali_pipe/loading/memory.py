"""How much memory a loader may hold. Imports neither DALI nor torch."""

import ctypes
from collections.abc import Iterator

import numpy as np

from dali_pipe.media.transform import PART_PIXELS, Transform

# While one pipeline waits between its stages, the other has work for the cores.
DECODERS = 2
WAITING_BYTES = 512 << 20
_THREAD_BYTES = 16 << 20  # what nvJPEG reserves on the device for each decoding thread
_GROWTH = 1.1  # DALI rounds its buffers up


def waiting_batches(transform: Transform, batch_size: int, prefetch: int, normalize: bool) -> int:
    """How many decoded batches are made ahead: `prefetch`, unless they would fill more than `WAITING_BYTES`."""
    return max(1, min(prefetch, WAITING_BYTES // (batch_size * transform.sample_bytes(normalize))))


def device_bytes(transform: Transform, batch_size: int, prefetch: int, normalize: bool, threads: int = 16) -> int:
    """An upper bound on what a loader holds on its device, worked out from the shapes of its buffers."""
    batch = batch_size * transform.sample_bytes(normalize)
    # One more is on its way to the consumer. Each decoder has DALI's output, torch's copy, and the parts joined.
    batches = waiting_batches(transform, batch_size, prefetch, normalize) + 1 + 2 * DECODERS
    return int(batches * batch + DECODERS * _GROWTH * transform.working_bytes(batch_size) + threads * _THREAD_BYTES)


def release_host_memory() -> None:
    """glibc keeps what a thread frees for that thread's arena, and each pass over the data has new threads."""
    ctypes.CDLL(None).malloc_trim(0)


def parts(sizes: np.ndarray) -> Iterator[np.ndarray]:
    """The rows of a batch, in runs that decode to `PART_PIXELS` at most. A larger sample goes alone."""
    totals, start = np.cumsum(sizes), 0
    while start < len(sizes):
        room = totals[start] - sizes[start] + PART_PIXELS
        stop = max(start + 1, int(np.searchsorted(totals, room, side="right")))
        yield np.arange(start, stop)
        start = stop
