"""The figures that users' callbacks have given to `run.log`, until the loggers have written them."""

import contextlib
import logging
from collections.abc import Container, Iterator, Mapping
from numbers import Integral, Real
from typing import Any

from torch import Tensor

log = logging.getLogger("daliclip")


class Metrics:
    def __init__(self) -> None:
        self._waiting: dict[str, Any] = {}
        self._refused: set[str] = set()

    def add(self, figures: Mapping[str, object]) -> None:
        for name, value in figures.items():
            if isinstance(value, Tensor) and value.numel() == 1:
                self._waiting[name] = value.detach().clone()  # reading it now would wait for the device
            elif isinstance(value, Real):
                self._waiting[name] = int(value) if isinstance(value, Integral) else float(value)
            else:
                raise TypeError(f"run.log: {name} must be a number or a tensor of one element")

    def beside(self, taken: Container[str]) -> dict[str, float]:
        """The figures as plain numbers, less those that would overwrite one of ours."""
        for name, value in list(self._waiting.items()):
            if name in taken or name in ("step", "set"):
                del self._waiting[name]
                if name not in self._refused:
                    self._refused.add(name)
                    log.warning(f"run.log: {name} is left out, because daliclip logs a figure of that name itself")
            elif isinstance(value, Tensor):
                self._waiting[name] = value.item()
        return dict(self._waiting)

    def take(self) -> dict[str, Any]:
        waiting, self._waiting = self._waiting, {}
        return waiting

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Metrics added inside stay inside, and those from before go on waiting."""
        before = self.take()
        yield
        self._waiting = before
