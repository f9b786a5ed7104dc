"""Measuring throughput on each rank and in all, and naming what holds it back."""

import contextlib
import logging
import math
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trainer.engine.host_limit import drain, host_advice, is_host_the_limit
from trainer.engine.run import Callback, Run
from trainer.runtime.peak_flops import peak_tflops

log = logging.getLogger("daliclip")
_LOGS_BEFORE_BLAME = 3
_HARMLESS_DATA_WAIT = 0.1


def memory_gb(device: torch.device) -> float:
    """The most that a GPU has held, or what this process holds now."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**30


def reserved_gb(device: torch.device) -> float | None:
    """What torch has taken from a GPU now, the freed memory that it keeps included."""
    return torch.cuda.memory_reserved(device) / 2**30 if device.type == "cuda" else None


def describe_rates(rates: Sequence[float]) -> str:
    each = " ".join(f"{rate:,.0f}" for rate in rates) if len(rates) <= 8 else f"{min(rates):,.0f} to {max(rates):,.0f}"
    return f"{sum(rates):,.1f} samples/s" + (f" (ranks: {each})" if len(rates) > 1 else "")


class _Measured(NamedTuple):
    samples_per_s: float
    tflops: float
    data_wait: float
    own_seconds: float  # per step, on what no other rank can delay: waiting for data, and forward passes
    memory_gb: float
    reserved_gb: float | None
    backlog_seconds: float  # of work that the GPU had left when the host had queued the latest step


class SpeedCallBack(Callback):
    """Measures samples per second for each rank and in all, puts them in each record, and logs their means at the end.

    Every run has one. Another that a program adds measures nothing twice, and has the same two attributes.
    """

    samples_per_s_rank: Sequence[float] = ()  # over the steps of the latest record
    samples_per_s_total = 0.0

    def on_start(self, run: Run) -> None:
        if run.speed is not self:
            return
        self._run, self._first_step = run, run.step + 1
        self._peak = run.config.peak_tflops or peak_tflops(run.ranks.device, run.state.precision.name)
        self._suspect: tuple[int | None, int] = (None, 0)
        self._backlog_seconds, self._logs_bound_by_host, self._has_blamed_host = math.inf, 0, False
        self._all_samples, self._all_seconds = 0, 0.0
        self._reset()

    def _reset(self) -> None:
        self._since, self._waited = time.perf_counter(), self._run.seconds_waited
        self._steps, self._samples, self._flops = 0, 0, 0.0

    def on_step(self, run: Run) -> None:
        if run.speed is not self:
            return
        if run.is_logging and run.ranks.device.type == "cuda":
            self._backlog_seconds = drain(run.ranks.device)
        self._steps += 1
        for batch in run.batches:
            self._samples += len(batch)
            self._flops += run.early_flops.get(run.plan.image_size_at(run.step) or 0, run.flops).of(batch)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        device = self._run.ranks.device
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # the steps still queued are training time
        started = time.perf_counter()
        yield
        self._since += time.perf_counter() - started

    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        if run.speed is self:
            record |= self._measure(run)
        self.samples_per_s_rank, self.samples_per_s_total = record["samples_per_s_rank"], record["samples_per_s_total"]

    def on_end(self, run: Run) -> None:
        if run.speed is self and self._all_samples:
            rates = run.ranks.gather(self._all_samples / self._all_seconds)
            log.info(f"mean speed, without start-up and validation: {describe_rates(rates)}")

    def _measure(self, run: Run) -> dict[str, Any]:
        """Over the steps since the last record, which the device has finished."""
        seconds = time.perf_counter() - self._since
        waited = run.seconds_waited - self._waited
        rank_seconds = waited / self._steps + run.stepper.first_forward.seconds() * len(run.batches)
        rates = self._samples / seconds, self._flops / seconds / 1e12, waited / seconds
        memory = memory_gb(run.ranks.device), reserved_gb(run.ranks.device)
        ranks = run.ranks.gather(_Measured(*rates, rank_seconds, *memory, self._backlog_seconds))
        tflops = statistics.fmean(rank.tflops for rank in ranks)
        run.seconds_trained += seconds
        if run.step - self._steps >= self._first_step:  # the first step may compile
            self._all_samples, self._all_seconds = self._all_samples + self._samples, self._all_seconds + seconds
            self._blame_the_host(ranks, seconds / self._steps)
        figures = {
            "seconds_trained": run.seconds_trained,
            "samples_per_s_rank": [rank.samples_per_s for rank in ranks],
            "samples_per_s_total": sum(rank.samples_per_s for rank in ranks),
            "data_wait": max(rank.data_wait for rank in ranks),
            "seconds_left": (run.steps - run.step) * seconds / self._steps,
            "memory_gb": max(rank.memory_gb for rank in ranks),
            "reserved_gb": max(rank.reserved_gb or 0 for rank in ranks) or None,
            "tflops": tflops,
            "mfu": tflops / self._peak if self._peak else None,
            "slow_rank": self._slow_rank(ranks, seconds / self._steps),
        }
        self._reset()
        return figures

    def _blame_the_host(self, ranks: list[_Measured], step_seconds: float) -> None:
        backlog = min(rank.backlog_seconds for rank in ranks)
        is_fed = max(rank.data_wait for rank in ranks) < _HARMLESS_DATA_WAIT
        is_bound = is_fed and is_host_the_limit(backlog, step_seconds / self._run.plan.accumulation)
        self._logs_bound_by_host = self._logs_bound_by_host + 1 if is_bound else 0
        if self._logs_bound_by_host == _LOGS_BEFORE_BLAME and not self._has_blamed_host:
            self._has_blamed_host = True
            log.warning(
                f"the host limits this run: it takes {1000 * step_seconds:.0f} ms to queue a step, and the GPU is done "
                f"{1000 * backlog:.1f} ms later. {host_advice(self._run.config)}"
            )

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
