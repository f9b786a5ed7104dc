"""Finding out what limits a job, by timing each of its stages alone."""

import contextlib
import dataclasses
import itertools
import logging
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

from dali_pipe.feed.feed import Feed
from trainer.engine.compiling import compiles
from trainer.engine.host_limit import drain, host_advice, is_host_the_limit
from trainer.engine.run import Run
from trainer.jobs.assembly import assemble
from trainer.runtime.ranks import Ranks, join_ranks
from trainer.runtime.toolchain import check_toolchain
from trainer.settings.config import TrainConfig

_ADVICE = {
    "storage": "Pack loose files into shards (`daliclip pack`), downsize them, or move them closer to the nodes.",
    "decoding": "Downsize the images (`daliclip pack --shorter-side`), or give each rank more cores.",
    "the model": "The data keeps up. Try a larger --batch-size, --precision bf16, --compile or --patch-dropout.",
    "communication": "Use a larger batch on each rank or --bf16-gradients, and time the network with `doctor`.",
}


def _seconds_each(work: Callable[[], Any], ranks: Ranks, seconds: float, warm_up: int) -> float:
    """The slowest rank's time for one call, with all ranks working at once as they would in the job."""

    def repeat(times: int) -> float:
        started = time.perf_counter()
        for _ in range(times):
            work()
        if ranks.device.type == "cuda":
            torch.cuda.synchronize()
        return max(ranks.gather(time.perf_counter() - started)) / times

    repeat(warm_up)
    calls, spent, times = 0, 0.0, 1
    while spent < seconds:
        spent, calls, times = spent + repeat(times) * times, calls + times, times + (times + 1) // 2
    return spent / calls


def _step_seconds(run: Run, ranks: Ranks, seconds: float, micro_batches: int) -> tuple[float, bool]:
    """And whether the host is their limit."""
    with contextlib.closing(run.task.batches(run.data, 0)) as source:
        batches = itertools.cycle([list(itertools.islice(source, micro_batches)) for _ in range(3)])
    each = _seconds_each(lambda: run.stepper.step(next(batches), 1), ranks, seconds, warm_up=3)
    if ranks.device.type != "cuda":
        return each, False
    for _ in range(3):
        run.stepper.step(next(batches), 1)
    return each, is_host_the_limit(min(ranks.gather(drain(ranks.device))), each / micro_batches)


def find_bottleneck(config: TrainConfig, seconds: float) -> str | None:
    """A report, on rank 0. Nothing is written to the run folder."""
    ranks = join_ranks(config.device)
    if compiles(config, ranks.device):
        ranks.on_all(lambda: check_toolchain(ranks.device))
    with tempfile.TemporaryDirectory() as nowhere:
        run = assemble(dataclasses.replace(config, output=nowhere), ranks)
        config = run.config
        samples, micro_batches = run.plan.global_batch, run.plan.accumulation
        stages = {}
        if run.data.dataset:
            loader = run.data.loader(0, needs_captions=run.task.needs_captions)
            stream: Any
            for name, stream in (("storage", Feed(loader.plan).batches(0)), ("decoding", iter(loader))):
                # The warm-up drains what was prefetched. The loader then decodes what storage has just cached.
                stages[name] = micro_batches * _seconds_each(
                    stream.__next__, ranks, seconds, 2 * config.prefetch + micro_batches
                )
                stream.close()
        together, is_host_bound = _step_seconds(run, ranks, seconds, micro_batches)
        stages["the model"] = together
        if ranks.size > 1:
            del run
            alone = dataclasses.replace(
                config, global_batch_size=samples // ranks.size, resume_from=None, skip_batches=0
            )
            logging.disable(logging.WARNING)  # it would call the flags for several ranks idle
            try:
                solo = assemble(alone, Ranks(device=ranks.device, cores=ranks.cores))
            finally:
                logging.disable(logging.NOTSET)
            stages["the model"], is_host_bound = _step_seconds(solo, ranks, seconds, micro_batches)
            stages["communication"] = max(together - stages["the model"], 0.0)
    host = f"Its GPU waits for the host to queue the work. {host_advice(config)}"
    return (
        _report(stages, samples, _ADVICE | ({"the model": host} if is_host_bound else {})) if ranks.is_first else None
    )


def _report(stages: dict[str, float], samples: int, advice: dict[str, str]) -> str:
    # Decoding was timed with reading under it, so it is to blame only where it is clearly the slower.
    blame = stages | ({"decoding": 0.0} if stages.get("decoding", 0) < 1.3 * stages.get("storage", 0) else {})
    worst = max(blame, key=blame.__getitem__)
    lines = [f"{'stage, alone':<16}{'ms a step':>12}{'samples/s':>14}"]
    lines += [
        f"{name:<16}{1000 * time:>12,.1f}{f'{samples / time:,.0f}' if time else '-':>14}"
        for name, time in stages.items()
    ]
    return "\n".join([*lines, f"This job is bound by {worst}. {advice[worst]}"])
