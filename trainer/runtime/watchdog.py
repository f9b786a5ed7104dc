"""Ending a job that has stopped moving."""

import contextlib
import faulthandler
import logging
import os
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from dali_pipe.base.processes import HOUSEKEEPING, AwakeClock, stop_signals_blocked
from trainer.runtime import sentinel
from trainer.runtime.activity import Activity
from trainer.runtime.outcome import CRASHED
from trainer.runtime.stalls import GATHER_SECONDS, Stalls, is_waiting

log = logging.getLogger("daliclip")
_TICK_SECONDS = 0.5
_LOOKS_PER_TIMEOUT = 8
_COMPILERS = ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py", "triton/compiler/")


class Watchdog:
    """Progress is a call of `progress`. Before the first, and while a compiler runs, it is any work on any rank.

    It watches the thread that enters it.
    """

    def __init__(
        self,
        reports: Path | None,
        rank: int,
        size: int,
        timeout: float,
        store: Any = None,
        device: torch.device | None = None,
        doing: str = "starting",
    ) -> None:
        self._folder, self._rank, self._size, self._timeout = reports, rank, size, timeout
        self._store, self._device = store, device or torch.device("cpu")
        self._place: tuple[int | None, str] = (None, doing)
        self._silent_since = self._now = 0.0
        self._has_worked = False
        self._positions: set[tuple[object, int]] = set()  # of the watched thread, since the last look for work

    def progress(self, step: int, doing: str) -> None:
        self._place, self._silent_since = (step, doing), self._now

    def note_work(self) -> None:
        """For a wait that has a time limit of its own. The other ranks, which wait for this one, hear of it too."""
        self._has_worked = True

    def __enter__(self) -> None:
        self._watched, self._done = threading.get_ident(), threading.Event()
        self._silent_since = self._now = 0.0
        self._stalls = Stalls(self._folder, self._rank, self._size)
        faulthandler.register(sentinel.DUMP_STACKS, file=2)
        arguments = map(str, (os.getpid(), self._rank, self._timeout + 4 * GATHER_SECONDS))
        with stop_signals_blocked():
            self._sentinel = subprocess.Popen(
                [sys.executable, "-I", "-S", sentinel.__file__, *arguments], stdin=subprocess.PIPE, bufsize=0
            )
        self._thread = threading.Thread(target=self._watch, name=f"{HOUSEKEEPING} watchdog", daemon=True)
        self._thread.start()
        # In a thread of its own, because the store does not answer while rank 0 is frozen.
        threading.Thread(
            target=self._look_for_work, args=(Activity(), self._done), name=f"{HOUSEKEEPING} activity", daemon=True
        ).start()

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._thread.join()
        with self._sentinel:
            self._sentinel.kill()
        faulthandler.unregister(sentinel.DUMP_STACKS)

    def _frame(self) -> FrameType:
        return sys._current_frames()[self._watched]

    def _position(self) -> tuple[object, int]:
        frame = self._frame()
        return frame.f_code, frame.f_lasti

    def _is_waiting(self) -> bool:
        return self._size > 1 and is_waiting(self._frame(), self._device)

    def _watch(self) -> None:
        assert self._sentinel.stdin
        beats, clock = self._sentinel.stdin.fileno(), AwakeClock()
        os.set_blocking(beats, False)
        while not self._done.wait(_TICK_SECONDS):
            with contextlib.suppress(OSError):
                os.write(beats, sentinel.BEAT_WHILE_BUSY_COUNTS if self._place[0] is None else sentinel.BEAT)
            self._positions.add(self._position())
            self._now = clock.seconds()
            silence = self._now - self._silent_since
            # The first rank to time out leaves its report, which prompts the others for theirs.
            if silence > self._timeout or (silence > self._timeout / 2 and self._stalls.reported()):
                self._done.set()  # a question to the store after rank 0 has left would print a C++ trace
                if verdict := self._stalls.report(self._frame(), *self._place, self._is_waiting()):
                    log.error(f"no progress for {self._timeout:g} s (--hang-timeout)\n{verdict}")
                os._exit(CRASHED)

    def _look_for_work(self, activity: Activity, done: threading.Event) -> None:
        interval, known = max(self._timeout / _LOOKS_PER_TIMEOUT, _TICK_SECONDS / 2), 0
        while not done.wait(min(interval, threading.TIMEOUT_MAX)):
            positions, self._positions = self._positions, set()
            if self._place[0] is not None and self._now - self._silent_since < interval:
                continue
            work = activity.since_last_asked()
            works = (self._place[0] is None or _is_compiling()) and (
                # CUDA spins while it waits, so a rank that stays in one waiting call is not computing.
                work.moved_bytes or (work.computed and (len(positions) > 1 or not self._is_waiting()))
            )
            works, self._has_worked = works or self._has_worked, False
            if works:
                self._silent_since = self._now
            if self._store is not None:
                try:
                    total = self._store.add("work", int(works))
                except RuntimeError:  # rank 0 has left, and the watched thread will hear of it
                    return
                if total != known:
                    known, self._silent_since = total, self._now


def _is_compiling() -> bool:
    """On any thread: autograd's compiles the backward pass."""
    frames = (frame for innermost in sys._current_frames().values() for frame, _ in traceback.walk_stack(innermost))
    return any(place in frame.f_code.co_filename for frame in frames for place in _COMPILERS)
