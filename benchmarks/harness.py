"""What all measures share: their setting, their results, and timing sides in turn."""

import multiprocessing
import os
import statistics
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.photos import write_shards
from dali_pipe.processes import die_with_parent


@dataclass(frozen=True)
class Bench:
    scratch: Path
    device: str
    rounds: int
    compile: bool
    data: str | None = None  # the user's shards
    captions: str | None = None  # a source whose captions the step uses

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def shards(self, side: int, count: int | None = None) -> Path:
        count = count or (20_000 if self.on_gpu else 10_000)
        folder = self.scratch / f"shards-{side}-{count}"
        return folder if folder.exists() else write_shards(folder, count, side, shard_size=500)

    def seconds(self, work: Callable[[], object], times: int = 1) -> float:
        """For one call, with the device's queue drained."""
        started = time.perf_counter()
        for _ in range(times):
            work()
        self.wait()
        return (time.perf_counter() - started) / times

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()


@dataclass
class Result:
    measure: str
    unit: str
    ours: float
    peer: float | None = None
    details: dict[str, Any] = field(default_factory=dict)
    lower_is_better: bool = False

    @property
    def ratio(self) -> float | None:
        """Above 1 where we are ahead."""
        if self.peer is None:
            return None
        return self.peer / self.ours if self.lower_is_better else self.ours / self.peer


def alternate(sides: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Take turns, in opposite order every other round, so that a noisy machine is equally noisy for all."""
    values: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(rounds):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            values[name].append(sides[name]())
    return values


def best_of_each(measure: str, rates: Mapping[str, list[float]], **details: Any) -> Result:
    """Our best variant against the peer's best, by their medians. Our variants' names start with 'ours'."""
    medians = {name: statistics.median(values) for name, values in rates.items()}
    ours, peer = (
        max((name for name in medians if name.startswith("ours") == own), key=medians.__getitem__)
        for own in (True, False)
    )
    rounds = {name: [round(value, 3) for value in values] for name, values in rates.items()}
    return Result(
        measure, "samples/s", medians[ours], medians[peer], {"best": [ours, peer], "rounds": rounds, **details}
    )


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def resident_mb(which: str = "VmHWM") -> float:
    """This process's peak memory, or with VmRSS its present one."""
    return (
        next(
            int(line.split()[1])
            for line in Path("/proc/self/status").read_text().splitlines()
            if line.startswith(which)
        )
        / 1024
    )


class Side:
    """An object in a process of its own, so that neither side shares the other's allocator, caches or threads."""

    def __init__(self, build: Callable[..., Callable[..., Any]], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, os.getpid(), build, arguments))
        self._process.start()
        theirs.close()

    def begin(self, *arguments: Any) -> None:
        self._pipe.send(arguments)

    def result(self) -> Any:
        failure, value = self._pipe.recv()
        if failure:
            raise RuntimeError(failure)
        return value

    def __call__(self, *arguments: Any) -> Any:
        self.begin(*arguments)
        return self.result()

    def __enter__(self) -> "Side":
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.join()


def _serve(pipe: Connection, parent: int, build: Callable[..., Callable[..., Any]], arguments: tuple[Any, ...]) -> None:
    die_with_parent(parent)
    try:
        work = build(*arguments)
        while True:
            pipe.send((None, work(*pipe.recv())))
    except Exception:
        pipe.send((traceback.format_exc(), None))


def _just(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with Side(_just, function) as side:
        return side(*arguments)
