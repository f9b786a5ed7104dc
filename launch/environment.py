"""Reading a process's place in the job from what started it."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from dali_pipe.errors import InputError
from trainer.runtime.place import whole_number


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
    return Task(
        number("PROCID"),
        count,
        number("LOCALID"),
        _tasks_on_node(environment["SLURM_STEP_TASKS_PER_NODE"], number("NODEID")),
        environment.get("MASTER_ADDR") or first_host(environment["SLURM_STEP_NODELIST"]),
        whole_number(environment, "MASTER_PORT", port, 1, 65535),
        cores,
    )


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
