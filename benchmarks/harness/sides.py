"""The sides of a comparison, each in a process of its own, and a way for them to take turns."""

import contextlib
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

import psutil

from dali_pipe.base.processes import die_with_parent

# Makes a side's work, inside its process.
Build = Callable[..., Callable[..., Any]]
_seconds_paused: Any = None


def clock() -> float:
    """The wall clock, which inside a side stands still while that side is paused."""
    return time.perf_counter() - (_seconds_paused.value if _seconds_paused is not None else 0)


class Side:
    """Neither side shares the other's allocator, caches or threads."""

    def __init__(self, build: Build, *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._paused, self._since = context.RawValue("d"), 0.0
        self._process = context.Process(target=_serve, args=(theirs, os.getpid(), self._paused, build, arguments))
        self._process.start()
        theirs.close()

    def begin(self, *arguments: Any) -> None:
        self._pipe.send(arguments)

    def finishes_within(self, seconds: float | None) -> bool:
        return self._pipe.poll(seconds)

    def result(self) -> Any:
        failure, value = self._pipe.recv()
        if failure:
            raise RuntimeError(failure)
        return value

    def pause(self) -> None:
        if not self._since:
            to_tree(self._process.pid, psutil.Process.suspend)
            self._since = time.perf_counter()

    def resume(self) -> None:
        if self._since:
            self._paused.value += time.perf_counter() - self._since
            self._since = 0.0
            to_tree(self._process.pid, psutil.Process.resume)

    def close(self) -> None:
        to_tree(self._process.pid, psutil.Process.kill)
        self._process.join()


def to_tree(pid: int | None, action: Callable[[psutil.Process], None]) -> None:
    """To a process and all its descendants."""
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for member in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                action(member)


def _serve(pipe: Connection, parent: int, paused: Any, build: Build, arguments: tuple[Any, ...]) -> None:
    global _seconds_paused
    _seconds_paused = paused
    die_with_parent(parent)
    try:
        work = build(*arguments)
        while True:
            pipe.send((None, work(*pipe.recv())))
    except Exception:
        pipe.send((traceback.format_exc(), None))


@contextlib.contextmanager
def started(recipes: Mapping[str, tuple[Any, ...]]) -> Iterator[dict[str, Side]]:
    """A side for each (build, *arguments)."""
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(contextlib.closing(Side(*recipe))) for name, recipe in recipes.items()}


def all_at_once(sides: Mapping[str, Side], *arguments: Any) -> None:
    """For warming up and compiling, which are not timed."""
    for side in sides.values():
        side.resume()
        side.begin(*arguments)
    waiting = list(sides.values())
    while waiting:
        for side in [side for side in waiting if side.finishes_within(0.05)]:
            side.result()
            side.pause()
            waiting.remove(side)


def in_turns(sides: Mapping[str, Side], turn: float | None, *arguments: Any) -> dict[str, Any]:
    """Each side's result. One runs at a time, for `turn` seconds or to its end, so all meet the same noise."""
    for side in sides.values():
        side.pause()
    results: dict[str, Any] = {}
    unasked = set(sides)
    while waiting := [name for name in sides if name not in results]:
        for name in waiting:
            sides[name].resume()
            if name in unasked:  # only now, since a paused side would not drain a long message
                unasked.remove(name)
                sides[name].begin(*arguments)
            if sides[name].finishes_within(turn):
                results[name] = sides[name].result()
            sides[name].pause()
    return results


def _just(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with contextlib.closing(Side(_just, function)) as side:
        side.begin(*arguments)
        return side.result()
