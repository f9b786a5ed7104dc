"""What a GPU step costs the host, on the counting CUDA runtime. No kernel runs, so none of this is a GPU's speed."""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import null_cuda
from benchmarks.harness.bench import Bench, Result, alternate
from benchmarks.speed.host_loader import measure_loader

_WARM_UP, _ROUND = 8, 10  # steps
_LATE = ("waits", "captures", "compiles")


@contextlib.contextmanager
def _side(name: str, settings: dict[str, Any]) -> Iterator[Callable[[], dict[str, float]]]:
    """Gives a function that runs one round."""
    if missing := null_cuda.missing_requirement():
        raise ImportError(f"needs {missing}")
    command = [sys.executable, "-m", "benchmarks.speed.host_side", name, json.dumps(settings)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=null_cuda.environment(), stderr=log, **pipes) as process,
    ):

        def take(steps: int = _ROUND) -> dict[str, float]:
            assert process.stdout
            print(steps, file=process.stdin, flush=True)
            if line := process.stdout.readline():
                return json.loads(line)
            log.seek(0)
            raise RuntimeError(f"{name} ended early:\n{log.read()[-3000:]}")

        take(_WARM_UP)
        yield take


def _late(rounds: list[dict[str, float]]) -> dict[str, float]:
    totals = {name: sum(turn[name] for turn in rounds) for name in (*_LATE, "launches")}
    return totals | {"launches": round(totals["launches"] / len(rounds) / _ROUND), "steps": len(rounds) * _ROUND}


def measure_host(bench: Bench) -> Iterator[Result]:
    yield (loader := measure_loader(bench))
    for label, settings in (("compiled", {}), ("with CUDA graphs", {"cuda_graphs": True})):
        with _side("ours", settings) as ours, _side("open_clip", settings) as peer:
            turns = alternate({"ours": ours, "open_clip": peer}, 10 * bench.rounds)
        our_times, other = ([each["ms"] for each in rounds] for rounds in turns.values())
        yield Result(
            f"host time for a ViT-B-32 step of 512, {label} (no GPU)",
            "ms",
            statistics.median(our_times),
            statistics.median(other),
            {name: _late(rounds) for name, rounds in turns.items()},
            lower_is_better=True,
            paired_ratio=statistics.median(theirs / ours for ours, theirs in zip(our_times, other, strict=True)),
        )
        yield Result(f"the same with the loader's, {label}", "ms", statistics.median(our_times) + loader.ours)
        late = _late(turns["ours"])
        yield Result(f"waits, captures and compiles after warm-up, {label}", "", sum(late[name] for name in _LATE))
        peaks = [rounds[-1]["gb"] for rounds in turns.values()]
        yield Result(f"peak of torch's device allocator, {label}", "GB", peaks[0], peaks[1], lower_is_better=True)
    with _side("adamw8bit", {}) as optimizer:
        rounds = [optimizer() for _ in range(bench.rounds)]
    time = statistics.median(turn["ms"] for turn in rounds)
    yield Result("host time for adamw8bit's step on ViT-B-32 (no GPU)", "ms", time, details=_late(rounds))
