"""What child processes and thread pools need to know about this machine."""

import contextlib
import ctypes
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
HOUSEKEEPING = "housekeeping:"  # begins the names of threads whose work is no sign of progress
_PR_SET_PDEATHSIG = 1
# glibc's variables, each with its number for mallopt and our value
_MALLOC = {"MALLOC_TRIM_THRESHOLD_": (-1, 1 << 30), "MALLOC_MMAP_THRESHOLD_": (-3, 32 << 20)}


def usable_cores(sharing_mask: int = 1, sharing_quota: int = 1) -> int:
    """This process's share of the cores that it may run on, within its share of its container's quota."""
    cores = len(os.sched_getaffinity(0)) // sharing_mask
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)) // sharing_quota)
    return max(1, cores)


def usable_memory() -> int:
    """The machine's, or its container's."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def handle_stop_signals(handler: Callable[[int, Any], None]) -> dict[signal.Signals, Any]:
    """Returns the handlers that it replaced. Under nohup, SIGHUP stays ignored."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [number for number in STOP_SIGNALS if number != signal.SIGHUP or not under_nohup]
    return {number: signal.signal(number, handler) for number in numbers}


@contextlib.contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """A child that is started inside is deaf to them from its first instruction."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class AwakeClock:
    """Seconds since it was made, less those in which the process was suspended. Read it at least once a second."""

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    def seconds(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._read_at, 1.0)
        self._read_at = now
        return self._seconds


def die_with_parent(parent: int) -> None:
    """Leave no orphan behind, even when the parent is killed outright."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


_inherited: Any = None


def _start_worker(inherited: object, parent: int) -> None:
    global _inherited
    _inherited = inherited
    die_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # the parent's OpenMP pool did not survive the fork


def on_inherited(method: Callable[..., T], *arguments: Any) -> T:
    return method(_inherited, *arguments)


@contextlib.contextmanager
def forked_pool(workers: int, inherited: object) -> Iterator[ProcessPoolExecutor]:
    """Its workers inherit an object for `on_inherited`, such as a tokenizer, which may be impossible to pickle."""
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (inherited, os.getpid()))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def in_daemon_thread(work: Callable[[], T], name: str | None = None) -> Future[T]:
    """For work that may never end. Python would wait for an executor's thread when it exits."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


def tune_allocator() -> None:
    """Have glibc reuse large buffers, and torch take huge pages. Otherwise each is faulted in anew, 4 KB at a time.

    This holds for child processes too, and gives way to the user's own settings.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    for variable, (option, size) in _MALLOC.items():
        if mallopt and variable not in os.environ:
            os.environ[variable] = str(size)
            mallopt(option, size)
