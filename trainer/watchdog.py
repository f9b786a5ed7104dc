"""Ending a job that has stopped moving, and saying which rank is to blame."""

import contextlib
import faulthandler
import json
import logging
import os
import socket
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from trainer.outcome import CRASHED

log = logging.getLogger("daliclip")
_GATHER_SECONDS = 3.0
_WAITING_IN = ("torch/distributed/", "torch/autograd/graph.py", "torch/nn/parallel/", "torch/cuda/")


class Watchdog:
    """A stalled rank may be beyond collectives, so ranks report through files in the run folder."""

    def __init__(self, run: Path, rank: int, size: int, timeout: float) -> None:
        self._folder, self._rank, self._size, self._timeout = run / "stalls", rank, size, timeout
        self._place = (0, "starting")
        self._last = time.monotonic()
        self._done = threading.Event()

    def progress(self, step: int, doing: str) -> None:
        self._place, self._last = (step, doing), time.monotonic()

    def __enter__(self) -> None:
        self._file(self._rank).unlink(missing_ok=True)
        self._watched, self._last = threading.get_ident(), time.monotonic()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()

    def _file(self, rank: int) -> Path:
        return self._folder / f"rank-{rank}.json"

    def _watch(self) -> None:
        while not self._done.wait(0.5):
            # If stuck native code holds the interpreter lock, this thread stops too, and faulthandler's takes over.
            faulthandler.dump_traceback_later(self._timeout + 4 * _GATHER_SECONDS, exit=True, file=2)
            silence = time.monotonic() - self._last
            # The first rank to time out leaves its report, which prompts the others for theirs.
            if silence > self._timeout or (silence > self._timeout / 2 and any(self._folder.glob("rank-*.json"))):
                self._report()
                os._exit(CRASHED)

    def _report(self) -> None:
        stack = traceback.extract_stack(sys._current_frames()[self._watched])
        own = {
            "host": socket.gethostname(),
            "place": self._place,
            "stack": "".join(traceback.format_list(stack[-12:])),
            "waits": self._size > 1 and any(place in stack[-1].filename for place in _WAITING_IN),
        }
        reports: dict[int, dict[str, Any]] = {self._rank: own}
        with contextlib.suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            self._file(self._rank).write_text(json.dumps(own))
        time.sleep(_GATHER_SECONDS if self._size > 1 else 0)
        for rank in range(self._size):
            with contextlib.suppress(OSError, ValueError):
                reports[rank] = json.loads(self._file(rank).read_text())
        if self._rank != min(reports):
            time.sleep(_GATHER_SECONDS)  # leaving first could get the speaker killed
            return
        silent = [rank for rank in range(self._size) if rank not in reports]
        lines = [f"rank {rank} does not answer: it is dead, frozen or cut off" for rank in silent[:16]]
        stuck = [rank for rank, report in reports.items() if not report["waits"]]
        for rank in (stuck if stuck or silent else sorted(reports, key=lambda rank: reports[rank]["place"][0]))[:4]:
            step, doing = reports[rank]["place"]
            lines.append(
                f"rank {rank} on {reports[rank]['host']} is stuck {doing} at step {step}:\n{reports[rank]['stack']}"
            )
        log.error(
            f"no progress for {self._timeout:g} s (--hang-timeout); all stacks are in {self._folder}\n"
            + "\n".join(lines)
        )
