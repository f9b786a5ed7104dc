"""Whether this process and its children are doing anything, by the kernel's counts for each thread."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dali_pipe.base.processes import HOUSEKEEPING

_BUSY_SHARE = 0.002  # of a core. A thread that only polls uses less.


class Work(NamedTuple):
    computed: bool
    moved_bytes: bool


def _threads(process: int | str) -> Iterator[Path]:
    with contextlib.suppress(OSError):  # any of them may end meanwhile
        for thread in list(Path(f"/proc/{process}/task").iterdir()):
            yield thread
            with contextlib.suppress(OSError):
                for child in (thread / "children").read_text().split():
                    yield from _threads(child)


def _counts(thread: Path) -> tuple[float, int]:
    """Seconds on a core, and bytes read and written."""
    seconds, moved = 0.0, 0
    with contextlib.suppress(OSError):
        fields = (thread / "stat").read_bytes().rpartition(b")")[2].split()
        seconds = sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK")
        moved = sum(map(int, (thread / "io").read_text().split()[1:4:2]))
    return seconds, moved


class Activity:
    """Children and native threads that exist already do not count: gloo's, NCCL's and CUDA's poll for ever."""

    def __init__(self) -> None:
        self._before = {int(thread.name): _counts(thread) for thread in _threads("self")}
        # After a fork, `threading` still has the parent's number for this thread.
        in_python = {threading.get_native_id(), *(thread.native_id for thread in threading.enumerate())}
        self._ignored = self._before.keys() - in_python
        self._asked_at = time.monotonic()

    def since_last_asked(self) -> Work:
        ignored = self._ignored | {t.native_id for t in threading.enumerate() if t.name.startswith(HOUSEKEEPING)}
        now = {int(thread.name): _counts(thread) for thread in _threads("self") if int(thread.name) not in ignored}
        changes = [(counts, self._before.get(thread, (0.0, 0))) for thread, counts in now.items()]
        least = _BUSY_SHARE * (time.monotonic() - self._asked_at)
        self._before, self._asked_at = now, time.monotonic()
        return Work(any(new[0] - old[0] > least for new, old in changes), any(new[1] > old[1] for new, old in changes))
