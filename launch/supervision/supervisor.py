"""Starting a node's ranks, passing signals on to them, and restarting them after a crash.

torchrun would do, but it takes a saved stop for a failure, and kills ranks 30 seconds after a signal.
"""

import functools
import logging
import math
import os
import signal
import socket
import subprocess
import sys
import time
from typing import Any

from dali_pipe.base.errors import InputError
from dali_pipe.base.processes import STOP_SIGNALS, AwakeClock, die_with_parent, handle_stop_signals
from launch.supervision.environment import Task, current_task, interface_towards, node_task, rank_variables
from launch.supervision.nodes import Nodes
from trainer.runtime.dist_env import SUPERVISED, is_supervised, read_dist_env, whole_number
from trainer.runtime.outcome import CRASHED, DONE, NEEDS_ATTENTION, RUN_AGAIN, WRONG_INPUT
from trainer.store.run_folder import RunFolder

log = logging.getLogger("daliclip")
_ORDERLY = (WRONG_INPUT, NEEDS_ATTENTION, RUN_AGAIN)
_GRACE_SECONDS = 20


def supervise_if_needed(arguments: list[str], settings: Any) -> int | None:
    """The job's exit status, or None if this process is itself a rank and should get to work."""
    children, restarts = settings.nproc or 1, getattr(settings, "max_restarts", 0)
    if is_supervised():
        return None
    if "LOCAL_RANK" in os.environ:
        if children > 1 or restarts or getattr(settings, "nodes", None):
            raise InputError("--nodes, --nproc and --max-restarts have no effect under torchrun; give torchrun its own")
        return RUN_AGAIN if _was_stopped_before_restart(settings) else None
    children = settings.nproc or _ranks_from_kubeflow()
    if task := node_task(settings):
        return _NodeSupervisor(arguments, task, children, settings).run(restarts)
    task = current_task()
    if arguments[0] == "doctor" and not settings.nproc and task.total == 1:
        import torch

        children = torch.cuda.device_count() or 2
    if children == 1 and not restarts:
        os.environ.update(rank_variables(task, 0, 1, task.port or 0) if task != Task() else {})
        read_dist_env()  # refuses wrong variables before torch is imported
        return None
    if task.total == 1 and os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
        raise InputError(
            f"the environment has WORLD_SIZE={os.environ['WORLD_SIZE']}, but with --nproc or --max-restarts this node "
            "would train alone. Unset it, or join the nodes with --nodes, torchrun or srun."
        )
    return _Supervisor(arguments, task, children).run(restarts)


def _was_stopped_before_restart(settings: Any) -> bool:
    """torchrun restarts ranks that exit 75. They should not undo the stop."""
    if not whole_number(os.environ, "TORCHELASTIC_RESTART_COUNT", 0) or not getattr(settings, "output", None):
        return False
    status = RunFolder(settings.output).read_status()
    is_recent = time.time() - status.get("time", 0) < 300
    return status.get("state") == "stopped" and is_recent and status.get("job") == os.environ.get("TORCHELASTIC_RUN_ID")


