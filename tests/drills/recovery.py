"""Recovery drills with real processes: python -m tests.drills.recovery [kills] [ranks] [nodes] [memory] [tasks]

The tests run a short form of `kills`.
"""

import contextlib
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from benchmarks.harness.photos import photo
from tests.drills.jobs import Job, kill_tree, run_drills, wait_until
from trainer.store.run_folder import RunFolder

_STATEFUL = ("--patch-dropout", "0.25", "--ema-decay", "0.9", "--batch-size", "8")


def survive_kills(job: Job, kills: int) -> dict[str, Any]:
    """kill -9 at random moments, every other one while a checkpoint is being written."""
    chance, during_save = random.Random(0), 0
    job.finish("calm")

    def is_saving() -> bool:
        return any(RunFolder(job.folder / "killed").checkpoint_root.glob("partial-*"))

    for number in range(kills):
        with job.started("killed", "--checkpoint-every", "3", "--keep-last", "100") as process:
            goal = max((number + 1) * job.steps // (kills + 3), len(job.metrics("killed")) + 1)
            if number % 5 == 4:
                time.sleep(chance.uniform(0.5, 6))  # most likely while it starts up
            else:
                job.wait_for_step("killed", goal, process)
                if number % 2:
                    time.sleep(chance.uniform(0, 0.05))
                else:
                    wait_until(is_saving, process, lambda: job.log("killed"))
            process.kill()
            process.wait()
            during_save += number % 5 != 4 and is_saving()
    job.finish("killed")
    return {
        "kills": kills,
        "during_a_save": during_save,
        "same_weights": job.same_weights("calm", "killed"),
        "each_step_once": job.has_each_step_once("killed"),
    }


def kills(folder: Path, count: int = 20, steps: int = 300) -> dict[str, Any]:
    return survive_kills(Job(folder, steps, _STATEFUL), count)


def ranks(folder: Path, steps: int = 150) -> dict[str, Any]:
    """One run, moved from 2 ranks to 1 to 4, against one that stayed on 2."""
    job = Job(folder, steps)
    job.finish("calm", "--nproc", "2")
    statuses = []
    for count, until in ((2, steps // 4), (1, steps // 2)):
        with job.started("moved", "--nproc", str(count)) as process:
            job.wait_for_step("moved", until, process)
            process.send_signal(signal.SIGTERM)
            statuses.append(process.wait(120))
    job.finish("moved", "--nproc", "4")
    used = [len(rates) for rates in job.metrics("moved", "samples_per_s_rank")]  # type: ignore[arg-type]
    return {
        "exit_statuses": statuses,
        "steps_by_ranks": {count: used.count(count) for count in (2, 1, 4)},
        "largest_loss_gap": job.loss_gap("calm", "moved"),
        "each_step_once": job.has_each_step_once("moved"),
    }


@contextlib.contextmanager
def _two_hosts() -> Iterator[list[str]]:
    """Two network namespaces joined by a cable, and by nothing else."""
    names = [f"daliclip-{os.getpid()}-{number}" for number in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
    for number, name in enumerate(names, 1):
        commands += [
            f"-n {name} address add 192.0.2.{number}/24 dev cable",
            f"-n {name} link set cable up",
            f"-n {name} link set lo up",
        ]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True, capture_output=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def nodes(folder: Path, steps: int = 150) -> dict[str, Any]:
    """Two torchrun nodes that share no index cache. One is killed and comes back. Needs root."""
    job = Job(folder, steps, ("--checkpoint-every", "10"))
    job.finish("calm", "--nproc", "2")
    with _two_hosts() as hosts, contextlib.ExitStack() as stack:

        def start(node: int) -> subprocess.Popen:
            launcher = [
                *f"ip netns exec {hosts[node]} env GLOO_SOCKET_IFNAME=cable DALICLIP_CORES=1".split(),
                "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1",  # as launch/scripts/several_nodes.sh explains
                *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=5"),
                *(
                    "--rdzv-backend=c10d",
                    "--rdzv-endpoint=192.0.2.1:29400",
                    "--rdzv-id=drill",
                    f"--local-addr=192.0.2.{node + 1}",
                ),
                f"--rdzv-conf=is_host={int(node == 0)},keep_alive_interval=1,last_call_timeout=1",
            ]
            return stack.enter_context(
                job.started("nodes", "--index-dir", str(folder / f"cache-{node}"), launcher=launcher)
            )

        first, second = start(0), start(1)
        job.wait_for_step("nodes", steps // 3, first)
        kill_tree(second)
        second = start(1)
        statuses = [first.wait(300), second.wait(60)]
    return {
        "exit_statuses": statuses,
        "resumed": "resuming from" in job.log("nodes"),
        "caches": sum(any((folder / f"cache-{node}").glob("*/*.index")) for node in range(2)),
        "same_weights": job.same_weights("calm", "nodes"),
        "each_step_once": job.has_each_step_once("nodes"),
    }


def memory(folder: Path, steps: int = 5000, validations: int = 50) -> dict[str, Any]:
    """Resident memory in each fifth of a run that keeps validating and saving."""
    every = str(steps // validations)
    job = Job(folder, steps, ("--val-data", str(folder / "data"), "--val-every", every, "--checkpoint-every", every))
    job.finish("long")
    used = job.metrics("long", "memory_gb")
    return {
        "median_mb": [
            round(1024 * statistics.median(used[start : start + steps // 5])) for start in range(0, steps, steps // 5)
        ]
    }


def tasks(folder: Path) -> dict[str, Any]:
    """Each of the other tasks, killed twice."""
    probe = ("--task", "probe", "--train-data", str(_labelled(folder / "images", "jpg")))
    kinds = {
        "audio": ("--model", "CLAP-mini", "--train-data", str(_labelled(folder / "clips", "wav"))),
        "frozen probe": (*probe, "--freeze", "media", "--no-augment", "--head", "mlp"),
        "fine-tuned probe": (*probe, "--mixup", "0.5"),
        "perturbation": ("--task", "perturbation", "--noise-hosts", "2"),
    }
    return {
        name: survive_kills(Job(folder / name, 150 if "frozen" in name else 40, options), 2)
        for name, options in kinds.items()
    }


def _labelled(folder: Path, kind: str) -> Path:
    for number in range(40):
        path = folder / f"class {number % 4}" / f"{number}.{kind}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind == "wav":
            soundfile.write(path, np.random.default_rng(number).normal(0, 0.1, 3000 + 300 * number), 8000)
        else:
            path.write_bytes(photo(number, 64))
    return folder


DRILLS: dict[str, Callable[[Path], dict[str, Any]]] = {
    "kills": kills,
    "ranks": ranks,
    "nodes": nodes,
    "memory": memory,
    "tasks": tasks,
}

if __name__ == "__main__":
    run_drills(DRILLS)
