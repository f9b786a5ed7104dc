"""Bringing the ranks together, with a deadline on every wait and the names of those who are missing."""

import json
import os
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dali_pipe.base.processes import AwakeClock, in_daemon_thread
from trainer.runtime.dist_env import DistEnv
from trainer.runtime.outcome import CannotConnect
from trainer.runtime.rank_devices import RankDevice, hide_gpus_from_each_other

T = TypeVar("T")
# Indexing may take hours, and a suspended job must live, so deadlines are ours and torch's own never come.
_FOREVER = timedelta(days=7)
_LEAST_SECONDS = 30.0  # for ranks to start: some import torch from a colder disk than others
_MOST_SECONDS = 180.0  # for ranks that have all started to connect
_ROLL_CALL_SECONDS = 3.0
_NETWORK_ADVICE = (
    "Run `daliclip doctor` in the same way, with NCCL_DEBUG=INFO. Name the network in NCCL_SOCKET_IFNAME and "
    "GLOO_SOCKET_IFNAME, and check the firewall. NCCL_IB_DISABLE=1 and NCCL_P2P_DISABLE=1 each rule out one path."
)
_BINDING_ADVICE = (
    "These tasks do not see each other's GPUs, and NCCL fails where SLURM's cgroups enforce that. Ask for "
    "--gpus-per-node in place of --gpus-per-task, or give srun --gpu-bind=none."
)


def finish_within(seconds: float, work: Callable[[], T]) -> T:
    """For native calls that nothing can interrupt. After a `TimeoutError` the work is left behind in its thread."""
    future, clock = in_daemon_thread(work), AwakeClock()
    while not wait([future], 0.2).done:
        if clock.seconds() > seconds:
            raise TimeoutError
    return future.result()


def serve_store(address: str, port: int, timeout: timedelta) -> Any:
    """It has no authentication, and torch's own socket would listen on every interface."""
    options: dict[str, Any] = {"wait_for_workers": False, "multi_tenant": True}
    if address in ("localhost", "::1") or address.startswith("127."):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        address = socket.gethostbyname(address) if address == "localhost" else address
        try:
            options["master_listen_fd"] = socket.create_server((address, port), family=family, backlog=1024).detach()
        except OSError as error:
            raise RuntimeError(error.strerror) from error
    else:
        address = "localhost"  # the others' name for this host need not resolve here
    return dist.TCPStore(address, port, None, True, timeout, **options)


def _listed(ranks: Sequence[object]) -> str:
    more = f" and {len(ranks) - 16} more" if len(ranks) > 16 else ""
    return ("ranks " if len(ranks) > 1 else "rank ") + ", ".join(map(str, ranks[:16])) + more