def _ranks_from_kubeflow() -> int:
    if os.environ.get("PET_NPROC_PER_NODE") in ("auto", "gpu", "cpu"):
        import torch

        return torch.cuda.device_count() or 1
    return whole_number(os.environ, "PET_NPROC_PER_NODE", 1, least=1)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class _Supervisor:
    def __init__(self, arguments: list[str], task: Task, children: int) -> None:
        self._command = [sys.executable, "-P", "-m", "launch", *arguments]
        self._task, self._count = task, children
        self._children: list[subprocess.Popen] = []
        self._signalled = False
        self._environment = dict(os.environ)

    def run(self, restarts: int) -> int:
        previous = handle_stop_signals(self._pass_on)
        previous[signal.SIGTSTP] = signal.signal(signal.SIGTSTP, self._suspend)
        try:
            for attempt in range(1, restarts + 2):
                status = self._attempt()
                if status != CRASHED or attempt > restarts:
                    break
                print(f"restarting from the last checkpoint ({attempt} of {restarts})", file=sys.stderr)
            return status
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _pass_on(self, number: int, frame: object) -> None:
        impatient = self._signalled and number == signal.SIGINT
        self._signalled = True
        self._send(signal.SIGKILL if impatient else number)
        self._send(signal.SIGCONT)  # a stopped rank could not obey

    def _suspend(self, number: int, frame: object) -> None:
        """Ctrl-Z reaches only this process."""
        self._send(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._send(signal.SIGCONT)

    def _send(self, number: int) -> None:
        for child in self._children:
            child.send_signal(number)

    def _attempt(self) -> int:
        port, self._children = self._task.port or _free_port(), []
        for child in range(self._count):
            variables = rank_variables(self._task, child, self._count, port) | {SUPERVISED: "1"}
            # In sessions of their own, so that Ctrl-C reaches each rank once, through this process.
            bind = functools.partial(die_with_parent, os.getpid())
            self._children.append(
                subprocess.Popen(
                    self._command, env=self._environment | variables, start_new_session=True, preexec_fn=bind
                )
            )
            if self._signalled:
                self._children[-1].terminate()
        statuses = self._wait()
        for process in self._children:
            process.kill()
            process.wait()
        if orderly := [status for status in _ORDERLY if status in statuses]:
            return orderly[0]
        if all(status == DONE for status in statuses):
            return DONE
        if self._signalled or any(status and -status in STOP_SIGNALS for status in statuses):
            return RUN_AGAIN
        for child, status in enumerate(statuses):
            if status:
                how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
                how += " (if nobody did that, memory ran out: lower --batch-size)" * (status == -signal.SIGKILL)
                print(
                    f"rank {self._task.number * self._count + child} on {socket.gethostname()} {how}", file=sys.stderr
                )
        return CRASHED

    def _is_called_off(self) -> bool:
        return False

    def _wait(self) -> list[int | None]:
        """Until all ranks are done, one has crashed, or one has left in good order and the rest do not follow."""
        deadline, clock = None, AwakeClock()
        while True:
            statuses = [child.poll() for child in self._children]
            crashed = any(status not in (None, DONE, *_ORDERLY) for status in statuses)
            if None not in statuses or crashed or self._is_called_off() or (deadline and clock.seconds() > deadline):
                return statuses
            if deadline is None and any(statuses):
                # Ranks leave only once the checkpoint is on disk, so whoever remains has nothing to save.
                deadline = clock.seconds() + _GRACE_SECONDS
            time.sleep(0.05)


class _NodeSupervisor(_Supervisor):
    """All nodes start each attempt together, and end it with the same status."""

    def __init__(self, arguments: list[str], task: Task, children: int, settings: Any) -> None:
        super().__init__(arguments, task, children)
        self._settings, self._server = settings, Nodes.serve(task)
        self._patience = getattr(settings, "hang_timeout", 900.0)
        self._was_signalled = False  # this node itself, and not through the others
        # An Indexed Job replaces a pod that has gone, and delays that longer for each one that exits.
        self._outwaits_others = "JOB_COMPLETION_INDEX" in os.environ and bool(vars(settings).get("max_restarts"))

    def _pass_on(self, number: int, frame: object) -> None:
        self._was_signalled = True
        super()._pass_on(number, frame)

    def _attempt(self) -> int:
        while (status := self._attempt_together()) in (RUN_AGAIN, CRASHED):
            if self._was_signalled or not (self._outwaits_others and self._nodes.misses_a_node):
                break
            print("another node has gone; this one waits for its successor", file=sys.stderr, flush=True)
            self._signalled, self._patience = self._was_signalled, math.inf
        return status

    def _attempt_together(self) -> int:
        nodes = self._nodes = Nodes(self._task, self._settings, self._count, self._server, self._patience)
        log.info(f"node {self._task.number} is waiting for the other {self._task.total - 1}")
        while not (nodes.is_going or nodes.verdict):
            self._is_called_off()
            time.sleep(0.05)
        if not nodes.verdict:
            self._environment = interface_towards(self._task) | dict(os.environ, TORCHELASTIC_USE_AGENT_STORE="True")
            nodes.own_status = super()._attempt()
        while not nodes.verdict:
            self._is_called_off()
            time.sleep(0.05)
        nodes.close()
        status, message = nodes.verdict
        if message:
            print(f"error: {message}", file=sys.stderr, flush=True)
        return status

    def _is_called_off(self) -> bool:
        nodes = self._nodes
        if nodes.must_stop and not self._signalled:
            super()._pass_on(signal.SIGTERM, None)
        nodes.wants_stop = self._was_signalled
        nodes.poll()
        return nodes.must_abort or nodes.verdict is not None
