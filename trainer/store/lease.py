"""The lease that keeps a second job out of a run in a bucket.

Each holder creates the next numbered file, which only one can do, and keeps rewriting it. A file that has not changed
for `SECONDS` may be succeeded. No two machines' clocks are compared.
"""

import contextlib
import errno
import json
import logging
import os
import socket
import threading
import time
import uuid
from typing import Any

from dali_pipe import storage
from dali_pipe.errors import InputError
from trainer.runtime.activity import HOUSEKEEPING
from trainer.runtime.outcome import CannotContinue

log = logging.getLogger("daliclip")

FOLDER = "lease"
SECONDS, _BEAT_SECONDS = 20.0, 3.0


class LeaseLost(CannotContinue):
    pass


class Lease:
    def __init__(self, url: str, dead_holder: str = "") -> None:
        """`dead_holder` is the token of one that is known to have ended, and need not be waited for."""
        self._url, self._filesystem = url, storage.filesystem_of(url)
        self.token, self.is_lost = uuid.uuid4().hex, False
        self._renewing, self._released = threading.Lock(), threading.Event()
        earlier = storage.patiently(url, self._numbers)
        last = max(earlier, default=0)
        seen = self._wait_for(last, dead_holder) if last else {}
        self._number, self._safe_until = last + 1, time.monotonic() + SECONDS / 2
        if not self._create():
            raise self._taken(self._read(self._number))
        # Its holder may have written between the last look and now, and would not know of this lease yet.
        if (last and self._read(last) != seen) or max(storage.patiently(url, self._numbers)) != self._number:
            self._remove(self._number)
            raise self._taken(seen)
        threading.Thread(target=self._beat, name=f"{HOUSEKEEPING} lease", daemon=True).start()
        try:
            storage.patiently(url, lambda: self._filesystem.pipe_file(self._path(0), b"{}"))
            for number in {0, *earlier}:  # which also shows now that old checkpoints can be removed later
                self._remove(number)
        except InputError:
            self.release()
            raise

    def _path(self, number: int) -> str:
        return f"{self._url}/{FOLDER}/{number:09d}.json"

    def _numbers(self) -> list[int]:
        self._filesystem.invalidate_cache()
        try:
            names = [name.rpartition("/")[2] for name in self._filesystem.ls(f"{self._url}/{FOLDER}", detail=False)]
        except FileNotFoundError:
            return []
        return [int(name[:9]) for name in names if name[:9].isdecimal()]

    def _read(self, number: int) -> dict[str, Any]:
        def attempt() -> dict[str, Any]:
            with contextlib.suppress(FileNotFoundError, ValueError):
                return json.loads(storage.read_whole(self._path(number)))
            return {}

        return storage.patiently(self._url, attempt)

    def _remove(self, number: int) -> None:
        storage.patiently(self._url, lambda: self._filesystem.rm_file(self._path(number)))

    def _content(self, released: bool = False) -> bytes:
        holder = {"token": self.token, "host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}
        return json.dumps(holder | {"released": released}).encode()

    def _create(self) -> bool:
        def attempt() -> bool:
            try:
                self._filesystem.pipe_file(self._path(self._number), self._content(), mode="create")
            except OSError as error:  # a failed condition is EINVAL, unless the store is AWS's own
                if isinstance(error, FileExistsError) or error.errno == errno.EINVAL:
                    return False
                raise
            return True

        # An attempt whose answer was lost may have succeeded.
        if not (storage.patiently(self._url, attempt) or self._read(self._number).get("token") == self.token):
            return False
        if storage.patiently(self._url, attempt):
            log.warning(
                f"{self._url}: this store has no conditional writes, so two jobs that start at once may both run"
            )
        return True

    def _wait_for(self, number: int, dead_holder: str) -> dict[str, Any]:
        seen, deadline = self._read(number), time.monotonic() + SECONDS
        while not (seen.get("released") or seen.get("token") == dead_holder) and time.monotonic() < deadline:
            time.sleep(0.5)
            if (now := self._read(number)) != seen and not now.get("released"):
                raise self._taken(now)
            seen = now
        return seen

    def _taken(self, holder: dict[str, Any]) -> InputError:
        who = f" (process {holder['pid']} on {holder['host']})" if "pid" in holder else ""
        return InputError(
            f"{self._url}: another job is using this run{who}. Stop that one, or choose another --output."
        )

    def _renew(self, released: bool = False) -> None:
        with self._renewing:
            began = time.monotonic()
            self.is_lost = self.is_lost or max(self._numbers(), default=0) != self._number
            if not self.is_lost and (released or not self._released.is_set()):
                self._filesystem.pipe_file(self._path(self._number), self._content(released))
                self.is_lost = max(self._numbers(), default=0) != self._number
                self._safe_until = began + SECONDS / 2

    def _beat(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with contextlib.suppress(Exception):  # an outage shows in `check`
                self._renew()

    def check(self) -> None:
        """Before each write. Raises `LeaseLost`, or the store's error if it cannot tell."""
        while time.monotonic() > self._safe_until and not (self.is_lost or self._released.is_set()):
            self._renew()
        if self.is_lost or self._released.is_set():
            raise LeaseLost(f"{self._url}: another job has taken over this run, so this one has written nothing since")

    def release(self, tell: bool = True) -> None:
        """If the store is not told, or cannot be, the lease expires."""
        self._released.set()
        if tell:
            with contextlib.suppress(Exception):
                self._renew(released=True)
