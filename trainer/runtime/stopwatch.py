"""Timing work on a device without waiting for it."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[Any] = []

    def _mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        start = self._mark()
        yield
        self._marks = [start, self._mark()]

    def seconds(self) -> float:
        """The length of the latest stretch. This does wait."""
        start, stop = self._marks
        if not self._on_gpu:
            return stop - start
        stop.synchronize()
        return start.elapsed_time(stop) / 1000
