"""This process's place among the ranks, and the exchanges between hosts that never touch a device."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dali_pipe.errors import InputError, StorageError
from dali_pipe.processes import usable_cores
from trainer.outcome import CannotContinue

log = logging.getLogger("daliclip")
T = TypeVar("T")
# Indexing may take hours, and hangs are the watchdog's business, so collectives themselves never time out.
_FOREVER = timedelta(days=7)
_TO_ASSEMBLE = timedelta(minutes=10)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")
    cores: int = 1
    hosts: Any = None  # a gloo group
    store: Any = None

    def __deepcopy__(self, memo: dict) -> "Ranks":
        return self

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.hosts)
        return values

    def sum(self, values: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(totals, group=self.hosts)
        return totals.tolist()

    def on_first(self, work: Callable[[], T]) -> T:
        """Do the work on rank 0 alone, and give its result, or its complaint, to all."""
        if self.size == 1:
            return work()
        box: list[Any] = [None, None]
        if self.is_first:
            try:
                box[0] = work()
            except (InputError, StorageError, CannotContinue) as error:
                box[1] = error
        dist.broadcast_object_list(box, 0, group=self.hosts)
        if box[1] is not None:
            raise box[1]
        return box[0]

    def first_then_all(self, work: Callable[[], T]) -> T:
        """Every rank's own result, with rank 0 going first: it fills a shared cache, or complains for all."""
        own: list[T] = []
        self.on_first(lambda: own.append(work()))
        return own[0] if own else work()

    def is_first_to_say(self, message: str) -> bool:
        """True on one of the ranks that have this message. The others may never come, so it waits only a moment."""
        if self.store is None:
            return True
        try:
            place, patience = self.store.add(f"said/{message}", 1), time.monotonic() + 3
            # Rank 0 holds the store. If it left now, a rank that asks after it would print a C++ trace.
            while self.is_first and self.store.add(f"said/{message}", 0) < self.size and time.monotonic() < patience:
                time.sleep(0.02)
            time.sleep(0.1)  # for the store's last answer
            return place == 1
        except RuntimeError:  # rank 0 has said it and gone
            return False


_joined: Ranks | None = None


def joined_ranks() -> Ranks | None:
    return _joined


def join_ranks(device: str = "auto") -> Ranks:
    """Join the job that torchrun's environment variables describe, or be its only rank."""
    global _joined
    if _joined is not None and _joined.size > 1:
        return _joined
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    chosen = _choose_device(device, int(os.environ.get("LOCAL_RANK", 0)), local_size)
    # A scheduler may have bound this rank to cores of its own, and then the launcher says so.
    cores = max(1, min(int(os.environ.get("DALICLIP_CORES", usable_cores() // local_size)), usable_cores()))
    torch.set_num_threads(cores if chosen.type == "cpu" else min(cores, 4))
    hosts = store = None
    if size > 1:
        store, rank, size = next(dist.rendezvous("env://", timeout=_TO_ASSEMBLE))
        store = dist.PrefixStore(_attempt(store, rank, size), store)
        backend = "nccl" if chosen.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_FOREVER)
        hosts = dist.new_group(backend="gloo", timeout=_FOREVER)
    _joined = Ranks(rank, size, chosen, cores, hosts, store)
    return _joined


def _attempt(store: Any, rank: int, size: int) -> str:
    """A name for this start of the job. torchrun keeps its store across restarts, dead ranks' addresses and all."""
    # Each rank takes a fresh number, and waits until rank 0 has answered that very number.
    ticket = store.add(f"ticket/{rank}", 1)
    if rank:
        name = store.get(f"answer/{rank}/{ticket}").decode()
        store.add(f"{name}/arrived", 1)
        return name
    name = f"attempt-{ticket}"
    deadline = time.monotonic() + _TO_ASSEMBLE.total_seconds()
    while (arrived := store.add(f"{name}/arrived", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {arrived + 1} of {size} ranks have started")
        for other in range(1, size):
            store.set(f"answer/{other}/{store.add(f'ticket/{other}', 0)}", name)
        time.sleep(0.05)
    return name


def _choose_device(wanted: str, local_rank: int, local_size: int) -> torch.device:
    count = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if not count:
        if wanted == "cuda":
            raise InputError("--device cuda: torch sees no GPU. Run `daliclip doctor` to find out why.")
        if wanted == "auto" and os.path.exists("/proc/driver/nvidia"):
            log.warning("running on the CPU: there is an NVIDIA driver, but torch sees no GPU. See `daliclip doctor`.")
        return torch.device("cpu")
    if local_size > count and not os.environ.get("DALICLIP_OWN_GPU"):
        raise InputError(f"{local_size} processes on this node need as many GPUs, but {count} are visible")
    device = torch.device("cuda", local_rank % count)
    torch.cuda.set_device(device)
    return device
