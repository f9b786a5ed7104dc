"""Processes that share a piece of work. This class is a team of one, and the trainer's `Ranks` a job's."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from dali_pipe.base.errors import InputError, is_complaint

T = TypeVar("T")
_ROUND, _ARRIVING = 32 << 20, 1 << 30  # bytes that a rank sends at once, and that all may send to one


class Team:
    """All its ranks must call the same methods in the same order, except `count`."""

    rank: int = 0
    size: int = 1
    cores: int = 0  # this rank's share, where it has to share

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def broadcast(self, value: T, source: int) -> T:
        return value

    def exchange(self, contents: list[bytes]) -> list[bytes]:
        """Takes bytes for each rank, and gives those from each."""
        return contents

    def count(self, name: str, amount: int) -> int:
        """Adds to a counter that several ranks share, and returns its total."""
        raise NotImplementedError

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's stretch of them."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def on_first(self, work: Callable[[], T]) -> T:
        """Do the work on rank 0 alone, and give its result, or its complaint, to all."""
        result, problem = self.broadcast(_attempt(work if self.is_first else lambda: None), 0)
        if problem:
            raise problem
        return result

    def on_all(self, work: Callable[[], T], names_rank: bool = False) -> T:
        """Every rank's own result. If one of them has a complaint, all raise it."""
        result, problem = _attempt(work)
        if names_rank and self.rank and isinstance(problem, InputError):
            problem = InputError(f"on rank {self.rank}: {problem}")
        if problem := next(filter(None, self.gather(problem)), None):
            raise problem
        return result

    def deliver(self, parcels: Iterable[tuple[int, T]], receive: Callable[[T], object]) -> None:
        """Each parcel names the rank that receives it. One rank's arrive in order, and few are in memory at once."""
        waiting = iter(parcels)
        if self.size == 1:
            for _, parcel in waiting:
                receive(parcel)
            return
        arrived: list[bytes] = []

        def turn() -> list[list[bytes]]:
            for content in filter(None, arrived):
                for parcel in pickle.loads(content):
                    receive(pickle.loads(parcel))
            return self._next_round(waiting)

        while any(self.gather(any(outgoing := self.on_all(turn)))):
            arrived = self.exchange([pickle.dumps(parcels) if parcels else b"" for parcels in outgoing])

    def _next_round(self, waiting: Iterator[tuple[int, Any]]) -> list[list[bytes]]:
        outgoing, room = [list[bytes]() for _ in range(self.size)], min(_ROUND, _ARRIVING // self.size)
        for rank, parcel in waiting:
            outgoing[rank].append(pickle.dumps(parcel))
            if (room := room - len(outgoing[rank][-1])) <= 0:
                break
        return outgoing


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        if not is_complaint(error):
            raise
        return None, error


ALONE = Team()
