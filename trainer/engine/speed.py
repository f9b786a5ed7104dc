"""Measuring throughput on each rank, and making the record that the loggers write."""

import contextlib
import logging
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trainer.engine.run import Run
from trainer.runtime.peak_flops import peak_tflops

log = logging.getLogger("daliclip")
_LOGS_BEFORE_BLAME = 3


def memory_gb(device: torch.device) -> float:
    """The most that a GPU has held, or what this process holds now."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**30


def reserved_gb(device: torch.device) -> float | None:
    """What torch has taken from a GPU now, the freed memory that it keeps included."""
    return torch.cuda.memory_reserved(device) / 2**30 if device.type == "cuda" else None


class _Measured(NamedTuple):
    loss: float
    samples_per_s: float
    tflops: float
    data_wait: float
    own_seconds: float  # per step, on what no other rank can delay: waiting for data, and forward passes
    memory_gb: float
    reserved_gb: float | None


class Speedometer:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._peak = run.config.peak_tflops or peak_tflops(run.ranks.device, run.state.precision.name)
        self._suspect: tuple[int | None, int] = (None, 0)
        self._reset()

    def _reset(self) -> None:
        self._since, self._waited = time.perf_counter(), self._run.seconds_waited
        self._steps, self._samples, self._flops = 0, 0, 0.0

    def count_step(self) -> None:
        run = self._run
        self._steps += 1
        for batch in run.batches:
            self._samples += len(batch)
            if run.step <= run.plan.last_early_step:
                self._flops += (run.early_flops_per_sample or 0) * len(batch)
            else:
                self._flops += run.task.flops(batch) or (run.flops_per_sample or 0) * len(batch)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        device = self._run.ranks.device
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # the steps still queued are training time
        started = time.perf_counter()
        yield
        self._since += time.perf_counter() - started

    def record(self) -> dict[str, Any]:
        """The figures of the steps since the last record. All ranks must call it, and it waits for the device."""
        run = self._run
        loss = run.result.loss.item()
        grad_norm = run.result.grad_norm.item()  # waits for the device, so the clock below covers all its work
        seconds = time.perf_counter() - self._since
        waited = run.seconds_waited - self._waited
        own = waited / self._steps + run.stepper.first_forward.seconds() * len(run.batches)
        rates = self._samples / seconds, self._flops / seconds / 1e12, waited / seconds
        ranks = run.ranks.gather(
            _Measured(loss, *rates, own, memory_gb(run.ranks.device), reserved_gb(run.ranks.device))
        )
        tflops = statistics.fmean(rank.tflops for rank in ranks)
        run.seconds_trained += seconds
        record = {
            "step": run.step,
            "samples": run.step * run.plan.global_batch,
            "epoch": run.step * run.plan.global_batch / run.data.size if run.data.size else None,
            "seconds_trained": run.seconds_trained,
            "loss": sum(rank.loss for rank in ranks) / len(ranks),
            "lr": run.result.lr,
            "grad_norm": grad_norm,
            **run.task.observations(),
            "loss_scale": run.state.scaler.get_scale(),
            "samples_per_s_rank": [rank.samples_per_s for rank in ranks],
            "samples_per_s_total": sum(rank.samples_per_s for rank in ranks),
            "data_wait": max(rank.data_wait for rank in ranks),
            "seconds_left": (run.steps - run.step) * seconds / self._steps,
            "memory_gb": max(rank.memory_gb for rank in ranks),
            "reserved_gb": max(rank.reserved_gb or 0 for rank in ranks) or None,
            "tflops": tflops,
            "mfu": tflops / self._peak if self._peak else None,
            "slow_rank": self._slow_rank(ranks, seconds / self._steps),
            **{name: count for name, count in run.counts.items() if not name.startswith("_")},
        }
        self._reset()
        return record

    def _slow_rank(self, ranks: list[_Measured], step_seconds: float) -> int | None:
        """Ranks move in step, so their rates are alike. The slow one is the one whose own work takes longest."""
        times = [rank.own_seconds for rank in ranks]
        slowest = times.index(max(times))
        usual = statistics.median(times[:slowest] + times[slowest + 1 :] or times)
        if times[slowest] < 1.3 * usual or times[slowest] - usual < 0.1 * step_seconds:
            self._suspect = (None, 0)
            return None
        self._suspect = (slowest, self._suspect[1] + 1 if self._suspect[0] == slowest else 1)
        if self._suspect[1] == _LOGS_BEFORE_BLAME:
            log.warning(
                f"rank {slowest} is slow: its data and forward pass take {times[slowest]:.3f} s a step against "
                f"{usual:.3f} s on the others, and it waits for data {ranks[slowest].data_wait:.0%} of the time"
            )
        return slowest if self._suspect[1] >= _LOGS_BEFORE_BLAME else None