class Rendezvous:
    def __init__(self, place: DistEnv, timeout: float) -> None:
        self._place, self._timeout = place, max(timeout, _LEAST_SECONDS)
        self._missing: list[int] = [0] if place.rank else []
        self._name = self._doing = ""
        self.store: Any = None

    def exchange(self, local: RankDevice) -> list[RankDevice]:
        """Every rank's. This uses only rank 0's store, so that devices can be checked before NCCL sees them."""
        place = self._place
        try:
            # Rank 0 knows who is missing, so it speaks first.
            return finish_within(
                self._timeout + bool(place.rank) * 2 * _ROLL_CALL_SECONDS, lambda: self._exchange(local)
            )
        except TimeoutError:
            who = _listed(self._missing) if self._missing else "some ranks"
            cause = f"{who} of {place.size} did not arrive within {self._timeout:g} s"
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
        raise CannotConnect(
            f"rank {place.rank} on {local.host} cannot meet the others at {place.address}:{place.port}: {cause}. Check "
            "that all have started, with the same MASTER_ADDR, MASTER_PORT and WORLD_SIZE, and that the port is free "
            "and reachable."
        )

    def _open_store(self, serve: bool) -> Any:
        """torch's own rendezvous would wait for all ranks, and could not say who is missing."""
        place = self._place
        if serve:
            return serve_store(place.address, place.port, _FOREVER)
        return dist.TCPStore(place.address, place.port, None, False, _FOREVER, wait_for_workers=False)

    def _exchange(self, local: RankDevice) -> list[RankDevice]:
        rank, size = self._place.rank, self._place.size
        store = self._open_store(serve=rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True")
        # torchrun keeps its store across restarts, dead ranks' addresses and all, so each start takes a new name.
        # A rank takes a fresh number, and waits until rank 0 has answered that very number.
        ticket = store.add(f"ticket/{rank}", 1)
        self._name = store.get(f"answer/{rank}/{ticket}").decode() if rank else f"attempt-{ticket}"
        self.store = dist.PrefixStore(self._name, store)
        self.store.set(f"rank_device/{rank}", json.dumps(local))
        self._missing = [] if rank else list(range(1, size))
        while self._missing:
            for other in self._missing:
                store.set(f"answer/{other}/{store.add(f'ticket/{other}', 0)}", self._name)
            time.sleep(0.05)
            self._missing = [other for other in self._missing if not self.store.check([f"rank_device/{other}"])]
        devices = [
            RankDevice(*json.loads(text))
            for text in self.store.multi_get([f"rank_device/{other}" for other in range(size)])
        ]
        # If the devices are refused rank 0 leaves, and takes the store with it.
        self.store.set(f"seen/{rank}", "")
        self._missing = [] if rank else list(range(1, size))
        while self._missing:
            time.sleep(0.01)
            self._missing = [other for other in self._missing if not self.store.check([f"seen/{other}"])]
        return devices

    def connect(self, devices: Sequence[RankDevice]) -> Any:
        """Set up the default group, on the devices, and return a gloo group for the hosts."""
        rank, seconds = self._place.rank, min(self._timeout, _MOST_SECONDS)
        if self._place.local_size == self._place.size:  # or they would listen at the host's own address
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, "lo")
        try:
            return finish_within(seconds, lambda: self._connect(torch.device(devices[rank].device)))
        except TimeoutError:
            cause = f"the ranks did not connect within {seconds:g} s: {self._roll_call(devices)}"
        except RuntimeError as error:
            cause = f"rank {rank} on {devices[rank].host} failed while {self._doing}: {str(error).strip()}"
        raise CannotConnect(
            "\n".join([cause, *[_BINDING_ADVICE] * hide_gpus_from_each_other(devices), _NETWORK_ADVICE])
        )

    def _connect(self, device: torch.device) -> Any:
        group: dict[str, Any] = {"store": self.store, "rank": self._place.rank, "world_size": self._place.size}
        if device.type == "cuda":
            self._doing = "connecting NCCL"
            torch.cuda.set_device(device)  # each thread has its own
            dist.init_process_group("nccl", **group, timeout=_FOREVER, device_id=device)
            self._doing = "in NCCL's first exchange"  # which is when it opens the paths between the cards
            dist.all_reduce(torch.zeros(1, device=device))
            torch.cuda.synchronize(device)
        else:
            self._doing = "connecting gloo"
            dist.init_process_group("gloo", **group, timeout=_FOREVER)
        self._doing = "connecting the hosts over gloo"
        hosts: Any = dist.new_group(backend="gloo", timeout=_FOREVER)
        dist.all_reduce(torch.zeros(1), group=hosts)  # nobody goes on unless all can
        return hosts

    def _roll_call(self, devices: Sequence[RankDevice]) -> str:
        """What each rank is doing. All reach the deadline together, so one that gives no answer is the cause."""
        answers = {self._place.rank: self._doing}

        def ask() -> None:
            # A connection of its own, because the stuck thread may hold the other.
            store = dist.PrefixStore(self._name, self._open_store(serve=False))
            store.set(f"late/{self._place.rank}", self._doing)
            time.sleep(_ROLL_CALL_SECONDS)
            for rank in range(len(devices)):
                if store.check([f"late/{rank}"]):
                    answers[rank] = store.get(f"late/{rank}").decode()

        try:
            finish_within(2 * _ROLL_CALL_SECONDS, ask)
        except (TimeoutError, RuntimeError):
            return f"rank 0 on {devices[0].host} does not answer"
        time.sleep(_ROLL_CALL_SECONDS if self._place.rank else 1)  # rank 0 speaks first, but lets all finish asking
        if silent := [
            f"{rank} on {rank_device.host}" for rank, rank_device in enumerate(devices) if rank not in answers
        ]:
            return f"no answer from {_listed(silent)}"
        return "; ".join(
            f"{_listed([rank for rank in sorted(answers) if answers[rank] == doing])} still {doing}"
            for doing in sorted(set(answers.values()))
        )
