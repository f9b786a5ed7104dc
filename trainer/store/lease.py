"""The lease that keeps a second job out of a run in a bucket.

Each holder creates the next numbered file, which only one can do. Another job knocks, and the holder answers by
rewriting its file; one that gives no answer for `SECONDS` may be succeeded. So an undisturbed job only reads, and no
two machines' clocks are compared.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from typing import Any

from dali_pipe.base.errors import CannotContinue, InputError
from dali_pipe.base.processes import HOUSEKEEPING
from dali_pipe.storage import fs
from dali_pipe.storage.remote import filesystem_of, http_status, with_current_credentials

FOLDER = "lease"
SECONDS, _BEAT_SECONDS = 20.0, 3.0
_KNOCK = 0  # its file's number


class LeaseLost(CannotContinue):
    pass


class Lease:
    def __init__(self, url: str, dead_holder: str = "") -> None:
        """`dead_holder` is the token of one that is known to have ended. It lives on, if nobody has come since."""
        self._url, self._attempt, self.is_lost = url, uuid.uuid4().hex, False
        self._renewing, self._released = threading.Lock(), threading.Event()
        earlier = fs.retry_or_refuse(url, self._numbers)
        last = max(earlier, default=0)
        seen = self._wait_for(last, dead_holder) if last else {}
        self.token = dead_holder if seen.get("token") == dead_holder else self._attempt
        self._number, self._safe_until = last + 1, time.monotonic() + SECONDS / 2
        self._is_exclusive = True  # whether the store has conditional writes
        if not self._create():
            raise self._taken(self._read(self._number))
        # Its holder may have written between the last look and now, and would not know of this lease yet.
        if (last and self._read(last) != seen) or max(fs.retry_or_refuse(url, self._numbers)) != self._number:
            self._remove(self._number)
            raise self._taken(seen)
        try:
            self._knock()
            for number in {_KNOCK, *earlier}:  # which also shows now that old checkpoints can be removed later
                self._remove(number)
            fs.retry_or_refuse(url, lambda: self._renew(answer=True))  # in case that was another job's knock too
        except InputError:
            self.release()
            raise
        threading.Thread(target=self._beat, name=f"{HOUSEKEEPING} lease", daemon=True).start()

    @property
    def _filesystem(self) -> Any:
        return filesystem_of(self._url)

    def _path(self, number: int) -> str:
        return f"{self._url}/{FOLDER}/{number:09d}.json"

    def _numbers(self) -> list[int]:
        self._filesystem.invalidate_cache()
        try:
            names = [name.rpartition("/")[2] for name in self._filesystem.ls(f"{self._url}/{FOLDER}", detail=False)]
        except FileNotFoundError:
            return []
        return [int(name[:9]) for name in names if name[:9].isdecimal()]

    def _read_once(self, number: int) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return json.loads(fs.read_whole(self._path(number)))
        return {}

    def _read(self, number: int) -> dict[str, Any]:
        return fs.retry_or_refuse(self._url, lambda: self._read_once(number))

    def _remove_once(self, number: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._filesystem.rm_file(self._path(number))

    def _remove(self, number: int) -> None:
        fs.retry_or_refuse(self._url, lambda: self._remove_once(number))

    def _knock(self) -> None:
        fs.retry_or_refuse(self._url, lambda: self._filesystem.pipe_file(self._path(_KNOCK), b"{}"))

    def _write(self, released: bool = False, **mode: str) -> None:
        holder = {"token": self.token, "attempt": self._attempt, "host": socket.gethostname(), "pid": os.getpid()}
        content = json.dumps(holder | {"time": time.time(), "released": released}).encode()
        self._filesystem.pipe_file(self._path(self._number), content, **mode)

    def _create(self) -> bool:
        def attempt() -> bool:
            try:
                self._write(mode="create")
            except Exception as error:
                if isinstance(error, FileExistsError) or http_status(error) == 412:
                    return False
                if not (isinstance(error, NotImplementedError) or http_status(error) in (400, 501)):
                    raise
                self._is_exclusive = False
                if self._read_once(self._number).get("attempt", self._attempt) != self._attempt:
                    return False
                self._write()
            return True

        def is_ours() -> bool:
            return self._read(self._number).get("attempt") == self._attempt

        began = time.monotonic()
        if not (fs.retry_or_refuse(self._url, attempt) or is_ours()):  # an attempt's answer may have been lost
            return False
        self._is_exclusive = self._is_exclusive and not fs.retry_or_refuse(self._url, attempt)
        if not self._is_exclusive:  # then of jobs that start together the last writer wins
            is_late = time.monotonic() - began > SECONDS / 10  # another may have begun, and needs time to notice
            time.sleep(SECONDS if is_late else SECONDS / 10)
        return self._is_exclusive or is_ours()

    def _wait_for(self, number: int, dead_holder: str) -> dict[str, Any]:
        seen = self._read(number)
        if seen.get("released") or seen.get("token") == dead_holder:
            return seen
        self._knock()
        deadline = time.monotonic() + SECONDS
        while not seen.get("released") and time.monotonic() < deadline:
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

    def _renew(self, answer: bool = False, released: bool = False) -> None:
        def attempt() -> None:
            began, numbers = time.monotonic(), self._numbers()
            is_ours = self._is_exclusive or self._read_once(self._number).get("attempt") == self._attempt
            self.is_lost = self.is_lost or max(numbers, default=0) != self._number or not is_ours
            if self.is_lost or (self._released.is_set() and not released):
                return
            if _KNOCK in numbers or answer or released:
                self._write(released)
                if _KNOCK in numbers:
                    self._remove_once(_KNOCK)
                    self._write(released)  # for one who knocked in between
                self.is_lost = max(self._numbers(), default=0) != self._number
            self._safe_until = began + SECONDS / 2

        with self._renewing:
            with_current_credentials(self._url, attempt)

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
        """If the store is not told, or does not answer, the next job waits for `SECONDS`."""

        def say_so() -> None:
            with contextlib.suppress(Exception):
                self._renew(released=True)

        self._released.set()
        if tell:
            (telling := threading.Thread(target=say_so, daemon=True)).start()
            telling.join(SECONDS / 2)
