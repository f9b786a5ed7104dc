"""The lock that keeps a second job out of a run folder, and its heartbeat. Imports no torch."""

import contextlib
import errno
import fcntl
import os
import shutil
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from dali_pipe.base.errors import InputError
from dali_pipe.base.processes import HOUSEKEEPING
from dali_pipe.storage.credentials import redacted
from dali_pipe.storage.fs import atomic_write
from trainer.store.lines import json_line
from trainer.store.run_folder import RunFolder

BEAT_SECONDS = 3.0
LEASE_SECONDS = 20.0


def _try_lock(descriptor: int, kind: int) -> bool | None:
    """None where the file system has no locks."""
    try:
        fcntl.lockf(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EACCES, errno.EAGAIN) else None
    return True


def is_alive(run: RunFolder, delay: float = 0) -> bool:
    """`delay` is how much older than the job's own this copy of its status may be."""
    status = run.read_status()
    if status.get("state") != "running":
        return False
    with contextlib.suppress(OSError), open(run.lock, "rb") as file:
        free = _try_lock(file.fileno(), fcntl.LOCK_SH)
        if free is False or (free and status["host"] == socket.gethostname()):
            return not free
    return time.time() - status["time"] < 2 * LEASE_SECONDS + delay


class RunLock:
    """A kernel lock, which dies with its holder, and a heartbeat for file systems whose locks stop at the node."""

    _file: IO[bytes]
    _made: list[Path]  # what did not exist before, innermost first

    def __init__(self, run: RunFolder, first: Callable[[], None] = lambda: None) -> None:
        """`first` runs under the lock, before anything in the folder is looked at."""
        self._run = run
        self._take()
        while not os.fstat(self._file.fileno()).st_nlink:  # its holder has withdrawn, and removed the file
            self._file.close()
            self._take()
        try:
            first()
        except BaseException:
            self._file.close()
            raise
        before = run.read_status()
        self.finished_at: int | None = before.get("step") if before.get("state") == "finished" else None
        ours = (run.status, run.resolved, run.log, run.starts, run.dependencies)
        self._made = [path for path in ours if not path.exists()] + self._made
        self._contents = {path: path.read_bytes() for path in (run.status, run.resolved) if path.exists()}
        self._lengths = {path: path.stat().st_size for path in (run.log, run.starts) if path.exists()}
        self.status: dict[str, Any] = {"state": "running", "host": socket.gethostname(), "pid": os.getpid()}
        self._released = threading.Event()
        self._write()
        self._heart = threading.Thread(target=self._beat, name=f"{HOUSEKEEPING} heartbeat", daemon=True)
        self._heart.start()

    def _take(self) -> None:
        path = self._run.lock
        try:
            self._made = [made for made in (path, *path.parents) if not made.exists()]
            self._run.path.mkdir(parents=True, exist_ok=True)
            self._file = open(path, "a+b")  # noqa: SIM115 (held until release)
        except OSError as error:
            raise InputError(f"--output {self._run.path}: cannot be written: {error.strerror}") from error
        try:
            self._wait_for_others()
        except InputError:
            self._file.close()
            raise

    def _wait_for_others(self) -> None:
        patience = time.monotonic() + 3  # a killed job takes a moment to go
        while (locked := _try_lock(self._file.fileno(), fcntl.LOCK_EX)) is False and time.monotonic() < patience:
            time.sleep(0.1)
        before = self._run.read_status()
        taken = locked is False
        if not taken and before.get("state") == "running" and not (locked and before["host"] == socket.gethostname()):
            # Watch for a beat, because the two hosts' clocks may disagree by more than a lease.
            patience = time.monotonic() + (LEASE_SECONDS if abs(time.time() - before["time"]) < 3600 else 0)
            while not taken and time.monotonic() < patience:
                time.sleep(0.5)
                now = self._run.read_status()
                taken = now != before and now.get("state") == "running"
        if taken:
            raise InputError(
                f"{self._run.url or self._run.path}: another job is using this run folder "
                f"(process {before.get('pid')} on {before.get('host')}). Stop that one, or choose another --output."
            )

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # a full disk is the checkpoint's to report
            temporary = self._run.status.with_name(f".{self._run.status.name}")
            temporary.write_text(json_line(self.status | {"time": time.time()}))
            temporary.replace(self._run.status)

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            self._write()

    def release(self, state: str, message: str) -> None:
        self._released.set()
        self._heart.join()
        self.status |= {"state": state, "message": redacted(message)}
        self._write()
        self._file.close()

    def withdraw(self) -> None:
        """Release, and leave no trace of a command that did nothing."""
        self._released.set()
        self._heart.join()
        with contextlib.suppress(OSError), self._file:
            for path, content in self._contents.items():
                if path.read_bytes() != content:
                    with atomic_write(path) as file:
                        file.write(content)
            for path, length in self._lengths.items():
                os.truncate(path, length)
            for path in self._made:
                if path == self._run.dependencies:
                    shutil.rmtree(path, ignore_errors=True)
                elif path.is_dir():
                    path.rmdir()  # fails if anything else has been put there
                else:
                    path.unlink(missing_ok=True)
