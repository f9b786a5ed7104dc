"""Saying which rank is to blame for a stall. It may be beyond collectives, so ranks report through files."""

import contextlib
import json
import linecache
import re
import socket
import time
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from trainer.runtime.rendezvous import finish_within

GATHER_SECONDS = 3.0
_WAITING_IN = ("torch/distributed/", "torch/autograd/graph.py", "torch/cuda/", "trainer/engine/transport.py")
_READS_THE_DEVICE = re.compile(r"\.(item|tolist|cpu|synchronize|elapsed_time)\(")


def is_waiting(frame: FrameType, device: torch.device) -> bool:
    """Whether the thread whose innermost frame this is waits for other ranks, itself or through its device."""
    file = frame.f_code.co_filename
    if any(place in file for place in _WAITING_IN) or _READS_THE_DEVICE.search(linecache.getline(file, frame.f_lineno)):
        return True
    # Any call may block on a device whose queue ends in a collective. The rank that holds it up has an empty queue.
    try:
        return device.type == "cuda" and not finish_within(1, lambda: torch.cuda.default_stream(device).query())
    except TimeoutError:
        return True
    except RuntimeError:  # the device has failed
        return False


class Stalls:
    """Without a folder, each rank speaks for itself."""

    def __init__(self, folder: Path | None, rank: int, size: int) -> None:
        self._folder, self._rank, self._size = folder, rank, size
        self._of_earlier_jobs = self._files()

    def _files(self) -> set[tuple[Path, int]]:
        with contextlib.suppress(OSError):
            if self._folder:
                return {(path, path.stat().st_mtime_ns) for path in self._folder.glob("rank-*.json")}
        return set()

    def reported(self) -> list[Path]:
        return [path for path, _ in self._files() - self._of_earlier_jobs]

    def report(self, frame: FrameType, step: int | None, doing: str, waits: bool) -> str | None:
        """Leave this rank's report. One of the ranks that do gets the verdict."""
        local = {
            "rank": self._rank,
            "host": socket.gethostname(),
            "place": (step, doing),
            "stack": "".join(traceback.format_stack(frame, 12)),
            "waits": waits,
        }
        if not self._folder:
            time.sleep(2 * GATHER_SECONDS * waits)  # the stuck rank has the real story
            return _describe(local)
        reports: dict[int, dict[str, Any]] = {self._rank: local}
        with contextlib.suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            (self._folder / f"rank-{self._rank}.json").write_text(json.dumps(local))
        time.sleep(GATHER_SECONDS if self._size > 1 else 0)
        for path in self.reported():
            with contextlib.suppress(OSError, ValueError):
                report = json.loads(path.read_text())
                reports[report["rank"]] = report
        if self._rank != min(reports):
            time.sleep(GATHER_SECONDS)  # leaving first could get the speaker killed
            return None
        return "\n".join([*verdict(reports, self._size), f"All stacks are in {self._folder}."])


def verdict(reports: dict[int, dict[str, Any]], size: int) -> list[str]:
    silent = [
        f"rank {rank} does not answer: it is dead, frozen or cut off" for rank in range(size) if rank not in reports
    ]
    stuck = [_describe(report) for _, report in sorted(reports.items()) if not report["waits"]]
    if silent or stuck:
        return silent[:16] + stuck[:4]
    last = min(reports.values(), key=lambda report: (report["place"][0] or 0, report["rank"]))
    return ["Every rank is waiting, so suspect a device or the network. None is further behind than:", _describe(last)]


def _describe(report: dict[str, Any]) -> str:
    step, doing = report["place"]
    state = "waits for its device or another rank," if report["waits"] else "is stuck"
    when = "" if step is None else f" at step {step}"
    return f"rank {report['rank']} on {report['host']} {state} {doing}{when}:\n{report['stack'].rstrip()}"
