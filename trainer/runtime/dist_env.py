"""What the environment says of this process's job: its rank, and when the job began. Imports no torch."""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dali_pipe.base.errors import InputError

SUPERVISED = "DALICLIP_SUPERVISED"
_STARTED = "DALICLIP_STARTED"


class DistEnv(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    cores: int | None = None  # what a scheduler has granted this rank
    address: str = ""  # of rank 0
    port: int = 0


def whole_number(environment: Mapping[str, str], name: str, default: int, least: int = 0, most: int = 2**32) -> int:
    text = environment.get(name, "").strip()
    if not text:
        return default
    if not re.fullmatch(r"\+?[0-9]{1,12}", text) or not least <= int(text) <= most:
        wanted = f"from {least} to {most}" if most < 2**32 else f"of {least} or more"
        raise InputError(f"the environment variable {name} is {text!r}, and must be a whole number {wanted}")
    return int(text)


def read_dist_env(environment: Mapping[str, str] = os.environ) -> DistEnv:
    """From torchrun's variables."""
    size = whole_number(environment, "WORLD_SIZE", 1, least=1)
    rank = whole_number(environment, "RANK", 0)
    needed = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if size > 1 or rank else ()
    if missing := [name for name in needed if not environment.get(name, "").strip()]:
        given = f"WORLD_SIZE={size}" if size > 1 else f"RANK={rank}"
        raise InputError(
            f"the environment has {given} but no {' or '.join(missing)}. Unset it to run alone, or start the ranks "
            "with --nproc, torchrun or srun."
        )
    if rank >= size:
        raise InputError(f"the environment has RANK={rank} and WORLD_SIZE={size}, but ranks count from 0")
    return DistEnv(
        rank,
        size,
        # Alone, -1 is a common way to say that there is no launcher.
        0 if environment.get("LOCAL_RANK") == "-1" and size == 1 else whole_number(environment, "LOCAL_RANK", 0),
        whole_number(environment, "LOCAL_WORLD_SIZE", 1, least=1),
        whole_number(environment, "DALICLIP_CORES", 0) or None,
        environment.get("MASTER_ADDR", ""),
        whole_number(environment, "MASTER_PORT", 0, 1, 65535) if size > 1 else 0,
    )


def is_supervised() -> bool:
    """Whether our own launcher started this process."""
    return SUPERVISED in os.environ


@contextlib.contextmanager
def noting_the_start() -> Iterator[None]:
    """The outermost use counts, also for child processes, so that start-up and restarts count against a time limit."""
    is_outermost = _STARTED not in os.environ
    os.environ.setdefault(_STARTED, str(time.time()))
    try:
        yield
    finally:
        if is_outermost:
            os.environ.pop(_STARTED, None)


def job_began() -> float:
    return float(os.environ.get(_STARTED, time.time()))
