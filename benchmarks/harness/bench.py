"""What all measures share: their setting, their results, and their timing."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from benchmarks.harness.photos import write_shards
from benchmarks.harness.sides import Side, all_at_once, clock, in_turns, started

T = TypeVar("T")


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

    @property
    def we_compile(self) -> bool:
        return self.compile and self.on_gpu  # as `daliclip train` does by default

    def peer_modes(self, room_for_both: bool = True) -> dict[str, bool]:
        """open_clip with and without its compiler. The faster one counts."""
        modes = {"open_clip eager": False} if room_for_both or not self.compile else {}
        return modes | ({"open_clip compiled": True} if self.compile else {})

    def in_turns(self, sides: Mapping[str, Side], *arguments: Any) -> dict[str, Any]:
        # A GPU would work on through a short pause, unseen by the clock.
        return in_turns(sides, None if self.on_gpu else 0.5, *arguments)

    def compare(
        self, recipes: Mapping[str, tuple[Any, ...]], warm_up: tuple[Any, ...], *arguments: Any
    ) -> dict[str, list[Any]]:
        """What each side gives in each round."""
        with started(recipes) as sides:
            all_at_once(sides, *warm_up)
            rounds = [self.in_turns(sides, *arguments) for _ in range(self.rounds)]
        return {name: [turn[name] for turn in rounds] for name in recipes}

    def shards(self, side: int, count: int | None = None) -> Path:
        count = count or (20_000 if self.on_gpu else 10_000)
        folder = self.scratch / f"shards-{side}-{count}"
        return folder if folder.exists() else write_shards(folder, count, side, shard_size=500)

    def seconds(self, work: Callable[[], object], times: int = 1) -> float:
        """For one call, with the device's queue drained."""
        began = clock()
        for _ in range(times):
            work()
        self.wait()
        return (clock() - began) / times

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
    paired_ratio: float | None = None  # the median over rounds, whose two sides met the same noise

    @property
    def ratio(self) -> float | None:
        """Above 1 where we are ahead."""
        if self.peer is None or self.paired_ratio:
            return self.paired_ratio
        return self.peer / self.ours if self.lower_is_better else self.ours / self.peer


def alternate(sides: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Take turns, in opposite order every other round, so that a noisy machine is equally noisy for all."""
    values: dict[str, list[T]] = {name: [] for name in sides}
    for number in range(rounds):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            values[name].append(sides[name]())
    return values


def against_best_peer(measure: str, rates: Mapping[str, list[float]], **details: Any) -> Result:
    """The side named 'ours' against the other that leaves it the smallest lead."""
    ratios = {
        name: statistics.median(rate / other for rate, other in zip(rates["ours"], values, strict=True))
        for name, values in rates.items()
        if name != "ours"
    }
    peer = min(ratios, key=ratios.__getitem__)
    rounds = {name: [round(value, 3) for value in values] for name, values in rates.items()}
    medians = statistics.median(rates["ours"]), statistics.median(rates[peer])
    return Result(
        measure, "samples/s", *medians, {"peer": peer, "rounds": rounds, **details}, paired_ratio=ratios[peer]
    )


def seconds(work: Callable[[], object]) -> float:
    began = clock()
    work()
    return clock() - began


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
