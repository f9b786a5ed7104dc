"""Drills for jobs that hang, are suspended or lose their console: python -m tests.drills.hangs [NAME...]

Each starts real processes, and gives their exit status and last words. A status of None means that it never ended.
"""

import contextlib
import os
import pty
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from tests.drills.jobs import Job, kill_tree, rank_process, run_drills, wait_until
from trainer.store.run_folder import RunFolder

_PATIENCE = 90
_SHORT = ("--hang-timeout", "10")
_TWO = ("--nproc", "2")


def _ending(job: Job, process: subprocess.Popen) -> dict[str, Any]:
    started = time.monotonic()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_PATIENCE)
    lines = job.log("run").splitlines() if (job.folder / "run.log").exists() else []
    return {
        "status": process.poll(),
        "seconds": round(time.monotonic() - started),
        "steps": len(job.metrics("run")),
        "saved": max(RunFolder(job.folder / "run").checkpoints(), default=None),
        "said": [line for line in lines if not line.startswith(("step ", " "))][-4:],
    }


def _wait_for_the_lock(job: Job, process: subprocess.Popen) -> None:
    wait_until(RunFolder(job.folder / "run").status.exists, process, lambda: job.log("run"))


def closed_pipe(folder: Path) -> dict[str, Any]:
    """Two ranks and their launcher, as in `daliclip train ... 2>&1 | head -1`."""
    job = Job(folder, 20, _TWO)
    with subprocess.Popen(job.command("run"), stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout
        process.stdout.readline()
        process.stdout.close()
        try:
            return _ending(job, process)
        finally:
            kill_tree(process)


def _closed_terminal(folder: Path, steps: int, *start: str) -> dict[str, Any]:
    job, (ours, theirs) = Job(folder, steps, _TWO), pty.openpty()
    process = subprocess.Popen(
        ["setsid", "--ctty", *start, *job.command("run")], stdin=theirs, stdout=theirs, stderr=theirs
    )
    try:
        os.close(theirs)
        job.wait_for_step("run", 3, process)
        os.close(ours)
        return _ending(job, process)
    finally:
        kill_tree(process)


def closed_terminal(folder: Path) -> dict[str, Any]:
    return _closed_terminal(folder, 5000)


def closed_terminal_ignored(folder: Path) -> dict[str, Any]:
    """SIGHUP is ignored, as under nohup, but the progress bar is still on the terminal."""
    return _closed_terminal(folder, 60, "env", "--ignore-signal=HUP")


def suspended(folder: Path) -> dict[str, Any]:
    """Every process of the job, for three times its timeout."""
    job = Job(folder, 60, (*_TWO, *_SHORT))
    with job.started("run") as process:
        job.wait_for_step("run", 3, process)
        members = psutil.Process(process.pid).children(recursive=True)
        for member in members:
            member.suspend()
        time.sleep(30)
        for member in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.resume()
        return _ending(job, process)


def _frozen_at_start(folder: Path, rank: int, joined: bool, terminate: bool = False) -> dict[str, Any]:
    job = Job(folder, 20, (*_TWO, *(() if terminate else _SHORT)))
    with job.started("run") as process:
        if joined:
            _wait_for_the_lock(job, process)
        wait_until(lambda: len(psutil.Process(process.pid).children()) == 2, process, lambda: job.log("run"))
        time.sleep(0.1)
        rank_process(process, rank).suspend()
        if terminate:
            time.sleep(20)
            rank_process(process, 1 - rank).terminate()
        return _ending(job, process)


def blocked_read(folder: Path) -> dict[str, Any]:
    """Rank 0 reads a checkpoint's state from a pipe that nobody writes to, as if its storage had hung."""
    job, checkpoint = Job(folder, 20, (*_TWO, *_SHORT)), RunFolder(folder / "run").checkpoint(1)
    checkpoint.mkdir(parents=True)
    os.mkfifo(checkpoint / "state.json")
    with job.started("run") as process:
        return _ending(job, process)


DRILLS: dict[str, Callable[[Path], dict[str, Any]]] = {
    "closed_pipe": closed_pipe,
    "closed_terminal": closed_terminal,
    "closed_terminal_ignored": closed_terminal_ignored,
    "suspended": suspended,
    "frozen_before_joining": lambda folder: _frozen_at_start(folder, 1, joined=False),
    "frozen_after_joining": lambda folder: _frozen_at_start(folder, 0, joined=True),
    "frozen_then_terminated": lambda folder: _frozen_at_start(folder, 1, joined=True, terminate=True),
    "blocked_read": blocked_read,
}

if __name__ == "__main__":
    run_drills(DRILLS)
