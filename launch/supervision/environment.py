"""Reading a process's place in the job from what started it."""

import contextlib
import fcntl
import os
import re
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple

from dali_pipe.base.errors import InputError
from trainer.runtime.dist_env import whole_number

_GET_ADDRESS = 0x8915  # SIOCGIFADDR


class Task(NamedTuple):
    """One process that srun started, or the only one."""

    number: int = 0
    total: int = 1
    local_number: int = 0
    local_count: int = 1
    address: str = "127.0.0.1"
    port: int | None = None
    cores: int | None = None


def first_host(node_list: str) -> str:
    """The first name in a SLURM list such as gpu[07-09,12]-ib,login1."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _tasks_on_node(counts: str, node: int) -> int:
    """From a SLURM list such as 8(x3),4."""
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    raise InputError(f"the environment variable SLURM_STEP_TASKS_PER_NODE is {counts!r}, which leaves out this node")


def current_task(environment: Mapping[str, str] = os.environ) -> Task:
    # A batch script has SLURM_PROCID too, but only srun's tasks have a step.
    if "SLURM_STEP_NUM_TASKS" not in environment:
        return Task()

    def number(name: str) -> int:
        return whole_number(environment, f"SLURM_{name}", 0)

    cores, count = number("CPUS_PER_TASK") or None, number("STEP_NUM_TASKS")
    if count <= 1:
        return Task(cores=cores)
    needed = ["JOB_ID", "STEP_ID", "PROCID", "LOCALID", "NODEID", "STEP_TASKS_PER_NODE"]
    needed += [] if environment.get("MASTER_ADDR") else ["STEP_NODELIST"]
    if missing := [name for name in needed if not environment.get(f"SLURM_{name}")]:
        raise InputError(f"the environment has SLURM_STEP_NUM_TASKS={count} but no SLURM_{missing[0]}, which srun sets")
    # Below the range that the kernel hands out, and different for jobs and steps that share a node.
    port = 15000 + (number("JOB_ID") * 16 + number("STEP_ID")) % 15000
    here = _tasks_on_node(environment["SLURM_STEP_TASKS_PER_NODE"], number("NODEID"))
    return Task(
        number("PROCID"),
        count,
        number("LOCALID"),
        here,
        environment.get("MASTER_ADDR")
        or (Task().address if here == count else first_host(environment["SLURM_STEP_NODELIST"])),
        whole_number(environment, "MASTER_PORT", port, 1, 65535),
        cores,
    )


def node_task(settings: Any, environment: Mapping[str, str] = os.environ) -> Task | None:
    """From --nodes, or from the variables that Kubeflow sets for torchrun. None on a single node."""

    def first(*names: str) -> str | None:
        return next((name for name in names if environment.get(name)), None)

    total = getattr(settings, "nodes", None) or whole_number(environment, "PET_NNODES", 1, least=1)
    number, master = getattr(settings, "node_rank", None), getattr(settings, "master", None)
    if number is None and (name := first("PET_NODE_RANK", "JOB_COMPLETION_INDEX", "NODE_RANK", "RANK")) and total > 1:
        number = whole_number(environment, name, 0)
    if (number or 0) >= total:
        raise InputError(f"--node-rank {number}: with {total} node(s), it counts from 0 to {total - 1}")
    if total == 1:
        return None
    if (
        not master
        and (host := first("PET_MASTER_ADDR", "MASTER_ADDR"))
        and (port := first("PET_MASTER_PORT", "MASTER_PORT"))
    ):
        master = f"{environment[host]}:{environment[port]}"
    match = re.fullmatch(r"\[?([^\s/\]]+?)\]?:(\d{1,5})", master or "")
    if number is None or not match or not 0 < int(match[2]) < 2**16:
        raise InputError(
            f"{total} nodes need --node-rank I and --master HOST:PORT"
            + (f", not {master}" if master and not match else "")
        )
    return Task(number, total, address=match[1], port=int(match[2]))


def interface_towards(task: Task) -> dict[str, str]:
    """gloo goes by the host's name, which in a container often stands for the loopback interface."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((task.address, task.port or 1))  # sends nothing
        address = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                if fcntl.ioctl(probe, _GET_ADDRESS, name.encode().ljust(40, b"\0"))[20:24] == address and name != "lo":
                    return {"GLOO_SOCKET_IFNAME": name}
    return {}


def rank_variables(task: Task, child: int, children: int, port: int) -> dict[str, str]:
    """torchrun's variables for one of a task's ranks."""
    variables = {
        "RANK": task.number * children + child,
        "WORLD_SIZE": task.total * children,
        "LOCAL_RANK": task.local_number * children + child,
        "LOCAL_WORLD_SIZE": task.local_count * children,
        "MASTER_ADDR": task.address,
        "MASTER_PORT": port,
    }
    if task.cores:
        variables["DALICLIP_CORES"] = max(1, task.cores // children)
    if task.local_count > 1 and children == 1:  # srun may show each task only its own GPU
        variables["DALICLIP_OWN_GPU"] = 1
    return {name: str(value) for name, value in variables.items()}
