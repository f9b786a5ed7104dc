"""Learning-rate schedules as functions of the step, so that they have no state to save."""

import math
from dataclasses import dataclass

from trainer.settings.config import OptimizerSettings

_ONECYCLE_START, _ONECYCLE_END = 1 / 25, 1 / 250_000
_HIGH_MOMENTUM, _LOW_MOMENTUM = 0.95, 0.85


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class Schedule:
    """Covers the steps after `start`, up to and including `stop`."""

    settings: OptimizerSettings
    stop: int
    start: int = 0

    def in_steps(self, duration: float) -> float:
        return duration * (self.stop - self.start) if duration < 1 else duration

    def factor(self, step: int) -> float:
        """The share of the peak learning rate at a step, counted from 1."""
        kind, done, length = self.settings.schedule, step - 1 - self.start, self.stop - self.start
        if kind == "onecycle":
            return self._cycle(step, _ONECYCLE_START, 1, _ONECYCLE_END)
        warmup = int(self.in_steps(self.settings.warmup))
        if done < warmup:
            return (done + 1) / warmup
        if kind == "restarts":
            return _cosine(1, 0, (done - warmup) % self.settings.restart_every / self.settings.restart_every)
        if kind == "constant":
            cooldown = int(self.in_steps(self.settings.cooldown))
            return min(1, (length - done) / cooldown) if cooldown else 1
        progress = (done - warmup) / (length - warmup)
        return _cosine(1, 0, progress) if kind == "cosine" else 1 - progress

    def momentum(self, step: int) -> float | None:
        return (
            self._cycle(step, _HIGH_MOMENTUM, _LOW_MOMENTUM, _HIGH_MOMENTUM) if self.settings.cycle_momentum else None
        )

    def _cycle(self, step: int, first: float, peak: float, last: float) -> float:
        done, turn = step - 1 - self.start, max(0, self.in_steps(self.settings.warmup) - 1)
        if done <= turn:
            return _cosine(first, peak, done / turn) if turn else peak
        return _cosine(peak, last, (done - turn) / (self.stop - self.start - 1 - turn))
