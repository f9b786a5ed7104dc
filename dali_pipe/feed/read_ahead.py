"""Reading encoded batches on threads that nobody has to wait for, since a read can be stuck for good."""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future
from contextlib import closing

from dali_pipe.base.processes import in_daemon_thread
from dali_pipe.feed.feed import EncodedBatch

ENCODED_BYTES = 256 << 20


class ReadAhead:
    """Keeps up to `count` batches ready, and starts on no other while they fill `ENCODED_BYTES`."""

    def __init__(self, batches: Generator[EncodedBatch, None, None], count: int) -> None:
        self._changed = threading.Condition()
        self._ready: dict[int, EncodedBatch] = {}
        self._sizes: dict[int, int] = {}
        self._closed = False
        self._filling = self._start(lambda: self._fill(batches, count))

    def take(self, at: int) -> EncodedBatch | None:
        """The batch in this place, counting from 0. Past the last one, None or the error that ended them."""
        with self._changed:
            self._wait(lambda: at in self._ready or self._filling.done())
            if at not in self._ready:
                return self._filling.result()
            del self._sizes[at]
            self._changed.notify_all()
            return self._ready.pop(at)

    def read_now(self, read: Callable[[], EncodedBatch]) -> EncodedBatch:
        """One batch out of turn."""
        reading = self._start(read)
        with self._changed:
            self._wait(reading.done)
        return reading.result()

    def close(self) -> None:
        """Whoever waits gets a `CancelledError`."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _wait(self, condition: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: self._closed or condition())
        if self._closed:
            self._ready.clear()
            raise CancelledError

    def _fill(self, batches: Generator[EncodedBatch, None, None], count: int) -> None:
        with closing(batches):
            for at, batch in enumerate(batches):
                size = batch.nbytes()
                with self._changed:
                    self._ready[at], self._sizes[at] = batch, size
                    self._changed.notify_all()
                    self._wait(lambda: len(self._sizes) < count and sum(self._sizes.values()) < ENCODED_BYTES)

    def _start(self, function: Callable[[], EncodedBatch | None]) -> Future:
        def notify(_: Future) -> None:
            with self._changed:
                self._changed.notify_all()

        (future := in_daemon_thread(function, "feed")).add_done_callback(notify)
        return future
