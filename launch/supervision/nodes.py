"""Several nodes' launchers, agreeing through torch's store on when to start, stop and start again.

Node 0 serves the store, which the ranks then meet in too. A node says hello under a new ticket for each attempt.
"""

import contextlib
import dataclasses
import json
import logging
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from dali_pipe.base.errors import InputError
from dali_pipe.base.processes import AwakeClock
from launch.supervision.environment import Task
from trainer.runtime.outcome import CRASHED, DONE, NEEDS_ATTENTION, RUN_AGAIN, WRONG_INPUT, CannotConnect
from trainer.runtime.versions import versions
from trainer.settings.setting import flag, names_with

log = logging.getLogger("daliclip")

SILENT_SECONDS = 15.0
_TICK = 0.2


class Nodes:
    """One attempt at the job. A thread does the talking, since a call to a host that has vanished may never return."""

    def __init__(self, task: Task, settings: Any, ranks: int, server: Any, patience: float) -> None:
        self._task, self._store, self._patience = task, server, patience
        shared = {
            flag(name): dataclasses.asdict(settings)[name] for name in sorted(names_with(settings, "per_node", False))
        }
        self._hello = {"host": socket.gethostname(), "facts": shared | {"--nproc": ranks} | versions()}
        self._clock, self._heard_at, self._missing = AwakeClock(), 0.0, [0]
        self.is_going = self.must_abort = self.must_stop = self.wants_stop = self._is_over = False
        self.misses_a_node = False  # whether the verdict is due to one that was signalled or lost
        self.own_status: int | None = None
        self.verdict: tuple[int, str] | None = None
        self._thread = threading.Thread(target=self._talk, daemon=True)
        self._thread.start()

    @staticmethod
    def serve(task: Task) -> Any:
        """On node 0, for all attempts."""
        from trainer.runtime.rendezvous import serve_store

        try:
            return None if task.number else serve_store(task.address, task.port or 0, timedelta(minutes=5))
        except RuntimeError as error:
            raise InputError(
                f"--master: port {task.port} cannot be used: {str(error).partition(chr(10))[0]}"
            ) from error

    def poll(self) -> None:
        """Call this at least once a second."""
        now, task = self._clock.seconds(), self._task
        if self.verdict:
            return
        if self.is_going and now - self._heard_at > SILENT_SECONDS:
            self.misses_a_node = True
            self.verdict = CRASHED, f"node 0 at {task.address}:{task.port} was lost"
        elif not self.is_going and now > self._patience:
            self._is_over = True
            raise CannotConnect(
                f"node(s) {', '.join(map(str, self._missing))} of {task.total} did not arrive at "
                f"{task.address}:{task.port} within {self._patience:g} s (--hang-timeout)"
            )

    def close(self) -> None:
        self._thread.join(3)
        self._is_over = True

    def _talk(self) -> None:
        while not (self.verdict or self._is_over):
            try:
                self._take_part(self._store or self._connect())
            except (RuntimeError, OSError):  # node 0 is not there yet, or has gone
                if self.is_going:
                    self._heard_at -= SILENT_SECONDS
                    return
                if self.wants_stop:
                    self.verdict = RUN_AGAIN, ""
                time.sleep(1)

    def _connect(self) -> Any:
        from torch.distributed import TCPStore

        socket.create_connection((self._task.address, self._task.port or 0), 5).close()  # torch would fill the log
        return TCPStore(self._task.address, self._task.port or 0, None, False, timedelta(seconds=SILENT_SECONDS))

    def _take_part(self, store: Any) -> None:
        node, lead = self._task.number, _Lead(store, self._task.total, self._clock.seconds) if self._store else None
        ticket = store.add(f"node/{node}/ticket", 1)
        mine = f"node/{node}/{ticket}"
        store.set(f"{mine}/hello", json.dumps(self._hello))
        if not lead:
            self._missing = []
        while not self._is_over:
            store.set(f"{mine}/state", json.dumps([time.monotonic(), self.own_status, self.wants_stop]))
            if lead:
                self._missing = lead.step()
            order = json.loads(store.get(f"{mine}/order")) if store.check([f"{mine}/order"]) else {}
            self._heard_at = self._clock.seconds()
            self.must_stop, self.must_abort = order.get("stop", False), order.get("abort", False)
            self.is_going = self.is_going or order.get("go", False)
            self._missing = order.get("missing", self._missing)
            if "verdict" in order:
                store.set(f"{mine}/left", "")
                self.misses_a_node = order.get("misses", False)
                self.verdict = order["verdict"][0], order["verdict"][1]
                return lead.see_off() if lead else None
            if store.add(f"node/{node}/ticket", 0) != ticket:
                self.verdict = WRONG_INPUT, f"another node has joined as --node-rank {node}"
                return None
            time.sleep(_TICK)
        return None


