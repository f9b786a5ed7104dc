"""The watchdog's stand-in for when stuck native code holds the interpreter lock: a small process beside the rank.

A timer inside the rank would go on counting while the job is suspended, and end it as it continues.
This file runs as a script without site packages, so it imports only the standard library.
"""

import contextlib
import os
import select
import signal
import sys
import time

BEAT = b"."
BEAT_WHILE_BUSY_COUNTS = b"+"
DUMP_STACKS = signal.SIGRTMAX
_TICK_SECONDS = 0.5


def _watch(process: int, rank: str, seconds: float) -> None:
    silence, beat, used = 0.0, BEAT, b""
    while silence < seconds:
        if select.select([0], [], [], _TICK_SECONDS)[0]:
            silence, beat = 0.0, os.read(0, 4096)[-1:]
        if not beat or os.getppid() != process:
            return
        with open(f"/proc/{process}/task/{process}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        is_suspended, is_busy, used = fields[0] in b"Tt", fields[11] != used, fields[11]
        silence = 0.0 if is_suspended or (is_busy and beat == BEAT_WHILE_BUSY_COUNTS) else silence + _TICK_SECONDS
    with contextlib.suppress(OSError):
        message = f"error: rank {rank} on {os.uname().nodename} has been stuck in native code for {seconds:g} s:\n"
        os.write(2, message.encode())
    os.kill(process, DUMP_STACKS)
    time.sleep(1)
    os.kill(process, signal.SIGKILL)


if __name__ == "__main__":
    with contextlib.suppress(ProcessLookupError, FileNotFoundError):
        _watch(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]))
