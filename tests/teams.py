"""Ranks as threads, which start at once. The drills have real processes."""

import pickle
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from dali_pipe.base.team import Team


class _Rank(Team):
    cores = 1

    def __init__(self, rank, values, barrier, counts):
        self.rank, self.size, self._values, self._barrier, self._counts = rank, len(values), values, barrier, counts

    def gather(self, value):
        self._values[self.rank] = pickle.dumps(value)
        self._barrier.wait()
        values = list(map(pickle.loads, self._values))
        self._barrier.wait()
        return values

    def broadcast(self, value, source):
        return self.gather(value if self.rank == source else None)[source]

    def exchange(self, contents):
        return [sent[self.rank] for sent in self.gather(contents)]

    def count(self, name, amount):
        self._counts[name] += amount
        return self._counts[name]


def on_ranks(size, work):
    """Each rank's result."""
    shared = [None] * size, (barrier := threading.Barrier(size, timeout=120)), Counter()

    def run(rank):
        try:
            return work(_Rank(rank, *shared))
        except BaseException:
            threading.Timer(0.2, barrier.abort).start()  # the others may be raising the same
            raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    errors = [error for future in futures if (error := future.exception())]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
    return [future.result() for future in futures]