@dataclasses.dataclass
class _Member:
    key: str
    hello: dict[str, Any]
    state: list[Any]  # a beat, its ranks' exit status, and whether it was signalled
    heard_at: float


class _Lead:
    """Node 0's decisions."""

    def __init__(self, store: Any, count: int, now: Callable[[], float]) -> None:
        self._store, self._count, self._now = store, count, now
        self._members: dict[int, _Member] = {}
        self._is_going = False

    def step(self) -> list[int]:
        """Returns the nodes that are still missing."""
        for node in range(self._count):
            self._hear(node)
        members = self._members
        silent = [node for node, member in members.items() if self._now() - member.heard_at > SILENT_SECONDS]
        stop = any(member.state[2] for node, member in members.items() if node not in silent)
        missing = [node for node in range(self._count) if node not in members or node in silent]
        if self._is_going:
            order = self._watch(silent, stop)
        elif refusal := self._difference([node for node in members if node not in silent]):
            order = {"verdict": [WRONG_INPUT, refusal]}
        else:
            self._is_going = not (missing or stop)
            order = {"verdict": [RUN_AGAIN, ""], "misses": True} if stop else {"go": self._is_going, "missing": missing}
        for member in members.values():
            self._store.set(f"{member.key}/order", json.dumps(order))
        return missing

    def _hear(self, node: int) -> None:
        store, known = self._store, self._members.get(node)
        key = known.key if known and self._is_going else f"node/{node}/{store.add(f'node/{node}/ticket', 0)}"
        if not store.check([f"{key}/state"]) or store.check([f"{key}/past"]):
            return
        state = json.loads(store.get(f"{key}/state"))
        if not known or known.key != key:  # it counts once it has been seen to beat
            self._members[node] = _Member(key, json.loads(store.get(f"{key}/hello")), state, -2 * SILENT_SECONDS)
        elif state != known.state:
            known.state, known.heard_at = state, self._now()

    def _difference(self, nodes: list[int]) -> str | None:
        ours = self._members[0].hello["facts"]
        for node in nodes:
            hello = self._members[node].hello
            names = [name for name in ours | hello["facts"] if ours.get(name) != hello["facts"].get(name)]
            if names:
                lines = (f"{name} {hello['facts'].get(name)}, against {ours.get(name)}" for name in names[:8])
                return f"node {node} on {hello['host']} differs from node 0: it has {'; '.join(lines)}"
        return None

    def _watch(self, silent: list[int], stop: bool) -> dict[str, Any]:
        statuses = {node: member.state[1] for node, member in self._members.items()}
        lost = [node for node in silent if statuses[node] is None]
        if any(status is None for node, status in statuses.items() if node not in lost):
            # Node 0 may still be saving a stop that the lost node had already agreed to.
            return {"go": True, "stop": stop, "abort": CRASHED in statuses.values() or bool(lost and not stop)}
        grave = [status for status in (WRONG_INPUT, NEEDS_ATTENTION) if status in statuses.values()]
        status = (
            grave[0] if grave else statuses[0] if statuses[0] in (DONE, RUN_AGAIN) else RUN_AGAIN if stop else CRASHED
        )
        names = [f"node {node} on {self._members[node].hello['host']} was lost" for node in lost]
        return {"go": True, "verdict": [status, "; ".join(names)], "misses": stop or bool(lost)}

    def see_off(self) -> None:
        """The store ends with this process, so the others get a moment to read the verdict."""
        keys, deadline = [member.key for member in self._members.values()], time.monotonic() + 2
        with contextlib.suppress(RuntimeError):
            for key in keys:
                self._store.set(f"{key}/past", "")
            while not self._store.check([f"{key}/left" for key in keys]) and time.monotonic() < deadline:
                time.sleep(0.05)
