"""This process's place among the ranks, and the exchanges between hosts that never touch a device."""

import logging
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from dali_pipe.base.team import Team
from trainer.runtime.dist_env import read_dist_env
from trainer.runtime.rank_devices import RankDevice, check_devices, claim_device, describe_devices, share_of_cores
from trainer.runtime.rendezvous import Rendezvous

log = logging.getLogger("daliclip")
T = TypeVar("T")


@dataclass(frozen=True)
class Ranks(Team):
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")
    cores: int = 1
    hosts: Any = None  # a gloo group
    store: Any = None
    devices: tuple[RankDevice, ...] = ()  # of all ranks

    def __deepcopy__(self, memo: dict) -> "Ranks":
        return self

    def gather(self, value: T) -> list[T]:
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

    def exchange(self, contents: list[bytes]) -> list[bytes]:
        sizes, lengths = list(map(len, contents)), torch.empty(self.size, dtype=torch.int64)
        dist.all_to_all_single(lengths, torch.tensor(sizes), group=self.hosts)
        sent = torch.from_numpy(np.frombuffer(bytearray().join(contents), np.uint8))
        arrived = torch.empty(int(lengths.sum()), dtype=torch.uint8)
        dist.all_to_all_single(arrived, sent, lengths.tolist(), sizes, group=self.hosts)
        return [content.numpy().tobytes() for content in arrived.split(lengths.tolist())]

    def count(self, name: str, amount: int) -> int:
        return self.store.add(name, amount)

    def broadcast(self, value: T, source: int) -> T:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, source, group=self.hosts)
        return box[0]

    def first_then_all(self, work: Callable[[Any], T], hint: Callable[[T], Any] = lambda result: None) -> T:
        """Every rank's own result. Rank 0 goes first, with None, and may fill a shared cache. The others get `hint`."""
        results: list[T] = []

        def lead() -> Any:
            results.append(work(None))
            return hint(results[0])

        given = self.on_first(lead)
        return self.on_all(lambda: results[0] if results else work(given), names_rank=True)

    def is_first_to_say(self, message: str) -> bool:
        """True on one of the ranks that have this message. The others may never come, so it waits only a moment."""
        if self.store is None:
            return True
        try:
            arrival, patience = self.store.add(f"said/{message}", 1), time.monotonic() + 3
            # Rank 0 holds the store. If it left now, a rank that asks after it would print a C++ trace.
            while self.is_first and self.store.add(f"said/{message}", 0) < self.size and time.monotonic() < patience:
                time.sleep(0.02)
            time.sleep(0.1)  # for the store's last answer
            return arrival == 1
        except RuntimeError:  # rank 0 has said it and gone
            return False


_joined: Ranks | None = None


def joined_ranks() -> Ranks | None:
    return _joined


def _threads_asked_for() -> int:
    """OpenMP also takes a list, whose first number is for the outermost level."""
    match = re.match(r"\s*(\d{1,6})\s*(,|$)", os.environ.get("OMP_NUM_THREADS", ""))
    return int(match[1]) if match else 0


def join_ranks(device: str = "auto", timeout: float = 600) -> Ranks:
    """Join the job that torchrun's environment variables describe, or be its only rank.

    The other ranks have `timeout` seconds to start. Raises `InputError` or `CannotConnect`.
    """
    global _joined
    if _joined is not None and _joined.size > 1:
        return _joined
    dist_env = read_dist_env()
    local = claim_device(device, dist_env)
    rendezvous = Rendezvous(dist_env, timeout)
    devices = rendezvous.exchange(local) if dist_env.size > 1 else [local]
    check_devices(devices)
    chosen = torch.device(local.device)
    if chosen.type == "cuda" and dist_env.rank == 0 and (_joined is None or _joined.device != chosen):
        log.info(describe_devices(devices))
    cores = share_of_cores(local, devices, dist_env)
    torch.set_num_threads(_threads_asked_for() or (cores if chosen.type == "cpu" else min(cores, 4)))
    hosts = rendezvous.connect(devices) if dist_env.size > 1 else None
    _joined = Ranks(dist_env.rank, dist_env.size, chosen, cores, hosts, rendezvous.store, tuple(devices))
    return _joined
