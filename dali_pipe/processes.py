"""What child processes and thread pools need to know about this machine."""

import ctypes
import math
import os
import signal
from pathlib import Path

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_PR_SET_PDEATHSIG = 1
# glibc's variables, each with its number for mallopt and our value
_MALLOC = {"MALLOC_TRIM_THRESHOLD_": (-1, 1 << 30), "MALLOC_MMAP_THRESHOLD_": (-3, 32 << 20)}


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return cores


def die_with_parent(parent: int) -> None:
    """Leave no orphan behind, even when the parent is killed outright."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def spare_page_faults() -> None:
    """Have glibc reuse large buffers, and torch take huge pages. Otherwise each is faulted in anew, 4 KB at a time.

    This holds for child processes too, and gives way to the user's own settings.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    for variable, (option, size) in _MALLOC.items():
        if mallopt and variable not in os.environ:
            os.environ[variable] = str(size)
            mallopt(option, size)
