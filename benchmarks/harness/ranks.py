"""Running a function as the ranks of one job, each in a fresh process on a core of its own, under a cap on memory."""

import os
import resource
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.harness.bench import resident_mb
from benchmarks.harness.sides import clock, started
from dali_pipe.storage import database
from trainer.models.open_clip.files import clip_tokenizer
from trainer.runtime.ranks import join_ranks

CAP_MB, TABLES_MB = 1024, 256  # beyond what a started process has; DuckDB's part of that


class Outcome(NamedTuple):
    value: Any  # rank 0's
    seconds: float
    added_peak_mb: int  # of the rank that took most


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(rank: int, size: int, port: int, work: Callable[..., Any]) -> Callable[..., Outcome]:
    import duckdb  # noqa: F401
    import pyarrow.compute  # noqa: F401

    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})
    place = {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, GLOO_SOCKET_IFNAME="lo")
    ranks, database.MOST_MEMORY = join_ranks("cpu"), TABLES_MB << 20
    clip_tokenizer()

    def run(*arguments: Any) -> Outcome:
        resource.setrlimit(resource.RLIMIT_DATA, (int(resident_mb("VmData") + CAP_MB) << 20, -1))
        ranks.gather(None)
        before, began = resident_mb("VmRSS"), clock()
        return Outcome(work(ranks, *arguments), clock() - began, round(resident_mb() - before))

    return run


def on_ranks(size: int, work: Callable[..., Any], *arguments: Any) -> Outcome:
    """`work` takes the ranks first."""
    port = free_port()
    with started({str(rank): (_rank, rank, size, port, work) for rank in range(size)}) as sides:
        for side in sides.values():
            side.begin(*arguments)
        outcomes = [side.result() for side in sides.values()]
    return Outcome(outcomes[0].value, *(max(outcome[at] for outcome in outcomes) for at in (1, 2)))
