"""python -m tests.launch.hang_cases FOLDER runs every case at once, each rank in a process that is forked from here.

It prints each rank's exit status and output. One import of torch serves them all.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from launch.supervision.exits import exit_status, leave, leave_quietly_on_signals
from launch.supervision.supervisor import _free_port
from trainer.runtime import rendezvous, stalls, watchdog
from trainer.runtime.ranks import join_ranks
from trainer.store.run_folder import RunFolder

TIMEOUT = 2
CASES = {}


def case(size=1, started=None):
    def register(function):
        CASES[function.__name__] = function, size, started or range(size)

    return register


def watched(folder, timeout=TIMEOUT):
    ranks = join_ranks("cpu")
    return ranks, watchdog.Watchdog(folder and RunFolder(folder).stalls, ranks.rank, ranks.size, timeout, ranks.store)


def read_for_ever(folder):
    os.mkfifo(folder / "pipe")
    (folder / "pipe").read_text()


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


@case(2)
def blocked_read(folder):
    ranks, dog = watched(folder)
    with dog:
        ranks.on_first(lambda: read_for_ever(folder))


@case(2)
def blocked_read_without_a_folder(folder):
    ranks, dog = watched(None)
    with dog:
        ranks.on_first(lambda: read_for_ever(folder))


@case(2)
def frozen_while_starting(folder):
    ranks, dog = watched(folder)
    with dog:
        ranks.on_first(freeze)


@case(2)
def slow_child(folder):
    ranks, dog = watched(folder)
    trickle = f"for i in $(seq {10 * TIMEOUT}); do echo; sleep 0.2; done > /dev/null"
    with dog:
        ranks.on_first(lambda: subprocess.run(["sh", "-c", trickle]))


def trickle(folder):
    for _ in range(10 * TIMEOUT):
        (folder / "file").write_text("work")
        time.sleep(0.2)


@case()
def busy_in_a_step(folder):
    _, dog = watched(folder)
    with dog:
        dog.progress(3, "computing")
        while True:
            trickle(folder)


@case()
def compiling_in_a_step(folder):
    _, dog = watched(folder)
    with dog:
        dog.progress(3, "computing")
        exec(compile("trickle(folder)", f"{torch.__path__[0]}/_dynamo/convert_frame.py", "exec"))


@case()
def suspended(folder):
    _, dog = watched(folder)
    with dog:
        dog.progress(3, "computing")
        time.sleep(0.6)
        dog.progress(4, "computing")
        subprocess.Popen(["sh", "-c", f"sleep {TIMEOUT + 3}; kill -CONT {os.getpid()}"])
        freeze()
        time.sleep(0.3)


@case()
def holding_the_interpreter(folder):
    _, dog = watched(folder, 1)
    with dog:
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.PyDLL(None).pthread_mutex_lock(mutex)


@case(2)
def terminated_in_a_collective(folder):
    ranks, _ = watched(folder)
    leave_quietly_on_signals()
    if ranks.is_first:
        subprocess.Popen(["sh", "-c", f"sleep 1; kill {os.getpid()}"])
    else:
        freeze()
    ranks.sum([1])


@case(3, started=(0, 1))
def one_never_starts(folder):
    rendezvous._LEAST_SECONDS = 0
    join_ranks("cpu", 3)


@case(2, started=(1,))
def the_first_never_starts(folder):
    rendezvous._LEAST_SECONDS = 0
    join_ranks("cpu", 1)


@case(2)
def frozen_while_connecting(folder):
    rendezvous._MOST_SECONDS = TIMEOUT
    if os.environ["RANK"] == "1":
        dist.init_process_group = lambda *_, **__: freeze()
    join_ranks("cpu")


@case(2)
def one_sees_no_gpu(folder):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    join_ranks("cuda" if os.environ["RANK"] == "1" else "cpu")


def start(function, folder, rank, size, port):
    if process := os.fork():
        return process
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    leave(exit_status(lambda: function(folder) or 0))


def run_all(root):
    running, frozen, results = {}, set(), {name: {} for name in CASES}
    for name, (function, size, started) in CASES.items():
        (root / name).mkdir()
        port = _free_port()
        running |= {start(function, root / name, rank, size, port): (name, rank) for rank in started}
    deadline = time.monotonic() + 60
    while running.keys() - frozen and time.monotonic() < deadline:
        process, status = os.waitpid(-1, os.WUNTRACED | os.WNOHANG)
        if not process:
            time.sleep(0.05)
        elif not os.WIFSTOPPED(status):
            name, rank = running.pop(process)
            results[name][rank] = os.waitstatus_to_exitcode(status), (root / name / f"{rank}.log").read_text()
        elif running[process][0] != "suspended":
            frozen.add(process)
    for process in running:
        os.kill(process, signal.SIGKILL)
    return results


if __name__ == "__main__":
    stalls.GATHER_SECONDS, watchdog.GATHER_SECONDS, rendezvous._ROLL_CALL_SECONDS = 1.2, 0.6, 1.0
    print(json.dumps(run_all(Path(sys.argv[1]))))
